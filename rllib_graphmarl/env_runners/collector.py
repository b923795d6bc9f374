"""The loop that steps environments with policies, for training and for evaluation."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from math import inf
from typing import Any

import numpy as np
import torch

from rllib_graphmarl.data.episode_statistics import (
    EpisodeStatistics,
    EpisodeTable,
    find_winners,
    get_info_measure_names,
)
from rllib_graphmarl.data.rollout import Rollout
from rllib_graphmarl.data.time_step import TimeStep, stack_time_steps
from rllib_graphmarl.env_runners.env_guard import DEFAULT_ENV_TIMEOUT_S, EnvGuard
from rllib_graphmarl.env_runners.episode_tracker import EpisodeStatisticsTracker
from rllib_graphmarl.env_runners.info_tracker import INFO_TOTALS, InfoTracker
from rllib_graphmarl.env_runners.rollout_policy import RolloutPolicy
from rllib_graphmarl.envs.base import Seed, TeamEnv
from rllib_graphmarl.kernels.arrays import to_device, to_numpy
from rllib_graphmarl.utils.errors import SimulatorError, StopRequestedError
from rllib_graphmarl.utils.state_dicts import StateDict, unpack_state

StepCallback = Callable[[TimeStep[np.ndarray] | None, TimeStep[np.ndarray]], None]
"""Receives the previous step, which is None after a reset, and the new one."""
PROGRAMMING_ERRORS = (
    *(ArithmeticError, AssertionError, AttributeError, ImportError, LookupError),
    *(NameError, NotImplementedError, TypeError, ValueError),
)
"""A rebuilt environment would raise these again."""
DEFAULT_MAX_EPISODE_STEPS = 10_000


class CrashError(RuntimeError):
    """The environment raised an exception that a rebuilt one may not raise."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"The environment crashed: {error!r}")
        self.error = error


class Collector:
    """Steps a batched environment, and returns rollouts or whole episodes.

    Args:
        env: The batched environment.
        policies: The policy of each group.
        rng: The generator for action sampling and exploration.
        groups_with_state: The groups whose steps include the global state.
        step_callback: Called after every reset and step.
        guard: Applies a timeout to each call of the environment.
        info_keys: The info keys that become measures. None: those that hold numbers.
    """

    def __init__(
        self,
        env: TeamEnv,
        policies: Mapping[str, RolloutPolicy],
        rng: np.random.Generator,
        *,
        groups_with_state: Collection[str] = (),
        step_callback: StepCallback | None = None,
        guard: EnvGuard | None = None,
        info_keys: Collection[str] | None = None,
    ) -> None:
        self.env, self.policies, self.rng = env, policies, rng
        self._groups_with_state, self._step_callback = groups_with_state, step_callback
        env_class = type(getattr(env, "envs", [env])[0])  # The user's class, not its adapter.
        self._guard = guard or EnvGuard.from_env(env_class, DEFAULT_ENV_TIMEOUT_S)
        self._has_logged_truncation = False
        self._info_tracker = InfoTracker(env, info_keys)

    @property
    def info_names(self) -> list[str]:
        """The names of the measures that have been read from infos."""
        return get_info_measure_names(self._info_tracker.keys)

    def reset(self, seeds: Sequence[Seed]) -> None:
        for group, policy in self.policies.items():
            policy.reset_state(self.env.copies, len(self.env.spec.groups[group]), self.env.device)
        self._tracker, self._num_rows = EpisodeStatisticsTracker(self.env), 0
        self._info_tracker.reset_totals()
        self._set_step(None, call_simulator(self._guard, "reset", lambda: self.env.reset(seeds)))

    def collect(
        self,
        num_env_steps: int,
        groups: Collection[str],
        runner_index: int = 0,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> Rollout:
        """Return a rollout of `groups`, which exceeds `num_env_steps` by less than `num_envs`.

        `should_stop` ends the rollout earlier, once it has a transition.
        """
        rollout = Rollout({}, runner_index, self._num_rows, 0, 0, [], {})
        self._collect_steps(rollout, num_env_steps, groups, should_stop)
        rollout.metrics = {group: self.policies[group].pop_metrics() for group in groups}
        rollout.info_names = self.info_names
        return rollout

    def run_episodes(
        self, seeds: Sequence[Seed], max_episode_steps: int = DEFAULT_MAX_EPISODE_STEPS
    ) -> list[EpisodeStatistics]:
        """Run one episode per seed, and return them in that order.

        If the environment declares no time limit, episodes are truncated at `max_episode_steps`.
        """
        step_limit = max_episode_steps if self.env.time_limit() == inf else inf
        episodes = []
        for start in range(0, len(seeds), self.env.copies):
            self.reset(seeds[start : start + self.env.copies])
            ended: dict[int, EpisodeStatistics] = {}
            while not self.step.done.all():
                ended |= self.run_step(restart=False, truncate=self._num_rows + 1 >= step_limit)
            episodes += [ended[env_index] for env_index in sorted(ended)]
        return episodes

    def get_state(self) -> StateDict:
        return {
            "rng": self.rng.bit_generator.state,
            "env": self.env.get_state(),
            "policies": {group: policy.get_state() for group, policy in self.policies.items()},
            "episode_returns": self._tracker.returns.copy(),
            "episode_agent_steps": self._tracker.agent_steps.copy(),
            "step": self.step.map_fields(to_numpy)._asdict(),
            "num_rows": self._num_rows,
        } | self._info_tracker.get_state()

    def is_compatible(self, state: StateDict) -> bool:
        """Return whether the step in `state` has the shapes of the current step."""
        return self.step.get_shapes() == TimeStep(**state["step"]).get_shapes()

    def set_state(self, state: StateDict) -> None:
        """Continue in mid-episode. The environment must be `restorable`, and have been reset."""
        unpack_state(state, *self.get_state().keys() - {INFO_TOTALS} | state.keys() & {INFO_TOTALS})
        self._info_tracker.set_state(state)
        self.rng.bit_generator.state, self._num_rows = state["rng"], state["num_rows"]
        self.env.set_state(state["env"])
        for group, policy in self.policies.items():
            policy.set_state(state["policies"][group])
        self._tracker.returns[:] = state["episode_returns"]
        self._tracker.agent_steps[:] = state["episode_agent_steps"]
        self._tracker.lengths[:] = to_numpy(self.env.clock * ~self.env.ended)
        step = TimeStep(**state["step"]).map_fields(np.array)
        self._set_step(None, step.map_fields(lambda field: to_device(field, self.env.device)))

    def run_step(self, *, restart: bool, truncate: bool = False) -> dict[int, EpisodeStatistics]:
        """Step every environment once, and return the episodes that ended, by environment index."""
        previous, step = self.step, self._step_env(self.rng, restart=restart)
        if truncate and not step.done.all():
            self._log_truncation()
            step = step._replace(done=np.ones_like(step.done), active=np.zeros_like(step.active))
        self._set_step(previous, step)
        if self._info_tracker.is_enabled:
            self._info_tracker.record_infos(np.flatnonzero(~previous.done).tolist())
        transitions = previous.active, previous.done, step.reward, step.done
        returns = self._tracker.returns.copy()  # The tracker clears those of ended episodes.
        if not len(table := self._tracker.record_transitions(*(x[None] for x in transitions))):
            return {}
        ended = np.flatnonzero(step.done & ~previous.done).tolist()
        measures = self._guard.run_call("measures", lambda: list(map(self.env.measures, ended)))
        episodes = EpisodeTable(np.hstack([table, measures]), len(self.env.spec.groups))[:]
        if len(self.env.spec.groups) == 1:
            for row, winners in find_winners(returns[ended] + step.reward[ended]).items():
                episodes[row] = episodes[row]._replace(winners=winners)
        if self._info_tracker.is_enabled:
            pairs = zip(episodes, map(self._info_tracker.pop_measures, ended), strict=True)
            episodes = [episode._replace(info_measures=values) for episode, values in pairs]
        return dict(zip(ended, episodes, strict=True))

    def _collect_steps(
        self, rollout: Rollout, count: int, groups: Collection[str], should_stop: Callable[[], bool]
    ) -> None:
        """Fill the steps, counters and episodes of an empty `rollout`; see `collect`."""
        rows, episodes = [self._group_steps], list[EpisodeStatistics]()
        while rollout.num_env_steps < count and not (rollout.num_env_steps and should_stop()):
            rollout.num_env_steps += self.env.copies - int(np.count_nonzero(self.step.done))
            rollout.num_agent_steps += int(np.count_nonzero(self.step.active))
            episodes += self.run_step(restart=True).values()
            rows.append(self._group_steps)
        rollout.episodes = episodes
        rollout.steps = {group: stack_time_steps([row[group] for row in rows]) for group in groups}

    def _step_env(self, rng: Any, *, restart: bool) -> TimeStep[Any]:
        env, group_actions = self.env, {}
        for group, step in self._group_steps.items():
            is_idle = not (env.device or step.active.any())
            select_actions = self.policies[group].select_actions
            group_actions[group] = step.action if is_idle else select_actions(step, rng)
        actions = self._merge_actions(group_actions)
        step = call_simulator(self._guard, "step", lambda: env.step(actions, restart=restart))
        self._num_rows += 1
        return step

    def _select_group(self, step: TimeStep[Any], group: str) -> TimeStep[Any]:
        has_state = group in self._groups_with_state
        return self.env.spec.select_group(step, group, include_state=has_state)

    def _merge_actions(self, group_actions: Mapping[str, Any]) -> Any:
        return self.env.spec.merge_group_actions(group_actions)

    def _log_truncation(self) -> None:
        if not self._has_logged_truncation:
            self._has_logged_truncation = True
            logging.getLogger(__name__).warning(
                f"An episode of {self._guard.label} was truncated after {self._num_rows:,} steps, "
                "and counts with its return so far. Set the limit with "
                "evaluation_max_episode_steps, or with `graphmarl evaluate --max-episode-steps`."
            )

    def _set_step(self, previous: TimeStep[Any] | None, step: TimeStep[Any]) -> None:
        self.step, self._group_steps = step, {}
        for group, policy in self.policies.items():
            view = self._select_group(step, group)
            self._group_steps[group] = view._replace(hidden_state=policy.hidden_state)
        if self._step_callback:
            self._step_callback(previous, step)


def call_simulator[T](guard: EnvGuard, call_name: str, function: Callable[[], T]) -> T:
    """Call `function`, and raise `SimulatorError` or `CrashError` if a rebuild might help."""
    try:
        return guard.run_call(call_name, function)
    except (*PROGRAMMING_ERRORS, SimulatorError, StopRequestedError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise CrashError(error) from error
