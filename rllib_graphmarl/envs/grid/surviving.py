"""Surviving (Jiang et al., 2020): many agents forage under partial observability."""

from functools import cache
from itertools import product
from typing import Annotated, override

import numpy as np
from gymnasium.spaces import Box, Discrete
from pydantic import Field

from rllib_graphmarl.data.graph import (
    GraphOptions,
    make_empty_neighbors,
)
from rllib_graphmarl.data.specs import MAX_AGENTS, TeamSpec
from rllib_graphmarl.envs.canvas import BLUE, GREEN, RED, Canvas
from rllib_graphmarl.envs.compiled_env import CompiledEnv
from rllib_graphmarl.envs.grid.surviving_kernels import (
    CELL_CAPACITY,
    MAX_HEALTH,
    SIMULATOR,
    WALL,
    CellIndex,
    SurvivingWorld,
    fill_neighbors,
)
from rllib_graphmarl.kernels.arrays import Array, copy_array, to_device
from rllib_graphmarl.utils.options import NonNegativeInt, PositiveInt


class Surviving(CompiledEnv):
    """100 agents on a grid maintain their health by finding scattered food."""

    num_agents: Annotated[int, Field(ge=1, le=MAX_AGENTS)] = 100
    """Number of agents."""
    size: Annotated[int, Field(ge=2, le=1000)] = 30
    """Cells along each side, inside the walls."""
    num_sources: Annotated[int, Field(ge=0, le=10_000)] = 8
    """Number of food sources."""
    food_value: NonNegativeInt = 2
    """Health gained per unit of food. The original environment has 2; GCRL-EDA's text says 1."""
    comm_range: Annotated[int, Field(ge=0, le=50)] = 3
    """Communication range, in cells along each axis."""
    position_bits: Annotated[int, Field(ge=0, le=10)] = 5
    """Low bits of each coordinate that an agent observes."""
    max_cycles: PositiveInt = 500
    """Steps in an episode."""

    simulator = SIMULATOR
    obs_dtype = np.int8

    def setup(self) -> TeamSpec:
        num_envs, num_agents = self.copies, self.num_agents
        self.food = np.zeros((num_envs, self.size + 2, self.size + 2), np.int8)
        self.total_food = np.zeros(num_envs, np.int64)
        self.cell = np.ones((num_envs, num_agents, 2), np.int16)
        self.health = np.zeros((num_envs, num_agents), np.int64)
        self.source_cell = np.ones((num_envs, self.num_sources, 2), np.int64)
        self.stock = np.zeros((num_envs, self.num_sources), np.int64)
        margin = max(self.comm_range, 1)
        side = self.size + 2 * margin + 1
        self._buffers = (
            self._allocate_array((num_envs, num_agents), np.int8),
            CellIndex(
                key=self._allocate_array((num_envs, num_agents), np.int32),
                first_agent=self._allocate_array((num_envs, side * side), np.int16),
                next_agent=self._allocate_array((num_envs, num_agents), np.int16),
                shifts=to_device(_get_offsets(self.comm_range) @ (side, 1), self._hook_device),
                side=side,
                margin=margin,
            ),
        )
        self.obs_size = 2 * self.position_bits + 9 + 9 + 1
        return TeamSpec(
            agents=[f"agent_{i}" for i in range(num_agents)],
            observation_spaces=[Box(WALL, MAX_HEALTH, (self.obs_size,), np.int8)] * num_agents,
            action_spaces=[Discrete(5)] * num_agents,
            position_size=2,
            on_grid=True,
        )

    def time_limit(self) -> float:
        return self.max_cycles

    def get_world(self) -> SurvivingWorld:
        state = (self.food, self.total_food, self.cell, self.health, self.source_cell, self.stock)
        return SurvivingWorld(*state, *self._buffers, self.food_value, self.position_bits)

    @override
    def graph(
        self, alive_mask: Array, senders: Array, options: GraphOptions
    ) -> tuple[Array, Array]:
        neighbors = make_empty_neighbors(alive_mask, options.max_neighbors)
        num_cells = len(_get_offsets(self.comm_range, options.neighbor_radius))
        cell_index, group_ids = self._get_indexed_world().cell_index, self._constants.group_ids
        fill_neighbors.launch(self._shape, neighbors, cell_index, group_ids, num_cells)
        return neighbors, copy_array(self.cell, np.min_scalar_type(-self.size - 1))

    def draw(self, env_index: int) -> Canvas:
        env = self.copy_to_host()
        canvas = Canvas((0.5, 0.5), (self.size + 0.5, self.size + 0.5))
        for cell in np.argwhere(env.food[env_index] > 0):
            side = np.sqrt(env.food[env_index, *cell] / CELL_CAPACITY)
            canvas.draw_box(cell, (side, side), GREEN)
        for cell, health in zip(env.cell[env_index], env.health[env_index], strict=True):
            canvas.draw_circle(cell, 0.3, BLUE if health else RED)
        return canvas


@cache
def _get_offsets(comm_range: int, radius: float | None = None) -> np.ndarray:
    """Return the `[cells, 2]` offsets within `comm_range` and `radius`, nearest first."""
    pairs = product(range(-comm_range, comm_range + 1), repeat=2)
    offsets = np.array(sorted(pairs, key=lambda xy: xy[0] ** 2 + xy[1] ** 2))
    return offsets[np.hypot(*offsets.T) <= (radius or np.inf)]
