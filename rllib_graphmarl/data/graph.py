"""The communication graph, as padded neighbor lists."""

from collections.abc import Iterable
from typing import Annotated

import numpy as np
from pydantic import Field

from rllib_graphmarl.data.time_step import PADDING_INDEX, get_index_dtype
from rllib_graphmarl.kernels.arrays import Array, allocate_array, allocate_full, get_device
from rllib_graphmarl.kernels.parallel import Kernel
from rllib_graphmarl.kernels.threads import (
    get_thread_index,
    is_key_owner,
    synchronize_threads,
    thread_range,
)
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.options import Options, PositiveFloat


class GraphOptions(Options):
    """Options of the communication graph."""

    max_neighbors: Annotated[int, Field(ge=0, le=4096)] = 24
    """Maximum length of a neighbor list. An agent with more neighbors keeps the nearest."""
    neighbor_radius: PositiveFloat | None = None
    """Maximum distance to a neighbor, in a graph built from positions. None: the environment's."""

    def uses_graph(self) -> bool:
        """Return True if time steps must include neighbor lists."""
        return True


def get_required_graph(groups: Iterable[GraphOptions]) -> GraphOptions | None:
    """Return the graph options shared by the `groups` that use a graph, or None if none does."""
    distinct = {(g.max_neighbors, g.neighbor_radius) for g in groups if g.uses_graph()}
    if len(distinct) > 1:
        raise UserError("All groups must have the same max_neighbors and neighbor_radius.")
    return next((GraphOptions(max_neighbors=k, neighbor_radius=r) for k, r in distinct), None)


def make_empty_neighbors(alive_mask: Array, max_neighbors: int) -> Array:
    """Return `[num_envs, N, K]` lists of `PADDING_INDEX`, for a `[num_envs, N]` `alive_mask`."""
    num_envs, num_agents = alive_mask.shape
    shape = (num_envs, num_agents, min(max_neighbors, num_agents - 1))
    return allocate_full(shape, PADDING_INDEX, get_index_dtype(num_agents), get_device(alive_mask))


def fill_nearest_neighbors(
    neighbors: Array,
    position: Array,
    receivers: Array,
    senders: Array,
    group_ids: Array,
    radius: float,
) -> None:
    """Write each receiver's nearest senders of the same group to `neighbors`.

    Ties are broken by cyclic index order, starting after the receiver. Without coordinates, every
    agent's in-degree therefore equals its out-degree.

    Args:
        neighbors: `[num_envs, N, K]` empty neighbor lists, modified in place.
        position: `[num_envs, N, P]` coordinates.
        receivers: `[num_envs, N]` the agents that get a neighbor list.
        senders: `[num_envs, N]` the agents that may appear in a neighbor list.
        group_ids: `[N]` the index of each agent's group.
        radius: The maximum Euclidean distance to a neighbor.
    """
    if neighbors.shape[2]:
        distances = allocate_array(neighbors.shape, np.float64, get_device(neighbors))
        arguments = (neighbors, distances, position, receivers, senders, group_ids, radius**2.0)
        _insert_nearest_neighbors.launch(neighbors.shape[:2], *arguments)


@Kernel
def _insert_nearest_neighbors(
    env_index: int,
    neighbors: np.ndarray,
    distances_by_thread: np.ndarray,
    position: np.ndarray,
    receivers: np.ndarray,
    senders: np.ndarray,
    group_ids: np.ndarray,
    squared_radius: float,
) -> None:
    _, num_agents, length = neighbors.shape
    for i in thread_range(num_agents):
        if not receivers[env_index, i]:
            continue
        row, distances = neighbors[env_index, i], distances_by_thread[env_index, get_thread_index()]
        count = 0
        for shift in range(1, num_agents):
            j = i + shift - (num_agents if i + shift >= num_agents else 0)
            if not senders[env_index, j] or group_ids[j] != group_ids[i]:
                continue
            distance = 0.0
            for axis in range(position.shape[2]):
                offset = position[env_index, i, axis] - position[env_index, j, axis]
                distance += offset * offset
            if distance > squared_radius or (count == length and distance >= distances[count - 1]):
                continue
            count = min(count + 1, length)
            rank = count - 1
            while rank > 0 and distances[rank - 1] > distance:
                distances[rank], row[rank] = distances[rank - 1], row[rank - 1]
                rank -= 1
            distances[rank], row[rank] = distance, j


def link_agents(keys: np.ndarray, first_agent: np.ndarray, next_agent: np.ndarray) -> None:
    """In a kernel, build one linked list per key, of the agents with that key in index order.

    Args:
        keys: `[N]` each agent's key, such as its grid cell. Other threads may have just written it.
        first_agent: `[num_keys]` receives the head of each list, or `PADDING_INDEX`.
        next_agent: `[N]` receives each agent's successor, or `PADDING_INDEX`.
    """
    for key in thread_range(len(first_agent)):
        first_agent[key] = PADDING_INDEX
    synchronize_threads()
    for agent in range(len(keys) - 1, -1, -1):
        key = keys[agent]
        if is_key_owner(key):
            next_agent[agent], first_agent[key] = first_agent[key], agent


def append_neighbors(
    row: np.ndarray, count: int, agent: int, other: int, next_agent: np.ndarray, groups: np.ndarray
) -> int:
    """In a kernel, append teammates from a list of `link_agents`, and return the new `count`.

    Args:
        row: `[K]` the neighbor list of `agent`, which holds `count` entries.
        count: The number of neighbors so far.
        agent: The receiver.
        other: The head of the linked list.
        next_agent: `[N]` each agent's successor.
        groups: `[N]` the index of each agent's group.
    """
    while other >= 0 and count < len(row):
        if other != agent and groups[other] == groups[agent]:
            row[count] = other
            count += 1
        other = next_agent[other]
    return count
