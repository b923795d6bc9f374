"""Environments as a `MultiAgentEnv` or a `gymnasium.Env`, for RLlib's built-in algorithms."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, MultiDiscrete, flatdim
from pettingzoo import ParallelEnv
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rllib_graphmarl.data.dict_reader import AgentDict
from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.env_runners.grouping import make_grouped_env
from rllib_graphmarl.envs.factory import make_team_env, pop_graph_options
from rllib_graphmarl.envs.wrappers.adapters import StepResult
from rllib_graphmarl.rllib_adapters.observations import OBSERVATION_FIELDS
from rllib_graphmarl.utils.errors import UserError


class MultiAgentEnvView(MultiAgentEnv):
    """A built-in environment, with the float32 observations that RLlib's networks need.

    Args:
        env: A result of `make_env`.
    """

    is_pass_through = True
    """This package's algorithms may step `par_env` directly. See `unwrapping.is_pass_through`."""

    def __init__(self, env: ParallelEnv) -> None:
        super().__init__()
        self.par_env = env
        self.possible_agents = list(env.possible_agents)
        self.agents = list(self.possible_agents)
        self.action_spaces = {agent: env.action_space(agent) for agent in self.agents}
        sizes = {agent: flatdim(env.observation_space(agent)) for agent in self.agents}
        self.observation_spaces = {a: Box(-np.inf, np.inf, (size,)) for a, size in sizes.items()}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        observations, infos = self.par_env.reset(seed=seed)
        return self._convert_observations(observations), infos

    def step(self, actions: AgentDict) -> StepResult:
        observations, rewards, terminated, truncated, infos = self.par_env.step(actions)
        is_done = not self.par_env.agents
        truncated["__all__"] = is_done and any(truncated.values())
        terminated["__all__"] = is_done and not truncated["__all__"]
        return self._convert_observations(observations), rewards, terminated, truncated, infos

    def close(self) -> None:
        self.par_env.close()

    def _convert_observations(self, observations: AgentDict) -> dict[Hashable, np.ndarray]:
        self.agents = list(observations)
        return {agent: obs.astype(np.float32) for agent, obs in observations.items()}


class TeamAsOneAgent(gymnasium.Env):
    """A cooperative team as a single-agent Gymnasium environment, for `GraphModule`.

    The action concatenates all agents' actions, and the reward is the mean over the agents. The
    observation is a dict of these `TimeStep` fields as float32, without the empty ones: `obs`,
    `active`, `action_mask`, `is_first`, `neighbors`, `position`, `state` and the previous `action`.

    Args:
        config: RLlib's `env_config`. `env` is the environment's name, class or factory, and
            `max_neighbors` and `neighbor_radius` are graph options. The other keys are the
            environment's options.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        options = dict(config)
        if "env" not in options:
            raise UserError("TeamAsOneAgent needs an environment: env_config={'env': 'spread'}.")
        graph = pop_graph_options(options)
        create_env = partial(make_team_env, options.pop("env"), options)
        self.team, grouping = make_grouped_env(create_env, {}, "auto")
        spec = self.team.spec
        has_state = spec.state_size > 0
        self.team.vector_config = replace(self.team.vector_config, graph=graph, state=has_state)
        if len(spec.groups) > 1:
            self.team.close()
            raise UserError(
                f"TeamAsOneAgent cannot control the competing groups {', '.join(spec.groups)}. "
                f"Grouping: {grouping.reason}."
            )
        if spec.action_layout.is_composite:
            self.team.close()
            raise UserError(f"TeamAsOneAgent does not support {spec.action_layout}.")
        example = _build_observation(self.team.reset([0]))
        boxes: dict = {name: Box(-np.inf, np.inf, array.shape) for name, array in example.items()}
        self.observation_space = Dict(boxes)
        if spec.continuous:
            self.action_space = Box(-1, 1, (spec.action_padding_mask.size,))
        else:
            self.action_space = MultiDiscrete([max(spec.action_sizes)] * len(spec.agents))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        return _build_observation(self.team.reset([int(self.np_random.integers(2**63))])), {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        actions = self.team.spec.make_zero_actions(1)
        actions[0] = np.reshape(action, actions.shape[1:])
        step = self.team.step(actions)
        terminated, truncated = bool(step.terminated[0]), bool(step.truncated[0])
        return _build_observation(step), float(step.reward.mean()), terminated, truncated, {}

    def close(self) -> None:
        self.team.close()


def _build_observation(step: TimeStep[np.ndarray]) -> dict[str, np.ndarray]:
    step = step._replace(active=step.senders)
    fields = {name: getattr(step, name)[0].astype(np.float32) for name in OBSERVATION_FIELDS}
    return {name: values for name, values in fields.items() if values.size}
