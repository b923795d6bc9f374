"""Triton kernels for attention over padded neighbor lists. Importing this module requires Triton.

A node is one view of one agent. Each program computes one head of one node, over blocks of slots.
There are no atomic operations, so results repeat exactly. Tensors are contiguous and float32.
"""
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

ELEMENTS_PER_WARP = 1024
"""The size of a tile of keys or values: 32 registers per thread."""


@triton.jit
def _load_rows(
    pointer, rows, row_mask, STRIDE: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr
):
    """Return the first `SIZE` entries of `rows`, and zeros elsewhere."""
    columns = tl.arange(0, COLUMNS)[None, :]
    return tl.load(
        pointer + rows[:, None] * STRIDE + columns, row_mask[:, None] & (columns < SIZE), 0.0
    )


@triton.jit
def _load_sources(
    neighbors, row, slots, num_agents,
    VIEWS: tl.constexpr, SLOTS: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """Return the rows that `row` attends to in `slots`, and False for padding."""
    node = row // HEADS
    neighbor = tl.load(neighbors + node * SLOTS + slots, slots < SLOTS, -1).to(tl.int64)
    agent = (node // VIEWS) % num_agents
    return row + (neighbor - agent) * (VIEWS * HEADS), neighbor >= 0


@triton.jit(do_not_specialize=["num_agents"])
def attention_forward(
    packed, neighbors, output, weights, num_agents,
    VIEWS: tl.constexpr, SLOTS: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr,
    VALUE: tl.constexpr, SCALE: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Write `output` and `weights`. The first pass computes the softmax's denominator."""
    WIDTH: tl.constexpr = 2 * KEY + VALUE
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    query = tl.load(packed + row * WIDTH + columns, columns < KEY, 0.0)[None, :] * SCALE
    max_scores, totals = tl.full((BLOCK,), -1e30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, SLOTS, BLOCK):
        slots = start + tl.arange(0, BLOCK)
        sources, mask = _load_sources(neighbors, row, slots, num_agents, VIEWS, SLOTS, HEADS)
        scores = tl.sum(query * _load_rows(packed + KEY, sources, mask, WIDTH, KEY, COLUMNS), 1)
        scores = tl.where(mask, scores, -1e30)
        new_max = tl.maximum(max_scores, scores)
        totals = totals * tl.exp(max_scores - new_max) + tl.where(
            mask, tl.exp(scores - new_max), 0.0
        )
        max_scores = new_max
    max_score = tl.max(max_scores, 0)
    total = tl.maximum(tl.sum(totals * tl.exp(max_scores - max_score), 0), 1.0)
    result = tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, SLOTS, BLOCK):
        slots = start + tl.arange(0, BLOCK)
        sources, mask = _load_sources(neighbors, row, slots, num_agents, VIEWS, SLOTS, HEADS)
        scores = tl.sum(query * _load_rows(packed + KEY, sources, mask, WIDTH, KEY, COLUMNS), 1)
        weight = tl.exp(tl.minimum(scores - max_score, 0.0)) / total
        weight = tl.where(mask, weight, 0.0)
        tl.store(
            weights + (row // HEADS * SLOTS + slots) * HEADS + row % HEADS, weight, slots < SLOTS
        )
        values = _load_rows(packed + 2 * KEY, sources, mask, WIDTH, VALUE, COLUMNS)
        result += tl.sum(weight[:, None] * values, 0)
    tl.store(output + row * VALUE + columns, result, columns < VALUE)


@triton.jit(do_not_specialize=["num_agents"])
def compute_target_gradients(
    packed, neighbors, weights, grad_output, grad_weights, grad_scores, grad_packed, num_agents,
    VIEWS: tl.constexpr, SLOTS: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr,
    VALUE: tl.constexpr, SCALE: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Write `grad_scores`, and the queries' part of `grad_packed`."""
    WIDTH: tl.constexpr = 2 * KEY + VALUE
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    grad_result = tl.load(grad_output + row * VALUE + columns, columns < VALUE, 0.0)[None, :]
    weighted_grads = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, SLOTS, BLOCK):
        slots = start + tl.arange(0, BLOCK)
        sources, mask = _load_sources(neighbors, row, slots, num_agents, VIEWS, SLOTS, HEADS)
        index = (row // HEADS * SLOTS + slots) * HEADS + row % HEADS
        values = _load_rows(packed + 2 * KEY, sources, mask, WIDTH, VALUE, COLUMNS)
        grad = tl.sum(grad_result * values, 1) + tl.load(grad_weights + index, mask, 0.0)
        weighted_grads += tl.load(weights + index, mask, 0.0) * grad
    mean_grad, grad_query = tl.sum(weighted_grads, 0), tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, SLOTS, BLOCK):
        slots = start + tl.arange(0, BLOCK)
        sources, mask = _load_sources(neighbors, row, slots, num_agents, VIEWS, SLOTS, HEADS)
        index = (row // HEADS * SLOTS + slots) * HEADS + row % HEADS
        values = _load_rows(packed + 2 * KEY, sources, mask, WIDTH, VALUE, COLUMNS)
        grad = tl.sum(grad_result * values, 1) + tl.load(grad_weights + index, mask, 0.0)
        grad_score = tl.load(weights + index, mask, 0.0) * (grad - mean_grad) * SCALE
        tl.store(grad_scores + index, grad_score, mask)
        keys = _load_rows(packed + KEY, sources, mask, WIDTH, KEY, COLUMNS)
        grad_query += tl.sum(grad_score[:, None] * keys, 0)
    tl.store(grad_packed + row * WIDTH + columns, grad_query, columns < KEY)


@triton.jit(do_not_specialize=["num_agents"])
def compute_source_gradients(
    packed, order, offsets, weights, grad_output, grad_scores, grad_packed, num_agents,
    VIEWS: tl.constexpr, SLOTS: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr,
    VALUE: tl.constexpr, SCALE: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Write the keys' and values' parts of `grad_packed`; see `operators_cuda.sort_slots`."""
    WIDTH: tl.constexpr = 2 * KEY + VALUE
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    head, view, agent_index = row % HEADS, row // HEADS % VIEWS, row // (HEADS * VIEWS)
    graph = agent_index // num_agents
    first_node = graph * num_agents * VIEWS
    begin, end = tl.load(offsets + agent_index + graph), tl.load(offsets + agent_index + graph + 1)
    grad_key, grad_value = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for start in range(begin, end, BLOCK):
        ranks = start + tl.arange(0, BLOCK)
        slots = tl.load(order + first_node * SLOTS + ranks, ranks < end, 0).to(tl.int32)
        mask = (ranks < end) & (slots // SLOTS % VIEWS == view)
        index = (first_node * SLOTS + slots) * HEADS + head
        targets = (first_node + slots // SLOTS) * HEADS + head
        grad_results = _load_rows(grad_output, targets, mask, VALUE, VALUE, COLUMNS)
        grad_value += tl.sum(tl.load(weights + index, mask, 0.0)[:, None] * grad_results, 0)
        if KEY > 0:
            queries = _load_rows(packed, targets, mask, WIDTH, KEY, COLUMNS)
            grad_key += tl.sum(tl.load(grad_scores + index, mask, 0.0)[:, None] * queries, 0)
    tl.store(grad_packed + row * WIDTH + KEY + columns, grad_key, columns < KEY)
    tl.store(grad_packed + row * WIDTH + 2 * KEY + columns, grad_value, columns < VALUE)


def launch(kernel: Any, packed: Tensor, *tensors: Tensor, num_slots: int, key_size: int) -> None:
    """Run one of this module's kernels on `[..., N, G, H, width]` `packed` and other `tensors`."""
    num_agents, num_views, num_heads, width = packed.shape[-4:]
    value_size = width - 2 * key_size
    columns = max(16, triton.next_power_of_2(max(key_size, value_size)))
    block = min(max(ELEMENTS_PER_WARP // columns, 8), max(triton.next_power_of_2(num_slots), 8))
    kernel[(packed.numel() // width,)](
        packed,
        *tensors,
        num_agents,
        VIEWS=num_views,
        SLOTS=num_slots,
        HEADS=num_heads,
        KEY=key_size,
        VALUE=value_size,
        SCALE=max(key_size, 1) ** -0.5,
        BLOCK=block,
        COLUMNS=columns,
        num_warps=min(triton.cdiv(block * columns, ELEMENTS_PER_WARP), 8),
        num_stages=1,
    )
