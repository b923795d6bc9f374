"""Numba compilation with a disk cache."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compile_kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return `numba.njit(**options)`, cached on disk if a cache directory is writable."""

    def compile_function(function: Callable[..., Any]) -> Any:
        try:
            return njit(function, cache=True, **options)
        except RuntimeError:  # Neither the package, HOME nor NUMBA_CACHE_DIR is writable.
            return njit(function, **options)

    return compile_function
