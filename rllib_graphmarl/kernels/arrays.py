"""Operations on NumPy arrays and tensors alike. torch is imported only when a device is given."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

if TYPE_CHECKING:
    import torch

type Array = Any
"""A NumPy array or a tensor."""


def is_tensor(value: object) -> bool:
    """Return True if `value` is a torch tensor."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def get_device(array: Array) -> torch.device | None:
    """Return the device of a tensor, or None for a NumPy array."""
    return None if isinstance(array, np.ndarray) else array.device


def to_numpy(array: Array) -> np.ndarray:
    """Return `array` as a NumPy array, which shares its memory unless it is on a GPU."""
    return array.numpy(force=True) if is_tensor(array) else np.asarray(array)


def to_device(array: Array, device: torch.device | None) -> Array:
    """Return `array` as a tensor on `device`, or as a NumPy array if `device` is None."""
    if device is None:
        return to_numpy(array)
    import torch

    return (array if is_tensor(array) else torch.from_numpy(np.array(array))).to(device)


def concatenate_arrays(arrays: Sequence[Array], axis: int = 0) -> Array:
    """Concatenate NumPy arrays or tensors. A single one is not copied."""
    module = sys.modules["torch"] if is_tensor(arrays[0]) else np
    return module.concatenate(arrays, axis=axis) if len(arrays) > 1 else arrays[0]


def allocate_array(shape: tuple[int, ...], dtype: DTypeLike, device: torch.device | None) -> Array:
    """Return an uninitialized tensor on `device`, or a NumPy array if `device` is None."""
    if device is None:
        return np.empty(shape, dtype)
    import torch

    return torch.empty(shape, dtype=_get_torch_dtype(np.dtype(dtype)), device=device)


def allocate_full(
    shape: tuple[int, ...], value: float, dtype: DTypeLike, device: torch.device | None
) -> Array:
    """Return the result of `allocate_array`, filled with `value`."""
    array = allocate_array(shape, dtype, device)
    (array.fill if device is None else array.fill_)(value)
    return array


def copy_array(array: Array, dtype: DTypeLike | None = None) -> Array:
    """Return a contiguous copy of `array`, converted to the NumPy `dtype` if one is given."""
    if isinstance(array, np.ndarray):
        return np.array(array, dtype, order="C")
    torch_dtype = array.dtype if dtype is None else _get_torch_dtype(np.dtype(dtype))
    return array.new_empty(array.shape, dtype=torch_dtype).copy_(array)


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each tensor in `value`, which may be a nested tuple or named tuple."""
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [map_tensors(function, item) for item in value])
    return function(value) if is_tensor(value) else value


@cache
def _get_torch_dtype(dtype: np.dtype) -> torch.dtype:
    import torch

    return getattr(torch, dtype.name)
