"""One group's networks as an RLModule."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor

from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.losses.objective import Objective
from rllib_graphmarl.models.actor import Actor
from rllib_graphmarl.models.weight_average import WeightAverage
from rllib_graphmarl.utils.allocator import configure_allocator
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.ray_private import suppress_notice

suppress_notice("RLModule(config=[RLModuleConfig object])")  # RLlib itself builds that object.

AVERAGE_PREFIX = "average."
STATE_NORMALIZER = "objective.state_normalizer."
Weights = dict[str, np.ndarray]


class TeamModule(TorchRLModule):
    """An `actor` and, on a learner, its `objective` and optional weight `average`.

    An inference-only module that receives averaged weights uses those.
    """

    actor: Actor
    objective: Objective
    average: WeightAverage | None

    def setup(self) -> None:
        configure_allocator()
        self.options = options = self.model_config["config"]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.model_config["seed"])
            self.actor = options.actor_class(self.model_config["dims"], options)
            if not self.inference_only:
                self.objective = options.objective_class(self.actor, options)
        fraction = 0 if self.inference_only else options.weight_averaging
        self.average = WeightAverage(self.actor.networks, fraction) if fraction else None
        self._copy_plans: dict[Hashable, dict[torch.dtype, tuple[list[Tensor], list[Tensor]]]] = {}

    def get_state(self, *_: object, inference_only: bool = False, **__: object) -> Weights:
        tensors = self.actor.state_dict(prefix="actor.") if inference_only else self.state_dict()
        if inference_only and self.average:
            tensors |= self.average.state_dict(prefix=AVERAGE_PREFIX)
        return {name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()}

    def set_state(self, state: Weights) -> None:
        tensors = self.state_dict()
        if self.inference_only:
            state = {
                n: state.get(AVERAGE_PREFIX + n.removeprefix("actor."), state[n]) for n in state
            }
        if not self.inference_only and not self._has_matching_state_normalizer(state):
            # Any network that reads a state of another size fails the shape check below.
            state = state | {
                n: t.cpu().numpy() for n, t in tensors.items() if n.startswith(STATE_NORMALIZER)
            }
        # Env runners send and receive only the actor.
        is_full = not self.inference_only and any(name.startswith("objective.") for name in state)
        required_prefixes = ("actor.", "objective.") if is_full else "actor."
        for name in sorted(tensors.keys() ^ state.keys()):
            if name.startswith(required_prefixes):
                raise UserError(f"The saved weights do not fit this network: only one has {name}.")
        for name, tensor in tensors.items():
            if name not in state:
                continue
            if state[name].shape != tensor.shape:
                raise UserError(
                    f"The saved weights do not fit this network: {name} has the shape "
                    f"{state[name].shape}, not {tuple(tensor.shape)}. "
                    "A new run with init_from (--init-from) takes the weights that fit."
                )
            tensor.copy_(torch.tensor(state[name]))
        if self.average and f"{AVERAGE_PREFIX}updates" not in state:
            self.average.reset_average()

    def copy_actor_from(self, source: TeamModule, *, averaged: bool) -> None:
        """Copy the weights of a learner's actor. `averaged`: their average, if there is one."""
        if (key := (source, averaged)) not in self._copy_plans:
            tensors = source.actor.state_dict(keep_vars=True)
            if averaged and source.average:
                tensors |= source.average.state_dict(keep_vars=True)
            by_dtype = self._copy_plans[key] = defaultdict(lambda: ([], []))
            for name, target in self.actor.state_dict(keep_vars=True).items():
                by_dtype[target.dtype][0].append(target)
                by_dtype[target.dtype][1].append(tensors[name])
        with torch.no_grad():
            for targets, sources in self._copy_plans[key].values():
                torch._foreach_copy_(targets, sources)

    def _has_matching_state_normalizer(self, state: Weights) -> bool:
        mean = self.objective.state_normalizer.mean
        return state.get(f"{STATE_NORMALIZER}mean", mean).shape == mean.shape

    def _forward(
        self, batch: dict[str, Any], rng: np.random.Generator | None = None
    ) -> dict[str, Any]:
        """Compute actions for `batch["obs"]`, a `[num_envs]` `TimeStep` of NumPy arrays."""
        step: TimeStep[np.ndarray] = batch[Columns.OBS]
        if not isinstance(step, TimeStep):
            raise UserError(
                "This module acts on a whole team. Use algo.save_policy and load_policy."
            )
        action, hidden_state, _ = self.actor.compute_actions(step, rng)
        return {Columns.ACTIONS: action, Columns.STATE_OUT: hidden_state}

    def _forward_exploration(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return self._forward(batch, kwargs.get("rng") or np.random.default_rng())


def remove_averaged_weights(state: Weights) -> Weights:
    """Return the trained weights, which exploration uses, without their average."""
    return {name: array for name, array in state.items() if not name.startswith(AVERAGE_PREFIX)}
