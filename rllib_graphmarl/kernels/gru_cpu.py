"""Numba loops that unroll a GRU on the CPU. `gru.run_fused_gru` is their autograd wrapper.

`x_proj` and `h_proj` are the outputs of the linear layers on the input and on the hidden state.
Each block of `BLOCK_ROWS` sequences runs through all steps while its state is in the cache.
"""

from math import inf
from typing import Any

from numpy import ndarray

from rllib_graphmarl.kernels.matmul_cpu import (
    BLOCK_ROWS,
    allocate_block,
    fill_zeros,
    multiply_panels,
    pack_panels,
    pack_transpose,
)
from rllib_graphmarl.kernels.vector_cpu import (
    LANES,
    accumulate,
    broadcast,
    compile_subroutine,
    compile_vector_kernel,
    compute_tanh,
    load,
    store,
)

RESET, UPDATE, NEW, H_NEW = range(4)
"""Indices of torch's three gates, and of the hidden state's term in the new gate."""


@compile_subroutine
def compute_sigmoid(x: Any) -> Any:
    return 0.5 + 0.5 * compute_tanh(0.5 * x)


@compile_subroutine
def copy_state(source: ndarray, start: int, is_first: ndarray, target: ndarray) -> None:
    """Fill `target` with the rows of `source` from `start`, or with zeros where `is_first`."""
    for row in range(len(target)):
        for i in range(0, target.shape[1], LANES):
            x = broadcast(0) if is_first[start + row] else load(source, (start + row, i))
            store(target, (row, i), x)


@compile_vector_kernel
def forward(
    x_proj: ndarray,
    initial: ndarray,
    is_first: ndarray,
    weight: ndarray,
    bias: ndarray,
    gates: ndarray,
    output: ndarray,
) -> None:
    """Write `output` and `gates`, which may have only one step and one block.

    If `weight` has no rows, `bias` is the `h_proj` of a single step and block.
    """
    num_steps, num_rows, _, width = x_proj.shape
    panels, keeps_gates = pack_transpose(weight[:, :]), gates.shape[:2] == x_proj.shape[:2]
    for start in range(0, num_rows, BLOCK_ROWS):
        count = min(BLOCK_ROWS, num_rows - start)
        h = allocate_block(count, width)
        h_proj = allocate_block(count, 3 * width) if len(weight) else bias[:, :]
        for t in range(num_steps):
            copy_state(output[t - 1] if t else initial, start, is_first[t], h)
            multiply_panels(h, panels, bias[:, :], h_proj, -inf)
            out = gates[t, start:] if keeps_gates else gates[0]
            for row in range(count):
                for gate in range(NEW):
                    for i in range(0, width, LANES):
                        x = load(x_proj, (t, start + row, gate, i))
                        total = x + load(h_proj, (row, gate * width + i))
                        store(out, (row, gate, i), compute_sigmoid(total))
            for row in range(count):
                for i in range(0, width, LANES):
                    h_new, reset = load(h_proj, (row, NEW * width + i)), load(out, (row, RESET, i))
                    new = compute_tanh(load(x_proj, (t, start + row, NEW, i)) + reset * h_new)
                    store(out, (row, NEW, i), new)
                    store(out, (row, H_NEW, i), h_new)
                    state = new + load(out, (row, UPDATE, i)) * (load(h, (row, i)) - new)
                    store(output, (t, start + row, i), state)


@compile_vector_kernel
def backward(
    initial: ndarray,
    is_first: ndarray,
    weight: ndarray,
    gates: ndarray,
    output: ndarray,
    grad_output: ndarray,
    grad_x_proj: ndarray,
    grad_initial: ndarray,
    grad_weight: ndarray,
    grad_bias: ndarray,
) -> None:
    """Write the last four arguments. `grad_bias` has a row per gate."""
    num_steps, num_rows, width = output.shape
    panels, weight_total = pack_panels(weight[:, :]), grad_weight[:, :]
    fill_zeros(weight_total)
    fill_zeros(grad_bias[:, :])
    for start in range(0, num_rows, BLOCK_ROWS):
        count = min(BLOCK_ROWS, num_rows - start)
        h, grad_h = allocate_block(count, width), grad_initial[start : start + count, :width]
        grad_h_proj = allocate_block(count, 3 * width)
        h_reset, h_update = grad_h_proj[:, :width], grad_h_proj[:, width : 2 * width]
        fill_zeros(grad_h)
        for t in range(num_steps - 1, -1, -1):
            copy_state(output[t - 1] if t else initial, start, is_first[t], h)
            saved, x_grads = gates[t, start:], grad_x_proj[t, start:]
            for row in range(count):
                for i in range(0, width, LANES):
                    reset, update = load(saved, (row, RESET, i)), load(saved, (row, UPDATE, i))
                    new, h_new = load(saved, (row, NEW, i)), load(saved, (row, H_NEW, i))
                    grad = load(grad_output, (t, start + row, i)) + load(grad_h, (row, i))
                    store(grad_h, (row, i), grad * update)
                    grad_update = grad * update * (1 - update) * (load(h, (row, i)) - new)
                    grad_new = grad * (1 - update) * (1 - new * new)
                    grad_reset = grad_new * reset * h_new * (1 - reset)
                    store(x_grads, (row, RESET, i), grad_reset)
                    store(x_grads, (row, UPDATE, i), grad_update)
                    store(x_grads, (row, NEW, i), grad_new)
                    store(h_reset, (row, i), grad_reset)
                    store(h_update, (row, i), grad_update)
                    store(grad_h_proj, (row, NEW * width + i), grad_new * reset)
                    accumulate(grad_bias, (RESET, i), grad_reset)
                    accumulate(grad_bias, (UPDATE, i), grad_update)
                    accumulate(grad_bias, (NEW, i), grad_new * reset)
            multiply_panels(grad_h_proj.T, pack_panels(h), weight_total, weight_total, -inf)
            multiply_panels(grad_h_proj, panels, grad_h, grad_h, -inf)
            for row in range(count):
                if is_first[t, start + row]:
                    fill_zeros(grad_h[row : row + 1])
