"""Routing (Jiang et al., 2020): packets route themselves over links of limited bandwidth."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, override

import networkx as nx
import numpy as np
from gymnasium.spaces import Box, Discrete
from pydantic import Field

from rllib_graphmarl.data.graph import (
    GraphOptions,
    make_empty_neighbors,
)
from rllib_graphmarl.data.specs import MAX_AGENTS, TeamSpec
from rllib_graphmarl.data.time_step import PADDING_INDEX, TimeStep
from rllib_graphmarl.envs.canvas import AMBER, BLUE, GRAY, LIGHT_GRAY, Canvas
from rllib_graphmarl.envs.compiled_env import CompiledEnv
from rllib_graphmarl.envs.hooks import Baseline, ScriptedPolicy
from rllib_graphmarl.envs.networking.routing_kernels import (
    SIMULATOR,
    WAIT,
    RoutingBuffers,
    RoutingWorld,
    fill_action_mask,
    fill_neighbors,
    fill_positions,
)
from rllib_graphmarl.envs.networking.topology import MAX_ROUTERS, generate_topology, read_topology
from rllib_graphmarl.kernels.arrays import Array, to_numpy
from rllib_graphmarl.utils.options import File, NonNegativeInt, PositiveInt


class Routing(CompiledEnv):
    """Each packet is an agent, which waits or takes one of its router's links."""

    num_packets: Annotated[int, Field(ge=1, le=MAX_AGENTS)] = 20
    """Number of packets in the network at any time."""
    num_routers: Annotated[int, Field(ge=4, le=MAX_ROUTERS)] = 20
    """Number of routers in a generated topology."""
    topology_seed: NonNegativeInt = 0
    """Seed of the generated topology, which is the same in every episode."""
    graph_file: File | None = None
    """A topology file: GraphML, or lines of `router router [length]`."""
    max_cycles: PositiveInt = 300
    """Steps in an episode."""

    measure_names = ("throughput", "delay", "mean_reward")
    baselines = {"shortest path": Baseline(["shortest-path"])}
    simulator = SIMULATOR

    def setup(self) -> TeamSpec:
        if self.graph_file:
            self._build_tables(read_topology(Path(self.graph_file)))
        else:
            self._build_tables(generate_topology(self.num_routers, self.topology_seed))
        shape = (self.copies, self.num_packets)
        # For a packet on a link, `router` is the router at the end of that link.
        self.router, self.target, self.link, self.steps_left, self.age = np.zeros((5, *shape), int)
        self.size = np.zeros(shape)
        self.load = np.zeros((self.copies, len(self.length)))
        self.totals = np.zeros((self.copies, 3))
        num_routers, degree = self.links.shape
        self.num_router_bits = (num_routers - 1).bit_length()
        self.obs_size = 2 * num_routers + 2 + degree * (self.num_router_bits + 5) + 2
        self._buffers = RoutingBuffers(
            used_link=self._allocate_array(shape, np.int32),
            blocked=self._allocate_array(shape, bool),
            first_packet=self._allocate_array((self.copies, num_routers), np.int16),
            next_packet=self._allocate_array(shape, np.int16),
            traffic=self._allocate_array((self.copies, num_routers, 2), np.float64),
        )
        return TeamSpec(
            agents=[f"packet_{i}" for i in range(self.num_packets)],
            observation_spaces=[Box(0, np.inf, (self.obs_size,))] * self.num_packets,
            action_spaces=[Discrete(1 + degree)] * self.num_packets,
            position_size=2,
        )

    def time_limit(self) -> float:
        return self.max_cycles

    def get_world(self) -> RoutingWorld:
        packets = (self.router, self.target, self.link, self.steps_left, self.age, self.size)
        topology = (self.links, self.adjacent, self.length)
        options = (self.num_router_bits, self.max_cycles)
        return RoutingWorld(*packets, self.load, self.totals, *topology, self._buffers, *options)

    def action_mask(self) -> Array:
        action_mask = self._allocate_array((*self._shape, 1 + self.links.shape[1]), bool)
        fill_action_mask.launch(self._shape, action_mask, self.get_world())
        return action_mask

    @override
    def graph(
        self, alive_mask: Array, senders: Array, options: GraphOptions
    ) -> tuple[Array, Array]:
        neighbors = make_empty_neighbors(alive_mask, options.max_neighbors)
        world, group_ids = self._get_indexed_world(), self._constants.group_ids
        fill_neighbors.launch(self._shape, neighbors, world, group_ids)
        return neighbors, self.positions()

    def positions(self) -> Array:
        position = self._allocate_array((*self._shape, 2), np.float32)
        geometry = (self.router_positions, self.link_endpoints)
        fill_positions.launch(self._shape, position, self.get_world(), *geometry)
        return position

    @override
    def scripts(self) -> Mapping[str, ScriptedPolicy]:
        return {"shortest-path": self._select_shortest_path}

    def draw(self, env_index: int) -> Canvas:
        env, position = self.copy_to_host(), to_numpy(self.positions())[env_index]
        canvas = Canvas.from_points(env.router_positions)
        unit = np.ptp(env.router_positions, axis=0).max() / 100
        for endpoints, load in zip(env.link_endpoints, env.load[env_index], strict=True):
            color = AMBER if load > 0.5 else LIGHT_GRAY
            canvas.draw_line(env.router_positions[endpoints], color, unit * (0.6 + load))
        for router, center in enumerate(env.router_positions):
            canvas.draw_circle(center, 2.2 * unit, GRAY)
            canvas.draw_text(np.add(center, (0, 3.8 * unit)), str(router), 2.8 * unit)
        for center, size in zip(position, env.size[env_index], strict=True):
            canvas.draw_circle(center, unit * (0.6 + size), BLUE)
        return canvas

    def _build_tables(self, graph: nx.Graph) -> None:
        """Store the graph as arrays indexed by router and port, and compute the next hops."""
        num_routers, degree = len(graph), max(degree for _, degree in graph.degree)
        self.router_positions = np.array([graph.nodes[i]["position"] for i in range(num_routers)])
        self.link_endpoints = np.array(graph.edges)
        self.length = np.array([length for *_, length in graph.edges(data="length")])
        self.links, self.adjacent = np.full((2, num_routers, degree), PADDING_INDEX)
        for router in range(num_routers):
            links, side = np.nonzero(self.link_endpoints == router)
            self.links[router, : len(links)] = links
            self.adjacent[router, : len(links)] = self.link_endpoints[links, 1 - side]
        router_ids = np.arange(num_routers)
        # Entering a link takes one step. The last link delivers on entry, regardless of its length.
        steps = np.where(self.links == PADDING_INDEX, np.inf, self.length[self.links] + 1)
        steps = np.where(self.adjacent[..., None] == router_ids, 1, steps[..., None])
        remaining = np.where(np.eye(num_routers), 0, np.inf)
        for _ in range(num_routers):
            remaining = np.minimum(remaining, (steps + remaining[self.adjacent]).min(1))
        self.next_hop = 1 + (steps + remaining[self.adjacent]).argmin(1)

    def _select_shortest_path(
        self, step: TimeStep[np.ndarray], rng: np.random.Generator
    ) -> np.ndarray:
        """Select the next link of the shortest path, retrying while it is at capacity."""
        num_routers = len(self.links)
        current, target = step.obs[..., :num_routers], step.obs[..., num_routers : 2 * num_routers]
        hop = to_numpy(self.next_hop)[current.argmax(-1), target.argmax(-1)]
        return np.where(step.action_mask[..., 1], hop, WAIT)
