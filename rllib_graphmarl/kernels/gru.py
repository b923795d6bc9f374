"""The autograd wrapper of the GRU's CPU kernel."""

from collections.abc import Iterable
from typing import Any, cast

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from rllib_graphmarl.kernels import gru_cpu
from rllib_graphmarl.kernels.dispatch import to_numpy_arrays
from rllib_graphmarl.kernels.linear import MIN_FUSED_ROWS, apply_linear
from rllib_graphmarl.kernels.matmul_cpu import BLOCK_ROWS

MAX_PACKED_WEIGHTS = 2**15
"""For one step of a few rows, torch multiplies by a larger weight faster than it can be packed."""


def run_fused_gru(
    cell: nn.Module,
    x: Float[Tensor, "T R I"],
    initial_state: Float[Tensor, "R W"],
    is_first: Bool[Tensor, "T R"] | None = None,
) -> Float[Tensor, "T R W"]:
    """Unroll a GRU in float32 on the CPU, and return the hidden state after each step.

    Args:
        cell: A module with the parameters of an `nn.GRUCell`, in the same order.
        x: The inputs of R sequences.
        initial_state: The hidden state before the first step.
        is_first: True where the hidden state is zeroed before the step. None: nowhere.
    """
    input_weight, weight, input_bias, bias = cast("Iterable[Tensor]", cell.parameters())
    (num_steps, num_rows, _), width = x.shape, weight.shape[1]
    if is_first is None:
        is_first = torch.zeros(num_steps, num_rows, dtype=torch.bool)
    if (initial_state.shape, is_first.shape) != ((num_rows, width), (num_steps, num_rows)):
        raise RuntimeError(
            f"Expected an initial_state of shape {[num_rows, width]} and an is_first of shape "
            f"{[num_steps, num_rows]}, not {[*initial_state.shape]} and {[*is_first.shape]}."
        )
    x_proj = apply_linear(x, input_weight, input_bias)
    if torch.is_grad_enabled():
        return _FusedGRU.apply(x_proj, initial_state, is_first, weight, bias)
    if num_steps == 1 and num_rows < MIN_FUSED_ROWS and weight.numel() > MAX_PACKED_WEIGHTS:
        state = initial_state.masked_fill(is_first.T, 0)
        weight, bias = weight[:0], nn.functional.linear(state, weight, bias)
    gates = x.new_empty(1, min(num_rows, BLOCK_ROWS), 4, width)
    return _run_gru_kernel(x_proj, initial_state, is_first, weight, bias, gates)


def _run_gru_kernel(x_proj: Tensor, initial: Tensor, *tensors: Tensor) -> Tensor:
    shape, width = x_proj.shape[:2], initial.shape[1]
    output = x_proj.new_empty((*shape, width))
    x, *arrays, bias, gates = to_numpy_arrays(x_proj, initial, *tensors)
    gru_cpu.forward(
        x.reshape(*shape, 3, width), *arrays, bias.reshape(-1, 3 * width), gates, output.numpy()
    )
    return output


class _FusedGRU(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x_proj: Tensor, initial: Tensor, is_first: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        gates = x_proj.new_empty((*is_first.shape, 4, initial.shape[1]))
        output = _run_gru_kernel(x_proj, initial, is_first, weight, bias, gates)
        ctx.save_for_backward(initial, is_first, weight, gates, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        num_steps, num_rows, width = grad_output.shape
        shapes = (num_steps, num_rows, 3, width), (num_rows, width), (3 * width, width), (3, width)
        grad_x_proj, grad_initial, grad_weight, grad_bias = grads = [
            grad_output.new_empty(shape) for shape in shapes
        ]
        gru_cpu.backward(*to_numpy_arrays(*ctx.saved_tensors, grad_output, *grads))
        return grad_x_proj.flatten(2), grad_initial, None, grad_weight, grad_bias.flatten()
