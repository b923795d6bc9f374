"""Converts the steps of one environment to the `MultiAgentEpisode` that callbacks receive."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.data.time_step import TimeStep

type Infos = Mapping[Any, Mapping[str, Any]]


class TeamEpisode(MultiAgentEpisode):
    """An episode whose return equals the logged team return."""

    team_return = 0.0

    def get_return(self, include_hanging_rewards: bool = False) -> float:
        """Return the sum of all rewards so far, including those of agents that never acted."""
        return self.team_return


class FinalStep(NamedTuple):
    """The last observation and info of an agent that is done."""

    observation: np.ndarray
    info: dict[str, Any]
    is_terminated: bool


class EpisodeBuilder:
    """Accumulates the time steps of one environment in `episode`.

    RLlib's episodes do not let an agent respawn. The last action of an agent that is done therefore
    stays pending until the agent respawns or the episode ends.

    Args:
        spec: The agents and their groups, which become module ids.
    """

    def __init__(self, spec: TeamSpec) -> None:
        self._spec, self._agents = spec, spec.agents
        modules = {spec.agents[i]: group for group, ids in spec.groups.items() for i in ids}
        self.episode = TeamEpisode(agent_module_ids=modules)
        self._pending_rewards = np.zeros(len(spec.agents))
        self._final_steps: dict[Hashable, FinalStep] = {}

    def add_reset(self, step: TimeStep[np.ndarray], infos: Infos) -> None:
        """Add the first time step of the episode, which has no leading axis."""
        obs = self._select_by_agent(step.obs, step.active)
        self.episode.add_env_reset(observations=obs, infos=_copy_infos(infos, obs))
        self._previous_obs = step.obs

    def add_step(self, step: TimeStep[np.ndarray], acted: np.ndarray, infos: Infos) -> None:
        """Add a later time step. `acted` is `[N]`: the agents whose actions led to `step`."""
        observations = self._select_by_agent(step.obs, step.active)
        step_infos = _copy_infos(infos, observations)
        for agent in observations:
            self._final_steps.pop(agent, None)
        for index in np.flatnonzero(acted & ~step.active).tolist():
            agent, is_terminated = self._agents[index], not step.alive_mask[index]
            observation = (self._previous_obs if is_terminated else step.obs)[index]
            info = dict(infos.get(agent, {}))
            self._final_steps[agent] = FinalStep(observation, info, is_terminated)

        # RLlib drops a reward that precedes the first action, so it is added to that action's.
        self._pending_rewards += step.reward
        self.episode.team_return += float(step.reward.sum(dtype=np.float64))
        is_rewarded = acted
        if done := bool(step.done):
            observations = {agent: final.observation for agent, final in self._final_steps.items()}
            step_infos = {agent: final.info for agent, final in self._final_steps.items()}
            is_rewarded = np.array([agent in observations for agent in self._agents])
        rewards = self._select_by_agent(self._pending_rewards.tolist(), is_rewarded)
        self._pending_rewards[is_rewarded] = 0

        self.episode.add_env_step(
            observations=observations,
            actions=self._select_by_agent(self._convert_actions(step.action), acted),
            rewards=rewards,
            infos=step_infos,
            terminateds={"__all__": bool(step.terminated)},
            truncateds={"__all__": bool(step.truncated)},
        )
        self._previous_obs = step.obs
        if done:
            for agent, final in self._final_steps.items():
                agent_episode = self.episode.agent_episodes[agent]
                agent_episode.is_terminated = final.is_terminated
                agent_episode.is_truncated = not final.is_terminated

    def _convert_actions(self, actions: np.ndarray) -> np.ndarray | list:
        """Return composite `actions` as elements of the action spaces, and others unchanged."""
        if not (layout := self._spec.action_layout).is_composite:
            return actions
        return list(starmap(self._spec.to_env_action, enumerate(layout.decode_actions(actions))))

    def _select_by_agent(self, values: np.ndarray | list, mask: np.ndarray) -> dict[Hashable, Any]:
        return {self._agents[index]: values[index] for index in np.flatnonzero(mask).tolist()}


def _copy_infos(infos: Infos, agents: Iterable[Hashable]) -> dict[Hashable, dict[str, Any]]:
    return {agent: dict(infos.get(agent, {})) for agent in agents}
