"""Estimates a run's memory use, so that a run that cannot fit fails before it starts."""

import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rllib_graphmarl.algorithms.algorithm_config import TeamConfig
from rllib_graphmarl.buffers.replay_storage import ReplayStorage
from rllib_graphmarl.data.batch import Batch
from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.losses.objective import Context
from rllib_graphmarl.models.actor import Actor
from rllib_graphmarl.utils import ray_private
from rllib_graphmarl.utils.errors import UserError

PROBE_SEQUENCE_LENGTH = 3
BACKWARD_FACTOR = 1.5
"""Peak memory of a gradient step, relative to that of its forward pass."""


def check_training_memory(
    config: TeamConfig,
    actor: Actor,
    example_step: TimeStep[np.ndarray],
    *,
    replay_bytes: int,
    uses_gpu: bool,
) -> None:
    """Raise a `UserError` if one group's rollout or update does not fit in memory.

    Args:
        config: The group's config.
        actor: The group's actor.
        example_step: A time step of one environment.
        replay_bytes: The memory that the replay buffers use when they are full.
        uses_gpu: Whether updates run on a GPU, whose memory is not estimated.
    """
    # A step is in memory as stored, and twice more as float32.
    input_size = example_step.obs[0].size + example_step.state[0].size
    step_bytes = ReplayStorage.get_row_bytes(example_step, "chunks") + 2 * 4 * input_size
    num_envs, batch_size = config.num_envs_per_env_runner, config.total_train_batch_size
    require_memory("A rollout", "num_envs_per_env_runner", num_envs, step_bytes)

    has_transitions = config.off_policy and config.get_replay_mode() == "transitions"
    batch_step_bytes = step_bytes * (1 + config.n_step if has_transitions else 1)
    require_memory("A batch", "train_batch_size", batch_size, batch_step_bytes)
    # An agent has fewer activations than its network has inputs and weights, so small runs fit.
    size_bound = input_size + actor.dims.agents * sum(p.numel() for p in actor.parameters())
    may_exceed = 4 * size_bound * max(batch_size, num_envs) > get_available_memory() / 4
    is_on_local_cpu = not (config.num_learners or uses_gpu)
    if may_exceed and is_on_local_cpu and config.has_network:
        update_bytes, inference_bytes = estimate_activation_bytes(config, actor, example_step)
        batch_step_bytes += update_bytes
        require_memory("A batch", "train_batch_size", batch_size, batch_step_bytes, replay_bytes)
        if not config.num_env_runners:
            step_bytes += inference_bytes
            require_memory("A rollout", "num_envs_per_env_runner", num_envs, step_bytes)


def require_memory(
    subject: str, option: str, num_steps: int, step_bytes: int, replay_bytes: int = 0
) -> None:
    """Raise a `UserError` that names `option` if `num_steps` do not fit in the available memory."""
    available = max(0, get_available_memory() - replay_bytes)
    if num_steps * step_bytes > available:
        replay = f" after {replay_bytes / 1e9:.1f} GB for replay" if replay_bytes else ""
        raise UserError(
            f"{subject} of {num_steps:,} steps needs {num_steps * step_bytes / 1e9:,.1f} GB, and "
            f"{available / 1e9:.1f} GB are free{replay}. "
            f"Set {option} below {available // step_bytes:,}."
        )


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate, within its cgroup and rlimits."""
    process = psutil.Process()
    usage = process.memory_info()
    limits = [psutil.virtual_memory().available, ray_private.get_system_memory() - usage.rss]
    if psutil.LINUX:
        for resource, used in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                limits.append(limit - used)
    return max(0, min(limits))


def estimate_activation_bytes(
    config: TeamConfig, actor: Actor, example_step: TimeStep[np.ndarray]
) -> tuple[int, int]:
    """Return the peak activation bytes per environment step, in an update and in inference.

    The first loss is computed on one and on two windows of `example_step` per ensemble member.
    The difference of their peaks excludes whatever does not grow with the batch.
    """
    with torch.random.fork_rng(devices=[]):
        objective = config.objective_class(actor, config)
    is_sequence = not config.off_policy or config.get_replay_mode() != "transitions"
    window_length = PROBE_SEQUENCE_LENGTH if is_sequence else config.n_step

    def measure_peak(num_windows: int, grad_mode: AbstractContextManager[None]) -> int:
        index = np.zeros((window_length + 1, num_windows * len(actor.networks)), int)
        steps = example_step.slice_fields(index)
        # As a shard of size 1, all of its transitions form one minibatch.
        arrays = Batch(steps, index[1:] == 0, size=1, is_sequence=is_sequence, is_shard=True)
        batch, context = arrays.to_tensors(torch.device("cpu")), Context(np.random.default_rng(0))
        with grad_mode, PeakMemoryTracker() as tracker:
            next(objective.losses(objective.preprocess_batch(batch), context))
        return tracker.peak_bytes

    batch_size = config.total_train_batch_size
    minibatch_fraction = min(1, (getattr(config, "minibatch_size", 0) or batch_size) / batch_size)
    with_grad = measure_peak(2, nullcontext()) - measure_peak(1, nullcontext())
    without_grad = measure_peak(2, torch.no_grad()) - measure_peak(1, torch.no_grad())
    window_bytes = max(BACKWARD_FACTOR * minibatch_fraction * with_grad, without_grad)
    with PeakMemoryTracker() as inference:
        actor.compute_actions(example_step)
    return int(window_bytes / (window_length if is_sequence else 1)), inference.peak_bytes


class PeakMemoryTracker(TorchDispatchMode):
    """Tracks the peak size of the live tensor storage that operators return."""

    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for output in result if isinstance(result, tuple | list) else (result,):
            if isinstance(output, Tensor):
                self._storages.add(output.untyped_storage())
        self.peak_bytes = max(self.peak_bytes, sum(s.nbytes() for s in self._storages))
        return result
