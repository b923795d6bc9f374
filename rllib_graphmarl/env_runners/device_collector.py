"""The sampling loop for an environment whose time steps are tensors on the actors' device."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rllib_graphmarl.data.checks import check_step
from rllib_graphmarl.data.episode_statistics import EpisodeTable
from rllib_graphmarl.data.rollout import Rollout
from rllib_graphmarl.data.time_step import TimeStep, concatenate_fragments
from rllib_graphmarl.env_runners.collector import Collector
from rllib_graphmarl.envs.base import Seed
from rllib_graphmarl.kernels.arrays import to_numpy
from rllib_graphmarl.kernels.capture import GraphRunner
from rllib_graphmarl.kernels.noise import CounterNoise

MAX_FRAGMENT_LENGTH = 128
"""Bounds the size of a CUDA graph, and the delay of a stop request."""


class Fragment(NamedTuple):
    """`[T + 1, num_envs]` consecutive time steps."""

    steps: TimeStep[Tensor]
    """Those of the whole team."""
    group_steps: dict[str, TimeStep[Tensor]]
    measures: Tensor
    """`[T, num_envs, measures]` after each transition."""
    is_valid: Tensor
    """False if `check_step` may reject one of the steps."""


class DeviceCollector(Collector):
    """Runs fragments of a fixed number of steps, and waits for the device only between them.

    Args:
        build_runner: Returns the runner of the fragments, which may capture them.
        *args: Those of `Collector`. Every policy must be an actor on the environment's device.
    """

    policies: Mapping[str, Any]

    def __init__(self, build_runner: Callable[[], GraphRunner], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        assert self.env.device
        self._build_runner, self._noise = build_runner, CounterNoise(self.env.device)

    def reset(self, seeds: Sequence[Seed]) -> None:
        self._runner = self._build_runner()  # Graphs hold the addresses of the policies' state.
        super().reset(seeds)

    def _collect_steps(
        self, rollout: Rollout, count: int, groups: Collection[str], should_stop: Callable[[], bool]
    ) -> None:
        fragments, tables = [], []
        while rollout.num_env_steps < count and not (rollout.num_env_steps and should_stop()):
            # A reset is no environment step, so another fragment may be needed.
            length = ceil((count - rollout.num_env_steps) / self.env.copies)
            fragments.append(fragment := self._run_fragment(min(length, MAX_FRAGMENT_LENGTH)))
            steps = fragment.steps
            active, done, reward = map(to_numpy, (steps.active[:-1], steps.done, steps.reward[1:]))
            for t in range(0 if fragment.is_valid else len(done)):
                check_step(steps.slice_fields(t).map_fields(to_numpy), self.env.spec)
            rollout.num_env_steps += int(np.count_nonzero(~done[:-1]))
            rollout.num_agent_steps += int(np.count_nonzero(active))
            table = self._tracker.record_transitions(active, done[:-1], reward, done[1:])
            if self.env.measure_names:
                table = np.hstack([table, to_numpy(fragment.measures)[done[1:] & ~done[:-1]]])
            tables.append(table)
        rollout.episodes = EpisodeTable(np.concatenate(tables), len(self.env.spec.groups))
        for group in groups:
            rollout.steps[group] = concatenate_fragments([f.group_steps[group] for f in fragments])

    def _run_fragment(self, length: int) -> Fragment:
        policies, num_rows = self.policies.values(), self._num_rows
        inputs = [*self.step, *(policy.hidden_state for policy in policies)]
        key = length, *((policy.explore, policy.uses_epsilon) for policy in policies)
        self._noise.seed_from(self.rng)
        fragment = self._runner.run_function(partial(self._compute_fragment, length), inputs, key)
        hidden_states = [fragment.group_steps[group].hidden_state[-1] for group in self.policies]
        step = fragment.steps.slice_fields(-1)
        self._set_position(step._replace(hidden_state=step.hidden_state[..., :0]), hidden_states)
        self._num_rows = num_rows + length
        return fragment

    @torch.no_grad()
    def _compute_fragment(self, length: int, *inputs: Tensor) -> Fragment:
        num_fields = len(TimeStep._fields)
        self._set_position(TimeStep(*inputs[:num_fields]), inputs[num_fields:])
        rows, measures = [(self.step, self._group_steps)], []
        for _ in range(length):
            self._set_step(None, self._step_env(self._noise, restart=True))
            rows.append((self.step, self._group_steps))
            measures += [self.env.get_all_measures()] if self.env.measure_names else []
        group_steps = {g: _stack_steps([row[g] for _, row in rows]) for g in self.policies}
        steps, *other_groups = group_steps.values()
        steps = _stack_steps([step for step, _ in rows]) if other_groups else steps
        numbers = steps.obs, steps.reward, steps.position, steps.state
        total = torch.stack([field.sum(dtype=torch.float32) for field in numbers]).sum()
        is_valid = total.isfinite() & (steps.action_mask.any(-1) | ~steps.active).all()
        return Fragment(steps, group_steps, torch.stack(measures or [total]), is_valid)

    def _set_position(self, step: TimeStep[Tensor], hidden_states: Sequence[Tensor]) -> None:
        for policy, hidden_state in zip(self.policies.values(), hidden_states, strict=True):
            policy.hidden_state = hidden_state
        self._set_step(None, step)


def _stack_steps(steps: Sequence[TimeStep[Tensor]]) -> TimeStep[Tensor]:
    return TimeStep(*map(torch.stack, zip(*steps, strict=True)))
