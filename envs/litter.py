"""A custom environment for the tutorial: robots collect litter on a square grid."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

MOVES = np.array([[0, 1], [0, -1], [1, 0], [-1, 0]])
VIEW_RADIUS = 2


class Litter(ParallelEnv):
    """A robot gets a reward of 1 for each item that it moves onto. The item then respawns."""

    metadata = {"name": "litter", "render_modes": ["rgb_array"]}

    def __init__(
        self, robots: int = 4, side: int = 10, steps: int = 40, render_mode: str | None = None
    ) -> None:
        self.side, self.steps, self.render_mode = side, steps, render_mode
        self.possible_agents = [f"robot_{i}" for i in range(robots)]
        self._observation_space = Box(0, 1, (2 * VIEW_RADIUS + 1,) * 2, np.uint8)
        self._action_space = Discrete(len(MOVES))

    def observation_space(self, agent: str) -> Box:
        return self._observation_space

    def action_space(self, agent: str) -> Discrete:
        return self._action_space

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self.rng, self.step_count = np.random.default_rng(seed), 0
        self.agents = list(self.possible_agents)
        self.positions = {agent: self.rng.integers(self.side, size=2) for agent in self.agents}
        self.litter = self.rng.random((self.side, self.side)) < 0.1
        return self.get_observations()

    def step(self, actions: dict[str, int]) -> tuple[dict, dict, dict, dict, dict]:
        rewards = {}
        for agent, action in actions.items():
            x, y = self.positions[agent] = self.positions[agent] + MOVES[action]
            rewards[agent] = float(self.litter[x, y])
            if self.litter[x, y]:
                self.litter[tuple(self.rng.choice(np.argwhere(~self.litter)))] = True
                self.litter[x, y] = False
        self.step_count += 1
        observations, infos = self.get_observations()
        # A time limit is a truncation. A termination would imply that all future rewards are zero.
        terminated = dict.fromkeys(self.agents, False)
        truncated = dict.fromkeys(self.agents, self.step_count >= self.steps)
        self.agents = self.agents if self.step_count < self.steps else []
        return observations, rewards, terminated, truncated, infos

    def get_observations(self) -> tuple[dict, dict]:
        """Return observations and infos. `position` defines the graph; the mask blocks exits."""
        padded, width = np.pad(self.litter, VIEW_RADIUS).astype(np.uint8), 2 * VIEW_RADIUS + 1
        observations, infos = {}, {}
        for agent, position in self.positions.items():
            observations[agent] = padded[position[0] :, position[1] :][:width, :width]
            action_mask = ((position + MOVES >= 0) & (position + MOVES < self.side)).all(1)
            infos[agent] = {"position": position, "action_mask": action_mask.astype(np.int8)}
        return observations, infos

    def render(self) -> np.ndarray:
        image = np.where(self.litter[..., None], (240, 168, 28), (236, 238, 234))
        image[tuple(np.transpose(list(self.positions.values())))] = (47, 111, 222)
        return np.rot90(image).repeat(32, 0).repeat(32, 1).astype(np.uint8)
