"""Starts an algorithm's learners and env runners, and transfers weights between them."""

import logging
from copy import deepcopy
from functools import partial
from math import inf
from os import PathLike
from pathlib import Path

import torch
from ray.rllib.core import COMPONENT_LEARNER, COMPONENT_RL_MODULE

from rllib_graphmarl.algorithms import builders
from rllib_graphmarl.algorithms.algorithm_config import TeamConfig
from rllib_graphmarl.algorithms.devices import DeviceChoice
from rllib_graphmarl.algorithms.warm_start import initialize_modules
from rllib_graphmarl.checkpoints.checkpoint import CheckpointableAlgorithm
from rllib_graphmarl.core.learner_thread import LearnerThread
from rllib_graphmarl.core.rl_module import Weights, remove_averaged_weights
from rllib_graphmarl.env_runners.multi_agent_spec import MultiAgentSpec
from rllib_graphmarl.inference.compatibility import check_compatibility
from rllib_graphmarl.inference.policy_files import write_policy
from rllib_graphmarl.kernels.capture import is_accelerator
from rllib_graphmarl.models.actor import Actor
from rllib_graphmarl.utils.ray_private import get_local_learner
from rllib_graphmarl.utils.schedules import TrainingProgress
from rllib_graphmarl.utils.state_dicts import StateDict


class AlgorithmWithWorkers(CheckpointableAlgorithm):
    """The worker methods of `TeamAlgorithm`, whose `setup` sets the attributes without a value."""

    multi_agent_spec: MultiAgentSpec
    seed: int
    run_name: str
    _device_choice: DeviceChoice
    _num_threads: int
    config: TeamConfig
    runs_on_device = False
    """Whether the environment, the actors and the learner are all on one GPU."""
    _stream: torch.cuda.Stream | None = None

    @property
    def training_progress(self) -> TrainingProgress:
        """The current step count and the consumed fraction of the budget."""
        return self._get_progress(self.training_metrics.steps)

    @property
    def device_description(self) -> str:
        """A line that says where the run trains, and why."""
        uses_gpu, reason = self._device_choice
        name = torch.cuda.get_device_name(self._stream.device) if self._stream else "GPU"
        host_note = "; the environment runs on the CPU" * (uses_gpu and not self.runs_on_device)
        return f"Device: {name if uses_gpu else 'CPU'} ({reason}){host_note}"

    def save_policy(self, path: str | PathLike[str]) -> None:
        """Save the actors for `load_policy`. In self-play, both sides get the current actor.

        Args:
            path: The output directory.
        """
        self.env_runner.set_state(self._update_local_runner())
        modules, spec = self.env_runner.module, self.multi_agent_spec
        actors = spec.fixed_actors | {group: module.actor for group, module in modules.items()}
        actors |= {group: deepcopy(actors[source]) for group, source in spec.snapshot_sources}
        write_policy(Path(path).expanduser(), spec.spec, actors)

    def _load_initial_weights(self) -> dict[str, Weights]:
        """Return the learner's weights under `init_from`, and log which ones it provides."""
        if not self.config.init_from:
            return {}
        modules = dict(self.multi_agent_spec.get_module_spec(inference_only=False).build().items())
        for line in initialize_modules(modules, str(self.config.init_from)):
            logging.getLogger(__name__).warning(line)
        return {group: module.get_state() for group, module in modules.items()}

    def _start_workers(self, actors: dict[str, Actor]) -> None:
        config = builders.build_worker_config(
            self.config, self.seed, self.run_name, self._device_choice
        )
        self.evaluation_config = eval_config = config.get_evaluation_config_object()
        eval_config.validate()
        spec = eval_spec = self.multi_agent_spec
        if (eval_config.env, eval_config.env_config) != (config.env, config.env_config):
            eval_spec = builders.build_spec(eval_config, self.seed, spec.grouping)
            for group, actor in actors.items():
                check_compatibility(actor, eval_spec.spec.get_dims(group), group)
        builders.ensure_cluster(config, eval_config)
        # The training runners start last, because they take whichever resources remain.
        module_spec = spec.get_module_spec(inference_only=False)
        self.learner_group = config.build_learner_group(rl_module_spec=module_spec)
        build_group = partial(builders.build_env_runner_group, self)
        self.eval_env_runner_group = build_group(eval_config, eval_spec, config.num_env_runners)
        self.env_runner_group = build_group(config, spec)
        self.sampler = builders.build_sampler(config, self.env_runner_group, spec)
        self.spaces = self.env_runner.get_spaces()
        self._local_learner = learner = get_local_learner(self.learner_group)
        if is_accelerated := bool(learner) and is_accelerator(learner.device):
            self._move_to_device(next(iter(learner.module.values())).actor.device)
        allows_thread = not (config.repeatable or is_accelerated or self._num_threads > 1)
        use_thread = allows_thread and spec.off_policy and LearnerThread.is_available()
        self._learner_thread = LearnerThread() if use_thread else None

    def _move_to_device(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        builders.move_replay_buffers(self.buffers.values(), device)
        if not self.config.num_env_runners and self.env_runner.can_sample_on(device):
            self.env_runner.move_to_device(device)
            self.runs_on_device = True

    def _get_progress(self, steps: int) -> TrainingProgress:
        config = self.config
        fraction = self.training_metrics.seconds / (config.budget_seconds or inf)
        if config.budget_steps or not config.budget_seconds:
            fraction = max(fraction, steps / (config.budget_steps or config.default_steps))
        return TrainingProgress(steps, min(1.0, fraction))

    def _get_runner_state(self, *, explore: bool = False) -> StateDict:
        """Return the weights and progress for env runners. Exploration uses unaveraged weights."""
        component = f"{COMPONENT_LEARNER}/{COMPONENT_RL_MODULE}"
        state = self.learner_group.get_state(components=component, inference_only=True)
        weights = state[COMPONENT_LEARNER][COMPONENT_RL_MODULE]
        if explore:
            weights = {group: remove_averaged_weights(weights[group]) for group in weights}
        return {COMPONENT_RL_MODULE: weights, "training_progress": tuple(self.training_progress)}

    def _update_local_runner(self, *, explore: bool = False) -> StateDict:
        """Return `_get_runner_state`, without the weights if they could be copied directly."""
        if not self._local_learner:
            return self._get_runner_state(explore=explore)
        for group, module in self.env_runner.module.items():
            module.copy_actor_from(self._local_learner.module[group], averaged=not explore)
        return {"training_progress": tuple(self.training_progress)}

    def _update_snapshots(self, interval: float) -> StateDict:
        """Take a snapshot unless one is newer than `interval` steps. Return the runners' state."""

        def get_actor(group: str) -> Actor:
            self.env_runner.set_state(self._update_local_runner())
            return self.env_runner.module[group].actor

        self.snapshot_store.add_snapshots(self.training_metrics.steps, interval, get_actor)
        return self.snapshot_store.get_runner_state()
