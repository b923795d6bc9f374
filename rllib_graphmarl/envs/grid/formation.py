"""Formation: agents on a grid each navigate to a goal, avoiding an obstacle and each other."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, override

import networkx as nx
import numpy as np
from gymnasium.spaces import Box, Discrete
from pydantic import Field

from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.envs.base import TeamEnv
from rllib_graphmarl.envs.canvas import BLACK, BLUE, GREEN, LIGHT_GRAY, Canvas
from rllib_graphmarl.envs.hooks import Baseline, Outcome, ScriptedPolicy
from rllib_graphmarl.kernels.jit import compile_kernel
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.options import NonNegativeInt, PositiveInt

Cell = tuple[int, int]

MOVES = np.array([[0, 1], [0, -1], [-1, 0], [1, 0], [0, 0]])
"""Up, down, left, right, stay."""
STEP_REWARD, GOAL_REWARD, COLLISION_REWARD = -1.0, -0.1, -1.0


class Formation(TeamEnv):
    """Agents cross a grid with an L-shaped obstacle, until all are on their goals."""

    num_agents: Annotated[int, Field(ge=1, le=100)] = 3
    """Number of agents, and of goals."""
    size: Annotated[int, Field(ge=8, le=100)] = 20
    """Cells along each side."""
    layout_seed: NonNegativeInt = 0
    """Seed of the start cells (lower left corner) and the goal cells (upper right corner)."""
    random_starts: bool = False
    """Sample new start cells for each episode."""
    max_cycles: PositiveInt = 300
    """Steps after which an episode is truncated."""

    communication_radius = 1.5  # The eight adjacent cells.
    evaluation_episodes = 10
    measure_names = ("completed",)
    baselines = {"shortest path": Baseline(["shortest-path"])}

    def setup(self) -> TeamSpec:
        size, low, high = self.size, self.size // 3, 2 * self.size // 3
        self.obstacles = np.pad(np.zeros((size, size), bool), 1, constant_values=True)
        self.obstacles[low : high + 1, high] = self.obstacles[high, low : high + 1] = True
        self.start_region = np.argwhere(np.ones((size // 4, size // 4))) + 1
        if self.num_agents > len(self.start_region):
            raise UserError(f"num_agents must be at most {len(self.start_region)} for size={size}.")
        rng = np.random.default_rng(self.layout_seed)
        self.starts, self.goals = self._sample_cells(rng), size + 1 - self._sample_cells(rng)
        self.cell, self.goal = np.ones((2, self.copies, self.num_agents, 2), np.int64)
        return TeamSpec(
            agents=[f"agent_{i}" for i in range(self.num_agents)],
            observation_spaces=[Box(1, size, (4,), np.int8)] * self.num_agents,
            action_spaces=[Discrete(len(MOVES))] * self.num_agents,
            position_size=2,
            on_grid=True,
        )

    def time_limit(self) -> float:
        return self.max_cycles

    def start(self, env_index: int, rng: np.random.Generator) -> None:
        self.cell[env_index] = self._sample_cells(rng) if self.random_starts else self.starts
        distance = np.abs(self.cell[env_index, :, None] - self.goals).sum(-1).astype(float)
        for _ in self.goals:  # Greedy assignment: the nearest unassigned pair first.
            agent, goal = np.unravel_index(distance.argmin(), distance.shape)
            self.goal[env_index, agent] = self.goals[goal]
            distance[agent] = distance[:, goal] = np.inf

    def advance(self, actions: np.ndarray, running: np.ndarray) -> Outcome:
        collided = _move_agents(self.cell, actions, self.obstacles)
        at_goal = (self.cell == self.goal).all(-1)
        reward = np.where(at_goal, GOAL_REWARD, STEP_REWARD) + COLLISION_REWARD * collided
        # A termination would make a goal's value depend on teammates that an agent cannot observe.
        return Outcome(reward, truncated=at_goal.all(1, keepdims=True))

    def observe(self, alive_mask: np.ndarray) -> np.ndarray:
        return np.concatenate([self.cell, self.goal], axis=-1).astype(np.int8)

    def positions(self) -> np.ndarray:
        return self.cell.astype(np.int8)

    def measures(self, env_index: int) -> Sequence[float]:
        return (float((self.cell[env_index] == self.goal[env_index]).all()),)

    @override
    def scripts(self) -> Mapping[str, ScriptedPolicy]:
        return {"shortest-path": self._select_shortest_path}

    def draw(self, env_index: int) -> Canvas:
        canvas = Canvas((0.5, 0.5), (self.size + 0.5, self.size + 0.5))
        for cell, obstacles in np.ndenumerate(self.obstacles):
            canvas.draw_box(cell, (0.94, 0.94), BLACK if obstacles else LIGHT_GRAY)
        for goal in self.goal[env_index]:
            canvas.draw_box(goal, (0.94, 0.94), GREEN)
        for cell in self.cell[env_index]:
            canvas.draw_circle(cell, 0.35, BLUE)
        return canvas

    def _sample_cells(self, rng: np.random.Generator) -> np.ndarray:
        return rng.choice(self.start_region, self.num_agents, replace=False)

    def _select_shortest_path(
        self, step: TimeStep[np.ndarray], rng: np.random.Generator
    ) -> np.ndarray:
        """Plan each agent's shortest path in turn, avoiding the cells that others have reserved."""
        grid = nx.grid_2d_graph(*self.obstacles.shape)
        grid.remove_nodes_from(map(tuple, np.argwhere(self.obstacles).tolist()))
        actions = np.full_like(step.action, len(MOVES) - 1)
        for env_index, obs in enumerate(step.obs.tolist()):
            reserved = [(x, y) for x, y, *_ in obs]
            for agent in np.flatnonzero(step.active[env_index]):
                others = {*reserved[:agent], *reserved[agent + 1 :]}
                weight = partial(_get_edge_cost, others)
                path = nx.dijkstra_path(grid, reserved[agent], tuple(obs[agent][2:]), weight)
                if len(path) > 1 and path[1] not in others:
                    move = np.subtract(path[1], path[0]).tolist()
                    actions[env_index, agent], reserved[agent] = MOVES.tolist().index(move), path[1]
        return actions


def _get_edge_cost(reserved: set[Cell], source: Cell, target: Cell, attributes: object) -> int:
    return 1000 if target in reserved else 1


@compile_kernel()
def _move_agents(cell: np.ndarray, actions: np.ndarray, obstacles: np.ndarray) -> np.ndarray:
    """Move all agents simultaneously. Return a mask of those blocked by an obstacle or an agent."""
    collided = np.zeros(actions.shape, np.bool_)
    for env_index in range(len(cell)):
        current = cell[env_index]
        target, resolved = current + MOVES[actions[env_index]], False
        while not resolved:  # Reverting one agent's move may block another agent.
            occupancy, resolved = np.zeros(obstacles.shape, np.int8), True
            for x, y in target:
                occupancy[x, y] += 1
            for agent, (x, y) in enumerate(target):
                is_moving = x != current[agent, 0] or y != current[agent, 1]
                if is_moving and (obstacles[x, y] or occupancy[x, y] > 1):
                    target[agent], resolved = current[agent], False
                    collided[env_index, agent] = True
        cell[env_index] = target
    return collided
