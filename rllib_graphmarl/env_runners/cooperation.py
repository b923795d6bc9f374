"""Evidence of cooperation between groups, from a short seeded rollout of random actions."""

from dataclasses import replace

import numpy as np

from rllib_graphmarl.data.graph import GraphOptions
from rllib_graphmarl.data.time_step import PADDING_INDEX, TimeStep
from rllib_graphmarl.env_runners.exploration import sample_random_actions
from rllib_graphmarl.envs.base import TeamEnv
from rllib_graphmarl.envs.wrappers.pettingzoo_vector_env import PettingZooVectorEnv

MIN_STEPS, MAX_STEPS, MAX_AGENT_STEPS = 40, 400, 20_000
"""The budget counts steps, not seconds, so that every machine gets the same result."""
OPPOSED_CORRELATION = -0.9
MIN_OPPOSED_OUTLIERS, MIN_OPPOSED_FRACTION = 2, 0.9


class CooperationProbe:
    """Records rewards and edges on construction. Methods take indices into `env.spec.groups`.

    Args:
        env: A batch of one environment, which the probe resets and steps.
    """

    def __init__(self, env: TeamEnv) -> None:
        self._env, self._group_ids = env, env.spec.group_ids
        self._group_count = len(env.spec.groups)
        self._group_by_agent = dict(zip(env.spec.agents, self._group_ids.tolist(), strict=True))
        self._edges = np.zeros((self._group_count, self._group_count), bool)
        self._timesteps: list[int] = []
        self._reward_rows: list[np.ndarray] = []
        self.error: str | None = None
        """The exception that ended the rollout early. Training reports it, or recovers from it."""
        if not isinstance(env, PettingZooVectorEnv) and type(env).graph is not TeamEnv.graph:
            env.vector_config = replace(env.vector_config, graph=GraphOptions())
        try:
            self._run_episodes()
        except Exception as error:
            self.error = repr(error)
        self.step_count = len(self._reward_rows)
        # `[steps, 2, groups]`: each group's mean and total reward; NaN if it has no agent.
        self._rewards = np.reshape(self._reward_rows, (-1, 2, self._group_count))

    def has_edges(self, first: int, second: int) -> bool:
        """Return True if the environment lists an agent of one group as a neighbor of the other."""
        return bool(self._edges[first, second] or self._edges[second, first])

    def has_equal_rewards(self, first: int, second: int) -> bool:
        """Return True if the mean rewards are always equal, and not a function of the timestep."""
        timesteps, rewards = self._select_rewards(first, second)
        means = rewards[:, 0]
        if not np.allclose(means[:, 0], means[:, 1], rtol=1e-5, atol=1e-8):
            return False
        _, first_indices, inverse = np.unique(timesteps, return_index=True, return_inverse=True)
        return not np.allclose(means[:, 0], means[first_indices[inverse], 0], rtol=1e-5, atol=1e-8)

    def has_opposed_rewards(self, first: int, second: int) -> bool:
        """Return True if the rewards cancel, are anticorrelated, or have opposite outliers."""
        _, rewards = self._select_rewards(first, second)
        if not rewards.any():
            return False
        means, totals = rewards.swapaxes(0, 1)
        if np.allclose(totals[:, 0], -totals[:, 1]):
            return True
        if np.ptp(means, axis=0).all() and np.corrcoef(means.T)[0, 1] <= OPPOSED_CORRELATION:
            return True
        # A rare event, such as a capture, among rewards that are otherwise unrelated.
        low, high = np.quantile(means, (0.25, 0.75), axis=0)
        margin = 1.5 * (high - low)  # Tukey's fences.
        products = (means - means.clip(low - margin, high + margin)).prod(-1)
        threshold = max(MIN_OPPOSED_OUTLIERS, MIN_OPPOSED_FRACTION * np.count_nonzero(products))
        return bool(np.count_nonzero(products < 0) >= threshold)

    def _select_rewards(self, first: int, second: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the timesteps at which both groups had agents, and their rewards there."""
        rewards = self._rewards[:, :, [first, second]]
        is_valid = ~np.isnan(rewards).any((1, 2))
        return np.array(self._timesteps, np.int64)[is_valid], rewards[is_valid]

    def _run_episodes(self) -> None:
        env, rng = self._env, np.random.default_rng(0)
        budget = min(MAX_STEPS, max(MIN_STEPS, MAX_AGENT_STEPS // len(env.spec.agents)))
        while (remaining := budget - len(self._reward_rows)) > 0:
            step = env.reset([len(self._reward_rows)])
            self._record_edges(step)
            # At least two episodes, so that rewards can be compared at the same timestep.
            for timestep in range(min(remaining, (budget + 1) // 2)):
                was_active = step.active[0]
                actions = sample_random_actions(step, rng).astype(step.action.dtype)
                step = env.step(actions, restart=False)
                self._record_edges(step)
                self._record_rewards(timestep, step.reward[0], was_active)
                if step.done[0]:
                    break

    def _record_rewards(self, timestep: int, reward: np.ndarray, was_active: np.ndarray) -> None:
        totals = np.bincount(self._group_ids, reward, self._group_count)
        counts = np.bincount(self._group_ids, was_active | (reward != 0), self._group_count)
        self._reward_rows.append(np.array([totals / np.where(counts, counts, np.nan), totals]))
        self._timesteps.append(timestep)

    def _record_edges(self, step: TimeStep[np.ndarray]) -> None:
        is_edge = (step.neighbors[0] != PADDING_INDEX) & step.alive_mask[0, :, None]
        targets, slots = np.nonzero(is_edge)
        sources = step.neighbors[0, targets, slots]
        self._edges[self._group_ids[targets], self._group_ids[sources]] = True
        groups = self._group_by_agent
        for agent, info in self._env.get_agent_infos(0).items():
            if agent in groups:
                neighbors = [groups[a] for a in info.get("neighbors", ()) if a in groups]
                self._edges[groups[agent], neighbors] = True
