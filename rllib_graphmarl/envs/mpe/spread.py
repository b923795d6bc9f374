"""Cooperative navigation: mpe2's `simple_spread_v4`."""

import math
from typing import Any

import numpy as np

from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.envs.mpe.particles import Body, ParticleEnv, TeamSize
from rllib_graphmarl.envs.mpe.physics import (
    ParticleWorld,
    append_all_offsets,
    append_row,
    compute_distance,
    move_agents,
    scatter_bodies,
)
from rllib_graphmarl.envs.simulator import Simulator
from rllib_graphmarl.kernels.threads import synchronize_threads, thread_range
from rllib_graphmarl.utils.options import Fraction

AGENT = Body(radius=0.15, collides=True, acceleration=5.0)
LANDMARK = Body(radius=0.05)
COLLISION_DISTANCE = 2 * AGENT.radius


def _advance_episode(
    env_index: int,
    world: ParticleWorld,
    rng: np.ndarray,
    actions: np.ndarray,
    reward: np.ndarray,
    respawned: np.ndarray,
) -> bool:
    move_agents(env_index, world, actions)
    xy, nearest, (local_ratio,) = world.position[env_index], world.scratch[env_index], world.task
    num_agents = len(reward)
    for landmark in thread_range(num_agents):
        distance = math.inf
        for agent in range(num_agents):
            distance = min(distance, compute_distance(xy, agent, num_agents + landmark))
        nearest[landmark, 0] = distance
    synchronize_threads()
    total_distance = 0.0
    for landmark in range(num_agents):
        total_distance += nearest[landmark, 0]
    for agent in thread_range(num_agents):
        collisions = 0
        for other in range(num_agents):
            collisions += other != agent and compute_distance(xy, agent, other) < COLLISION_DISTANCE
        reward[agent] = -total_distance * (1 - local_ratio) - collisions * local_ratio
    return False


def _write_observation(env_index: int, agent: int, world: ParticleWorld, obs: np.ndarray) -> int:
    """The remaining values are mpe2's communication channel, which is always zero."""
    xy, velocity = world.position[env_index], world.velocity[env_index]
    size = append_row(obs, append_row(obs, 0, velocity, agent), xy, agent)
    return append_all_offsets(obs, size, xy, agent, len(velocity))


class Spread(ParticleEnv):
    """N agents cover N landmarks without colliding."""

    N: TeamSize = 3
    """Number of agents, and of landmarks."""
    local_ratio: Fraction = 0.5
    """Weight of an agent's collision penalty, against the team's distance to the landmarks."""

    simulator = Simulator(scatter_bodies, _advance_episode, _write_observation)

    def setup(self) -> TeamSpec:
        agents = {f"agent_{i}": AGENT for i in range(self.N)}
        return self.create_world(agents, [LANDMARK] * self.N, obs_sizes=[6 * self.N] * self.N)

    def get_task(self) -> tuple[Any, ...]:
        return (float(self.local_ratio),)
