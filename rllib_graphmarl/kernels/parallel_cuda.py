"""Runs the kernels of `parallel` on CUDA. Importing this module requires numba-cuda."""

from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from rllib_graphmarl.kernels import threads
from rllib_graphmarl.kernels.arrays import map_tensors
from rllib_graphmarl.kernels.call_graph import (
    Function,
    get_unique_name,
    rebind_callees,
    rebind_function,
)

if find_spec("numba_cuda") is None:  # Numba itself includes an obsolete `numba.cuda`.
    raise ModuleNotFoundError("CUDA kernels require the package numba-cuda.", name="numba_cuda")
vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 reads it; NumPy 2.5 removed it.

from numba import cuda  # noqa: E402
from numba.cuda.core import config  # noqa: E402

config.CUDA_LOW_OCCUPANCY_WARNINGS = 0  # A grid has as few blocks as there are environments.

WARP_SIZE = 32
MAX_BLOCK_SIZE = 256
"""The largest block that can be launched whatever the number of registers per thread."""


def launch_on_cuda(
    function: Function, synchronizes: bool, shape: tuple[int, int], arguments: tuple[Any, ...]
) -> None:
    """Enqueue a kernel on torch's current stream for the device of `arguments[0]`."""
    device = arguments[0].device
    grid_shape, block_size = get_launch_shape(shape, synchronizes)
    with torch.cuda.device(device), cuda.gpus[device.index]:
        handle = torch.cuda.current_stream(device).cuda_stream
        stream = _wrap_stream(handle) if handle else 0  # 0 is the legacy default stream in both.
        kernel = build_cuda_kernel(function)[grid_shape, block_size, stream]
        kernel(map_tensors(_wrap_tensor, arguments))


def get_launch_shape(shape: tuple[int, int], synchronizes: bool) -> tuple[tuple[int, int], int]:
    """Return the grid shape and the block size for `shape`: indices, and threads per index."""
    count, num_threads = shape
    block_size = min(max(1 << (num_threads - 1).bit_length(), WARP_SIZE), MAX_BLOCK_SIZE)
    return (count, 1 if synchronizes else -(-num_threads // block_size)), block_size


@cache
def build_cuda_kernel(function: Function) -> Any:
    """Return the numba-cuda kernel that calls `function`, cached on disk if that is possible."""
    variables = {"_kernel_function": _compile_for_cuda(function)}
    kernel = rebind_function(_run_thread, f"thread_{get_unique_name(function)}", variables)
    try:
        return cuda.jit(kernel, cache=True)
    except RuntimeError:  # No cache directory is writable.
        return cuda.jit(kernel)


@cache
def _compile_for_cuda(function: Function) -> Any:
    function = THREAD_FUNCTIONS.get(function, function)
    return cuda.jit(rebind_callees(function, _compile_for_cuda), device=True)


@cache
def _wrap_stream(handle: int) -> Any:
    return cuda.external_stream(handle)


def _wrap_tensor(tensor: torch.Tensor) -> Any:
    """Return a numba-cuda view. Given the tensor itself, numba-cuda would synchronize streams."""
    strides = None if tensor.is_contiguous() else tensor.stride()
    return _wrap_memory(tensor.data_ptr(), tuple(tensor.shape), strides, tensor.dtype)


@lru_cache(maxsize=4096)
def _wrap_memory(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: torch.dtype
) -> Any:
    interface = {
        "version": 2,
        "data": (address, False),
        "shape": shape,
        "strides": strides and tuple(stride * dtype.itemsize for stride in strides),
        "typestr": np.dtype(str(dtype).removeprefix("torch.")).str,
    }
    view = cuda.from_cuda_array_interface(interface, sync=False)
    if not view.size:  # Its null pointer would be passed as None, which the launch rejects.
        view._strided_memory_view_shim.ptr = 0
    return view


_kernel_function: Any = None  # Replaced in each copy of `_run_thread`.


def _run_thread(arguments: tuple[Any, ...]) -> None:
    _kernel_function(np.int64(cuda.blockIdx.x), *arguments)


def _get_thread_index() -> np.int64:
    return np.int64(cuda.blockIdx.y * cuda.blockDim.x + cuda.threadIdx.x)


def _get_thread_count() -> np.int64:
    return np.int64(cuda.gridDim.y * cuda.blockDim.x)


def _synchronize_threads() -> None:
    cuda.syncthreads()


THREAD_FUNCTIONS: dict[Function, Function] = {
    threads.get_thread_index: _get_thread_index,
    threads.get_thread_count: _get_thread_count,
    threads.synchronize_threads: _synchronize_threads,
}
