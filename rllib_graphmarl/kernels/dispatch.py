"""Conditions for using a compiled kernel, and the conversion of its arguments."""

import os
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

CAN_RUN_TRITON = bool(
    find_spec("triton")
    and (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))
    and Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists()
)
"""Triton builds its launcher on first use, which needs a C compiler and Python's headers."""
MIN_PARALLEL_PRODUCTS = 2**23
_cpu_kernels_enabled = True


@contextmanager
def enable_cpu_kernels(enabled: bool) -> Iterator[None]:
    """With `enabled=False`, CPU tensors use the torch form of each kernel, in every thread."""
    global _cpu_kernels_enabled
    previous, _cpu_kernels_enabled = _cpu_kernels_enabled, enabled
    try:
        yield
    finally:
        _cpu_kernels_enabled = previous


def can_use_cpu_kernel(x: Tensor) -> bool:
    """Return True if `x` is on the CPU, except in export and compilation, which trace operators."""
    return x.is_cpu and _cpu_kernels_enabled and not torch.compiler.is_compiling()


def can_fuse(x: Tensor) -> bool:
    """Return True if `x` can be passed to a CPU kernel that supports only float32."""
    return can_use_cpu_kernel(x) and x.dtype == torch.float32


def is_faster_in_parallel(num_products: int) -> bool:
    """Return True if torch's threads beat a CPU kernel, which has one, on such a matrix product."""
    return num_products > MIN_PARALLEL_PRODUCTS and torch.get_num_threads() > 1


def can_use_cuda_kernel(x: Tensor) -> bool:
    """Return True if `x` can be passed to a Triton kernel, after conversion to float32."""
    return CAN_RUN_TRITON and x.is_cuda and x.dtype != torch.float64


def to_numpy_arrays(*tensors: Tensor) -> list[np.ndarray]:
    """Return contiguous arrays. Output tensors must be contiguous, or a copy is written to."""
    return [tensor.detach().contiguous().numpy() for tensor in tensors]
