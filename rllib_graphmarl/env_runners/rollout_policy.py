"""Selects one group's actions during sampling, from a script or an actor."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.env_runners.exploration import (
    Exploration,
    ExplorationContext,
    EZGreedy,
    sample_boltzmann_actions,
)
from rllib_graphmarl.envs.hooks import ScriptedPolicy
from rllib_graphmarl.kernels.arrays import get_device, to_device, to_numpy
from rllib_graphmarl.kernels.noise import RandomGenerator
from rllib_graphmarl.models.actor import Actor, ActorOutput
from rllib_graphmarl.models.q_actors import QActor
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.state_dicts import StateDict, unpack_state

EXPLORATION_STATE = "exploration_state"


class RolloutPolicy:
    """Runs a scripted policy.

    Args:
        select_actions: Maps a group's `[num_envs]` step and a generator to its actions.
    """

    hidden_state_size = 0

    def __init__(self, select_actions: ScriptedPolicy) -> None:
        self.select_actions = select_actions
        self.hidden_state: Any = np.zeros(0, np.float32)

    def reset_state(self, num_envs: int, num_agents: int, device: torch.device | None) -> None:
        """Start new episodes, whose time steps are on `device`, or in NumPy if that is None."""
        hidden_state = np.zeros((num_envs, num_agents, self.hidden_state_size), np.float32)
        self.hidden_state = to_device(hidden_state, device)

    def pop_metrics(self) -> Counter[str]:
        """Return the totals since the last call, with the `agent_steps` to divide them by."""
        return Counter()

    def get_state(self) -> StateDict:
        return {"hidden_state": to_numpy(self.hidden_state).copy()}

    def set_state(self, state: StateDict) -> None:
        self.hidden_state = to_device(state["hidden_state"].copy(), get_device(self.hidden_state))


class ActorRolloutPolicy(RolloutPolicy):
    """Runs an actor. `set_exploration` adds exploration.

    Args:
        actor: The group's actor, on its device.
        explore_duration: Steps for which a random action is repeated, or `zeta`.
        deterministic: Without exploration, select the mode even if the actor is stochastic.
        exploration: Replaces epsilon-greedy.
    """

    def __init__(
        self,
        actor: Actor,
        explore_duration: int | str = 1,
        *,
        deterministic: bool = False,
        exploration: Exploration | None = None,
    ) -> None:
        super().__init__(self._select_actions)
        self.actor, self.hidden_state_size = actor, actor.hidden_state_size
        self.explore_duration, self.deterministic = explore_duration, deterministic
        self.exploration = exploration and exploration.to(actor.device).requires_grad_(False)
        self._explore: Callable[..., Tensor] | None = self.exploration
        if not exploration and explore_duration == 1 and isinstance(actor, QActor) and actor.regret:
            self._explore = partial(sample_boltzmann_actions, actor)
        self.explore = self.uses_epsilon = False
        self._epsilon = torch.zeros((), device=actor.device)
        self._metric_names = actor.get_metric_names()
        self._metric_totals = self._epsilon.new_zeros(1 + len(self._metric_names)).double()

    def set_exploration(self, explore: bool, epsilon: float) -> None:
        """Select the actions of training if `explore`, with random ones at the rate `epsilon`."""
        self.explore = explore
        has_random_actions = epsilon > 0 and bool(self.actor.layout.discrete)
        self.uses_epsilon = explore and (has_random_actions or bool(self.exploration))
        self._epsilon.fill_(epsilon)

    def reset_state(self, num_envs: int, num_agents: int, device: torch.device | None) -> None:
        super().reset_state(num_envs, num_agents, device)
        layout = self.actor.layout
        shape = (1, num_envs, num_agents, *[len(layout.discrete)] * layout.is_composite)
        self._ez_greedy = EZGreedy(self.explore_duration, shape, self.actor.device)
        state_size = self.exploration.state_size if self.exploration else 0
        self._exploration_state = self._epsilon.new_zeros(1, num_envs, num_agents, state_size)

    def pop_metrics(self) -> Counter[str]:
        if not self._metric_names:
            return Counter()
        totals = zip(
            ["agent_steps", *self._metric_names], self._metric_totals.tolist(), strict=True
        )
        self._metric_totals.zero_()
        return Counter(
            {name: int(total) if total.is_integer() else total for name, total in totals}
        )

    def get_state(self) -> StateDict:
        state = super().get_state() | {
            "repeated_action": to_numpy(self._ez_greedy.repeated_action[0]).copy(),
            "remaining_repeats": to_numpy(self._ez_greedy.remaining_repeats[0]).copy(),
        }
        if self._exploration_state.numel():
            state[EXPLORATION_STATE] = to_numpy(self._exploration_state).copy()
        return state

    def set_state(self, state: StateDict) -> None:
        state = dict(state)
        saved = state.pop(EXPLORATION_STATE, np.zeros(0))
        self._exploration_state.zero_()
        if saved.shape == self._exploration_state.shape:  # A resumed run may change `exploration`.
            self._exploration_state.copy_(torch.tensor(saved))
        _, *arrays = unpack_state(state, "hidden_state", "repeated_action", "remaining_repeats")
        super().set_state(state)
        self._ez_greedy.repeated_action.copy_(torch.tensor(arrays[0]))
        self._ez_greedy.remaining_repeats.copy_(torch.tensor(arrays[1]))

    def compute_step(
        self, step: TimeStep[Tensor], rng: RandomGenerator, samples: bool, uses_epsilon: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the actions and the next hidden state.

        Args:
            step: A raw `[1, num_envs]` step.
            rng: The generator to sample and explore with.
            samples: Whether to sample from the actor instead of selecting its mode.
            uses_epsilon: Whether to apply `exploration` or epsilon-greedy.
        """
        actor = self.actor
        output = actor.select_actions(actor.preprocess_step(step), rng if samples else None)
        actions, hidden_state, metrics, *_ = output
        if self._metric_names:
            values = [
                step.active,
                *(metrics.get(n, step.active & False) for n in self._metric_names),
            ]
            totals = (
                torch.stack(values).where(step.active, 0).flatten(1).sum(1, dtype=torch.float64)
            )
            self._metric_totals.add_(totals)
        if uses_epsilon:
            if "decisions_saved" in metrics:  # Only an agent whose trigger fired can explore.
                step = step._replace(active=step.active & ~metrics["decisions_saved"])
            arguments = step, actions, self._epsilon, rng
            if self._explore:
                actions = self._apply_exploration(self._explore, step, output, rng)
            elif actor.layout.is_index:
                actions = self._ez_greedy(*arguments)
            else:
                actions = self._ez_greedy.replace_components(actor.layout, *arguments)
        return actions[0].to(step.action.dtype), hidden_state[0]

    def _apply_exploration(
        self,
        exploration: Callable[..., Tensor],
        step: TimeStep[Tensor],
        output: ActorOutput,
        rng: RandomGenerator,
    ) -> Tensor:
        state = self._exploration_state.masked_fill_(step.is_first[..., None], 0)
        actions = exploration(step, output, ExplorationContext(self._epsilon, state, rng))
        if actions.shape != output.action.shape:
            raise UserError(
                f"{type(exploration).__name__}.forward returned the shape {tuple(actions.shape)}, "
                f"but output.action has {tuple(output.action.shape)}."
            )
        active = step.active if self.actor.layout.is_index else step.active[..., None]
        return actions.where(active, output.action)

    def _select_actions(self, step: TimeStep[Any], rng: RandomGenerator) -> Any:
        actor, device = self.actor, get_device(step.obs)
        is_stochastic = actor.is_stochastic and not self.deterministic
        samples = actor.explores_by_sampling if self.explore else is_stochastic
        with torch.no_grad() if device else torch.inference_mode():
            outputs = self.compute_step(actor.convert_step(step), rng, samples, self.uses_epsilon)
        actions, self.hidden_state = (to_device(output, device) for output in outputs)
        return actions
