"""Default values that depend on the environment's properties and on the budget."""

from collections.abc import Callable
from inspect import getdoc
from math import ceil
from typing import Any, NamedTuple

import numpy as np

LONG_EPISODE_LENGTH = 250
"""From this length on, and without a time limit, `gamma` and `lambda_` have their maxima."""
MIN_UPDATE_COUNT = 8000
"""The number of gradient steps that a replay algorithm takes in its budget, within limits."""
Q_BUDGET_RANGE = 1_000_000, 2_000_000
"""Over this range, Q-learning moves to replaying each step once, while it is recent."""
PQN_BUDGET_RANGE = 200_000, 1_000_000
"""Over this range, PQN moves to training on each step once."""


class Workload(NamedTuple):
    """What an adaptive default may depend on."""

    episode_length: int
    env_capacity: int
    """The number of parallel environments beyond which more gain little speed."""
    budget_steps: int


class AdaptiveDefault:
    """A class-level default that a config replaces by the result of `compute_value`."""

    def __init__(self, compute_value: Callable[[Workload], Any]) -> None:
        self.compute_value, self.description = compute_value, getdoc(compute_value)


def define_default(compute_value: Callable[[Workload], Any]) -> Any:
    """Decorate a function whose docstring describes its result for the manual."""
    return AdaptiveDefault(compute_value)


def _get_horizon_factor(workload: Workload, time_constant: float, minimum: float) -> float:
    length = min(workload.episode_length, LONG_EPISODE_LENGTH)
    return max(minimum, round(1 - time_constant / length, 4))


def _interpolate_by_budget(
    workload: Workload, small: float, large: float, budget_range: tuple[int, int] = Q_BUDGET_RANGE
) -> float:
    return round(float(np.interp(workload.budget_steps, budget_range, (small, large))), 4)


@define_default
def get_gamma(workload: Workload) -> float:
    """1 - 2.5 / `episode_length`, from 0.9 to 0.99"""
    return _get_horizon_factor(workload, 2.5, 0.9)


@define_default
def get_lambda(workload: Workload) -> float:
    """1 - 25 / `episode_length`, from 0.4 to 0.9"""
    return _get_horizon_factor(workload, 25, 0.4)


@define_default
def get_gae_lambda(workload: Workload) -> float:
    """0.016 * `episode_length`, from 0.4 to 0.9"""
    return round(min(max(0.016 * workload.episode_length, 0.4), 0.9), 4)


@define_default
def get_n_step(workload: Workload) -> int:
    """`episode_length` / 8 up to a budget of 1M steps and / 16 at 2M, from 3 to 6"""
    return min(max(int(workload.episode_length / _interpolate_by_budget(workload, 8, 16)), 3), 6)


@define_default
def get_entropy_coeff(workload: Workload) -> list[list[float]]:
    """1 / `episode_length`, from 0.01 to 0.04, falling to an eighth over the budget"""
    initial = round(min(max(1 / workload.episode_length, 0.01), 0.04), 4)
    return [[0, initial], [0.5, initial * 3 / 8], [1, initial / 8]]


@define_default
def get_num_envs(workload: Workload) -> int:
    """1,600 / agents for a batched environment, from 16 to 64; otherwise 16"""
    return min(max(workload.env_capacity, 16), 64)


def _get_steps_per_update(workload: Workload, maximum: int) -> float:
    return float(min(max(workload.budget_steps // MIN_UPDATE_COUNT, 16), maximum))


@define_default
def get_steps_per_update(workload: Workload) -> float:
    """The budget's steps / 8,000, from 16 to 128"""
    return _get_steps_per_update(workload, 128)


@define_default
def get_tau(workload: Workload) -> float:
    """The budget's steps / 10,240,000, from 0.0125 to 0.1"""
    return round(_get_steps_per_update(workload, 128) / 1280, 4)


@define_default
def get_q_steps_per_update(workload: Workload) -> float:
    """The budget's steps / 8,000, from 16 to 256"""
    return _get_steps_per_update(workload, 256)


@define_default
def get_q_lr(workload: Workload) -> float:
    """0.003 up to a budget of 1M steps, rising to 0.01 at 2M"""
    return _interpolate_by_budget(workload, 3e-3, 1e-2)


@define_default
def get_advantage_learning(workload: Workload) -> float:
    """0.8 up to a budget of 1M steps, rising to 0.95 at 2M"""
    return _interpolate_by_budget(workload, 0.8, 0.95)


@define_default
def get_q_replay_capacity(workload: Workload) -> int:
    """100,000 up to a budget of 1M steps, and at 2M, 400 episodes, from 20,000 to 100,000"""
    large_budget_capacity = min(max(400 * workload.episode_length, 20_000), 100_000)
    return round(_interpolate_by_budget(workload, 100_000, large_budget_capacity))


@define_default
def get_pqn_epochs(workload: Workload) -> int:
    """3 below a budget of 600,000 steps, 2 below 1M, and then 1"""
    return ceil(_interpolate_by_budget(workload, 3, 1, PQN_BUDGET_RANGE))


@define_default
def get_pqn_advantage_learning(workload: Workload) -> float:
    """0.85 up to a budget of 200,000 steps, rising to 0.95 at 1M"""
    return _interpolate_by_budget(workload, 0.85, 0.95, PQN_BUDGET_RANGE)
