"""TD targets of the replay-based objectives."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from rllib_graphmarl.data.batch import Batch
from rllib_graphmarl.losses.objective import Objective, ObjectiveOptions
from rllib_graphmarl.losses.returns import compute_lambda_returns
from rllib_graphmarl.losses.target_network import TargetOptions
from rllib_graphmarl.utils.schedules import FractionSchedule


class TDTargetOptions(ObjectiveOptions, TargetOptions):
    n_step: Annotated[int, Field(ge=1, le=1000)] = 1
    """Number of rewards in a TD target before it bootstraps."""
    lambda_: FractionSchedule = 0.0
    """Above 0, targets are lambda returns over each replayed sequence, in place of `n_step`."""


def compute_td_targets(objective: Objective, batch: Batch[Tensor], next_value: Tensor) -> Tensor:
    """Return the n-step or TD(lambda) targets of the transitions that start at `batch.now`.

    Args:
        objective: Provides the transitions, and `TDTargetOptions`.
        batch: The replayed batch.
        next_value: The target network's values at `batch.bootstrap_steps`.
    """
    options, transitions = objective.options, objective.get_transitions(batch)
    if options.lambda_:
        return objective.compute_returns(transitions, next_value)[batch.loss_slice]
    gamma, n_step = objective.get_coefficient("gamma"), options.n_step
    return compute_lambda_returns(transitions, next_value, gamma, 1, n_step)[batch.loss_slice]
