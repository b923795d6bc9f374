"""Kernels that are written once, as scalar functions, and run on the CPU and on CUDA."""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np
from numba import njit

from rllib_graphmarl.kernels.arrays import map_tensors
from rllib_graphmarl.kernels.call_graph import (
    Function,
    get_unique_name,
    has_callee,
    rebind_callees,
    rebind_function,
)
from rllib_graphmarl.kernels.jit import compile_kernel
from rllib_graphmarl.kernels.threads import synchronize_threads

CPU_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
"""Kernels allocate nothing, so they need no reference counts. Division is IEEE's, as on CUDA."""


class Kernel:
    """Decorates `function(index, *arguments)`, which is compiled at its first launch.

    The function, and the plain Python functions that it calls, may use scalars, `math`, array
    indexing and `kernels.threads`. They must not allocate arrays. Indices are not bounds-checked.
    """

    def __init__(self, function: Function) -> None:
        self.function = function

    def launch(self, shape: tuple[int, int], *arguments: Any) -> None:
        """Call the function for every index, in a loop on the CPU or in parallel on CUDA.

        Args:
            shape: The number of indices, and the number of CUDA threads to request for each:
                usually `(num_envs, num_agents)`.
            *arguments: Arrays, numbers, and tuples or named tuples of them. The first is an array.
                Arrays are all NumPy arrays, or all tensors on one device.
        """
        if isinstance(arguments[0], np.ndarray):
            self.cpu_loop(shape[0], arguments)
        else:
            launch_on_tensors(self, shape, arguments)

    @cached_property
    def synchronizes(self) -> bool:
        """Whether the function calls `synchronize_threads`, and so needs one block per index."""
        return has_callee(self.function, synchronize_threads)

    @cached_property
    def cpu_loop(self) -> Callable[[int, tuple[Any, ...]], None]:
        """The compiled loop over indices."""
        variables = {"_kernel_function": _compile_for_cpu(self.function)}
        loop = rebind_function(_run_loop, f"loop_{get_unique_name(self.function)}", variables)
        return compile_kernel(nogil=True, **CPU_OPTIONS)(loop)


def launch_on_tensors(kernel: Kernel, shape: tuple[int, int], arguments: tuple[Any, ...]) -> None:
    """Run `kernel` on tensors. Every such launch calls this function.

    A CUDA launch uses torch's current stream and neither synchronizes nor allocates, so a CUDA
    graph can capture it. The first launch with given dtypes compiles, and must precede a capture.
    """
    if arguments[0].is_cuda:
        from rllib_graphmarl.kernels.parallel_cuda import launch_on_cuda

        launch_on_cuda(kernel.function, kernel.synchronizes, shape, arguments)
    else:
        kernel.cpu_loop(shape[0], map_tensors(lambda tensor: tensor.detach().numpy(), arguments))


@cache
def can_run_cuda_kernels() -> bool:
    """Return True if there is a GPU, and numba-cuda is installed and can compile for it."""
    import torch

    if not torch.cuda.is_available():
        return False
    try:
        from rllib_graphmarl.kernels.parallel_cuda import cuda
    except ImportError:
        return False
    return cuda.is_available()


@cache
def _compile_for_cpu(function: Function) -> Any:
    options = {"forceinline": True, "no_cpython_wrapper": True, **CPU_OPTIONS}
    return njit(rebind_callees(function, _compile_for_cpu), **options)


_kernel_function: Any = None  # Replaced in each copy of `_run_loop`.


def _run_loop(count: int, arguments: tuple[Any, ...]) -> None:
    for index in range(count):
        _kernel_function(index, *arguments)
