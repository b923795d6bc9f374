"""Any PettingZoo `ParallelEnv` as a batched environment."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import compress
from typing import Any

import numpy as np
from gymnasium import Space
from pettingzoo import ParallelEnv

from rllib_graphmarl.data.dict_reader import GRAPH_KEYS, AgentDict, DictReader, find_action_mask
from rllib_graphmarl.data.graph import GraphOptions
from rllib_graphmarl.data.masks import is_joint_mask
from rllib_graphmarl.data.space_options import convert_observation_spaces, copy_space_options
from rllib_graphmarl.data.spaces import (
    MAX_ACTIONS,
    flatten_value,
    partition_spaces,
    remove_action_mask,
)
from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.data.turns import TurnTracker
from rllib_graphmarl.envs.base import TeamEnv
from rllib_graphmarl.envs.hooks import Outcome, VectorEnvConfig
from rllib_graphmarl.envs.wrappers.adapters import (
    ParallelEnvAdapter,
    StepResult,
    check_reset_result,
    check_step_result,
)
from rllib_graphmarl.envs.wrappers.unwrapping import find_layer, iterate_layers
from rllib_graphmarl.utils.errors import EnvError


class PettingZooVectorEnv(TeamEnv):
    """Steps `num_envs` `ParallelEnv`s in sequence. Their `agents` lists define who is alive.

    Args:
        vector_config: The number of parallel environments, and the fields to compute.
        create_env: Returns a new environment on every call.
    """

    restorable = False
    copies_at_once = 8

    def __init__(self, vector_config: VectorEnvConfig, create_env: Callable[[], Any]) -> None:
        self.envs: list[ParallelEnv] = [create_env() for _ in range(vector_config.num_envs)]
        object_ids = {id(e.env if isinstance(e, ParallelEnvAdapter) else e) for e in self.envs}
        if len(object_ids) < len(self.envs):
            raise EnvError("The environment's factory must return a new object on every call.")
        self.observations: list[AgentDict] = [{} for _ in self.envs]
        self.infos: list[AgentDict] = [{} for _ in self.envs]
        self.state_error: str | None = None
        """The exception from `state()`, unless it only signals that there is no global state."""
        self._unobserved: list[tuple[int, int]] = []
        """`(env_index, agent_index)` of agents just truncated without a final observation."""
        super().__init__(vector_config)
        self._obs = self._masks = np.zeros(0)
        self.reader, self.turn_tracker = DictReader(self.spec), TurnTracker(self.spec, self.copies)
        self._actions = self.spec.make_zero_actions(self.copies)
        self._action_space_indices = partition_spaces(self.spec.action_spaces, bounds=True)

    def setup(self) -> TeamSpec:
        env = self.envs[0]
        observations, infos = _reset_env(env, seed=0)
        if not hasattr(env, "possible_agents"):
            raise EnvError("The environment must list every agent in `possible_agents`.")
        if not (callable(env.observation_space) and callable(env.action_space)):
            raise EnvError("`observation_space` and `action_space` must be methods of an agent id.")
        agents = list(env.possible_agents)
        positions = (infos[a]["position"] for a in env.agents if "position" in (infos.get(a) or {}))
        position = np.asarray(next(positions, ()))
        try:
            state_size = len(_read_state(env))
        except (AttributeError, NotImplementedError, TypeError) as error:
            state_size = 0  # PettingZoo's classes and wrappers raise these if there is no state.
            if not isinstance(error, NotImplementedError) and getattr(error, "name", "") != "state":
                self.state_error = repr(error)
        options = self.vector_config.spaces
        masks = {a: find_action_mask(observations.get(a), infos.get(a)) for a in agents}
        if any(is_joint_mask(env.action_space(agent), mask) for agent, mask in masks.items()):
            options = copy_space_options(options, max_joint_actions=MAX_ACTIONS)
        observation_spaces = [remove_action_mask(env.observation_space(a)) for a in agents]
        state_space = getattr(env, "state_space", None)
        reads_images = state_size and options.encode_state_images
        return TeamSpec(
            agents=agents,
            observation_spaces=convert_observation_spaces(observation_spaces, options),
            action_spaces=[env.action_space(agent) for agent in agents],
            state_size=state_size,
            position_size=position.size,
            on_grid=position.dtype.kind in "iu",
            is_turn_based=isinstance(env, ParallelEnvAdapter) and env.is_turn_based,
            groups=_read_groups(env, agents),
            space_options=options,
            state_space=state_space if reads_images and isinstance(state_space, Space) else None,
        )

    def start(self, env_index: int, rng: np.random.Generator) -> None:
        env, seed = self.envs[env_index], int(rng.integers(2**31))
        self.observations[env_index], self.infos[env_index] = _reset_env(env, seed)
        self.active[env_index] = False
        self.active[env_index, list(map(self.reader.get_agent_index, env.agents))] = True

    def _step_envs(self, actions: np.ndarray, restart: bool) -> TimeStep[np.ndarray]:
        self._actions = actions  # `advance` gets them decoded.
        return super()._step_envs(actions, restart)

    def advance(self, actions: np.ndarray, running: np.ndarray) -> Outcome:
        # `env.step` evicts the CPU caches, so nothing else runs between two such calls.
        spec, envs = self.spec, self.envs
        acting_mask = (
            self.active & ~self.turn_tracker.waiting if spec.is_turn_based else self.active
        )
        stream, acting = iter(self._build_env_actions(actions, acting_mask)), acting_mask.tolist()
        indices = running.nonzero()[0].tolist()
        action_dicts = [
            dict(zip(compress(spec.agents, acting[i]), stream, strict=False)) for i in indices
        ]
        results = [envs[i].step(a) for i, a in zip(indices, action_dicts, strict=True)]
        active, rewards_by_env, changes = self.active.tolist(), {}, []
        for env_index, result in zip(indices, map(check_step_result, results), strict=True):
            agents = [*compress(spec.agents, active[env_index])]
            if _has_changes(agents, envs[env_index], result, spec.is_turn_based):
                changes.append((env_index, result, self.infos[env_index]))
            self.observations[env_index], rewards_by_env[env_index] = result[0], result[1]
            self.infos[env_index] = result[4]
        reward = self.reader.read_rewards(rewards_by_env, self.copies)
        if not changes:
            return Outcome(reward)
        flags = np.zeros((3, *reward.shape), bool)
        for env_index, result, previous_infos in changes:
            self._record_changes(env_index, result, previous_infos, flags[:, env_index])
        return Outcome(reward, *flags)

    def _build_env_actions(self, actions: np.ndarray, acting_mask: np.ndarray) -> Iterable[Any]:
        """Return the elements of the action spaces, in the row-major order of `acting_mask`."""
        actions = actions[acting_mask]
        if not any(self._action_space_indices):
            return self.spec.to_env_actions(0, actions)
        space_indices = np.take(self._action_space_indices, acting_mask.nonzero()[1])
        streams = {
            index: iter(self.spec.to_env_actions(index, actions[space_indices == index]))
            for index in set(space_indices.tolist())
        }
        return [next(streams[index]) for index in space_indices.tolist()]

    def _record_changes(
        self, env_index: int, result: StepResult, previous_infos: AgentDict, flags: np.ndarray
    ) -> None:
        """Fill `[3, N]` `flags` with the agents that were terminated, truncated and spawned."""
        observations, _, terminations, truncations, infos = result
        terminated, truncated, joined = flags
        alive = set(self.envs[env_index].agents)
        acting = {self.spec.agents[i]: i for i in self.active[env_index].nonzero()[0].tolist()}
        for agent, i in acting.items():
            if terminations.get(agent):
                terminated[i] = True
            elif truncations.get(agent):
                truncated[i] = True
                if observations.get(agent) is None:
                    self._mark_unobserved(env_index, i, previous_infos)
            elif agent not in alive or not (agent in observations or self.spec.is_turn_based):
                terminated[i] = True
            elif (infos.get(agent) or {}).get("new_life"):
                terminated[i] = joined[i] = True
        for agent in alive.difference(acting).intersection(observations):
            if not (terminations.get(agent) or truncations.get(agent)):
                joined[self.reader.get_agent_index(agent)] = True

    def _mark_unobserved(self, env_index: int, agent_index: int, infos: AgentDict) -> None:
        """Bootstrap a truncated agent from its previous observation, and the graph in `infos`."""
        self._unobserved.append((env_index, agent_index))
        agent, current = self.spec.agents[agent_index], self.infos[env_index]
        previous = infos.get(agent) or {}
        if graph_info := {key: previous[key] for key in GRAPH_KEYS if key in previous}:
            self.infos[env_index] = {**current, agent: {**graph_info, **(current.get(agent) or {})}}

    def observe(self, alive_mask: np.ndarray) -> np.ndarray:
        unobserved, self._unobserved = self._unobserved, []
        updated = alive_mask.copy() if unobserved else alive_mask
        for index in unobserved:
            updated[index] = False
        observed = updated
        if self.spec.is_turn_based:
            observed = updated & [[a in obs for a in self.spec.agents] for obs in self.observations]
        obs, masks = self.reader.read_observations(self.observations, self.infos, observed)
        if self.spec.is_turn_based:
            self.turn_tracker.fill_waiting_agents(obs, masks, updated & ~observed, self._actions)
        for index in unobserved:
            obs[index], masks[index] = self._obs[index], self._masks[index]
        self._obs, self._masks, self._alive_mask = obs, masks, alive_mask
        return obs

    def get_agent_infos(self, env_index: int) -> Mapping[Any, Mapping[str, Any]]:
        env, infos = self.envs[env_index], self.infos[env_index]
        shared = env.get_shared_info() if isinstance(env, ParallelEnvAdapter) else {}
        # Per-agent values of these keys are already in `infos`; other values are not graph data.
        shared = {key: value for key, value in shared.items() if key not in GRAPH_KEYS}
        return {agent: {**shared, **(infos.get(agent) or {})} for agent in self.spec.agents}

    def action_mask(self) -> np.ndarray:
        return self._masks

    def state(self, obs: np.ndarray) -> np.ndarray:
        size = self.spec.state_size
        state = np.zeros((self.copies, size), np.float32)
        for env_index in np.flatnonzero(self._alive_mask.any(1)).tolist():
            env = self.envs[env_index]
            values = _read_state(env) if env.agents else self._read_final_state(env_index)
            if len(values) != size:
                raise EnvError(f"The state has {len(values)} values, but had {size} after `reset`.")
            state[env_index] = values
        return state

    def _read_final_state(self, env_index: int) -> np.ndarray:
        """A time limit empties `agents`, from which `state()` may be built, so refill the list."""
        env, observed = self.envs[env_index], self.observations[env_index]
        flags = zip(self.spec.agents, self._alive_mask[env_index].tolist(), strict=True)
        agents = [agent for agent, is_alive in flags if is_alive or agent in observed]
        originals = [(e, e.agents) for e in iterate_layers(env) if _has_empty_agents(e)]
        for layer, _ in originals:
            layer.agents = list(agents)
        try:
            return _read_state(env)
        finally:
            for layer, empty_list in originals:
                layer.agents = empty_list

    def graph(
        self, alive_mask: np.ndarray, senders: np.ndarray, options: GraphOptions
    ) -> tuple[np.ndarray, np.ndarray]:
        acting = self.active & ~self.turn_tracker.waiting
        return self.reader.read_graph(self.infos, alive_mask, senders, acting, options)

    def close(self) -> None:
        for env in self.envs:
            env.close()


def _has_changes(
    agents: list[Hashable], env: ParallelEnv, result: StepResult, is_turn_based: bool
) -> bool:
    """Return False only if `agents` all continue after `result`, and no other agent spawns."""
    observations, _, terminations, truncations, infos = result
    for info in map(infos.get, agents) if infos else ():
        if info and "new_life" in info:
            return True
    is_same_team = agents == [*env.agents] and (is_turn_based or agents == [*observations])
    return not is_same_team or any(terminations.values()) or any(truncations.values())


def _read_state(env: ParallelEnv) -> np.ndarray:
    state = env.state()
    if isinstance(getattr(env, "state_space", None), Space):
        return flatten_value(env.state_space, state)
    if isinstance(state, Mapping):
        raise EnvError("A `state()` that returns a dict needs a `state_space`.")
    return np.ravel(() if state is None else state)


def _has_empty_agents(layer: object) -> bool:
    """Return True if `layer` stores an empty `agents` itself, and does not merely forward it."""
    is_stored = "agents" in vars(layer) or getattr(layer, "unwrapped", None) is layer
    agents = getattr(layer, "agents", None)
    return is_stored and agents is not None and not len(agents)


def _read_groups(env: ParallelEnv, agents: list[Hashable]) -> dict[str, list[int]]:
    """Return the `groups` of the outermost layer that has them, as agent indices.

    They are ignored if they are not lists by name, or if a wrapper changes the agents.
    """
    layer = find_layer(env, "groups")
    groups = getattr(layer, "groups", {})
    if not (isinstance(groups, dict) and all(isinstance(m, list | tuple) for m in groups.values())):
        return {}
    listed = Counter(agent for members in groups.values() for agent in members)
    if groups and listed != Counter(agents):
        if listed == Counter(getattr(layer, "possible_agents", ())):
            return {}
        raise EnvError("The environment's `groups` must list each of `possible_agents` once.")
    return {str(name): [agents.index(a) for a in members] for name, members in groups.items()}


def _reset_env(env: ParallelEnv, seed: int) -> tuple[AgentDict, AgentDict]:
    result = check_reset_result(env.reset(seed=seed))
    if not env.agents:
        raise EnvError("The environment has no agents after `reset`.")
    return result
