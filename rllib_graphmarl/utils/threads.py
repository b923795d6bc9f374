"""Limits torch's intra-op threads."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def limit_torch_threads(count: int) -> Iterator[None]:
    """Use `count` threads in this context. The default, one per core, stalls if any is busy."""
    previous_count = torch.get_num_threads()
    if count == previous_count:  # Setting it has process-wide effects, even without a change.
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
