"""Saving and restoring an algorithm, including its buffers, counters and random streams."""

import tempfile
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

from pyarrow.fs import FileSystem
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import COMPONENT_LEARNER_GROUP, COMPONENT_METRICS_LOGGER, COMPONENT_RL_MODULE
from ray.rllib.utils.metrics import EVALUATION_RESULTS
from ray.tune import Checkpoint

from rllib_graphmarl.buffers.buffer import Buffer
from rllib_graphmarl.checkpoints import checkpoint_files, migrations
from rllib_graphmarl.checkpoints.checkpoint_files import FORMAT, FORMAT_KEY, CheckpointLoader
from rllib_graphmarl.checkpoints.serialization import BUFFERS, is_serializable, read_state
from rllib_graphmarl.core.learner_group import UpdatePhase
from rllib_graphmarl.core.metrics import TrainingMetrics
from rllib_graphmarl.env_runners.env_runner import TeamEnvRunner
from rllib_graphmarl.env_runners.sampler import Sampler
from rllib_graphmarl.env_runners.snapshots import SNAPSHOTS, SnapshotStore
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.filesystem import RemotePath, fetch_directory, resolve_location
from rllib_graphmarl.utils.ray_private import AlgorithmBase, Components
from rllib_graphmarl.utils.registry import ALGORITHMS, CLASS_OPTIONS
from rllib_graphmarl.utils.state_dicts import StateDict, unpack_state

ENV_OVERRIDES = "env_overrides"


class CheckpointableAlgorithm(AlgorithmBase):
    """The checkpoint methods of `TeamAlgorithm`. Its state holds only plain data and arrays."""

    buffers: dict[str, Buffer]
    training_metrics: TrainingMetrics
    sampler: Sampler
    snapshot_store: SnapshotStore
    latest_evaluation: dict[str, Any]
    pending_updates: UpdatePhase | None = None
    """Left by a stop request or the end of `budget_seconds`. They precede the next sample."""
    is_evaluation_pending = False
    env_overrides: Mapping[str, Any] = {}
    """The options that `set_env_options` has set."""

    def get_state(
        self, components: Components = None, *, not_components: Components = None, **kwargs: Any
    ) -> StateDict:
        """Return a copy of the state, or of the selected components, as in RLlib."""
        getters = {
            COMPONENT_LEARNER_GROUP: lambda: self.learner_group.get_state(
                self.get_subcomponents(COMPONENT_LEARNER_GROUP, components),
                not_components=self.get_subcomponents(COMPONENT_LEARNER_GROUP, not_components),
                **kwargs,
            ),
            COMPONENT_METRICS_LOGGER: self.metrics.get_state,
            BUFFERS: lambda: {group: buffer.get_state() for group, buffer in self.buffers.items()},
            "env_runners": self._get_env_runner_states,  # Precedes the sampler, which it drains.
            "sampler": lambda: {"signature": self._get_signature(), **self.sampler.get_state()},
            "training_metrics": self.training_metrics.get_state,
            "pending_updates": lambda: self.pending_updates and asdict(self.pending_updates),
            "is_evaluation_pending": lambda: self.is_evaluation_pending,
            EVALUATION_RESULTS: lambda: self.latest_evaluation,
            "training_iteration": lambda: self.iteration,
            "time_total_s": lambda: self.total_seconds,
        }
        if self.env_overrides:
            getters[ENV_OVERRIDES] = lambda: deepcopy(self.env_overrides)
        if self.snapshot_store.weights:
            getters[SNAPSHOTS] = self.snapshot_store.get_state
        selected = (n for n in getters if self.is_component_selected(n, components, not_components))
        return {name: getters[name]() for name in selected}

    def set_state(self, state: StateDict) -> None:
        """Restore a complete state, or only RLlib's `learner_group` and `metrics_logger`.

        Raises:
            UserError: If a key is missing or unknown.
        """
        rllib_keys = (COMPONENT_LEARNER_GROUP, COMPONENT_METRICS_LOGGER)
        if is_complete := bool(state.keys() - rllib_keys):
            keys = (BUFFERS, "env_runners", "sampler", "training_metrics", "pending_updates")
            progress_keys = ("is_evaluation_pending", "training_iteration", "time_total_s")
            optional_keys = state.keys() & {ENV_OVERRIDES, SNAPSHOTS}
            unpack_state(
                state, *rllib_keys, *keys, *progress_keys, *optional_keys, EVALUATION_RESULTS
            )
            if state[BUFFERS].keys() != self.buffers.keys():
                raise UserError(
                    f"The checkpoint's learning groups are {', '.join(state[BUFFERS])}, "
                    f"and this run's are {', '.join(self.buffers)}."
                )
        if COMPONENT_LEARNER_GROUP in state:
            self.learner_group.set_state(state[COMPONENT_LEARNER_GROUP])
        if COMPONENT_METRICS_LOGGER in state:
            self.metrics.set_state(state[COMPONENT_METRICS_LOGGER])
        if is_complete:
            self._set_training_state(state)
        self.env_runner_group.sync_weights(from_worker_or_learner_group=self.learner_group)

    def save_to_path(
        self,
        path: str | PathLike[str] | None = None,
        *,
        state: StateDict | None = None,
        filesystem: FileSystem | None = None,
        **_: Any,
    ) -> str:
        """Write a checkpoint, and return its path.

        Args:
            path: A directory or URI. None: a new temporary directory.
            state: A result of `get_state`. None: the current state.
            filesystem: The PyArrow filesystem that `path` is in.
        """
        location = _resolve_path(path or tempfile.mkdtemp(), filesystem)
        if isinstance(location, RemotePath):
            with tempfile.TemporaryDirectory() as temporary_directory:
                location.upload(Path(self.save_to_path(temporary_directory, state=state)))
            return str(location)
        state = state or self.get_state(not_components=BUFFERS) | {
            BUFFERS: {group: buffer.get_state(copy=False) for group, buffer in self.buffers.items()}
        }
        checkpoint_files.write_checkpoint(location, self._get_stored_config(), state)
        return str(location)

    def save_checkpoint(self, checkpoint_dir: str | PathLike[str]) -> None:
        """Write a checkpoint with a policy for `load_policy`. `save()` and Tune call this."""
        self.save_to_path(checkpoint_dir)
        self.save_policy(Path(checkpoint_dir) / "policy")

    def restore_from_path(
        self, path: str | PathLike[str], *, filesystem: FileSystem | None = None
    ) -> None:
        """Restore the state of a checkpoint of any format. The config stays as it is.

        Args:
            path: A checkpoint directory or URI.
            filesystem: The PyArrow filesystem that `path` is in.
        """
        with fetch_directory(_resolve_path(path, filesystem)) as directory:
            self.set_state(checkpoint_files.read_checkpoint_state(directory))

    @classmethod
    def from_checkpoint(
        cls, path: str | PathLike[str] | Checkpoint, filesystem: FileSystem | None = None
    ) -> Self:
        """Build an algorithm from a checkpoint of any format. This imports the code that it names.

        Args:
            path: A checkpoint directory, its URI, or a Tune `Checkpoint`.
            filesystem: The PyArrow filesystem that `path` is in.
        """
        if isinstance(path, Checkpoint):
            path, filesystem = path.path, path.filesystem
        with fetch_directory(_resolve_path(path, filesystem)) as directory:
            metadata = checkpoint_files.read_metadata(directory)
            if metadata.get("config_has_objects"):  # Only RLlib's pickle has lambdas and the like.
                return Algorithm.from_checkpoint(str(directory))
            state = checkpoint_files.read_checkpoint_state(directory)
            if metadata[FORMAT_KEY] < FORMAT:
                stored_config = migrations.read_checkpoint_config(directory, trust_code=True)
            else:
                stored_config = read_state(directory / checkpoint_files.CONFIG)
            algorithm = CheckpointLoader(stored_config)
            algorithm.set_state(state)
            return algorithm

    def _get_stored_config(self) -> StateDict:
        """Return every option, and those of RLlib's settings that differ from their defaults."""
        config, defaults = self.config, vars(type(self.config)())
        values = vars(config) | {"algo_class": type(self), "_inherited": defaults["_inherited"]}
        values["init_from"] = None  # A restored algorithm must not depend on that source.
        options = {
            name: value
            for name, value in values.items()
            if name not in ("_is_frozen", "policies", "_per_module_overrides")
            and (name in config.get_option_types() or value != defaults.get(name))
        }
        for name, registry in CLASS_OPTIONS.items():
            if name in options:
                options[name] = registry.get_name(options[name])
        name = ALGORITHMS.get_name(type(config))
        algorithm = type(config) if ":" in name else name
        return {"algorithm": algorithm, "options": options, "inherited": list(config._inherited)}

    def _set_training_state(self, state: StateDict) -> None:
        for group, buffer in self.buffers.items():
            buffer.set_state(state[BUFFERS][group])
        self.training_metrics.set_state(state["training_metrics"])
        self.env_overrides = deepcopy(state.get(ENV_OVERRIDES, {}))
        self.snapshot_store.set_state(state.get(SNAPSHOTS, {}))
        updates = deepcopy(state["pending_updates"])
        self.pending_updates = UpdatePhase(**updates) if updates else None
        self.is_evaluation_pending = state["is_evaluation_pending"]
        sampler_state, runner_states = dict(state["sampler"]), state["env_runners"]
        is_compatible = sampler_state.pop("signature") == self._get_signature()
        self.sampler.set_state(sampler_state if is_compatible else None)
        self.env_runner_group.foreach_env_runner(lambda r: _restore_env_runner(r, runner_states))
        self.latest_evaluation = state[EVALUATION_RESULTS] or self.latest_evaluation
        self.set_iteration(state["training_iteration"], state["time_total_s"])

    def _get_env_runner_states(self) -> dict[int, StateDict]:
        idle = self.sampler.wait_for_pending_samples()
        states = self.env_runner_group.call_runners(_get_env_runner_state, idle) if idle else []
        return dict(filter(is_serializable, [_get_env_runner_state(self.env_runner), *states]))

    def _get_signature(self) -> str:
        """Return what must be equal for samples that await the learner to remain valid."""
        steps = (self.multi_agent_spec.get_example_step(group, 0) for group in self.buffers)
        return repr((_get_env_signature(self.env_runner), [step.get_shapes() for step in steps]))


def _get_env_runner_state(runner: TeamEnvRunner) -> tuple[int, StateDict]:
    state = runner.get_state(not_components=[COMPONENT_RL_MODULE])
    return runner.worker_index, state | {"signature": _get_env_signature(runner)}


def _restore_env_runner(runner: TeamEnvRunner, states: dict[int, StateDict]) -> None:
    runner.discard_episodes()
    state = dict(states.get(runner.worker_index, {"signature": None}))
    if state.pop("signature") == _get_env_signature(runner):
        runner.set_state({"env_options": {}} | state)


def _get_env_signature(runner: TeamEnvRunner) -> str:
    """Return what must be equal for episodes in progress to continue."""
    config, spec = runner.config, runner.multi_agent_spec
    signature = repr((config.num_envs_per_env_runner, sorted(config.env_config.items())))
    pools = {
        group: [getattr(member, "hidden_state_size", type(member).__name__) for member in pool]
        for group, pool in spec.fixed_policies.items()
        if isinstance(pool, list)
    }
    return signature + repr((pools, spec.swap_sets)) * bool(pools)


def _resolve_path(path: str | PathLike[str], filesystem: FileSystem | None) -> Path | RemotePath:
    if filesystem and filesystem.type_name != "local":
        return RemotePath(fspath(path), filesystem)
    location = resolve_location(path)
    return location.absolute() if isinstance(location, Path) else location
