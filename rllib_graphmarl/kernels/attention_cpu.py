"""Numba loops for `attention` on the CPU, in float32.

A node is one view of one agent, and each array has one flat row per graph. The attention loops
process one graph at a time, so that their passes over its edges stay in the CPU cache. They are
compiled once per shape and cached on disk: each head then takes a few vector instructions per edge.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numba import uint64
from numpy import float32, int32, ndarray

from rllib_graphmarl.kernels.jit import compile_kernel
from rllib_graphmarl.kernels.simd import add_scaled, compute_dot

MIN_WEIGHT = 1e-12
"""The lower bound of a weight inside a logarithm."""
LOG_2, MANTISSA_BITS = float32(np.log(2)), 23
compile_fast = compile_kernel(nogil=True, fastmath=True, error_model="numpy")
type Arrays = tuple[ndarray, ...]


class AttentionKernels(NamedTuple):
    forward: Callable[..., None]
    backward: Callable[..., None]


@compile_fast
def compute_exp(x: float32) -> float32:
    """Return exp(`x`) for `x` <= 0, and at least exp(-60), so that no product is subnormal."""
    x = x if x > float32(-60) else float32(-60)
    exponent = np.rint(x / LOG_2)
    remainder, series = x - exponent * LOG_2, float32(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * remainder + float32(coefficient)
    return series * int32((int32(exponent) + 127) << MANTISSA_BITS).view(float32)


@compile_fast
def compute_log(x: float32) -> float32:
    """Return log(`x`) for a normal `x` > 0. Unlike a call to libm, it can be vectorized."""
    bits = float32(x).view(int32)
    exponent = int32(bits - 0x3F3504F3) >> MANTISSA_BITS  # The constant is sqrt(1/2).
    mantissa = int32(bits - (exponent << MANTISSA_BITS)).view(float32)
    ratio, series = (mantissa - float32(1)) / (mantissa + float32(1)), float32(2 / 7)
    for coefficient in (2 / 5, 2 / 3, 2.0):
        series = series * (ratio * ratio) + float32(coefficient)
    return float32(int32(exponent)) * LOG_2 + ratio * series


@compile_fast
def sum_relative_entropy(
    weights: ndarray, reference: ndarray | None, grad: ndarray | None
) -> float32:
    """Return `attention.sum_relative_entropy`, and write its derivative to `grad`."""
    total, minimum = float32(0), float32(MIN_WEIGHT)
    for i in range(len(weights)):
        ratio = weights[i] if weights[i] > minimum else minimum
        if reference is not None:
            ratio /= reference[i] if reference[i] > minimum else minimum
        log_ratio = compute_log(ratio)
        total += weights[i] * log_ratio
        if grad is not None:
            grad[i] = log_ratio + float32(weights[i] >= minimum)
    return total


@compile_fast
def list_edges(neighbors: ndarray, num_views: int, num_slots: int) -> Arrays:
    """Return the index in one graph's `neighbors`, target node and source node of each edge."""
    slots, count = np.empty(len(neighbors), np.uint32), 0
    for slot in range(len(neighbors)):
        slots[uint64(count)] = slot
        count += neighbors[slot] >= 0  # Branch-free: the next entry overwrites padding.
    targets, sources = np.empty(count, np.uint32), np.empty(count, np.uint32)
    for edge in range(count):
        # Floating-point division by a loop invariant is faster than integer division.
        targets[edge] = target = int32((slots[edge] + 0.5) / num_slots)
        agent = int32((target + 0.5) / num_views)
        sources[edge] = target + (neighbors[slots[edge]] - agent) * num_views
    return slots[:count], targets, sources


@cache
def compile_attention_kernels(
    heads: int, key_size: int, value_size: int, width: int
) -> AttentionKernels:
    """Return the kernels specialized for a shape.

    A head has `width` entries in `queries` and in `memory`, which may be the same array. They begin
    with its query in `queries`, and end with its key and value in `memory`. If `width` equals
    `value_size`, the key is also the value.
    """
    value_offset = width - value_size
    key_offset = max(value_offset - key_size, 0)
    scale = float32(max(key_size, 1) ** -0.5)

    def compile_for_shape(function: Callable[..., None]) -> Callable[..., None]:
        # Cached machine code is linked by name, so each shape needs its own.
        function.__qualname__ += f"_{heads}_{key_size}_{value_size}_{width}"
        return compile_fast(function)

    @compile_for_shape
    def forward(neighbors: ndarray, num_views: int, num_slots: int, arrays: Arrays) -> None:
        """`arrays` are the queries and the memory, then the weights and output to write."""
        for graph in range(len(neighbors)):
            queries, memory = arrays[0][graph], arrays[1][graph]
            weights, output = arrays[2][graph], arrays[3][graph]
            slots, targets, sources = list_edges(neighbors[graph], num_views, num_slots)
            scores = np.empty(len(slots) * heads, float32)
            max_score = np.full(len(queries) // width, -1e30, float32)
            for edge in range(len(slots)):
                for head in range(heads):
                    target, source = targets[edge] * heads + head, sources[edge] * heads + head
                    key = source * width + key_offset
                    score = compute_dot(queries, target * width, memory, key, key_size) * scale
                    scores[edge * heads + head] = score
                    max_score[target] = max(max_score[target], score)
            for edge in range(len(slots)):
                add_scaled(scores, edge * heads, -1, max_score, targets[edge] * heads, heads)
            for i in range(len(scores)):
                scores[i] = compute_exp(scores[i])
            total = np.zeros_like(max_score)
            for edge in range(len(slots)):
                add_scaled(total, targets[edge] * heads, 1, scores, edge * heads, heads)
            weights[:], output[:] = 0, 0
            for edge in range(len(slots)):
                for head in range(heads):
                    target, source = targets[edge] * heads + head, sources[edge] * heads + head
                    weight = scores[edge * heads + head] / total[target]
                    weights[slots[edge] * heads + head] = weight
                    value = source * width + value_offset
                    add_scaled(output, target * value_size, weight, memory, value, value_size)

    @compile_for_shape
    def backward(neighbors: ndarray, num_views: int, num_slots: int, arrays: Arrays) -> None:
        """`arrays` are the queries, memory and weights, then the gradients of all of `forward`'s.

        The gradients of the queries and the memory are written. Empty weight gradients mean zeros.
        """
        for graph in range(len(neighbors)):
            queries, memory, weights = arrays[0][graph], arrays[1][graph], arrays[2][graph]
            grad_queries, grad_memory = arrays[3][graph], arrays[4][graph]
            grad_weights, grad_output = arrays[5][graph], arrays[6][graph]
            slots, targets, sources = list_edges(neighbors[graph], num_views, num_slots)
            grads = np.empty(len(slots) * heads, float32)
            mean_grad = np.zeros(len(queries) // width, float32)
            grad_queries[:] = 0
            if width == value_size:
                grad_memory[:] = 0
            for edge in range(len(slots)):
                for head in range(heads):
                    target, source = targets[edge] * heads + head, sources[edge] * heads + head
                    slot = slots[edge] * heads + head
                    start, value = target * value_size, source * width + value_offset
                    add_scaled(grad_memory, value, weights[slot], grad_output, start, value_size)
                    grad = compute_dot(grad_output, start, memory, value, value_size)
                    if len(grad_weights):
                        grad += grad_weights[slot]
                    grads[edge * heads + head] = grad
                    mean_grad[target] += weights[slot] * grad
            for edge in range(len(slots)):
                for head in range(heads):
                    target, source = targets[edge] * heads + head, sources[edge] * heads + head
                    grad = grads[edge * heads + head] - mean_grad[target]
                    grad *= weights[slots[edge] * heads + head] * scale
                    query, key = target * width, source * width + key_offset
                    add_scaled(grad_queries, query, grad, memory, key, key_size)
                    add_scaled(grad_memory, key, grad, queries, query, key_size)

    return AttentionKernels(forward, backward)
