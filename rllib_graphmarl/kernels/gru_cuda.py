"""Triton kernels that unroll a GRU in one launch. Importing this module requires Triton.

Each program runs all time steps of a block of rows. Tensors are contiguous and float32.
"""
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

DOT_ROWS = 16
"""Rows per program with `tl.dot`: its minimum size."""
MAX_SINGLE_ROWS = 256
"""Up to this many rows, each has its own program, so that all multiprocessors are used."""


@triton.jit
def _multiply(x, matrix, pointers, mask, PRECISION: tl.constexpr):
    """Return `x @ matrix`. Three matrices wider than 64 exceed the on-chip memory: reload them."""
    if x.shape[1] > 64:
        matrix = tl.load(pointers, mask, 0.0)
    if x.shape[0] == 1:
        product = tl.sum(tl.trans(x) * matrix, 0)[None, :]
    else:
        product = tl.dot(x, matrix, input_precision=PRECISION)
    return product


@triton.jit(do_not_specialize=["num_steps", "num_rows"])
def gru_forward(
    x_proj, initial, weight, bias, is_first, update_mask, output, saved, num_steps, num_rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns, depth = tl.arange(0, COLUMNS)[None, :], tl.arange(0, COLUMNS)[:, None]
    mask, weight_mask = (rows < num_rows) & (columns < WIDTH), (depth < WIDTH) & (columns < WIDTH)
    reset_pointers = weight + columns * WIDTH + depth
    update_pointers = reset_pointers + WIDTH * WIDTH
    new_pointers = update_pointers + WIDTH * WIDTH
    reset_weight = tl.load(reset_pointers, weight_mask, 0.0)
    update_weight = tl.load(update_pointers, weight_mask, 0.0)
    new_weight = tl.load(new_pointers, weight_mask, 0.0)
    reset_bias = tl.load(bias + columns, columns < WIDTH, 0.0)
    update_bias = tl.load(bias + WIDTH + columns, columns < WIDTH, 0.0)
    new_bias = tl.load(bias + 2 * WIDTH + columns, columns < WIDTH, 0.0)
    state = tl.load(initial + rows * WIDTH + columns, mask, 0.0)
    for step in range(num_steps):
        index = step * num_rows + rows
        inputs = x_proj + index * (3 * WIDTH) + columns
        reset = tl.load(inputs, mask, 0.0) + reset_bias
        update = tl.load(inputs + WIDTH, mask, 0.0) + update_bias
        x_new = tl.load(inputs + 2 * WIDTH, mask, 0.0)
        if is_first is not None:
            state = tl.where(tl.load(is_first + index, rows < num_rows, 0) != 0, 0.0, state)
        reset += _multiply(state, reset_weight, reset_pointers, weight_mask, PRECISION)
        update += _multiply(state, update_weight, update_pointers, weight_mask, PRECISION)
        h_new = _multiply(state, new_weight, new_pointers, weight_mask, PRECISION) + new_bias
        reset, update = tl.sigmoid(reset), tl.sigmoid(update)
        new = 2 * tl.sigmoid(2 * (x_new + reset * h_new)) - 1  # tanh
        result = new + update * (state - new)
        tl.store(output + index * WIDTH + columns, result, mask)
        if saved is not None:
            gates = saved + index * (5 * WIDTH) + columns
            tl.store(gates, state, mask)
            tl.store(gates + WIDTH, reset, mask)
            tl.store(gates + 2 * WIDTH, update, mask)
            tl.store(gates + 3 * WIDTH, new, mask)
            tl.store(gates + 4 * WIDTH, h_new, mask)
        if update_mask is not None:
            result = tl.where(tl.load(update_mask + index, rows < num_rows, 0) != 0, result, state)
        state = result


@triton.jit(do_not_specialize=["num_steps", "num_rows"])
def gru_backward(
    grad_output, saved, weight, is_first, update_mask, grad_x_proj, grad_h_proj, grad_initial,
    num_steps, num_rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns, depth = tl.arange(0, COLUMNS)[None, :], tl.arange(0, COLUMNS)[:, None]
    mask, weight_mask = (rows < num_rows) & (columns < WIDTH), (depth < WIDTH) & (columns < WIDTH)
    reset_pointers = weight + depth * WIDTH + columns
    update_pointers = reset_pointers + WIDTH * WIDTH
    new_pointers = update_pointers + WIDTH * WIDTH
    reset_weight = tl.load(reset_pointers, weight_mask, 0.0)
    update_weight = tl.load(update_pointers, weight_mask, 0.0)
    new_weight = tl.load(new_pointers, weight_mask, 0.0)
    grad_state = tl.zeros((ROWS, COLUMNS), tl.float32)
    for reverse_step in range(num_steps):
        index = (num_steps - 1 - reverse_step) * num_rows + rows
        gates = saved + index * (5 * WIDTH) + columns
        state = tl.load(gates, mask, 0.0)
        reset = tl.load(gates + WIDTH, mask, 0.0)
        update = tl.load(gates + 2 * WIDTH, mask, 0.0)
        new = tl.load(gates + 3 * WIDTH, mask, 0.0)
        h_new = tl.load(gates + 4 * WIDTH, mask, 0.0)
        grad = tl.load(grad_output + index * WIDTH + columns, mask, 0.0)
        if update_mask is not None:
            is_updated = tl.load(update_mask + index, rows < num_rows, 0) != 0
            grad += tl.where(is_updated, grad_state, 0.0)
            grad_state = tl.where(is_updated, 0.0, grad_state) + grad * update
        else:
            grad += grad_state
            grad_state = grad * update
        grad_new = grad * (1 - update) * (1 - new * new)
        grad_update = grad * (state - new) * update * (1 - update)
        grad_h_new = grad_new * reset
        grad_reset = grad_h_new * h_new * (1 - reset)
        offsets = index * (3 * WIDTH) + columns
        tl.store(grad_x_proj + offsets, grad_reset, mask)
        tl.store(grad_x_proj + offsets + WIDTH, grad_update, mask)
        tl.store(grad_x_proj + offsets + 2 * WIDTH, grad_new, mask)
        tl.store(grad_h_proj + offsets, grad_reset, mask)
        tl.store(grad_h_proj + offsets + WIDTH, grad_update, mask)
        tl.store(grad_h_proj + offsets + 2 * WIDTH, grad_h_new, mask)
        grad_state += _multiply(grad_reset, reset_weight, reset_pointers, weight_mask, PRECISION)
        grad_state += _multiply(grad_update, update_weight, update_pointers, weight_mask, PRECISION)
        grad_state += _multiply(grad_h_new, new_weight, new_pointers, weight_mask, PRECISION)
        if is_first is not None:
            is_reset = tl.load(is_first + index, rows < num_rows, 0) != 0
            grad_state = tl.where(is_reset, 0.0, grad_state)
    tl.store(grad_initial + rows * WIDTH + columns, grad_state, mask)


def launch(kernel: Any, *tensors: Tensor | None, shape: torch.Size) -> None:
    """Run a kernel of this module on its `tensors`. `shape` is the output's: `[T, R, W]`."""
    num_steps, num_rows, width = shape
    columns = max(16, triton.next_power_of_2(width))
    use_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    # Without tensor cores, `tl.dot` spills registers above 64 columns.
    rows = DOT_ROWS if num_rows > MAX_SINGLE_ROWS and (use_tf32 or columns <= 64) else 1
    kernel[(triton.cdiv(num_rows, rows),)](
        *tensors,
        num_steps,
        num_rows,
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
        PRECISION="tf32" if use_tf32 else "ieee",
        num_warps=8 if columns >= 64 else 4,
        num_stages=1,
    )
