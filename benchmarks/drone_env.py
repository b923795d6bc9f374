"""An environment with structured spaces and a very short step: the adapters' hardest case."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from pettingzoo import ParallelEnv

SPEED, DELIVERY_RADIUS, NUM_STEPS = 0.1, 0.2, 50


class Drones(ParallelEnv):
    """Each drone flies to its target, and releases its cargo there."""

    metadata = {"name": "drones"}

    def __init__(self, drone_count: int = 3) -> None:
        self.possible_agents = [f"drone_{i}" for i in range(drone_count)]
        offset, battery = Box(-2, 2, (2,)), Box(0, 1, (1,))
        self._observation_space = Dict(offset=offset, battery=battery, has_cargo=Discrete(2))
        self._action_space = Dict(
            thrust=Box(-1, 1, (2,)), release=Discrete(2), lights=MultiBinary(2)
        )

    def observation_space(self, agent: str) -> Dict:
        return self._observation_space

    def action_space(self, agent: str) -> Dict:
        return self._action_space

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        rng, self.agents, self.step_count = np.random.default_rng(seed), self.possible_agents[:], 0
        self.offsets = {a: rng.uniform(-1, 1, 2).astype(np.float32) for a in self.agents}
        self.has_cargo = dict.fromkeys(self.agents, 1)
        return self.get_observations(), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, dict]) -> tuple[dict, dict, dict, dict, dict]:
        rewards, infos = {}, {}
        for agent, action in actions.items():
            self.offsets[agent] = (self.offsets[agent] - SPEED * action["thrust"]).clip(-2, 2)
            distance = float(np.linalg.norm(self.offsets[agent]))
            is_delivered = (
                action["release"] and self.has_cargo[agent] and distance < DELIVERY_RADIUS
            )
            self.has_cargo[agent] -= int(is_delivered)
            rewards[agent], infos[agent] = 10 * is_delivered - distance, {"distance": distance}
        self.step_count += 1
        observations = self.get_observations()
        terminated = dict.fromkeys(self.agents, False)
        truncated = dict.fromkeys(self.agents, self.step_count >= NUM_STEPS)
        self.agents = self.agents if self.step_count < NUM_STEPS else []
        return observations, rewards, terminated, truncated, infos

    def get_observations(self) -> dict:
        battery = np.array([1 - self.step_count / NUM_STEPS], np.float32)
        return {
            agent: {"offset": offset, "battery": battery, "has_cargo": self.has_cargo[agent]}
            for agent, offset in self.offsets.items()
        }
