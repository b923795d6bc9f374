"""Schedules sampling on the local env runner, or on remote ones that overlap with learning."""

import time
from collections.abc import Collection
from math import ceil, inf
from typing import Any, NamedTuple

import ray

from rllib_graphmarl.data.rollout import Rollout
from rllib_graphmarl.env_runners.env_runner import TeamEnvRunner
from rllib_graphmarl.env_runners.env_runner_group import (
    MAX_FAILED_ATTEMPTS,
    EnvRunnerError,
    TeamEnvRunnerGroup,
)
from rllib_graphmarl.losses.policy_lag import compute_behavior_log_prob
from rllib_graphmarl.utils.schedules import get_schedule_value
from rllib_graphmarl.utils.state_dicts import StateDict, unpack_state
from rllib_graphmarl.utils.watchdog import WATCHDOG

PENDING_SAMPLE_TIMEOUT_S = 5.0
type SampleCall = tuple[ray.ObjectRef, int]
"""A submitted `run_sample`, and its number of steps."""


class Sample(NamedTuple):
    rollout: Rollout
    callback_metrics: dict[str, Any]


class Sampler:
    """Samples in this process. A sample that ends early is completed by the next call.

    Args:
        group: The env runners.
        steps_per_sample: Environment steps per runner and training step.
    """

    def __init__(self, group: TeamEnvRunnerGroup, steps_per_sample: int) -> None:
        self.group, self.steps_per_sample = group, steps_per_sample
        self.num_partial_steps = 0
        """Steps collected so far in a training step that is incomplete."""
        self._in_flight: dict[int, SampleCall] = {}
        self._received: dict[int, Sample] = {}

    def collect_samples(
        self, state: StateDict, max_steps: float, deadline: float = inf
    ) -> list[Sample]:
        """Return the next samples.

        Args:
            state: The weights and training progress for the samples that start now.
            max_steps: The remaining step budget.
            deadline: The `time.perf_counter` value at which samples end early.
        """
        num_steps = int(max(1, min(self.steps_per_sample - self.num_partial_steps, max_steps)))
        max_seconds = deadline - time.perf_counter()
        sample = run_sample(self.group.local_env_runner, state, num_steps, max_seconds)
        self.num_partial_steps += sample.rollout.num_env_steps
        if self.num_partial_steps >= self.steps_per_sample:
            self.num_partial_steps = 0
        return [sample]

    def wait_for_pending_samples(self) -> list[int]:
        """Wait for the samples in flight, and return the remote runners that are then idle."""
        return []

    def get_state(self) -> StateDict:
        """Call `wait_for_pending_samples` first, so that no runner is ahead of this state."""
        rollouts = [sample.rollout.get_state() for sample in self._received.values()]
        return {"num_partial_steps": self.num_partial_steps, "pending_rollouts": rollouts}

    def set_state(self, state: StateDict | None) -> None:
        """Restore `state`, or discard everything pending if it is None."""
        keys = ("num_partial_steps", "pending_rollouts")
        num_partial_steps, states = unpack_state(state, *keys) if state else (0, [])
        self._in_flight.clear()
        if self.group.num_remote_env_runners():
            rollouts = map(Rollout.from_state, states)
            self._received = {rollout.runner_index: Sample(rollout, {}) for rollout in rollouts}
        else:
            self.num_partial_steps = num_partial_steps


class RemoteSampler(Sampler):
    """Leaves at most one sample in flight per runner, so none gets far ahead of the learner.

    Args:
        group: The env runners.
        steps_per_sample: Environment steps per runner and training step.
        overlap: A runner starts its next sample before the learner uses its previous one.
        in_order: Each training step waits for all runners, which makes a run reproducible.
        min_samples: Otherwise, it waits for this many samples, from whichever runners return them.
        lagged_groups: The groups whose rollouts need `behavior_log_probs`.
    """

    def __init__(
        self,
        group: TeamEnvRunnerGroup,
        steps_per_sample: int,
        *,
        overlap: bool,
        in_order: bool,
        min_samples: int = 1,
        lagged_groups: Collection[str] = (),
    ) -> None:
        super().__init__(group, steps_per_sample)
        self._overlap, self._in_order = overlap, in_order
        self._min_samples, self._lagged_groups = 1 if in_order else min_samples, lagged_groups

    def collect_samples(
        self, state: StateDict, max_steps: float, deadline: float = inf
    ) -> list[Sample]:
        state_ref = ray.put(state)  # Serialized once, and copied once to each node.
        samples: list[Sample] = []
        while len(samples) < self._min_samples:
            self._wait_for_samples(state_ref, max_steps, deadline)
            for index in sorted(self._received):
                samples.append(self._received.pop(index))
                max_steps -= samples[-1].rollout.num_env_steps
            if self._overlap:
                self._start_samples(state_ref, max_steps, deadline)
            if max_steps <= 0 or time.perf_counter() >= deadline or WATCHDOG.stop_requested:
                break
        return samples

    def wait_for_pending_samples(self) -> list[int]:
        timeout_s = None if self._in_order else PENDING_SAMPLE_TIMEOUT_S
        self._receive_samples(len(self._in_flight), timeout_s)
        return [index for index in self.group.healthy_worker_ids() if index not in self._in_flight]

    def _wait_for_samples(
        self, state_ref: ray.ObjectRef, max_steps: float, deadline: float
    ) -> None:
        """Start the idle runners, and return once a sample is received or a stop is requested."""
        for _ in range(MAX_FAILED_ATTEMPTS * self.group.num_remote_env_runners()):
            self.group.restore_env_runners()
            self._start_samples(state_ref, max_steps, deadline)
            queued = self._queue_samples(state_ref, max_steps, deadline)
            self._receive_samples(
                len(self._in_flight) if self._in_order else int(not self._received)
            )
            for index in queued.keys() & self.group.healthy_worker_ids():
                self._in_flight[index] = queued[index]
            if self._received or WATCHDOG.stop_requested:
                return
        raise EnvRunnerError("The env runners keep dying before they return a sample.")

    def _start_samples(self, state_ref: ray.ObjectRef, max_steps: float, deadline: float) -> None:
        max_steps -= sum(num_steps for _, num_steps in self._in_flight.values())
        max_steps -= sum(sample.rollout.num_env_steps for sample in self._received.values())
        busy = self._in_flight.keys() | self._received.keys()
        if max_steps <= 0 or (self._in_order and busy):
            return
        idle = [index for index in self.group.healthy_worker_ids() if index not in busy]
        for index in idle:
            num_steps = ceil(min(self.steps_per_sample, max_steps / len(idle)))
            self._in_flight[index] = self._submit_sample(index, state_ref, num_steps, deadline)

    def _queue_samples(
        self, state_ref: ray.ObjectRef, max_steps: float, deadline: float
    ) -> dict[int, SampleCall]:
        """In order, submit the next samples behind those in flight, so no runner waits for another.

        Near the end of a budget, their sizes depend on the samples in flight, so submit none.
        """
        indices, config = self.group.healthy_worker_ids(), self.group.local_env_runner.config
        max_sample_steps = self.steps_per_sample + config.num_envs_per_env_runner
        is_near_end = max_steps < 2 * self.group.num_remote_env_runners() * max_sample_steps
        if not (self._in_order and self._overlap) or is_near_end or deadline < inf:
            return {}
        return {i: self._submit_sample(i, state_ref, self.steps_per_sample, inf) for i in indices}

    def _submit_sample(
        self, index: int, state_ref: ray.ObjectRef, num_steps: int, deadline: float
    ) -> SampleCall:
        arguments = state_ref, num_steps, deadline - time.perf_counter(), self._lagged_groups
        return self.group.submit_task(index, run_sample, *arguments), num_steps

    def _receive_samples(self, count: int, timeout_s: float | None = None) -> None:
        """Wait until `count` calls have returned, and store the samples of all that have."""
        if not (pending := {call: index for index, (call, _) in self._in_flight.items()}):
            return
        for call in self.group.wait_for_calls(pending, count, timeout_s):
            del self._in_flight[pending[call]]
            if (sample := self.group.get_result(pending[call], call)) is not None:
                self._received[pending[call]] = sample
        for index in self._in_flight.keys() - self.group.healthy_worker_ids():
            del self._in_flight[index]


def run_sample(
    runner: TeamEnvRunner,
    state: StateDict,
    num_steps: int,
    max_seconds: float,
    lagged_groups: Collection[str] = (),
) -> Sample:
    """Set `state` on `runner` and sample, with the log-probabilities of `lagged_groups`."""
    runner.set_state(state)
    (rollout,) = runner.sample(num_timesteps=num_steps, max_seconds=max_seconds)
    assert isinstance(rollout, Rollout)
    for group in lagged_groups:
        module, steps = runner.module[group], rollout.steps[group]
        schedule = getattr(module.options, "epsilon", 0.0)
        epsilon = get_schedule_value(schedule, runner.training_progress)
        rollout.behavior_log_probs[group] = compute_behavior_log_prob(module.actor, steps, epsilon)
    return Sample(rollout, runner.get_metrics())
