"""The env runner, which steps many parallel environments as arrays."""

import logging
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property, partial
from itertools import count, islice
from math import inf
from typing import Any, NamedTuple

import numpy as np
import ray
import torch
from ray.rllib.core import COMPONENT_RL_MODULE
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES, INPUT_ENV_SPACES
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.utils.checkpoints import Checkpointable

from rllib_graphmarl.core.callbacks import CallbackDispatcher, EpisodeCallbackDispatcher
from rllib_graphmarl.data.episode_statistics import EpisodeStatistics
from rllib_graphmarl.data.rollout import Rollout
from rllib_graphmarl.env_runners.collector import Collector, CrashError, call_simulator
from rllib_graphmarl.env_runners.device_collector import DeviceCollector
from rllib_graphmarl.env_runners.env_guard import EnvGuard
from rllib_graphmarl.env_runners.exploration import build_exploration
from rllib_graphmarl.env_runners.multi_agent_spec import MultiAgentSpec
from rllib_graphmarl.env_runners.pool_policy import make_opponent_policy
from rllib_graphmarl.env_runners.rollout_policy import ActorRolloutPolicy
from rllib_graphmarl.env_runners.snapshots import SNAPSHOTS, SnapshotPolicies
from rllib_graphmarl.env_runners.swapping_collector import SwappingCollector
from rllib_graphmarl.envs.base import TeamEnv
from rllib_graphmarl.inference.compatibility import check_compatibility
from rllib_graphmarl.kernels.capture import GraphRunner, supports_capture
from rllib_graphmarl.kernels.fusion import fuse_method
from rllib_graphmarl.utils import ray_private
from rllib_graphmarl.utils.errors import SimulatorError, StopRequestedError, UserError
from rllib_graphmarl.utils.schedules import TrainingProgress, get_schedule_value
from rllib_graphmarl.utils.seeds import SeedStream, make_seed_sequence, seed_global_generators
from rllib_graphmarl.utils.state_dicts import StateDict, unpack_state
from rllib_graphmarl.utils.watchdog import WATCHDOG

EPISODES_PER_CRASH = 100
"""A runner tolerates one crash beyond `max_env_crashes` per this many finished episodes."""
FAILED_ENV_CLOSE_TIMEOUT_S = 2


class RemoteFailure(NamedTuple):
    """An exception on a remote runner, returned to the driver as a value."""

    message: str
    is_user_error: bool


class TeamEnvRunner(EnvRunner, Checkpointable):
    """RLlib's `EnvRunner` for every algorithm.

    It builds its environment on first use, so a runner that only holds weights costs nothing.

    Args:
        config: The algorithm's config.
        env_creator: The groups and the environment that the config resolves to.
    """

    config: Any = None
    env: Any

    def __init__(self, *, config: Any, env_creator: MultiAgentSpec, **kwargs: Any) -> None:
        super().__init__(config=config, **kwargs)
        self.worker_index: int = self.worker_index or 0
        self.multi_agent_spec = env_creator
        self._initial_env, self._initial_env_keys = self.config.env, set(self.config.env_config)
        if self.worker_index:
            WATCHDOG.enable_process_timeout(self.config.env_timeout_s)
        self.training_progress = TrainingProgress()
        self._env_options: dict[str, Any] = {}
        """The current values from `env_schedule` and `set_env_options`."""
        self.callbacks = CallbackDispatcher(self.config)
        self.module = self.multi_agent_spec.get_module_spec(inference_only=True).build()
        sources = (source for _, source in self.multi_agent_spec.snapshot_sources)
        self.snapshots = SnapshotPolicies({group: self.module[group].actor for group in sources})
        only_holds_weights = self.config.num_env_runners and not self.worker_index
        device = ray_private.get_worker_device(
            self.config, 0 if only_holds_weights else self.config.num_gpus_per_env_runner
        )
        self._env_device: torch.device | None = None
        self._build_policies(device)
        self._has_running_episodes = self._env_has_failed = False
        self._episode_indices = count()
        self._num_episodes = self._num_crashes = self._num_reported_crashes = 0

    def __repr__(self) -> str:
        """Ray shows this in its dashboard and logs, and may call it before the constructor."""
        return f"{self.config.run_name}: runner {self.worker_index}" if self.config else "runner"

    def move_to_device(self, device: torch.device) -> None:
        """Run the environment and the actors on `device`. Call this before sampling."""
        self._env_device = device
        self._build_policies(device)

    def can_sample_on(self, device: torch.device) -> bool:
        """Return whether no scripted policy, episode callback, info or simulator needs the host."""
        spec = self.multi_agent_spec
        needs_host = spec.fixed_policies or self.callbacks.has_episode_callbacks()
        reads_infos = spec.has_infos and spec.info_keys != []
        return not (needs_host or reads_infos) and spec.supports_device(device)

    @cached_property
    def collector(self) -> Collector:
        num_envs = self.config.num_envs_per_env_runner
        if self.config.in_evaluation:
            num_envs = min(num_envs, self.config.evaluation_duration)
        else:
            seed_global_generators(self._make_seed(SeedStream.GLOBAL))
        guard = create_env_guard(self.config, self.worker_index)
        create_env = partial(
            self._get_current_spec().make_env, num_envs, self.worker_index, self._env_device
        )
        self.env = call_simulator(guard, "constructor", create_env)
        self._check_env_spec()
        self.callbacks.dispatch_event(
            "on_environment_created",
            env_runner=self,
            metrics_logger=self.metrics,
            env=self.env,
            env_context=self.config.env_config | self._env_options,
        )
        fixed = {
            group: make_opponent_policy(policy, self.env, self.snapshots.versions)
            for group, policy in self.multi_agent_spec.fixed_policies.items()
        }
        build_collector: Callable[..., Collector] = Collector
        if self.env.device:
            build_collector = partial(DeviceCollector, partial(self._build_graph_runner, self.env))
        elif swap_sets := self.multi_agent_spec.swap_sets:
            build_collector = partial(SwappingCollector, swap_sets)
        return build_collector(
            self.env,
            fixed | self.trainable_policies,
            np.random.default_rng(self._make_seed(SeedStream.ACTING)),
            groups_with_state=self.multi_agent_spec.groups_with_state,
            step_callback=EpisodeCallbackDispatcher(self)
            if self.callbacks.has_episode_callbacks()
            else None,
            guard=guard,
            info_keys=self.config.info_keys,
        )

    def make_env(self) -> None:
        """Replace the environment by one built from the current `config.env` and `env_config`."""
        self._close_env()
        self._run_with_restarts(lambda: self.collector)

    def sample(
        self,
        *,
        num_timesteps: int | None = None,
        num_episodes: int | None = None,
        explore: bool | None = None,
        force_reset: bool = False,
        seeds: Sequence[np.random.SeedSequence] | None = None,
        max_seconds: float = inf,
    ) -> list[Rollout] | list[EpisodeStatistics]:
        """Return one `Rollout`, or episode statistics if `num_episodes` or `seeds` is given.

        A rollout ends early after `max_seconds`, or on a stop request.
        """
        deadline = time.perf_counter() + max_seconds
        for group, policy in self.trainable_policies.items():
            schedule = getattr(self.module[group].options, "epsilon", 0.0)
            epsilon = get_schedule_value(schedule, self.training_progress)
            policy.set_exploration(self.config.explore if explore is None else explore, epsilon)
        if num_episodes is not None:
            indices = islice(self._episode_indices, num_episodes)
            seeds = [self._make_seed(SeedStream.EVALUATION, index) for index in indices]
        samples: list[Rollout] | list[EpisodeStatistics]
        if seeds is not None:
            self._has_running_episodes = False
            step_limit = self.config.evaluation_max_episode_steps
            samples = self._run_with_restarts(
                lambda: self.collector.run_episodes(seeds, step_limit)
            )
            self._num_episodes += len(samples)
        else:
            self._has_running_episodes &= not force_reset
            num_steps = num_timesteps or self.config.get_steps_per_sample()
            samples = [self._run_with_restarts(partial(self._collect_rollout, num_steps, deadline))]
        self.callbacks.dispatch_event(
            "on_sample_end", env_runner=self, metrics_logger=self.metrics, samples=samples
        )
        return samples

    def apply(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Return an exception as a value. RLlib would restart the runner and repeat it forever."""
        try:
            return func(self, *args, **kwargs)
        except UserError as error:
            return RemoteFailure(str(error), is_user_error=True)
        except Exception as error:
            if isinstance(error, FileNotFoundError):
                error.add_note("To send data files to other nodes: ray job submit --working-dir")
            return RemoteFailure(traceback.format_exc(), is_user_error=False)

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **_: Any
    ) -> dict[str, Any]:
        state: dict[str, Any] = {"training_progress": tuple(self.training_progress)}
        if COMPONENT_RL_MODULE not in (not_components or ()):
            state[COMPONENT_RL_MODULE] = self.module.get_state()
        if self._env_options:
            state["env_options"] = self._env_options
        if self._has_running_episodes and self.env.restorable:
            state["collector"] = self.collector.get_state()
        return state

    def set_state(self, state: StateDict | ray.ObjectRef) -> None:
        if isinstance(state, ray.ObjectRef):
            state = ray.get(state)
        known_keys = {
            "training_progress",
            COMPONENT_RL_MODULE,
            "env_options",
            "collector",
            SNAPSHOTS,
        }
        unpack_state(state, *state.keys() & known_keys)
        if state.get("env_options", self._env_options) != self._env_options:
            self._env_options = state["env_options"]
            self._close_env()
        if "training_progress" in state:
            self.training_progress = TrainingProgress(*state["training_progress"])
        if COMPONENT_RL_MODULE in state:
            self.module.set_state(state[COMPONENT_RL_MODULE])
        if SNAPSHOTS in state:
            self.snapshots.apply_update(state[SNAPSHOTS])
        if "collector" in state:
            self._reset_envs()
            if self.collector.is_compatible(state["collector"]):
                self.collector.set_state(state["collector"])
                self._has_running_episodes = True

    def discard_episodes(self) -> None:
        """Reset the environments at the next `sample`."""
        self._has_running_episodes = False

    def set_weights(self, weights: dict[str, Any]) -> None:
        self.module.set_state(weights)

    def get_metrics(self) -> dict[str, Any]:
        """Return what callbacks have logged. The built-in metrics are part of the samples."""
        return self.metrics.reduce()

    def get_spaces(self) -> dict[str, Any]:
        spaces = {group: (m.observation_space, m.action_space) for group, m in self.module.items()}
        first = next(iter(spaces.values()))
        return {INPUT_ENV_SPACES: first, INPUT_ENV_SINGLE_SPACES: first, **spaces}

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (), {"config": self.config, "env_creator": self.multi_agent_spec}

    def assert_healthy(self) -> None:
        assert self.module is not None

    def stop(self) -> None:
        self._close_env()

    def _build_policies(self, device: torch.device) -> None:
        self.trainable_policies = {
            group: ActorRolloutPolicy(
                module.actor.to(device),
                getattr(module.options, "explore_duration", 1),
                deterministic=self.config.is_deterministic(),
                exploration=build_exploration(module.actor.dims, module.options),
            )
            for group, module in self.module.items()
        }

    def _build_graph_runner(self, env: TeamEnv) -> GraphRunner:
        """Called at each reset, which replaces the tensors that traces and graphs refer to."""
        explorations = [p.exploration for p in self.trainable_policies.values() if p.exploration]
        has_static_actors = supports_capture(*self.module.values(), *explorations)
        for policy in self.trainable_policies.values():
            if has_static_actors and self.config.torch_compile:
                fuse_method(policy, "compute_step")
        is_static = env.is_capturable and has_static_actors
        return self.config.build_graph_runner(env.device, is_static=is_static)

    def _get_current_spec(self) -> MultiAgentSpec:
        """The groups and networks stay; the environment follows this runner's config."""
        spec, config = copy(self.multi_agent_spec), self.config
        defaults = {k: v for k, v in spec.env_config.items() if k not in self._initial_env_keys}
        if config.env != self._initial_env:
            spec.env_source, defaults = config.env, {}
            spec.registered_creator = ray_private.get_registered_env(config.env)
        spec.env_config = defaults | dict(config.env_config) | self._env_options
        return spec

    def _check_env_spec(self) -> None:
        """Networks fit other numbers of agents, but replay and batches have a fixed shape."""
        spec, expected = self.env.spec, self.multi_agent_spec.spec
        if list(spec.groups) != list(expected.groups):
            raise UserError(
                f"The new environment has groups {list(spec.groups)}, "
                f"and the run has {list(expected.groups)}."
            )
        for group, module in self.module.items():
            if (dims := spec.get_dims(group)) == expected.get_dims(group):
                continue
            if not self.config.in_evaluation:
                raise UserError(
                    f"The new environment gives group {group!r} the sizes {dims}, "
                    f"and the run trains on {expected.get_dims(group)}."
                )
            check_compatibility(module.actor, dims, group)

    def _close_env(self) -> None:
        env, has_failed = self.env, self._env_has_failed
        self.env = None
        self._has_running_episodes = self._env_has_failed = False
        self.__dict__.pop("collector", None)
        if env is None:
            return
        guard = create_env_guard(self.config, self.worker_index)
        if has_failed:
            with suppress(Exception):
                guard._replace(timeout_s=FAILED_ENV_CLOSE_TIMEOUT_S).run_call("close", env.close)
            return
        try:
            guard.run_call("close", env.close)
        except (SimulatorError, StopRequestedError) as error:
            logging.getLogger(__name__).warning(error)

    def _collect_rollout(self, num_steps: int, deadline: float) -> Rollout:
        if not self._has_running_episodes:
            self._reset_envs()
        # If `collect` raises, the episodes in progress are discarded.
        self._has_running_episodes = False
        collector = self.collector
        rollout = collector.collect(
            num_steps,
            self.trainable_policies,
            self.worker_index,
            lambda: WATCHDOG.stop_requested or time.perf_counter() >= deadline,
        )
        # A callback may have called `make_env`.
        self._has_running_episodes = collector is self.collector
        self._num_episodes += len(rollout.episodes)
        rollout.num_crashes = self._num_crashes - self._num_reported_crashes
        self._num_reported_crashes = self._num_crashes
        return rollout

    def _run_with_restarts[T](self, function: Callable[[], T]) -> T:
        """Call `function`, and repeat it in a new environment after a crash, within limits."""
        while True:
            try:
                return function()
            except StopRequestedError, KeyboardInterrupt:
                self._env_has_failed = True
                raise
            except (CrashError, SimulatorError) as crash:
                error = crash.error if isinstance(crash, CrashError) else crash
            self._env_has_failed = True
            self._num_crashes += 1
            check_crash_count(error, self._num_crashes, self._num_episodes, self.config)
            logging.getLogger(__name__).warning(f"Rebuilding the environment after {error!r}")
            self._close_env()

    def _reset_envs(self) -> None:
        num_envs = range(self.collector.env.copies)
        self.collector.reset([self._make_seed(SeedStream.ENVIRONMENT, index) for index in num_envs])

    def _make_seed(self, seed_stream: SeedStream, *indices: int) -> np.random.SeedSequence:
        """The seed includes the step count, so a restarted runner does not repeat its episodes."""
        runner = (int(self.config.in_evaluation), self.worker_index, self.training_progress.steps)
        retry = (
            (self._num_crashes,)
            if self._num_crashes and seed_stream != SeedStream.EVALUATION
            else ()
        )
        return make_seed_sequence(
            self.multi_agent_spec.seed, seed_stream, *runner, *indices, *retry
        )


def create_env_guard(config: Any, runner_index: int) -> EnvGuard:
    role = "evaluation runner" if config.in_evaluation else "runner"
    return EnvGuard.from_env(config.env, config.env_timeout_s, f"{role} {runner_index}")


def check_crash_count(error: Exception, crash_count: int, episode_count: int, config: Any) -> None:
    """Raise `error` if a runner has had more crashes than `max_env_crashes` allows."""
    limit = config.max_env_crashes
    if not limit or crash_count > limit + episode_count // EPISODES_PER_CRASH:
        error.add_note(f"Crash {crash_count}; max_env_crashes is {limit}.")
        raise error
