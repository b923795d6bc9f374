"""Adapts other environment interfaces to PettingZoo's parallel interface.

An adapter with `is_turn_based` returns observations, and takes actions, only for the agents that
act next.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Tuple
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import OrderEnforcingWrapper
from pettingzoo.utils.conversions import aec_to_parallel_wrapper, parallel_to_aec_wrapper

from rllib_graphmarl.data.action_codec import ActionCodec
from rllib_graphmarl.data.dict_reader import (
    SCALAR_TYPES,
    AgentDict,
    split_info_by_agent,
    split_keyed_info,
)
from rllib_graphmarl.data.space_options import SpaceOptions, limit_action_spaces
from rllib_graphmarl.data.spaces import get_subspaces
from rllib_graphmarl.envs.wrappers.unwrapping import (
    RLLIB_WRAPPER_MODULE,
    find_layer,
    get_pettingzoo_env,
    is_pass_through,
)
from rllib_graphmarl.utils.errors import EnvError, UserError

type StepResult = tuple[dict, dict, dict, dict, dict]
STEP_RESULT_NAMES = ("observations", "rewards", "terminations", "truncations", "infos")
TIME_LIMIT_ATTRIBUTES = ("_max_episode_steps", "max_steps")
"""The attributes of lbforaging's and rware's time limits, which they report as termination."""


def to_parallel_env(env: object) -> ParallelEnv:
    """Return `env` as a `ParallelEnv`. Raise UserError if its interface is not supported."""
    if isinstance(env, ParallelEnv):
        return env
    if isinstance(env, AECEnv):
        is_parallelizable = getattr(env, "metadata", {}).get("is_parallelizable")
        return _convert_aec_env(env) if is_parallelizable else AECEnvAdapter(env)
    # Compare class names, to avoid importing Ray.
    if any(base.__name__ == "MultiAgentEnv" for base in type(env).__mro__):
        inner = get_pettingzoo_env(env)
        can_unwrap = inner is not None and is_pass_through(env)
        return to_parallel_env(inner) if can_unwrap else MultiAgentEnvAdapter(env)
    if isinstance(env, gymnasium.Env) and isinstance(env.action_space, Tuple):
        return GymnasiumEnvAdapter(env)
    if isinstance(env, gymnasium.Env) and _is_keyed_by_agent(env):
        return GymnasiumDictEnvAdapter(env)
    raise UserError(
        f"The environment's factory returned {type(env).__name__}, not a PettingZoo ParallelEnv "
        "or AECEnv, an RLlib MultiAgentEnv, or a Gymnasium Env with a Tuple of action spaces "
        "or with Dicts of observation and action spaces that are both keyed by agent."
    )


def _is_keyed_by_agent(env: gymnasium.Env) -> bool:
    obs, action = env.observation_space, env.action_space
    return isinstance(obs, Dict) and isinstance(action, Dict) and set(obs) == set(action)


def _convert_aec_env(env: AECEnv) -> ParallelEnv:
    """Undo an unmodified `parallel_to_aec`. Any other environment is stepped agent by agent."""
    if type(env) is OrderEnforcingWrapper and type(env.env) is parallel_to_aec_wrapper:
        layers = (env, env.env)
        if not any(name in vars(layer) for layer in layers for name in ("groups", "step", "reset")):
            return env.env.env
    return aec_to_parallel_wrapper(env)


def check_reset_result(result: object) -> tuple[Any, Any]:
    """Return `result`. Raise EnvError unless it is `(observations, infos)`."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise EnvError("The environment's `reset` must return `(observations, infos)`.")
    return result


def check_step_result(result: object, item_type: type = Mapping) -> Any:
    """Return `result`. Raise EnvError unless it has five items of `item_type`."""
    match result:
        case [{}, {}, {}, {}, {}]:  # Five mappings.
            return result
        case [_, _, _, _, _] if item_type is object:
            return result
    if not (isinstance(result, tuple | list) and len(result) == len(STEP_RESULT_NAMES)):
        raise EnvError(f"The environment's `step` must return `({', '.join(STEP_RESULT_NAMES)})`.")
    for name, part in zip(STEP_RESULT_NAMES, result, strict=True):
        if not isinstance(part, dict | item_type):
            raise EnvError(f"The {name} from `step` must be a dict by agent, not {part!r:.60}.")
    return result


class ParallelEnvAdapter(ParallelEnv):
    """Base class of the adapters. It maintains `agents` and forwards `state` and `render`.

    Args:
        env: The environment to adapt.
    """

    is_turn_based = False
    kind: str
    """The name of the adapted interface, for `graphmarl check`."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.agents: list[Hashable] = []
        self._done_agents: set[Hashable] = set()
        self._alive_agents: set[Hashable] = set()
        self.metadata = getattr(env, "metadata", {})
        self._state_env = find_layer(env, "state")
        if hasattr(self._state_env, "state_space"):
            self.state_space = self._state_env.state_space

    def observation_space(self, agent: Hashable) -> Space[Any]:
        return self._get_space("observation_space", agent)

    def action_space(self, agent: Hashable) -> Space[Any]:
        return self._get_space("action_space", agent)

    def _get_space(self, name: str, agent: Hashable) -> Space[Any]:
        return getattr(self.env, name)(agent)

    def state(self) -> Any:
        if self._state_env is None:
            raise NotImplementedError
        return self._state_env.state()

    def get_shared_info(self) -> Mapping[str, Any]:
        """Return the entries of the latest info that belong to no single agent."""
        return {}

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _update_agents(self, observations: dict, terminated: dict, truncated: dict) -> None:
        """An agent is alive from its first observation until it is reported done."""
        if any(terminated.values()) or any(truncated.values()):
            self._done_agents |= {a for flags in (terminated, truncated) for a in flags if flags[a]}
        elif observations.keys() <= self._alive_agents:
            return
        candidates = dict.fromkeys([*self.agents, *observations])
        self.agents = [agent for agent in candidates if agent not in self._done_agents]
        self._alive_agents = set(self.agents)

    def _reset_agents(self, observations: dict) -> None:
        self.agents, self._done_agents = list(observations), set()
        self._alive_agents = set(observations)


class AECEnvAdapter(ParallelEnvAdapter):
    """Adapts a PettingZoo `AECEnv`. One step is one agent's turn."""

    is_turn_based = True
    kind = "PettingZoo, turn-based"

    def __init__(self, env: AECEnv) -> None:
        super().__init__(env)
        self.possible_agents = env.possible_agents

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self.env.reset(seed=seed)
        self._reset_agents(observations := self._get_turn_observations())
        return observations, dict(self.env.infos)

    def step(self, actions: AgentDict) -> StepResult:
        # Each attribute is read as seldom as possible: PettingZoo's wrappers forward them slowly.
        env = self.env
        env.step(actions[self._selected_agent])
        rewards, terminated, truncated = map(dict, (env.rewards, env.terminations, env.truncations))
        observations = {}
        if any(terminated.values()) or any(truncated.values()):
            observations = {agent: env.observe(agent) for agent in truncated if truncated[agent]}
            while env.agents and (env.terminations[a := env.agent_selection] or env.truncations[a]):
                env.step(None)
        observations |= self._get_turn_observations()
        self._update_agents(observations, terminated, truncated)
        return observations, rewards, terminated, truncated, dict(env.infos)

    def _get_turn_observations(self) -> dict:
        agent = self._selected_agent = self.env.agent_selection
        return {agent: self.env.observe(agent)} if self.env.agents else {}


class MultiAgentEnvAdapter(ParallelEnvAdapter):
    """Adapts an RLlib `MultiAgentEnv`, in which any subset of the agents may act in a step."""

    is_turn_based = True
    kind = "RLlib MultiAgentEnv"

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._inner = get_pettingzoo_env(env)
        listed = env.possible_agents or env.agents or env.observation_spaces
        agents = list(listed or sorted(getattr(env, "_agent_ids", ()), key=str))
        inner_agents = list(getattr(self._inner, "possible_agents", ()))
        # RLlib's wrappers list only the initial agents, in an order that differs between processes.
        is_rllib_wrapper = any(b.__module__ == RLLIB_WRAPPER_MODULE for b in type(env).__mro__)
        expected = self._inner.agents if is_rllib_wrapper and inner_agents else inner_agents
        if set(agents) == set(expected):
            agents = inner_agents
        self.possible_agents = agents or inner_agents
        self._infos: AgentDict = {}
        self._listed_agents = set(listed or agents)
        if not self.possible_agents:
            raise EnvError("The environment must list every agent in `possible_agents`.")

    def _get_space(self, name: str, agent: Hashable) -> Space[Any]:
        """Fall back to the wrapped PettingZoo environment if the wrapper declares no space."""
        is_listed = agent in self._listed_agents
        space = getattr(self.env, f"get_{name}")(agent) if is_listed else None
        if space is None and self._inner is None:
            raise EnvError(f"The environment has no `{name}` for agent {agent!r}.")
        return getattr(self._inner, name)(agent) if space is None else space

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        observations, infos = check_reset_result(self.env.reset(seed=seed, options=None))
        self._reset_agents(observations)
        self._infos = infos
        return observations, infos

    def get_shared_info(self) -> Mapping[str, Any]:
        return self._infos.get("__common__") or {}

    def step(self, actions: AgentDict) -> StepResult:
        result = check_step_result(self.env.step(actions))
        observations, rewards, terminated, truncated, infos = result
        self._infos = infos
        if terminated.get("__all__"):
            terminated = dict.fromkeys([*self.agents, *observations], True)
        if truncated.get("__all__"):
            truncated = dict.fromkeys([*self.agents, *observations], True)
        self._update_agents(observations, terminated, truncated)
        return observations, rewards, terminated, truncated, infos


class GymnasiumEnvAdapter(ParallelEnvAdapter):
    """Adapts a `gymnasium.Env` with a Tuple action space.

    Agent ids are indices from 0. A single observation, reward or done flag applies to every agent.
    """

    kind = "Gymnasium, with tuple spaces"

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.possible_agents = [key for key, _ in get_subspaces(env.action_space)]
        self._default_actions: dict[Hashable, Any] = {}
        self._has_tuple_observations = isinstance(env.observation_space, Tuple)
        if self._has_tuple_observations and len(env.observation_space) != len(env.action_space):
            raise EnvError("The environment's observation and action tuples differ in length.")
        limits = (getattr(env.unwrapped, name, None) for name in TIME_LIMIT_ATTRIBUTES)
        self.time_limit = next(filter(None, limits), None)

    def _get_space(self, name: str, agent: Any) -> Space[Any]:
        space = getattr(self.env, name)
        return space[agent] if isinstance(space, Tuple) else space

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        observations, info = check_reset_result(self.env.reset(seed=seed))
        observations = self._split_observations(observations, self.possible_agents)
        self._reset_agents(observations)
        self._step_count, self._info = 0, info
        return observations, self._split_info(info)

    def step(self, actions: AgentDict) -> StepResult:
        result = check_step_result(self.env.step(self._join_actions(actions)), object)
        observations, rewards, terminated, truncated, self._info = result
        self._step_count += 1
        rewards, infos = self._split_values(rewards), self._split_info(self._info)
        observations = self._split_observations(observations, self.agents)
        if terminated is False and truncated is False and self.agents == [*observations]:
            return observations, rewards, {}, {}, infos
        terminated, truncated = self._split_values(terminated), self._split_values(truncated)
        if self._step_count == self.time_limit and all(terminated.values()):
            terminated, truncated = {}, terminated
        self._update_agents(observations, terminated, truncated)
        return observations, rewards, terminated, truncated, infos

    def get_shared_info(self) -> Mapping[str, Any]:
        return self._info

    def _join_actions(self, actions: AgentDict) -> Any:
        agents = self.possible_agents
        return tuple([actions[a] if a in actions else self._get_default_action(a) for a in agents])

    def _get_default_action(self, agent: Hashable) -> Any:
        if agent not in self._default_actions:
            self._default_actions[agent] = _make_default_action(self.action_space(agent))
        return self._default_actions[agent]

    def _split_values(self, values: Any) -> dict:
        """Return the rewards or done flags of the alive agents."""
        if not (type(values) is list and len(values) == len(self.possible_agents)):
            if isinstance(values, SCALAR_TYPES):
                return dict.fromkeys(self.agents, values)
            values = np.broadcast_to(values, len(self.possible_agents)).tolist()
        return {i: values[i] for i in self.agents}

    def _split_info(self, info: Mapping[str, Any]) -> dict:
        return split_info_by_agent(info, len(self.possible_agents)) if info else {}

    def _split_observations(self, observations: Any, agents: list) -> dict:
        if observations is None or not self._has_tuple_observations:
            return dict.fromkeys(agents, observations)
        return {i: observations[i] for i in agents}


class GymnasiumDictEnvAdapter(GymnasiumEnvAdapter):
    """Adapts a `gymnasium.Env` whose Dict spaces are keyed by agent id.

    An agent is absent while it has no observation.
    """

    kind = "Gymnasium, with spaces by agent id"

    def _get_space(self, name: str, agent: Any) -> Space[Any]:
        return getattr(self.env, name)[agent]

    def _join_actions(self, actions: AgentDict) -> Any:
        return dict(zip(self.possible_agents, super()._join_actions(actions), strict=True))

    def _split_values(self, values: Any) -> dict:
        if not isinstance(values, Mapping):
            return dict.fromkeys(self.agents, values)
        return {a: values.get("__all__") or values.get(a, 0) for a in self.agents}

    def _split_info(self, info: Mapping[str, Any]) -> dict:
        return split_keyed_info(info, self.possible_agents)

    def _split_observations(self, observations: Any, agents: list) -> dict:
        if not isinstance(observations, Mapping | None):
            raise EnvError(f"The observations must be a dict by agent, not {observations!r:.60}.")
        return dict(observations or {})


def _make_default_action(space: Space[Any]) -> Any:
    """Return the action of an agent that is done: the first one, or the center of a Box."""
    codec = ActionCodec(limit_action_spaces([space], SpaceOptions())[0])
    zeros = np.zeros((1, codec.layout.size))
    return codec.build_actions(zeros, zeros)[0]
