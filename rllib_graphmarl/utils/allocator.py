"""Configures glibc's `malloc`, which allocates the memory of CPU tensors."""

import ctypes
import platform
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
TRIM_THRESHOLD_BYTES = 512 << 20
MMAP_THRESHOLDS_BYTES = 32 << 20, 256 << 20
"""Set in order, because glibc before 2.35 rejects the second value."""


@cache
def configure_allocator() -> None:
    """Keep freed blocks in the process. By default every update page-faults on them again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)
        for threshold in MMAP_THRESHOLDS_BYTES:
            mallopt(M_MMAP_THRESHOLD, threshold)
