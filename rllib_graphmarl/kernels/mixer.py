"""QMIX's mixing network: a fused kernel on the CPU, and torch's operators elsewhere."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from rllib_graphmarl.kernels import mixer_cpu
from rllib_graphmarl.kernels.dispatch import can_fuse
from rllib_graphmarl.kernels.linear import build_gradient_graph


def mix_monotonically(
    values: Float[Tensor, "... N"],
    first_weight: Float[Tensor, "... N*W"],
    first_bias: Float[Tensor, "... W"],
    second_weight: Float[Tensor, "... W"],
    second_bias: Float[Tensor, "... 1"],
) -> Float[Tensor, "... 1"]:
    """Return `elu(values @ |first_weight| + first_bias) @ |second_weight| + second_bias`."""
    inputs = values, first_weight, first_bias, second_weight, second_bias
    if all(map(can_fuse, inputs)):
        (*batch_shape, num_agents), width = values.shape, first_bias.shape[-1]
        sizes = num_agents, num_agents * width, width, width, 1
        if all(x.shape == (*batch_shape, size) for x, size in zip(inputs, sizes, strict=True)):
            return _FusedMixer.apply(*inputs)
    return _mix_in_torch(*inputs)


def _mix_in_torch(
    values: Tensor,
    first_weight: Tensor,
    first_bias: Tensor,
    second_weight: Tensor,
    second_bias: Tensor,
) -> Tensor:
    weight = first_weight.abs().unflatten(-1, (values.shape[-1], first_bias.shape[-1]))
    hidden = nn.functional.elu((values[..., None] * weight).sum(-2) + first_bias)
    return (hidden * second_weight.abs()).sum(-1, keepdim=True) + second_bias


def _to_matrices(*tensors: Tensor) -> list[np.ndarray]:
    return [x.contiguous().numpy().reshape(-1, x.shape[-1]) for x in tensors]


class _FusedMixer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        hidden, output = (x.new_empty(x.shape) for x in inputs[-2:])
        mixer_cpu.forward(*_to_matrices(*inputs, hidden, output))
        ctx.save_for_backward(*inputs, hidden)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, hidden = ctx.saved_tensors
        if torch.is_grad_enabled():
            return tuple(build_gradient_graph(_mix_in_torch, inputs, grad_output))
        values, first_weight, _, second_weight, _ = inputs
        grads = [x.new_empty(x.shape) for x in inputs[:-1]]
        tensors = values, first_weight, second_weight, hidden, grad_output
        mixer_cpu.backward(*_to_matrices(*tensors, *grads))
        return *grads, grad_output
