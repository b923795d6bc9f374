"""Numba loops of a LayerNorm, for `mlp_cpu`.

`weight`, `bias` and `grad_weight` are matrices of one row. Sums are taken relative to a row's first
element, so that one pass gives the variance without cancellation.
"""

from math import sqrt
from typing import Any

from numba import float32
from numpy import ndarray

from rllib_graphmarl.kernels.vector_cpu import (
    LANES,
    accumulate,
    broadcast,
    compile_subroutine,
    keep_lanes,
    load,
    select_less,
    store,
    sum_lanes,
)

EPSILON = 1e-5


@compile_subroutine
def compute_statistics(total: Any, squares: Any, fraction: float) -> tuple[float, float]:
    """Return the mean and the reciprocal standard deviation. `fraction` is 1 / the width."""
    mean = sum_lanes(total) * fraction
    variance = sum_lanes(squares) * fraction - mean * mean
    return mean, float32(1) / sqrt(variance + float32(EPSILON))


@compile_subroutine
def forward(x: ndarray, weight: ndarray, bias: ndarray, y: ndarray, minimum: float) -> None:
    """`y[:] = maximum(layer_norm(x), minimum)`"""
    width = x.shape[1]
    assert weight.shape[1] == bias.shape[1] == y.shape[1] == width
    for row in range(len(x)):
        origin = x[row, 0]
        total = squares = broadcast(0)
        for i in range(0, width, LANES):
            deviation = keep_lanes(load(x, (row, i)) - origin, width - i)
            total += deviation
            squares += deviation * deviation
        mean, scale = compute_statistics(total, squares, float32(1 / width))
        for i in range(0, width, LANES):
            normalized = (load(x, (row, i)) - (origin + mean)) * scale
            output = normalized * load(weight, (0, i)) + load(bias, (0, i))
            store(y, (row, i), select_less(output, minimum, minimum, output))


@compile_subroutine
def backward(
    x: ndarray, weight: ndarray, grad_y: ndarray, grad_x: ndarray, grad_weight: ndarray
) -> None:
    """Write `grad_x`, which may be `grad_y`, and add to `grad_weight`."""
    width = x.shape[1]
    assert weight.shape[1] == grad_y.shape[1] == grad_x.shape[1] == grad_weight.shape[1] == width
    fraction = float32(1 / width)
    for row in range(len(x)):
        origin = x[row, 0]
        total = squares = grad_total = products = broadcast(0)
        for i in range(0, width, LANES):
            deviation = keep_lanes(load(x, (row, i)) - origin, width - i)
            grad = load(grad_y, (row, i)) * load(weight, (0, i))
            total += deviation
            squares += deviation * deviation
            grad_total += grad
            products += grad * deviation
        mean, scale = compute_statistics(total, squares, fraction)
        grad_mean = sum_lanes(grad_total) * fraction
        slope = (sum_lanes(products) * fraction - grad_mean * mean) * scale
        for i in range(0, width, LANES):
            normalized = (load(x, (row, i)) - (origin + mean)) * scale
            grad = load(grad_y, (row, i))
            accumulate(grad_weight, (0, i), grad * normalized)
            grad = grad * load(weight, (0, i)) - grad_mean - normalized * slope
            store(grad_x, (row, i), grad * scale)
