"""Accumulates the statistics of running episodes."""

import numpy as np

from rllib_graphmarl.data.episode_statistics import NUM_COUNT_COLUMNS
from rllib_graphmarl.envs.base import TeamEnv
from rllib_graphmarl.kernels.jit import compile_kernel


class EpisodeStatisticsTracker:
    """Sums each agent's rewards and steps in the current episode of each environment."""

    def __init__(self, env: TeamEnv) -> None:
        self.returns = np.zeros(env.active.shape)
        self.agent_steps = np.zeros(env.active.shape, np.int64)
        self.lengths = np.zeros(env.copies, np.int64)
        self._group_ids, self._num_groups = env.spec.group_ids, len(env.spec.groups)

    def record_transitions(
        self, active: np.ndarray, done: np.ndarray, reward: np.ndarray, next_done: np.ndarray
    ) -> np.ndarray:
        """Add `[T, num_envs]` transitions, and return a row per episode that they ended.

        A row has the counts and group returns of `EpisodeStatistics`. The rows are in the order of
        `next_done & ~done`.
        """
        totals = self.lengths, self.agent_steps, self.returns
        transitions = active, done, reward, next_done
        return _add_transitions(*totals, *transitions, self._group_ids, self._num_groups)


@compile_kernel(nogil=True)
def _add_transitions(
    lengths: np.ndarray,
    agent_steps: np.ndarray,
    returns: np.ndarray,
    active: np.ndarray,
    done: np.ndarray,
    reward: np.ndarray,
    next_done: np.ndarray,
    group_ids: np.ndarray,
    num_groups: int,
) -> np.ndarray:
    table = np.zeros(((next_done & ~done).sum(), NUM_COUNT_COLUMNS + num_groups))
    row = 0
    for t, env_index in np.ndindex(done.shape):
        if done[t, env_index]:
            continue
        lengths[env_index] += 1
        for agent in range(len(group_ids)):
            returns[env_index, agent] += reward[t, env_index, agent]
            agent_steps[env_index, agent] += active[t, env_index, agent]
        if next_done[t, env_index]:
            table[row, 0], lengths[env_index] = lengths[env_index], 0
            for agent, group in enumerate(group_ids):
                table[row, 1] += agent_steps[env_index, agent]
                table[row, 2] += agent_steps[env_index, agent] > 0
                table[row, NUM_COUNT_COLUMNS + group] += returns[env_index, agent]
                returns[env_index, agent] = agent_steps[env_index, agent] = 0
            row += 1
    return table
