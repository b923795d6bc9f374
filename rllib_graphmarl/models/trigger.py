"""Event-triggered control: an agent repeats its last action until a trigger condition is met."""

from typing import Literal

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from rllib_graphmarl.data.time_step import PADDING_INDEX, TimeStep
from rllib_graphmarl.models.actor import gather_action_values
from rllib_graphmarl.utils.options import Fraction, Options


class TriggerOptions(Options):
    trigger: Literal["drop", "printed"] | None = None
    """When to select a new action. `drop`: its Q-value fell. `printed`: the paper's formula."""
    trigger_sigma: Fraction = 0.05
    """The trigger's threshold (sigma), as a fraction of the action's Q-value."""


def compute_decision_mask(
    step: TimeStep[Tensor], q: Tensor, last_q: Tensor, last_obs: Tensor, options: TriggerOptions
) -> Bool[Tensor, "... N"]:
    """Return True where an agent selects a new action, and False where it repeats `step.action`.

    Args:
        step: The current step.
        q: The Q-values at `step`.
        last_q: The Q-values one step earlier.
        last_obs: The observation one step earlier.
        options: The trigger and its threshold.
    """
    last_value, value = (gather_action_values(values, step.action) for values in (last_q, q))
    mask = is_triggered(last_value, value, compute_reward_gap(step), options)
    if options.trigger == "drop":
        # An action that leaves the observation unchanged would otherwise repeat indefinitely.
        mask |= (last_obs == step.obs[..., : last_obs.shape[-1]]).all(-1)
    return mask | step.is_first | gather_action_values(~step.action_mask, step.action).bool()


def is_triggered(last_value: Tensor, value: Tensor, gap: Tensor, options: TriggerOptions) -> Tensor:
    """Evaluate the trigger condition for each agent.

    Args:
        last_value: The repeated action's Q-value one step earlier.
        value: Its current Q-value.
        gap: The result of `compute_reward_gap`; sqrt(delta) in the paper.
        options: The trigger and its threshold.
    """
    if options.trigger == "printed":
        return value - last_value > options.trigger_sigma * (value - gap)
    return last_value - value > options.trigger_sigma * (value.abs() - gap)


def compute_reward_gap(step: TimeStep[Tensor]) -> Float[Tensor, "... N"]:
    """Return the distance of each agent's reward from its neighbors' mean; 0 without neighbors."""
    neighbor_mask, index = step.neighbors != PADDING_INDEX, step.neighbors.clamp(min=0).long()
    neighbor_rewards = step.reward.gather(-1, index.flatten(-2)).view_as(index)
    gaps = torch.where(neighbor_mask, neighbor_rewards - step.reward[..., None], 0)
    return gaps.sum(-1).abs() / neighbor_mask.sum(-1).clamp(min=1)
