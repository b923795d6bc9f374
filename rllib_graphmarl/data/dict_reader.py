"""Converts PettingZoo's per-agent dicts to team arrays."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import compress
from math import inf
from typing import Any

import numpy as np

from rllib_graphmarl.data import spaces
from rllib_graphmarl.data.graph import GraphOptions, fill_nearest_neighbors, make_empty_neighbors
from rllib_graphmarl.data.masks import flatten_masks
from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.data.time_step import PADDING_INDEX
from rllib_graphmarl.utils.errors import EnvError

type AgentDict = Mapping[Any, Any]
"""Values by agent id."""
SCALAR_TYPES = (float, int, np.generic)
GRAPH_KEYS = ("position", "neighbors")
"""The keys of an agent's info that define the communication graph."""


class DictReader:
    """Converts one time step of several environments, for training and for a loaded policy.

    Args:
        spec: The agents and their spaces.
    """

    def __init__(self, spec: TeamSpec) -> None:
        self.spec = spec
        self.agent_indices = {agent: i for i, agent in enumerate(spec.agents)}
        self._obs_size = max(spec.obs_sizes)
        obs_indices = spaces.partition_spaces(spec.observation_spaces, bounds=False)
        action_indices = spaces.partition_spaces(spec.action_spaces, bounds=False)
        keys = np.array([obs_indices, action_indices]).T
        first_indices = np.unique(keys, axis=0, return_index=True)[1].tolist()
        self._member_masks = {i: (keys == keys[i]).all(1) for i in first_indices}
        """An `[N]` mask for each set of agents that are converted together, by its first index."""

    def get_agent_index(self, agent: Hashable) -> int:
        """Return the index of `agent`. Raise EnvError if the id is unknown."""
        try:
            return self.agent_indices[agent]
        except KeyError:
            raise EnvError(f"Agent {agent!r} is not in `possible_agents`.") from None

    def read_observations(
        self, observations: list[AgentDict], infos: list[AgentDict], observed_mask: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `[num_envs, N, D]` observations and `[num_envs, N, A]` action masks.

        Args:
            observations: The observations of each environment.
            infos: The infos of each environment.
            observed_mask: `[num_envs, N]` the agents to read. The others get zero observations.
        """
        spec, agents = self.spec, self.spec.agents
        obs = np.zeros((*observed_mask.shape, self._obs_size), spec.obs_dtype)
        masks = spec.action_padding_mask[None].repeat(len(observed_mask), axis=0)
        for first_index, member_mask in self._member_masks.items():
            selected = observed_mask & member_mask
            agent_lists = [[*compress(agents, row)] for row in selected.tolist()]
            try:
                values = [
                    d[a] for d, ids in zip(observations, agent_lists, strict=True) for a in ids
                ]
            except KeyError as error:
                raise EnvError(f"Agent {error} must act but has no observation.") from None
            if not values:
                continue
            rows = _convert_together(self._flatten_observations, values, first_index, selected)
            obs[selected, : rows.shape[1]] = rows
            if not (any(infos) or isinstance(values[0], dict)):
                continue
            agent_infos = [d.get(a) for d, ids in zip(infos, agent_lists, strict=True) for a in ids]
            raw_masks = list(map(find_action_mask, values, agent_infos, strict=True))
            if any(mask is not None for mask in raw_masks):
                rows = _convert_together(self._flatten_masks, raw_masks, first_index, selected)
                padded = np.zeros((len(rows), masks.shape[2]), bool)
                padded[:, spec.action_columns[first_index]] = rows
                masks[selected] = padded
        return obs, masks

    def read_rewards(self, rewards_by_env: Mapping[int, AgentDict], num_envs: int) -> np.ndarray:
        """Return `[num_envs, N]` rewards, which are 0 where `rewards_by_env` has no entry."""
        indices, num_agents = self.agent_indices, len(self.agent_indices)
        values: list[Any] = [0.0] * (num_envs * num_agents)
        for env_index, rewards in rewards_by_env.items():
            start = env_index * num_agents
            for agent, value in rewards.items():
                i = indices[agent] if agent in indices else self.get_agent_index(agent)
                values[start + i] = (
                    value if isinstance(value, SCALAR_TYPES) else np.asarray(value).item()
                )
        return np.array(values, np.float32).reshape(num_envs, num_agents)

    def read_graph(
        self,
        infos: list[AgentDict],
        alive_mask: np.ndarray,
        senders: np.ndarray,
        active: np.ndarray,
        options: GraphOptions,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `[num_envs, N, K]` neighbor lists and `[num_envs, N, P]` positions.

        An agent whose info has no `neighbors` gets the nearest agents of its group.

        Args:
            infos: The infos of each environment.
            alive_mask: `[num_envs, N]` the agents that get a neighbor list.
            senders: `[num_envs, N]` the agents that may appear in a neighbor list.
            active: `[num_envs, N]` the agents for which missing graph data is an error.
            options: The length of the lists and the radius.
        """
        spec, group_ids = self.spec, self.spec.group_ids
        neighbors = make_empty_neighbors(alive_mask, options.max_neighbors)
        position = np.zeros((*alive_mask.shape, spec.position_size), np.float32)
        needs_list, has_position = alive_mask.copy(), alive_mask.copy()
        sender_groups = np.where(senders, group_ids, PADDING_INDEX).tolist()
        for env_index, i in np.argwhere(alive_mask).tolist():
            agent = spec.agents[i]
            info = infos[env_index].get(agent) or {}
            if spec.position_size and "position" in info:
                vector = np.ravel(info["position"])
                position[env_index, i] = _check_size(vector, spec.position_size, agent, "position")
            elif spec.position_size:
                has_position[env_index, i] = False
            if "neighbors" in info:
                needs_list[env_index, i] = False
                listed = dict.fromkeys(map(self.get_agent_index, info["neighbors"]))
                group, groups = int(group_ids[i]), sender_groups[env_index]
                row = [j for j in listed if groups[j] == group and j != i][: options.max_neighbors]
                neighbors[env_index, i, : len(row)] = row
        if (missing := needs_list & active & ~has_position).any():
            agent = spec.agents[np.argwhere(missing)[0, 1]]
            raise EnvError(f"The info of agent {agent!r} has neither `position` nor `neighbors`.")
        receivers, radius = needs_list & has_position, options.neighbor_radius or inf
        senders = senders & has_position
        fill_nearest_neighbors(neighbors, position, receivers, senders, group_ids, radius)
        return neighbors, position

    def _flatten_observations(self, values: list[Any], agent_index: int) -> np.ndarray:
        """Return a row for each of `values`. An EnvError names the agent of `agent_index`."""
        spec, agent = self.spec, self.spec.agents[agent_index]
        try:
            rows = spaces.flatten_values(spec.observation_spaces[agent_index], values)
            cast_rows = rows.astype(spec.obs_dtype, copy=False)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            message = f"The observation of agent {agent!r} does not match its space: {error!r}"
            raise EnvError(message) from error
        _check_size(rows[0], spec.space_sizes[agent_index], agent, "observation")
        is_downcast = cast_rows.itemsize == 1 and cast_rows is not rows
        if is_downcast and (changed := cast_rows != rows).any():
            raise EnvError(
                f"The observation of agent {agent!r} contains {rows[changed][0]:g}, "
                f"but its space has dtype {spec.obs_dtype}."
            )
        return cast_rows

    def _flatten_masks(self, masks: list[Any], agent_index: int) -> np.ndarray:
        """Return a row for each of `masks`. An EnvError names the agent of `agent_index`."""
        codec, agent = self.spec.action_codecs[agent_index], self.spec.agents[agent_index]
        try:
            rows = flatten_masks(codec, masks)
        except ValueError as error:
            raise EnvError(f"The action mask of agent {agent!r} {error}") from None
        _check_size(rows[0], codec.layout.num_logits, agent, "action mask")
        count = codec.layout.continuous
        return np.concatenate([rows, np.ones((len(rows), count), bool)], 1) if count else rows


def _convert_together(
    convert: Callable[[list[Any], int], np.ndarray],
    values: list[Any],
    first_index: int,
    selected: np.ndarray,
) -> np.ndarray:
    """Call `convert` once for `values`, which belong to the `[num_envs, N]` `selected` agents."""
    try:
        return convert(values, first_index)
    except EnvError:  # Finds the agent, or converts values of unequal shapes.
        pairs = zip(values, selected.nonzero()[1].tolist(), strict=True)
        return np.concatenate([convert([value], agent_index) for value, agent_index in pairs])


def find_action_mask(observation: Any, info: Mapping[str, Any] | None) -> Any:
    """Return the action mask in an agent's `observation`, or else in its `info`, or None."""
    mask = observation.get(spaces.MASK_KEY) if isinstance(observation, dict) else None
    return info.get(spaces.MASK_KEY) if mask is None and info else mask


def split_keyed_info(info: AgentDict, agents: Iterable[Hashable]) -> dict[Any, dict[str, Any]]:
    """Return infos by agent id, from entries `info[agent][key]` or `info[key][agent]`."""
    keys = [key for key in (spaces.MASK_KEY, *GRAPH_KEYS) if isinstance(info.get(key), Mapping)]
    return {
        agent: {key: info[key][agent] for key in keys if agent in info[key]}
        | dict(info.get(agent) or {})
        for agent in agents
    }


def split_info_by_agent(info: Mapping[str, Any], num_agents: int) -> dict[int, dict[str, Any]]:
    """Split the action masks and graph data of a Gymnasium info into infos by agent index."""
    if not (keys := [key for key in (spaces.MASK_KEY, *GRAPH_KEYS) if key in info]):
        return {}
    keys = [key for key in keys if hasattr(info[key], "__len__") and len(info[key]) == num_agents]
    return {i: {key: info[key][i] for key in keys} for i in range(num_agents)}


def _check_size(values: np.ndarray, size: int, agent: Hashable, name: str) -> np.ndarray:
    if len(values) != size:
        raise EnvError(f"The {name} of agent {agent!r} has {len(values)} values, not {size}.")
    return values
