"""Advantage learning (Baird, 1999), which widens the gaps between an agent's Q-values."""

from typing import Annotated

import torch
from torch import Tensor, nn

from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.losses.mixing import mix_q_values
from rllib_graphmarl.losses.objective import Objective
from rllib_graphmarl.models.actor import select_greedy_actions
from rllib_graphmarl.utils.options import Options
from rllib_graphmarl.utils.schedules import Schedule, limit_values


class AdvantageLearningOptions(Options):
    advantage_learning: Annotated[Schedule, limit_values(lt=1)] = 0.0
    """Subtract this fraction of the action gap, max Q - Q(a), from each target (Baird, 1999).

    The greedy action is unchanged, and the action gaps grow by 1 / (1 - fraction). COMA measures
    the gap from its counterfactual baseline.
    """


def estimate_returns(
    objective: Objective, mixer: nn.Module, q: Tensor, action: Tensor, step: TimeStep[Tensor]
) -> Tensor:
    """Return the mixed value of `action`, plus the part of its gap that the network exaggerates.

    That part has no gradient, so adding it here equals subtracting it from the TD target.

    Args:
        objective: Provides the actor, and `AdvantageLearningOptions`.
        mixer: A result of `build_mixer`.
        q: The `[T, B, N, A]` Q-values at `step`.
        action: The actions that were taken at `step`.
        step: The preprocessed time steps.
    """
    value = mix_q_values(mixer, q, action, step.active, step)
    if not objective.options.advantage_learning:
        return value
    with torch.no_grad():
        greedy = select_greedy_actions(q, step.action_mask, objective.actor.layout)
        gap = mix_q_values(mixer, q, greedy, step.active, step) - value
    return value + objective.get_coefficient("advantage_learning") * gap
