"""CRC-32 checksums of stored data."""

import zlib
from collections.abc import Buffer, Iterable
from functools import partial
from pathlib import Path

BLOCK_BYTES = 1 << 20


def compute_checksum(blocks: Iterable[Buffer]) -> int:
    """Return the CRC-32 of the concatenated `blocks`."""
    checksum = 0
    for block in blocks:
        checksum = zlib.crc32(block, checksum)
    return checksum


def compute_file_checksum(path: Path) -> int:
    """Return the CRC-32 of the file at `path`."""
    with path.open("rb") as file:
        return compute_checksum(iter(partial(file.read, BLOCK_BYTES), b""))
