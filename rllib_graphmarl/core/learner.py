"""RLlib's `Learner`, which holds each group's module, optimizer and updater."""

from collections.abc import Collection
from copy import deepcopy
from typing import Any

import numpy as np
from ray.rllib.core import COMPONENT_OPTIMIZER
from ray.rllib.core.learner.training_data import TrainingData
from torch import Tensor, distributed

from rllib_graphmarl.core.optimizer import FlatOptimizer
from rllib_graphmarl.core.updater import GroupUpdater, UpdateResult
from rllib_graphmarl.utils.ray_private import LearnerBase
from rllib_graphmarl.utils.schedules import TrainingProgress
from rllib_graphmarl.utils.seeds import SeedStream, make_seed_sequence
from rllib_graphmarl.utils.state_dicts import StateDict


class TeamLearner(LearnerBase):
    """RLlib's `Learner` for every algorithm. Each group has a `TeamModule` and an optimizer."""

    config: Any = None

    def __repr__(self) -> str:
        """Ray shows this in its dashboard and logs, and may call it before the constructor."""
        return f"{self.config.run_name}: learner" if self.config else "learner"

    def build(self) -> None:
        super().build()
        seed = self.config.learner_config_dict["seed"]
        self.rng = np.random.default_rng(
            make_seed_sequence(seed, SeedStream.LEARNER, self.learner_index)
        )
        reduce = self._reduce_tensor if self.config.num_learners > 1 else None
        self.updaters = {
            group: GroupUpdater(module, self.get_optimizer(group), self.rng, self.config, reduce)
            for group, module in self.module.items()
        }

    def configure_optimizers_for_module(self, module_id: str, config: object = None) -> None:
        module = self.module[module_id]
        parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        optimizer = FlatOptimizer(parameters, module.options.grad_clip, module.options)
        self.register_optimizer(
            module_id=module_id, optimizer=optimizer, params=list(parameters.values())
        )

    def update(
        self,
        *,
        training_data: TrainingData,
        timesteps: TrainingProgress,
        started_groups: Collection[str] = (),
        **_: object,
    ) -> dict[str, UpdateResult]:
        """Run the updates of one training step, and return each group's result.

        Args:
            training_data: Its `batch` maps each group to any number of batches.
            timesteps: The progress at which schedules are evaluated.
            started_groups: Groups that had a batch of this training step in an earlier call.
                The others update their normalizers from their first batch.
        """
        return {
            group: self.updaters[group].run_updates(batches, timesteps, group not in started_groups)
            for group, batches in training_data.batch.items()
        }

    def compute_loss_for_module(self, **_: object) -> Tensor:
        raise NotImplementedError("Losses come from the module's objective, through `update`.")

    def get_state(self, components: str | list[str] | None = None, **kwargs: Any) -> StateDict:
        """Return RLlib's state, with optimizer moments keyed by group and parameter name."""
        state = super().get_state(components, **kwargs)
        if COMPONENT_OPTIMIZER in state:
            optimizers = {group: self.get_optimizer(group).get_moments() for group in self.updaters}
            state |= {COMPONENT_OPTIMIZER: optimizers, "rng": self.rng.bit_generator.state}
        return state

    def set_state(self, state: StateDict) -> None:
        super().set_state(deepcopy({k: v for k, v in state.items() if k != COMPONENT_OPTIMIZER}))
        if COMPONENT_OPTIMIZER in state:
            for group in self.updaters:
                self.get_optimizer(group).set_moments(state[COMPONENT_OPTIMIZER][group])
            if self.learner_index == 0:
                self.rng.bit_generator.state = state["rng"]

    def _reduce_tensor(self, tensor: Tensor) -> None:
        """Replace `tensor` by its mean over the learners."""
        distributed.all_reduce(tensor.div_(self.config.num_learners))
