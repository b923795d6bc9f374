"""The return formula, and means that ignore padding."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from rllib_graphmarl.data.batch import Transitions


def compute_lambda_returns(
    transitions: Transitions,
    next_value: Float[Tensor, "T B U"],
    gamma: float | Tensor,
    lambda_: float | Tensor,
    n_step: int | None = None,
) -> Float[Tensor, "T B U"]:
    """Return TD(lambda) targets. One-step: `reward + gamma * not_terminated * next_value`.

    A return bootstraps fully wherever the next transition is masked out, as after a truncation.

    Args:
        transitions: The rewards and masks.
        next_value: The value after each transition.
        gamma: Discount factor.
        lambda_: 0 gives one-step targets; 1 gives n-step returns.
        n_step: Maximum number of rewards in a target. None: no limit.
    """
    reward, loss_mask, not_terminated = transitions
    discount = gamma * not_terminated
    if n_step == 1 or (not isinstance(lambda_, Tensor) and lambda_ == 0):
        return reward + discount * next_value
    trace_decay = torch.zeros_like(discount)
    trace_decay[:-1] = lambda_ * discount[:-1] * loss_mask[1:]
    targets = reward + (discount - trace_decay) * next_value
    if n_step is not None and n_step < len(targets):
        returns = reward + discount * next_value
        for _ in range(n_step - 1):
            returns = targets + trace_decay * returns.roll(-1, dims=0)
        return returns
    # Each pass doubles the number of steps that a target includes (Hillis and Steele, 1986).
    offset, weights = 1, trace_decay[:-1]
    while offset < len(targets):
        targets[:-offset].add_(weights * targets[offset:])
        offset, weights = 2 * offset, weights[:-offset] * weights[offset:]
    return targets


def compute_masked_mean(values: Tensor, mask: Bool[Tensor, "..."]) -> Float[Tensor, ""]:
    """Return the mean of `values` where `mask` is True, or 0 if it is all False."""
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


def compute_masked_mse(error: Tensor, mask: Bool[Tensor, "..."]) -> Float[Tensor, ""]:
    """Return the masked mean of the squared `error`."""
    return compute_masked_mean(error.square(), mask)


def average_over_agents(values: Tensor, mask: Bool[Tensor, "... N"]) -> Float[Tensor, "... 1"]:
    """Return the mean of `values` over the agents where `mask` is True, or 0 without any."""
    total = torch.where(mask, values, 0).sum(-1, keepdim=True)
    return total / mask.sum(-1, keepdim=True).clamp(min=1)
