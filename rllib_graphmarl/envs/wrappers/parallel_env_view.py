"""A batched environment as a PettingZoo `ParallelEnv`."""

from collections.abc import Hashable
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from pettingzoo import ParallelEnv

from rllib_graphmarl.data.dict_reader import AgentDict
from rllib_graphmarl.data.specs import make_padding_mask
from rllib_graphmarl.data.time_step import PADDING_INDEX, TimeStep, concatenate_observations
from rllib_graphmarl.envs.base import TeamEnv
from rllib_graphmarl.envs.wrappers.adapters import StepResult
from rllib_graphmarl.utils.errors import UserError, make_unknown_name_error


class ParallelEnvView(ParallelEnv):
    """A `TeamEnv` as a `ParallelEnv`. Its infos hold a policy's inputs other than observations.

    Args:
        team: A batched environment with `num_envs=1`.
        render_mode: None or "rgb_array".
    """

    def __init__(self, team: TeamEnv, render_mode: str | None = None) -> None:
        spec = team.spec
        self.team_env = team
        self.metadata = {"name": type(team).__name__, "render_modes": ["rgb_array"]}
        if render_mode not in (None, "rgb_array"):
            raise make_unknown_name_error("render_mode", render_mode, ["rgb_array"])
        self.render_mode = render_mode
        self.possible_agents = list(spec.agents)
        self.agents: list[Hashable] = []
        self.groups = {name: [spec.agents[i] for i in ids] for name, ids in spec.groups.items()}
        self.observation_spaces = dict(zip(spec.agents, spec.observation_spaces, strict=True))
        # Agents may share one space object, but users seed and sample each agent's separately.
        self.action_spaces = dict(zip(spec.agents, map(deepcopy, spec.action_spaces), strict=True))
        self.state_space = Box(-np.inf, np.inf, (spec.state_size or sum(spec.obs_sizes),))

    def observation_space(self, agent: Hashable) -> Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: Hashable) -> Space[Any]:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        step = self.team_env.reset([seed]).slice_fields(0)
        return self._convert_step(step, step.alive_mask)

    def step(self, actions: AgentDict) -> StepResult:
        if not self.agents:
            raise UserError("No episode is running. Call `reset` first.")
        spec, acted = self.team_env.spec, self._step.active
        array = spec.make_zero_actions(1)
        for i in np.flatnonzero(acted).tolist():
            if spec.agents[i] not in actions:
                raise UserError(f"There is no action for agent {spec.agents[i]!r}.")
            codec = spec.action_codecs[i]
            indices, values = codec.split_action(actions[spec.agents[i]])
            if spec.action_layout.is_index:
                array[0, i] = indices[0]
            else:
                one_hot = codec.layout.encode_indices(np.array(indices)) if indices else ()
                array[0, i, spec.action_columns[i]] = [*one_hot, *values]
        step = self.team_env.step(array).slice_fields(0)
        selected = acted | step.active
        observations, infos = self._convert_step(step, selected)
        rewards, terminations, truncations = (
            dict(zip(observations, values[selected].tolist(), strict=True))
            for values in (step.reward, ~step.alive_mask, step.truncated_mask)
        )
        return observations, rewards, terminations, truncations, infos

    def state(self) -> np.ndarray:
        """Return the global state, or else all agents' unpadded observations, concatenated."""
        spec, obs = self.team_env.spec, self._step.obs
        if spec.state_size:
            return self._step.state
        padding_mask = make_padding_mask(spec.obs_sizes, obs.shape[-1])
        return concatenate_observations(obs)[padding_mask.ravel()].astype(np.float32)

    def render(self) -> np.ndarray:
        """Return an RGB frame, overlaid with the communication graph."""
        canvas = self.team_env.draw(0)
        if self.team_env.spec.position_size:
            canvas.draw_graph(self._step.position, self._step.neighbors)
        return canvas.to_array()

    def close(self) -> None:
        self.team_env.close()

    def _convert_step(self, step: TimeStep[np.ndarray], selected: np.ndarray) -> tuple[dict, dict]:
        spec = self.team_env.spec
        self._step = step
        self.agents = [spec.agents[i] for i in np.flatnonzero(step.active).tolist()]
        has_action_mask = type(self.team_env).action_mask is not TeamEnv.action_mask
        observations, infos, neighbor_lists = {}, {}, step.neighbors.tolist()
        for i in np.flatnonzero(selected).tolist():
            agent = spec.agents[i]
            observations[agent] = step.obs[i, : spec.obs_sizes[i]]
            neighbors = [spec.agents[j] for j in neighbor_lists[i] if j != PADDING_INDEX]
            reward, is_first = float(step.reward[i]), bool(step.is_first[i])
            info: dict[str, Any] = {"neighbors": neighbors, "reward": reward, "new_life": is_first}
            if spec.position_size:
                info["position"] = step.position[i]
            if has_action_mask:
                mask, layout = (
                    step.action_mask[i, spec.action_columns[i]],
                    spec.action_codecs[i].layout,
                )
                info["action_mask"] = mask[: layout.num_logits or None].astype(np.int8)
            infos[agent] = info
        return observations, infos
