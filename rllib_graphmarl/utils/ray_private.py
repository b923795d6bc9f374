"""Every use of a private Ray name. `tests/utils/test_ray_private.py` checks each assumption."""

import json
import os
import secrets
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from hashlib import sha256
from inspect import signature
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

import ray
import torch
from ray import cloudpickle
from ray._common.utils import get_system_memory as get_system_memory
from ray._private import ray_constants, services, utils, worker
from ray._private.function_manager import make_function_table_key
from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR
from ray.actor import ActorHandle
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put
from ray.rllib.algorithms import Algorithm, AlgorithmConfig
from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.utils.framework import get_device
from ray.tune.experiment import Trial
from ray.tune.registry import ENV_CREATOR, _global_registry
from ray.util.debug import log_once

MAX_INLINE_ARGUMENT_BYTES = 90_000  # Ray's limit is 100 KiB, including serialization overhead.
type Components = str | Collection[str] | None


class AlgorithmBase(Algorithm):
    """Base of an algorithm that overrides `setup` and resolves its environment itself."""

    @staticmethod
    def _get_env_id_and_creator[T](env: T, config: AlgorithmConfig) -> tuple[T, None]:
        return env, None

    def _setup_logdir(self) -> None:
        """Create no directory outside Tune: nothing is logged there, and HOME may be read-only."""
        if self.runs_under_tune:
            super()._setup_logdir()
        else:
            self._logdir = tempfile.gettempdir()

    def set_up_timers(self) -> None:
        """Create the histograms that RLlib's methods record their durations in."""
        self._set_up_metrics()

    def set_iteration(self, iteration: int, seconds: float) -> None:
        """Set the results `training_iteration` and `time_total_s`."""
        self._iteration, self._time_total = iteration, seconds

    @property
    def total_seconds(self) -> float:
        return self._time_total

    @property
    def runs_under_tune(self) -> bool:
        return self._storage is not None

    @property
    def trial_label(self) -> str:
        return f"{self._storage.experiment_dir_name}/{self.trial_id}"

    def is_component_selected(self, name: str, included: Components, excluded: Components) -> bool:
        """Return whether `get_state(included, not_components=excluded)` contains `name`."""
        return self._check_component(name, included, excluded)

    def get_subcomponents(self, name: str, components: Components) -> list[str] | None:
        """Return the `components` under `name/`, without that prefix."""
        return self._get_subcomponents(name, components)


class LearnerBase(TorchLearner):
    """Base of a learner that averages gradients without DDP, because its losses call submodules."""

    def build(self) -> None:
        _replace_globals(TorchLearner.build, get_device=get_worker_device)(self)

    def _make_modules_ddp_if_necessary(self) -> None:
        pass

    @property
    def learner_index(self) -> int:
        return self._learner_index


class GcsArgument:
    """A pickle in the head's key-value store, which a task receives as the original value.

    Ray deletes the keys of a job's function table when the job ends, even after a kill.
    """

    NAMESPACE = ray_constants.KV_NAMESPACE_FUNCTION_TABLE

    def __init__(self, content: bytes) -> None:
        job_id = worker.global_worker.current_job_id
        self._key = make_function_table_key(
            b"RemoteFunction", job_id, secrets.token_hex(8).encode()
        )
        _internal_kv_put(self._key, content, namespace=self.NAMESPACE)

    def __reduce__(self) -> tuple[Callable[[bytes], object], tuple[bytes]]:
        return self._load_value, (self._key,)

    def delete(self) -> None:
        if ray.is_initialized():
            _internal_kv_del(self._key, namespace=self.NAMESPACE)

    @classmethod
    def _load_value(cls, key: bytes) -> object:
        return cloudpickle.loads(_internal_kv_get(key, namespace=cls.NAMESPACE))


class EnvRunnerGroupBase(EnvRunnerGroup):
    """Passes the config to each runner's constructor by value, not through Ray's object store.

    Storing it would start Ray when there are no remote runners, and a restart could lose it.
    """

    def __init__(self, **kwargs: Any) -> None:
        self._large_arguments: dict[bytes, GcsArgument] = {}
        # RLlib's constructor always calls `ray.put(config)`.
        ray_stub = SimpleNamespace(put=lambda config: config)
        _replace_globals(EnvRunnerGroup.__init__, ray=ray_stub)(self, **kwargs)

    def submit_task(self, index: int, task: Callable[..., object], *args: object) -> ray.ObjectRef:
        """Start `task` on a runner. RLlib's asynchronous calls cannot be awaited individually."""
        return self._worker_manager.actors()[index].apply.remote(task, *args)

    def mark_unhealthy(self, index: int) -> None:
        self._worker_manager.set_actor_state(index, healthy=False)

    def mark_healthy(self, index: int) -> None:
        self._worker_manager.set_actor_state(index, healthy=True)

    def kill_runners(self) -> None:
        self._worker_manager.clear()
        while self._large_arguments:
            self._large_arguments.popitem()[1].delete()

    def _make_worker(self, *, worker_index: int, config: AlgorithmConfig, **kwargs: Any) -> object:
        """Name each runner, and spread the runners so that a node failure affects few of them."""
        role = "evaluation runner" if config.in_evaluation else "runner"
        suffix = secrets.token_hex(2)
        self._remote_args["name"] = f"{config.run_name}: {role} {worker_index} ({suffix})"
        if worker_index and ray.util.get_current_placement_group() is None:
            self._remote_args["scheduling_strategy"] = "SPREAD"
        kwargs["config"] = config
        if worker_index:
            kwargs = {name: self._store_if_large(value) for name, value in kwargs.items()}
        return super()._make_worker(worker_index=worker_index, **kwargs)

    def _store_if_large(self, value: object) -> object:
        """Ray would put a large argument in the object store, where a restart may not find it."""
        if len(content := cloudpickle.dumps(value)) <= MAX_INLINE_ARGUMENT_BYTES:
            return value
        if (digest := sha256(content).digest()) not in self._large_arguments:
            self._large_arguments[digest] = GcsArgument(content)
        return self._large_arguments[digest]


def _replace_globals(function: Any, **replacements: object) -> Callable[..., Any]:
    """Return a copy of `function` with its own globals, so that Ray's modules are not modified."""
    copy = FunctionType(
        function.__code__, function.__globals__ | replacements, closure=function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def get_worker_device(config: AlgorithmConfig, num_gpus: float) -> torch.device:
    """Return RLlib's `get_device`, which for a GPU would start Ray with Ray's own defaults."""
    if num_gpus and not ray.is_initialized():
        return torch.device("cuda", config.local_gpu_idx)
    return get_device(config, num_gpus)


def get_local_learner(learner_group: LearnerGroup) -> Any:
    """Return the learner in this process; None if the learners are remote."""
    return learner_group._learner


def get_remote_learners(learner_group: LearnerGroup) -> list[ActorHandle]:
    """Return the learner actors; none if the learner is local."""
    return learner_group._workers or []


def get_trial_actor(trial: Trial) -> ActorHandle | None:
    """Return the actor that runs a Tune trial, or None if the trial is not running."""
    return trial.temporary_state.ray_actor


def is_cluster_growing() -> bool:
    """Return whether the autoscaler is launching a node, or will retry a launch that failed."""
    if not worker._global_node:  # A Ray Client cannot read the autoscaler's status.
        return False
    if is_autoscaler_v2():
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        return bool(status.pending_launches or status.pending_nodes or status.failed_launches)
    status_json = _internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}"
    report = json.loads(status_json).get("autoscaler_report", {})
    records = report.get("node_availability_summary", {}).get("node_availabilities", {})
    has_failed_launch = not all(record["is_available"] for record in records.values())
    return bool(report.get("pending_launches") or report.get("pending_nodes") or has_failed_launch)


def get_cpu_quota() -> float:
    """Return the number of usable CPUs, limited by the container's quota."""
    return utils.get_num_cpus(override_docker_cpu_warning=True)


def is_private_instance() -> bool:
    """Return whether this process started Ray, in which case no other node will join."""
    return bool(worker._global_node and worker._global_node.is_head())


def is_submitted_job() -> bool:
    """Return whether this process was started by `ray job submit`."""
    return RAY_JOB_CONFIG_JSON_ENV_VAR in os.environ


def get_registered_env(name: object) -> Callable[..., Any] | None:
    """Return the creator that `tune.register_env` registered as `name`, if any."""
    is_registered = isinstance(name, str) and _global_registry.contains(ENV_CREATOR, name)
    return _global_registry.get(ENV_CREATOR, name) if is_registered else None


def suppress_notice(key: str) -> None:
    """Mark one of RLlib's log-once notices about its API stack migration as already logged."""
    log_once(key)


def find_running_cluster() -> str | None:
    """Return the address that `ray.init()` would connect to, unless that cluster has ended."""
    address = services.canonicalize_bootstrap_address(None)
    return address if address and services.find_gcs_addresses() else None


def disable_cluster_mode() -> None:
    """Make Ray bind to loopback. It reads the equivalent environment variable only at import."""
    ray_constants.ENABLE_RAY_CLUSTER = False


@contextmanager
def wrap_api_server_start(
    make_context: Callable[[Path], AbstractContextManager[None]],
) -> Iterator[None]:
    """Make `ray.init` start its API server inside `make_context(session_directory)`."""
    start_api_server = services.start_api_server

    def start_in_context(*args: Any, **kwargs: Any) -> object:
        arguments = signature(start_api_server).bind(*args, **kwargs).arguments
        with make_context(Path(arguments["session_dir"])):
            return start_api_server(*args, **kwargs)

    services.start_api_server = start_in_context
    try:
        yield
    finally:
        services.start_api_server = start_api_server
