"""The dynamics, observations and graph of Surviving, as kernel functions."""

from typing import NamedTuple

import numpy as np

from rllib_graphmarl.data.graph import append_neighbors, link_agents
from rllib_graphmarl.envs.simulator import Simulator
from rllib_graphmarl.kernels.parallel import Kernel
from rllib_graphmarl.kernels.pcg64 import draw_integer, draw_uniform
from rllib_graphmarl.kernels.threads import (
    get_thread_index,
    is_key_owner,
    synchronize_threads,
    thread_range,
)

LEFT, RIGHT, DOWN, UP, EAT = range(5)
WALL = -1
MAX_HEALTH = 10
CELL_CAPACITY = 5
SPAWN_RADIUS = 3
"""A source spawns food up to this many cells away."""
MIN_STOCK, STOCK_RANGE = 100, 20
FED_REWARD, STARVING_REWARD = 0.4, -0.2


class CellIndex(NamedTuple):
    """Linked lists of the agents in each cell, on a grid that is padded by `margin` cells."""

    key: np.ndarray
    """`[num_envs, N]` the flat index of each agent's cell."""
    first_agent: np.ndarray
    """`[num_envs, side * side]`."""
    next_agent: np.ndarray
    """`[num_envs, N]`."""
    shifts: np.ndarray
    """The differences of `key` to the cells in communication range, nearest first."""
    side: int
    margin: int


class SurvivingWorld(NamedTuple):
    """The attributes of `Surviving` that kernels use."""

    food: np.ndarray
    total_food: np.ndarray
    cell: np.ndarray
    health: np.ndarray
    source_cell: np.ndarray
    stock: np.ndarray
    eaten: np.ndarray
    """`[num_envs, N]` scratch space for the food that each agent eats."""
    cell_index: CellIndex
    food_value: int
    position_bits: int


def _start_episode(env_index: int, world: SurvivingWorld, rng: np.ndarray) -> None:
    food, size = world.food[env_index], world.food.shape[1] - 2
    for x in range(size + 2):
        for y in thread_range(size + 2):
            food[x, y] = 0 if 1 <= x <= size and 1 <= y <= size else WALL
    for agent in thread_range(world.health.shape[1]):
        world.health[env_index, agent] = MAX_HEALTH
    if get_thread_index() == 0:
        world.total_food[env_index] = 0
        _draw_cells(world.cell[env_index], size, rng)
        _draw_cells(world.source_cell[env_index], size, rng)
        for source in range(world.stock.shape[1]):
            world.stock[env_index, source] = MIN_STOCK + draw_integer(rng, STOCK_RANGE)


def _draw_cells(cells: np.ndarray, size: int, rng: np.ndarray) -> None:
    for row in range(len(cells)):
        for axis in range(2):
            cells[row, axis] = 1 + draw_integer(rng, size)


def _advance_episode(
    env_index: int,
    world: SurvivingWorld,
    rng: np.ndarray,
    actions: np.ndarray,
    reward: np.ndarray,
    respawned: np.ndarray,
) -> bool:
    food, cell, health = world.food[env_index], world.cell[env_index], world.health[env_index]
    eaten, size = world.eaten[env_index], len(food) - 2
    for agent in range(len(cell)):  # The first agent to eat in a cell gets all of its food.
        if actions[agent, 0] == EAT:
            x, y = cell[agent, 0], cell[agent, 1]
            if is_key_owner(x * size + y):
                eaten[agent], food[x, y] = food[x, y], 0
    synchronize_threads()
    for agent in thread_range(len(cell)):
        action = actions[agent, 0]
        x = cell[agent, 0] + int(action == RIGHT) - int(action == LEFT)
        y = cell[agent, 1] + int(action == UP) - int(action == DOWN)
        if food[x, y] != WALL:
            cell[agent, 0], cell[agent, 1] = x, y
        eaten[agent] *= int(action == EAT)
        health[agent] = min(max(health[agent] + world.food_value * eaten[agent] - 1, 0), MAX_HEALTH)
        reward[agent] = FED_REWARD if health[agent] > 0 else STARVING_REWARD
    synchronize_threads()
    if get_thread_index() == 0:
        total = world.total_food[env_index]
        for agent in range(len(cell)):
            total -= eaten[agent]
        if total <= 2 * len(cell) + 4:  # 204 for the original's 100 agents.
            total += _spawn_food(food, world.source_cell[env_index], world.stock[env_index], rng)
        world.total_food[env_index] = total
    return False


def _spawn_food(
    food: np.ndarray, source_cell: np.ndarray, stock: np.ndarray, rng: np.ndarray
) -> int:
    """Spawn food near each source, with six draws for each. Return the amount added."""
    size, total = len(food) - 2, 0
    for source in range(len(stock)):
        dx = _draw_scaled(rng, 2 * SPAWN_RADIUS + 1) - SPAWN_RADIUS
        dy = _draw_scaled(rng, 2 * SPAWN_RADIUS + 1) - SPAWN_RADIUS
        amount = 1 + _draw_scaled(rng, CELL_CAPACITY)
        next_x, next_y = 1 + _draw_scaled(rng, size), 1 + _draw_scaled(rng, size)
        next_stock = MIN_STOCK + _draw_scaled(rng, STOCK_RANGE)
        x, y = source_cell[source, 0] + dx, source_cell[source, 1] + dy
        if not (1 <= x <= size and 1 <= y <= size):
            continue
        added = min(amount, CELL_CAPACITY - int(food[x, y]))
        food[x, y] += added
        total += added
        stock[source] -= amount
        if stock[source] <= 0:
            source_cell[source, 0], source_cell[source, 1] = next_x, next_y
            stock[source] = next_stock
    return total


def _draw_scaled(rng: np.ndarray, count: int) -> int:
    return int(draw_uniform(rng) * count)


def _build_cell_index(env_index: int, world: SurvivingWorld) -> None:
    key, first_agent, next_agent, _, side, margin = world.cell_index
    for agent in thread_range(key.shape[1]):
        x, y = world.cell[env_index, agent, 0] + margin, world.cell[env_index, agent, 1] + margin
        key[env_index, agent] = x * side + y
    link_agents(key[env_index], first_agent[env_index], next_agent[env_index])


def _write_observation(env_index: int, agent: int, world: SurvivingWorld, obs: np.ndarray) -> int:
    x, y = world.cell[env_index, agent, 0], world.cell[env_index, agent, 1]
    index, num_bits = world.cell_index, world.position_bits
    key = index.key[env_index, agent]
    for bit in range(num_bits):
        obs[bit], obs[num_bits + bit] = (x >> bit) & 1, (y >> bit) & 1
    for dx in range(-1, 2):
        for dy in range(-1, 2):
            column = 2 * num_bits + 3 * dx + dy + 4
            obs[column] = world.food[env_index, x + dx, y + dy]
            obs[column + 9] = index.first_agent[env_index, key + dx * index.side + dy] >= 0
    obs[len(obs) - 1] = world.health[env_index, agent]
    return len(obs)


SIMULATOR = Simulator(_start_episode, _advance_episode, _write_observation, _build_cell_index)


@Kernel
def fill_neighbors(
    env_index: int, neighbors: np.ndarray, index: CellIndex, group_ids: np.ndarray, num_cells: int
) -> None:
    """Scan the `num_cells` nearest cells of each agent, at a cost linear in the agent count."""
    first_agent, next_agent = index.first_agent[env_index], index.next_agent[env_index]
    for agent in thread_range(neighbors.shape[1]):
        row, key, count = neighbors[env_index, agent], index.key[env_index, agent], 0
        for rank in range(num_cells):
            other = first_agent[key + index.shifts[rank]]
            count = append_neighbors(row, count, agent, other, next_agent, group_ids)
