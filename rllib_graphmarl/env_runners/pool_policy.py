"""Runs a pool of policies, of which each episode samples one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.env_runners.fixed_policies import make_rollout_policy
from rllib_graphmarl.env_runners.opponents import Opponent, Snapshots
from rllib_graphmarl.env_runners.rollout_policy import ActorRolloutPolicy, RolloutPolicy
from rllib_graphmarl.envs.base import TeamEnv
from rllib_graphmarl.utils.state_dicts import StateDict

type PolicyVersions = Mapping[int, RolloutPolicy]
"""A pool member: snapshots by their step count, or a single fixed policy under the key 0."""


class PoolRolloutPolicy(RolloutPolicy):
    """Samples a member, and then one of its versions, whenever all of the group's agents are new.

    Args:
        members: Their versions may change between steps. The oldest replaces a removed one.
    """

    def __init__(self, members: Sequence[PolicyVersions]) -> None:
        super().__init__(self._select_actions)
        self._members = members
        self.hidden_state_size = max(p.hidden_state_size for m in members for p in m.values())

    def reset_state(self, num_envs: int, num_agents: int, device: torch.device | None) -> None:
        super().reset_state(num_envs, num_agents, device)
        self._assignments = np.zeros((num_envs, 2), np.int64)
        """Each environment's member index and version."""

    def get_state(self) -> StateDict:
        return super().get_state() | {"assignments": self._assignments.copy()}

    def set_state(self, state: StateDict) -> None:
        super().set_state(state)
        self._assignments = state["assignments"].copy()

    def _select_actions(self, step: TimeStep[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        is_acting = step.active.any(1)
        for env_index in np.flatnonzero(is_acting & ~(step.active & ~step.is_first).any(1)):
            index = int(rng.integers(len(self._members)))
            versions = sorted(self._members[index])
            self._assignments[env_index] = index, versions[rng.integers(len(versions))]
        actions, self.hidden_state = np.zeros_like(step.action), self.hidden_state.copy()
        for index, version in np.unique(self._assignments[is_acting], axis=0).tolist():
            member = self._members[index]
            policy = member.get(version) or member[min(member)]
            rows = is_acting & (self._assignments == (index, version)).all(1)
            size = policy.hidden_state_size
            inputs = step._replace(hidden_state=step.hidden_state[..., :size])
            if isinstance(policy, ActorRolloutPolicy):
                actions[rows] = policy.select_actions(inputs.slice_fields(rows), rng)
                self.hidden_state[rows, :, :size] = policy.hidden_state
            else:  # A scripted policy may read the arrays of its environment, which have all rows.
                actions[rows] = policy.select_actions(inputs, rng)[rows]
        return actions


def make_opponent_policy(
    opponent: Opponent,
    env: TeamEnv,
    snapshots: Mapping[str, PolicyVersions],
    *,
    deterministic: bool = False,
) -> RolloutPolicy:
    """Return the `RolloutPolicy` that runs `opponent` in `env`.

    Args:
        opponent: A fixed policy or a pool.
        env: Provides the scripted policies.
        snapshots: The snapshots of each source group.
        deterministic: Whether saved actors select their mode.
    """

    def make_policy(member: Any) -> RolloutPolicy:
        policy = make_rollout_policy(member, env)
        if isinstance(policy, ActorRolloutPolicy):
            policy.deterministic = deterministic
        return policy

    if not isinstance(opponent, list):
        return make_policy(opponent)
    return PoolRolloutPolicy(
        [snapshots[m.source] if isinstance(m, Snapshots) else {0: make_policy(m)} for m in opponent]
    )
