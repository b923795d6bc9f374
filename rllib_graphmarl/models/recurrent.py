"""The GRU over a sequence: fused kernels on the CPU and CUDA, and otherwise a loop in torch."""

from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from rllib_graphmarl.kernels import operators_cuda
from rllib_graphmarl.kernels.dispatch import can_fuse, can_use_cuda_kernel
from rllib_graphmarl.kernels.gru import run_fused_gru

MAX_LOOP_STEPS = 16
"""Up to this length, a loop in torch is faster than the two passes of `_unroll_updating_steps`."""


class GRU(nn.Module):
    """A GRU whose hidden state is reset at each agent's first step."""

    def __init__(self, input_size: int, width: int) -> None:
        super().__init__()
        # Only the parameters: `torch.compile` cannot trace a module that contains an `nn.GRU`.
        self.cell = nn.ParameterDict(list(nn.GRU(input_size, width).named_parameters()))

    def forward(self, x: Tensor, state: Tensor, is_first: Tensor) -> Float[Tensor, "T B N M"]:
        """Return the hidden state after each step.

        Args:
            x: `[T, B, N, input_size]` inputs.
            state: `[B, N, M]` hidden state before the first step.
            is_first: `[T, B, N, 1]`, True where the hidden state is zeroed before the step.
        """
        output = unroll_gru(self.cell, x.flatten(1, 2), state.flatten(0, 1), is_first.flatten(1))
        return output.view(*x.shape[:-1], -1)


def unroll_gru(
    cell: Any,
    x: Float[Tensor, "T R I"],
    state: Float[Tensor, "R W"],
    is_first: Bool[Tensor, "T R"] | None = None,
    update_mask: Bool[Tensor, "T R"] | None = None,
) -> Float[Tensor, "T R W"]:
    """Return a GRU's output at each step.

    Args:
        cell: A module with the parameters of an `nn.GRUCell`, in the same order.
        x: The inputs of R sequences.
        state: The hidden state before the first step.
        is_first: True where the hidden state is zeroed before the step. None: nowhere.
        update_mask: True where the output replaces the hidden state. None: everywhere.
    """
    if can_fuse(x):
        if update_mask is None or update_mask.all():
            return run_fused_gru(cell, x, state, is_first)
        if is_first is None and len(x) > MAX_LOOP_STEPS:
            return _unroll_updating_steps(cell, x, state, update_mask)
    input_weight, hidden_weight, input_bias, hidden_bias = cell.parameters()
    x_proj = nn.functional.linear(x, input_weight, input_bias)
    if can_use_cuda_kernel(x) and state.shape[1] <= operators_cuda.MAX_GRU_WIDTH:
        inputs = x_proj.float(), state.float(), hidden_weight, hidden_bias, is_first, update_mask
        return operators_cuda.unroll_gru(*inputs, torch.is_grad_enabled())[0]
    outputs = []
    for step, step_proj in enumerate(x_proj.unbind()):
        if is_first is not None:
            state = state.masked_fill(is_first[step, :, None], 0)
        x_reset, x_update, x_new = step_proj.chunk(3, -1)
        h_proj = nn.functional.linear(state, hidden_weight, hidden_bias)
        h_reset, h_update, h_new = h_proj.chunk(3, -1)
        new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
        output = new + (x_update + h_update).sigmoid() * (state - new)
        outputs.append(output)
        state = output if update_mask is None else output.where(update_mask[step, :, None], state)
    return torch.stack(outputs)


def _unroll_updating_steps(cell: Any, x: Tensor, state: Tensor, mask: Tensor) -> Tensor:
    """Run the CPU kernel over the steps in `mask`, then once for all steps in parallel."""
    num_rows = len(state)
    rows, order = torch.arange(num_rows), (~mask).argsort(dim=0, stable=True)
    updating_x = x.flatten(0, 1).index_select(0, (order * num_rows + rows).flatten()).view(x.shape)
    states = torch.cat([state, run_fused_gru(cell, updating_x, state).flatten(0, 1)])
    update_count = mask.cumsum(0) - mask.long()
    previous = states.index_select(0, (update_count * num_rows + rows).flatten())
    return run_fused_gru(cell, x.flatten(0, 1)[None], previous).view(*mask.shape, -1)
