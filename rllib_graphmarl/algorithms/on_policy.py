"""The base config of on-policy algorithms."""

from math import ceil

import numpy as np

from rllib_graphmarl.algorithms.algorithm_config import TeamConfig
from rllib_graphmarl.buffers.rollout_buffer import RolloutBuffer
from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.utils.errors import UserError


class OnPolicyConfig(TeamConfig):
    """Base config of algorithms that train on the latest rollouts and then discard them."""

    def get_default_steps_per_sample(self) -> int:
        return ceil(self.total_train_batch_size / (self.num_env_runners or 1))

    def build_buffer(
        self, group: str, example_step: TimeStep[np.ndarray], rng: np.random.Generator
    ) -> RolloutBuffer:
        return RolloutBuffer(group, self.total_train_batch_size, example_step)

    def validate(self) -> None:
        super().validate()
        if self.num_envs_per_env_runner < self.num_learners:
            raise UserError("num_envs_per_env_runner must be at least num_learners.")
