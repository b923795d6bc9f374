"""Selects the device that a run trains on."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from typing import NamedTuple

import torch

from rllib_graphmarl.algorithms.algorithm_config import TeamConfig
from rllib_graphmarl.env_runners.multi_agent_spec import MultiAgentSpec
from rllib_graphmarl.kernels.dispatch import CAN_RUN_TRITON
from rllib_graphmarl.utils.errors import UserError

COMPILE_MIN_GRADIENT_STEPS, COMPILE_MIN_SECONDS = 200_000, 180
"""A shorter run is unlikely to regain the time that `torch.compile` takes."""


class DeviceChoice(NamedTuple):
    uses_gpu: bool
    reason: str


def select_device(config: TeamConfig, spec: MultiAgentSpec) -> DeviceChoice:
    """Decide whether the learners use a GPU. Raise a `UserError` if a requested one is missing."""
    has_networks = all(group.has_network for group in spec.group_configs.values())
    if config.device == "cpu":
        return DeviceChoice(False, "device=cpu")
    is_requested = config.device == "cuda" or config.num_gpus_per_learner
    runner_needs_gpu = config.num_gpus_per_env_runner and not config.num_env_runners
    if (runner_needs_gpu or (is_requested and not config.num_learners)) and not has_gpu():
        raise UserError(
            "The config requests a GPU in this process, but CUDA is not available. "
            "To train on the CPU, set device=cpu."
        )
    if is_requested and not has_networks:
        raise UserError("Tabular algorithms train only on the CPU. Set device=cpu.")
    if is_requested:
        return DeviceChoice(True, "requested")
    # `auto` keeps to the CPU: the default options have not been timed on a GPU.
    may_use_gpu = has_networks and has_gpu()
    return DeviceChoice(False, "set device=cuda to use the GPU" if may_use_gpu else "device=auto")


def should_compile(config: TeamConfig) -> bool:
    """Return whether Triton can run, and each of the budgets that apply is large."""
    if not CAN_RUN_TRITON or (config.budget_seconds or inf) < COMPILE_MIN_SECONDS:
        return False
    if config.budget_seconds and not config.budget_steps:
        return True
    steps = config.budget_steps or config.default_steps
    return steps >= COMPILE_MIN_GRADIENT_STEPS * config.get_steps_per_gradient_step()


def apply_device_choice(config: TeamConfig, choice: DeviceChoice) -> None:
    """Resolve the GPU counts and `torch_compile` in a worker's `config`."""
    config.num_gpus_per_learner = (config.num_gpus_per_learner or 1) if choice.uses_gpu else 0
    if config.device == "cpu":
        config.num_gpus_per_env_runner = 0
    if config.torch_compile is None:
        config.torch_compile = should_compile(config)


@contextmanager
def run_on_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Queue the block's GPU work on `stream`, if there is one, and wait for it at the end."""
    if stream is None:
        yield
        return
    stream.wait_stream(torch.cuda.current_stream(stream.device))
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        stream.synchronize()


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Raise a `UserError` if the GPU runs out of memory in the block."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The GPU is out of memory. Lower train_batch_size, minibatch_size, replay_capacity or "
            f"num_envs_per_env_runner, or set device=cpu. {str(error).partition(' Of the')[0]}"
        ) from error


def has_gpu() -> bool:
    return torch.cuda.is_available()
