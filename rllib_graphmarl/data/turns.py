"""Observations and action masks of the agents that wait for their turn.

A waiting agent stays active, so that it receives its rewards, but has one legal action, which is
never sent to the environment. It observes its last turn's observation, a waiting flag, and the
action of that turn. Bootstrapping therefore propagates that action's value to its next turn.
"""

import numpy as np

from rllib_graphmarl.data.specs import TeamSpec


class TurnTracker:
    """Stores each agent's last observation in a turn-based environment.

    Args:
        spec: The agents and their spaces.
        num_envs: The number of parallel environments.
    """

    def __init__(self, spec: TeamSpec, num_envs: int) -> None:
        self.spec = spec
        self.waiting = np.zeros((num_envs, len(spec.agents)), bool)
        self.last_obs = np.zeros((*self.waiting.shape, max(spec.obs_sizes)), spec.obs_dtype)
        self._flag_columns = np.array(spec.space_sizes)
        self._waiting_mask = np.isin(np.arange(spec.action_layout.size), spec.action_layout.starts)

    def fill_waiting_agents(
        self, obs: np.ndarray, masks: np.ndarray, waiting: np.ndarray, actions: np.ndarray
    ) -> None:
        """Overwrite the observations and action masks of the waiting agents.

        Args:
            obs: `[num_envs, N, D]` observations, modified in place.
            masks: `[num_envs, N, A]` action masks, modified in place.
            waiting: `[num_envs, N]` the agents that wait in this time step.
            actions: The actions that led to this time step.
        """
        layout = self.spec.action_layout
        env_indices, agent_indices = index = (waiting & ~self.waiting).nonzero()
        flag_columns = self._flag_columns[agent_indices]
        self.last_obs[env_indices, agent_indices, flag_columns] = 1
        if layout.is_index:
            self.last_obs[env_indices, agent_indices, flag_columns + 1 + actions[index]] = 1
        else:
            for env_index, i, start in np.transpose([*index, flag_columns + 1]).tolist():
                values = actions[env_index, i, self.spec.action_columns[i]].clip(-1, 1)
                self.last_obs[env_index, i, start : start + len(values)] = values
        is_waiting = waiting[..., None]
        np.copyto(obs, self.last_obs, where=is_waiting)
        np.logical_and(masks, self._waiting_mask, out=masks, where=is_waiting)
        self.last_obs, self.waiting = obs.copy(), waiting
