"""Predicts a run's duration from its step costs, and selects its env runners and torch threads."""

from dataclasses import dataclass
from math import ceil, inf
from typing import NamedTuple

from rllib_graphmarl.algorithms.algorithm_config import TeamConfig
from rllib_graphmarl.experiment.settings import Settings
from rllib_graphmarl.experiment.step_costs import StepCosts

STARTUP_S = 15.0
"""The time to start Ray and its actors, which import torch and RLlib."""
CALL_S, BYTE_S = 1e-3, 2e-9
"""The cost of a remote sample, for the driver and again for the runner: per call and per byte."""
MIN_SPEEDUP = 1.2
TOLERANCE = 1.05
"""A plan with fewer cores is selected if it takes at most this factor longer than the fastest."""
MIN_FRAGMENT_LENGTH = 16
"""On-policy returns bootstrap at the end of a fragment, so a shorter one would bias them."""
MIN_DOUBLING_SPEEDUP = 1.02
"""The gain for which the runners get twice as many environments, and so take more memory."""


class Plan(NamedTuple):
    num_runners: int = 0
    num_threads: int = 1
    env_factor: int = 1
    """The number of parallel environments of all runners, relative to that of one process."""


@dataclass
class Planner:
    """Divides a run's parallel environments and its steps per sample among the runners.

    Args:
        config: The run's config, without remote runners.
        settings: The options that the user set, which a plan does not change.
        costs: The run's measured costs.
        num_cores: The cores that the driver and the runners share. Infinite on a cluster.
    """

    config: TeamConfig
    settings: Settings
    costs: StepCosts
    num_cores: float

    def select_plan(self, max_runners: int) -> Plan:
        """Return the fastest plan, or `Plan()` if none reaches `MIN_SPEEDUP`."""
        plans = [
            Plan(num_runners, num_threads)
            for num_runners in range(max_runners + 1)
            for num_threads in self.costs.learning_s
            if num_threads == 1 or num_runners + num_threads <= self.num_cores
            if self._has_same_fragment_length(num_runners)
        ]
        durations = {plan: self.predict_duration(plan) for plan in plans}
        limit_s = min(TOLERANCE * min(durations.values()), durations[Plan()] / MIN_SPEEDUP)
        plan = min((plan for plan in plans if durations[plan] <= limit_s), key=sum, default=Plan())
        return self._double_envs(plan)

    def predict_duration(self, plan: Plan) -> float:
        """Return the seconds in which `plan` does what one core does within the budget."""
        config = self.config
        step_count = (config.budget_seconds or inf) / self._predict_step_time(Plan())
        step_count = min(step_count, config.budget_steps or inf)
        return step_count * self._predict_step_time(plan) + STARTUP_S * bool(plan.num_runners)

    def get_options(self, plan: Plan) -> Settings:
        """Return the options that apply `plan`."""
        options = {"num_env_runners": plan.num_runners}
        if plan.num_threads > 1:
            options["num_cpus_for_main_process"] = plan.num_threads
        if plan.num_runners:
            num_envs, fragment_length = self._get_sample_shape(plan)
            options["num_envs_per_env_runner"] = num_envs
            if self.config.off_policy:  # The on-policy default already divides the batch.
                options["rollout_fragment_length"] = fragment_length
        return options

    def _double_envs(self, plan: Plan) -> Plan:
        """Return `plan` with twice the environments, if fewer calls of the actor make it faster."""
        if plan.num_runners < 2 or self.config.rollout_fragment_length != "auto":
            return plan
        doubled = plan._replace(env_factor=2)
        speedup = self._predict_step_time(plan) / self._predict_step_time(doubled)
        is_long = self._get_sample_shape(doubled)[1] >= MIN_FRAGMENT_LENGTH
        return doubled if is_long and speedup > MIN_DOUBLING_SPEEDUP else plan

    def _get_sample_shape(self, plan: Plan) -> tuple[int, int]:
        """Return each runner's `num_envs_per_env_runner` and `rollout_fragment_length`."""
        config, num_envs = self.config, self.config.num_envs_per_env_runner
        if "num_envs_per_env_runner" not in self.settings:
            total_envs = num_envs * plan.env_factor
            num_envs = max(1, config.num_learners, round(total_envs / plan.num_runners))
        if config.rollout_fragment_length != "auto":
            return num_envs, config.rollout_fragment_length
        return num_envs, ceil(config.get_steps_per_sample() / (plan.num_runners * num_envs))

    def _has_same_fragment_length(self, num_runners: int) -> bool:
        if self.config.off_policy or not num_runners:
            return True
        min_length = min(MIN_FRAGMENT_LENGTH, self._get_sample_shape(Plan(1))[1])
        return self._get_sample_shape(Plan(num_runners))[1] >= min_length

    def _predict_step_time(self, plan: Plan) -> float:
        costs, learning_s = self.costs, self.costs.learning_s[plan.num_threads]
        if not plan.num_runners:
            return costs.get_sampling_time(self.config.num_envs_per_env_runner) + learning_s
        num_envs, fragment_length = self._get_sample_shape(plan)
        transfer_s = CALL_S / (num_envs * fragment_length) + BYTE_S * costs.step_bytes
        runner_s, driver_s = costs.get_sampling_time(num_envs) + transfer_s, learning_s + transfer_s
        stage_times = runner_s / plan.num_runners, driver_s
        step_s = max(stage_times) if costs.supports_overlap else sum(stage_times)
        return max(step_s, (runner_s + driver_s * plan.num_threads) / self.num_cores)
