"""The regularizers of graph Q-learning."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from rllib_graphmarl.kernels.attention import gather_neighbors, sum_relative_entropy
from rllib_graphmarl.kernels.dispatch import can_use_cpu_kernel
from rllib_graphmarl.models.communication.base import Attention


def compute_attention_kl(
    attention: Attention,
    next_weight: Float[Tensor, "T B N views K heads"],
    agent_mask: Bool[Tensor, "T B N"],
) -> Float[Tensor, ""]:
    """Return KL(attention || next attention), averaged over agents and heads.

    Args:
        attention: The attention at the current step. Steps after the first T are ignored.
        next_weight: The weights of the same neighbors one step later.
        agent_mask: An agent counts if this is True for it and for every agent that it attends to.
    """
    neighbors, weight = (x[: len(next_weight)] for x in attention)
    view_mask = agent_mask[..., None].expand(neighbors.shape[:-1])
    if not (can_use_cpu_kernel(agent_mask) and agent_mask.all()):
        view_mask = view_mask & (gather_neighbors(view_mask, neighbors) | (neighbors < 0)).all(-1)
        weight = weight * view_mask[..., None, None]
    count = view_mask.sum().clamp(min=1) * weight.shape[-1]
    return sum_relative_entropy(weight, next_weight) / count


def compute_attention_entropy(attention: Attention, alive_mask: Bool[Tensor, "T B N"]) -> Tensor:
    """Return the mean entropy over live agents. An absent one has only a self-loop, and adds 0."""
    num_views, _, num_heads = attention.weight.shape[-3:]
    count = alive_mask.sum().clamp(min=1) * (num_views * num_heads)
    return -sum_relative_entropy(attention.weight.detach()) / count


def compute_l2_penalty(module: torch.nn.Module) -> Float[Tensor, ""]:
    """Return half the squared norm of the parameters of `module`."""
    return torch.nn.utils.parameters_to_vector(module.parameters()).square().sum() / 2
