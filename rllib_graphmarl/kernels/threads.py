"""Divides the work of one kernel index among its threads. On the CPU there is one thread.

`parallel_cuda` replaces the first three functions.
"""


def get_thread_index() -> int:
    """Return the index of this thread among those of its kernel index."""
    return 0


def get_thread_count() -> int:
    """Return the number of threads per kernel index: a power of two if the kernel synchronizes."""
    return 1


def synchronize_threads() -> None:
    """Wait for all threads of this kernel index, and make their writes visible. All must call."""


def thread_range(count: int) -> range:
    """Return this thread's subset of `range(count)`."""
    return range(get_thread_index(), count, get_thread_count())


def is_key_owner(key: int) -> bool:
    """Return True in exactly one thread per `key`, in a kernel that synchronizes.

    Updates of one key then run in sequence, as on the CPU, and need no atomic operations.
    """
    return key & (get_thread_count() - 1) == get_thread_index()
