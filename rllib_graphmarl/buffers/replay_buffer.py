"""The buffer of off-policy algorithms."""

import logging
from collections.abc import Iterator
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field

from rllib_graphmarl.buffers.replay_storage import ReplayMode, ReplayStorage
from rllib_graphmarl.data.batch import TrainBatch
from rllib_graphmarl.data.rollout import Rollout
from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.losses.minibatches import SequenceOptions
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.options import Fraction, NonNegativeInt
from rllib_graphmarl.utils.schedules import FractionSchedule
from rllib_graphmarl.utils.state_dicts import StateDict, unpack_state


class ReplayOptions(SequenceOptions):
    replay_capacity: Annotated[int, Field(ge=100)] | None = None
    """Capacity of the replay buffer, in steps. None: `default_replay_capacity`, up to 1 GB."""
    default_replay_capacity: Annotated[int, Field(ge=100)] = 100_000
    """The capacity if `replay_capacity` is None and that many steps fit in 1 GB.

    It is raised to three samples per runner, or to three episodes per environment if those are
    what is replayed.
    """
    replay_mode: ReplayMode | Literal["auto"] = "auto"
    """The unit of sampling. `auto`: chunks with a GRU or lambda returns, otherwise transitions."""
    env_steps_per_update: Annotated[float, Field(ge=0.001)] = 16.0
    """Environment steps per gradient step, independent of the number of env runners."""
    num_steps_sampled_before_learning_starts: NonNegativeInt = 500
    """Environment steps to collect before the first update."""
    sample_with_replacement: bool = False
    """Sample each replayed step independently, which replays some often and others never.

    False: a full buffer replays every step equally often. `prioritize_replay` ignores this.
    """
    prioritize_replay: bool = False
    """Replay steps with large TD errors more often (Schaul et al., 2016)."""
    priority_exponent: Fraction = 0.6
    """With `prioritize_replay`, a priority is the absolute TD error to this power (alpha)."""
    importance_exponent: FractionSchedule = [[0, 0.4], [1, 1.0]]
    """With `prioritize_replay`, the exponent (beta) of the TD loss's importance weights.

    1 fully corrects the bias of prioritized sampling.
    """


class ReplayBuffer:
    """Yields batches from a `ReplayStorage`, at a fixed ratio of updates to environment steps.

    Args:
        group: The group whose steps are stored.
        storage: The ring storage.
        options: Sets the update ratio and the warm-up.
        shard_size: Transitions in each shard of a batch.
        num_shards: Independent shards in a batch: one per learner and ensemble member.
        rng: The generator for sampling.
        example_step: A `[1]` time step with the shapes of those to store.
    """

    def __init__(
        self,
        group: str,
        storage: ReplayStorage,
        options: ReplayOptions,
        *,
        shard_size: int,
        num_shards: int,
        rng: np.random.Generator,
        example_step: TimeStep[np.ndarray],
    ) -> None:
        self.group, self.storage, self.options, self._rng = group, storage, options, rng
        self._shard_size, self._num_shards, self._example_step = (
            shard_size,
            num_shards,
            example_step,
        )
        self.full_bytes = ReplayStorage.get_row_bytes(example_step, storage.mode) * storage.capacity
        self._num_env_steps_added, self._pending_env_steps = 0, 0.0

    def move_to_device(self, device: torch.device) -> None:
        """Allocate the storage on `device`. Call this before adding steps."""
        self.storage.allocate_steps(self._example_step, device)

    def add_rollout(self, rollout: Rollout) -> None:
        storage, warmup = self.storage, self.options.num_steps_sampled_before_learning_starts
        storage.add_steps(rollout.steps[self.group], rollout.runner_index, rollout.start_row)
        self._num_env_steps_added += rollout.num_env_steps
        steps_after_warmup = max(0, self._num_env_steps_added - warmup)
        self._pending_env_steps += min(rollout.num_env_steps, steps_after_warmup)
        if not storage.num_valid_starts and storage.num_rows_written > 2 * storage.capacity:
            raise UserError(
                f"A replay buffer of {storage.capacity:,} steps holds no whole episode. "
                "Raise replay_capacity, or set replay_mode=chunks."
            )

    def iterate_batches(self, *, final: bool = False) -> Iterator[TrainBatch]:
        steps_per_update = self.options.env_steps_per_update
        while self.storage.num_valid_starts and self._pending_env_steps >= steps_per_update:
            self._pending_env_steps -= steps_per_update
            yield self.storage.sample(self._shard_size, self._num_shards, self._rng)

    def get_metrics(self) -> dict[str, float]:
        size = len(self.storage)
        return {"replay_size": size, "replay_fill": size / self.storage.capacity}

    def get_state(self, *, copy: bool = True) -> StateDict:
        return {
            "storage": self.storage.get_state(copy=copy),
            "rng": self._rng.bit_generator.state,
            "num_env_steps_added": self._num_env_steps_added,
            "pending_env_steps": self._pending_env_steps,
        }

    def set_state(self, state: StateDict) -> None:
        keys = ("storage", "rng", "num_env_steps_added", "pending_env_steps")
        storage_state, rng_state, *counters = unpack_state(state, *keys)
        if storage_state["mode"] != self.storage.mode:
            raise UserError(f"The checkpoint's replay_mode is {storage_state['mode']}; keep it.")
        if not self.storage.is_compatible(storage_state, self._example_step):
            logging.getLogger(__name__).warning(
                f"The saved replay of {self.group} has steps of another shape, so it starts empty."
            )
            return
        self.storage.set_state(storage_state)
        self._rng.bit_generator.state = rng_state
        self._num_env_steps_added, self._pending_env_steps = counters
