"""The dynamics, observations and graph of Routing, as kernel functions."""

import math
from typing import NamedTuple

import numpy as np

from rllib_graphmarl.data.graph import append_neighbors, link_agents
from rllib_graphmarl.data.time_step import PADDING_INDEX
from rllib_graphmarl.envs.simulator import Simulator
from rllib_graphmarl.kernels.parallel import Kernel
from rllib_graphmarl.kernels.pcg64 import draw_uniform
from rllib_graphmarl.kernels.threads import (
    get_thread_index,
    is_key_owner,
    synchronize_threads,
    thread_range,
)

WAIT = 0
BANDWIDTH = 1.0
DELIVERY_REWARD, BLOCKED_REWARD = 10.0, -0.2


class RoutingBuffers(NamedTuple):
    """Arrays that are recomputed in each step."""

    used_link: np.ndarray
    """`[num_envs, N]` the link whose load a packet may change, or `PADDING_INDEX`."""
    blocked: np.ndarray
    """`[num_envs, N]` the packet's link was at capacity."""
    first_packet: np.ndarray
    """`[num_envs, routers]` the head of the linked list of each router's packets."""
    next_packet: np.ndarray
    """`[num_envs, N]`."""
    traffic: np.ndarray
    """`[num_envs, routers, 2]` the number and total size of each router's packets."""


class RoutingWorld(NamedTuple):
    """The attributes of `Routing` that kernels use."""

    router: np.ndarray
    target: np.ndarray
    link: np.ndarray
    steps_left: np.ndarray
    age: np.ndarray
    size: np.ndarray
    load: np.ndarray
    totals: np.ndarray
    links: np.ndarray
    adjacent: np.ndarray
    length: np.ndarray
    buffers: RoutingBuffers
    num_router_bits: int
    max_cycles: int


def _start_episode(env_index: int, world: RoutingWorld, rng: np.ndarray) -> None:
    for link in thread_range(len(world.length)):
        world.load[env_index, link] = 0
    if get_thread_index() == 0:
        for column in range(3):
            world.totals[env_index, column] = 0
        for packet in range(world.age.shape[1]):
            world.age[env_index, packet] = 0
        _spawn_packets(env_index, world, rng)


def _spawn_packets(env_index: int, world: RoutingWorld, rng: np.ndarray) -> None:
    """Draw the sources of all packets of age 0, then their targets, then their sizes."""
    router, age, num_routers = world.router[env_index], world.age[env_index], len(world.links)
    for stage in range(3):
        for packet in range(len(age)):
            if age[packet] != 0:
                continue
            uniform = draw_uniform(rng)
            if stage == 0:
                router[packet] = int(uniform * num_routers)
            elif stage == 1:
                offset = 1 + int(uniform * (num_routers - 1))
                world.target[env_index, packet] = (router[packet] + offset) % num_routers
            else:
                world.size[env_index, packet], world.steps_left[env_index, packet] = uniform, 0


def _advance_episode(
    env_index: int,
    world: RoutingWorld,
    rng: np.ndarray,
    actions: np.ndarray,
    reward: np.ndarray,
    respawned: np.ndarray,
) -> bool:
    router, used_link = world.router[env_index], world.buffers.used_link[env_index]
    age, blocked = world.age[env_index], world.buffers.blocked[env_index]
    for packet in thread_range(len(reward)):
        port = actions[packet, 0] - 1
        used_link[packet], blocked[packet] = PADDING_INDEX, False
        if world.steps_left[env_index, packet]:
            used_link[packet] = world.link[env_index, packet]
        elif 0 <= port < world.links.shape[1]:
            used_link[packet] = world.links[router[packet], port]
    synchronize_threads()
    for packet in range(len(reward)):  # Packets compete for a link in index order.
        if used_link[packet] != PADDING_INDEX and is_key_owner(used_link[packet]):
            _move_packet(env_index, packet, world, actions[packet, 0] - 1)
    synchronize_threads()
    for packet in thread_range(len(reward)):
        respawned[packet] = router[packet] == world.target[env_index, packet]
        reward[packet] = _compute_reward(respawned[packet], blocked[packet])
        age[packet] += 1
    synchronize_threads()
    if get_thread_index() == 0:
        totals, total_reward, has_delivery = world.totals[env_index], 0.0, False
        for packet in range(len(reward)):
            total_reward += _compute_reward(respawned[packet], blocked[packet])
            if respawned[packet]:
                totals[0] += 1
                totals[1] += age[packet]
                link = world.link[env_index, packet]
                world.load[env_index, link] -= world.size[env_index, packet]
                age[packet], has_delivery = 0, True
        totals[2] += total_reward
        if has_delivery:
            _spawn_packets(env_index, world, rng)
    return False


def _move_packet(env_index: int, packet: int, world: RoutingWorld, port: int) -> None:
    """Move a packet along its link, or onto the link at `port` if that has the capacity."""
    index = (env_index, packet)
    load, link, size = world.load[env_index], world.buffers.used_link[index], world.size[index]
    if world.steps_left[index]:
        world.steps_left[index] -= 1
        if not world.steps_left[index]:
            load[link] -= size
    elif load[link] + size > BANDWIDTH:
        world.buffers.blocked[index] = True
    else:
        load[link] += size
        world.router[index] = world.adjacent[world.router[index], port]
        world.link[index], world.steps_left[index] = link, world.length[link]


def _compute_reward(is_delivered: bool, is_blocked: bool) -> float:
    return (DELIVERY_REWARD if is_delivered else 0.0) + (BLOCKED_REWARD if is_blocked else 0.0)


def _build_router_index(env_index: int, world: RoutingWorld) -> None:
    _, _, first_packet, next_packet, traffic = world.buffers
    link_agents(world.router[env_index], first_packet[env_index], next_packet[env_index])
    synchronize_threads()
    for router in thread_range(len(world.links)):
        packet, count, volume = first_packet[env_index, router], 0, 0.0
        while packet != PADDING_INDEX:
            count += 1
            volume += world.size[env_index, packet]
            packet = next_packet[env_index, packet]
        traffic[env_index, router, 0], traffic[env_index, router, 1] = count, volume


def _write_observation(env_index: int, packet: int, world: RoutingWorld, obs: np.ndarray) -> int:
    index, num_routers = (env_index, packet), len(world.links)
    router, size, traffic = world.router[index], world.size[index], world.buffers.traffic[env_index]
    for column in range(2 * num_routers):
        obs[column] = 0
    obs[router] = obs[num_routers + world.target[index]] = 1
    column = 2 * num_routers + 4
    obs[column - 4], obs[column - 3] = size, world.steps_left[index]
    obs[column - 2], obs[column - 1] = traffic[router, 0], traffic[router, 1]
    for port in range(world.links.shape[1]):
        link, next_router = world.links[router, port], world.adjacent[router, port]
        if link != PADDING_INDEX:
            load = max(world.load[env_index, link], 0.0)
            obs[column], obs[column + 1] = world.length[link], load
            obs[column + 2] = load + size <= BANDWIDTH
            obs[column + 3], obs[column + 4] = traffic[next_router, 0], traffic[next_router, 1]
            for bit in range(world.num_router_bits):
                obs[column + 5 + bit] = (next_router >> bit) & 1
            column += 5 + world.num_router_bits
    return column


def _write_measures(env_index: int, world: RoutingWorld, measures: np.ndarray) -> None:
    totals = world.totals[env_index]
    measures[0] = totals[0] / world.max_cycles
    measures[1] = totals[1] / totals[0] if totals[0] > 0 else math.nan
    measures[2] = totals[2] / world.max_cycles / world.age.shape[1]


SIMULATOR = Simulator(
    _start_episode, _advance_episode, _write_observation, _build_router_index, _write_measures
)


@Kernel
def fill_action_mask(env_index: int, action_mask: np.ndarray, world: RoutingWorld) -> None:
    """Allow waiting, and the router's links unless the packet is on a link."""
    for packet in thread_range(action_mask.shape[1]):
        router, is_at_router = (
            world.router[env_index, packet],
            world.steps_left[env_index, packet] == 0,
        )
        action_mask[env_index, packet, WAIT] = True
        for port in range(world.links.shape[1]):
            has_link = world.links[router, port] != PADDING_INDEX
            action_mask[env_index, packet, 1 + port] = is_at_router and has_link


@Kernel
def fill_positions(
    env_index: int,
    position: np.ndarray,
    world: RoutingWorld,
    router_positions: np.ndarray,
    link_endpoints: np.ndarray,
) -> None:
    """Interpolate each packet's position between the ends of its link."""
    for packet in thread_range(position.shape[1]):
        link = world.link[env_index, packet]
        first, second = link_endpoints[link, 0], link_endpoints[link, 1]
        remaining_fraction = world.steps_left[env_index, packet] / (world.length[link] + 1)
        for axis in range(2):
            current = router_positions[world.router[env_index, packet], axis]
            origin = router_positions[first, axis] + router_positions[second, axis] - current
            position[env_index, packet, axis] = current + remaining_fraction * (origin - current)


@Kernel
def fill_neighbors(
    env_index: int, neighbors: np.ndarray, world: RoutingWorld, group_ids: np.ndarray
) -> None:
    """List the packets at the same router first, then those at adjacent ones."""
    first_packet = world.buffers.first_packet[env_index]
    next_packet = world.buffers.next_packet[env_index]
    for packet in thread_range(neighbors.shape[1]):
        row, current, count = neighbors[env_index, packet], world.router[env_index, packet], 0
        for port in range(-1, world.adjacent.shape[1]):
            router = current if port < 0 else world.adjacent[current, port]
            if router != PADDING_INDEX:
                other = first_packet[router]
                count = append_neighbors(row, count, packet, other, next_packet, group_ids)
