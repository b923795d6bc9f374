"""The base config of off-policy algorithms."""

import numpy as np

from rllib_graphmarl.algorithms import adaptive_defaults
from rllib_graphmarl.algorithms.algorithm_config import TeamConfig
from rllib_graphmarl.algorithms.memory import require_memory
from rllib_graphmarl.buffers.replay_buffer import ReplayBuffer, ReplayOptions
from rllib_graphmarl.buffers.replay_priorities import PrioritizedReplayStorage
from rllib_graphmarl.buffers.replay_storage import ReplayMode, ReplayStorage
from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.losses.td_targets import TDTargetOptions
from rllib_graphmarl.utils.errors import UserError

DEFAULT_BYTES = 10**9
MIN_STEPS_PER_SAMPLE, MAX_STEPS_PER_SAMPLE, UPDATES_PER_SAMPLE = 128, 512, 4
MIN_SAMPLES_PER_RUNNER = 3


class ReplayConfig(TeamConfig, TDTargetOptions, ReplayOptions):
    """Base config of algorithms that train on batches from a replay buffer."""

    off_policy = True

    optimizer = "muon"
    lr = 3e-3
    lr_final_scale = 0.02
    layer_norm = True
    train_batch_size = 256
    env_steps_per_update = adaptive_defaults.get_steps_per_update
    tau = adaptive_defaults.get_tau
    n_step = 3

    def get_replay_mode(self) -> ReplayMode:
        """Return the option `replay_mode`, with `auto` resolved."""
        if self.replay_mode != "auto":
            return self.replay_mode
        return "chunks" if self.use_gru or self.lambda_ else "transitions"

    def get_default_steps_per_sample(self) -> int:
        update_steps = min(
            UPDATES_PER_SAMPLE * int(self.env_steps_per_update), MAX_STEPS_PER_SAMPLE
        )
        return max(MIN_STEPS_PER_SAMPLE, update_steps, self.num_envs_per_env_runner)

    def get_steps_per_gradient_step(self) -> float:
        return self.env_steps_per_update / len(self.get_communication_classes())

    def build_buffer(
        self, group: str, example_step: TimeStep[np.ndarray], rng: np.random.Generator
    ) -> ReplayBuffer:
        mode = self.get_replay_mode()
        row_bytes = ReplayStorage.get_row_bytes(example_step, mode)
        min_capacity = 8 * self.num_envs_per_env_runner
        default_capacity = min(self._get_default_capacity(), DEFAULT_BYTES // row_bytes)
        capacity = self.replay_capacity or max(min_capacity, default_capacity)
        if capacity < min_capacity:
            raise UserError(f"replay_capacity must be at least {min_capacity}: 8 steps per env.")
        require_memory("A replay buffer", "replay_capacity", capacity, row_bytes)
        window_length = self.n_step if mode == "transitions" else self.max_seq_len
        storage = (
            PrioritizedReplayStorage(capacity, mode, window_length, self.priority_exponent)
            if self.prioritize_replay
            else ReplayStorage(
                capacity, mode, window_length, with_replacement=self.sample_with_replacement
            )
        )
        num_learners = self.num_learners or 1
        shard_size = self.total_train_batch_size // num_learners
        num_shards = num_learners * len(self.get_communication_classes())
        return ReplayBuffer(
            group,
            storage,
            self,
            shard_size=shard_size,
            num_shards=num_shards,
            rng=rng,
            example_step=example_step,
        )

    def _get_default_capacity(self) -> int:
        """Return `default_replay_capacity`, raised to hold several samples of every runner."""
        num_steps = self.get_steps_per_sample()
        if self.get_replay_mode() == "episodes":  # A window is valid once its episode has ended.
            num_steps = max(num_steps, self.num_envs_per_env_runner * (self.episode_length or 0))
        num_samples = MIN_SAMPLES_PER_RUNNER * max(1, self.num_env_runners or 0)
        return max(self.default_replay_capacity, num_samples * num_steps)

    def validate(self) -> None:
        super().validate()
        if self.lambda_ and self.n_step > 1:
            if "n_step" not in self._inherited and "lambda_" not in self._inherited:
                raise UserError("Set n_step or lambda_, not both.")
            # The explicit option overrides the default of the other.
            self.__dict__.update({"n_step": 1} if "n_step" in self._inherited else {"lambda_": 0.0})
        if self.get_replay_mode() == "transitions" and (self.use_gru or self.lambda_):
            raise UserError("A GRU and lambda returns need replay_mode=chunks or episodes.")
