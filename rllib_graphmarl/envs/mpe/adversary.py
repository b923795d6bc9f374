"""Physical deception: mpe2's `simple_adversary_v3`."""

import math
from typing import Any

import numpy as np

from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.envs.mpe.particles import Body, ParticleEnv, TeamSize
from rllib_graphmarl.envs.mpe.physics import (
    ParticleWorld,
    append_all_offsets,
    append_offset,
    compute_distance,
    move_agents,
    scatter_bodies,
)
from rllib_graphmarl.envs.simulator import Simulator
from rllib_graphmarl.kernels.pcg64 import draw_integer
from rllib_graphmarl.kernels.threads import get_thread_index, thread_range

AGENT = Body(radius=0.15, acceleration=5.0)
LANDMARK = Body(radius=0.08)
ADVERSARY = 0


def _start_episode(env_index: int, world: ParticleWorld, rng: np.ndarray) -> None:
    (goal,) = world.task
    if get_thread_index() == 0:
        goal[env_index] = draw_integer(rng, world.velocity.shape[1] - 1)
    scatter_bodies(env_index, world, rng)


def _advance_episode(
    env_index: int,
    world: ParticleWorld,
    rng: np.ndarray,
    actions: np.ndarray,
    reward: np.ndarray,
    respawned: np.ndarray,
) -> bool:
    move_agents(env_index, world, actions)
    nearest, adversary = _compute_goal_distances(env_index, world)
    for agent in thread_range(len(reward)):
        reward[agent] = -adversary if agent == ADVERSARY else adversary - nearest
    return False


def _write_observation(env_index: int, agent: int, world: ParticleWorld, obs: np.ndarray) -> int:
    xy, num_agents, (goal,) = world.position[env_index], world.velocity.shape[1], world.task
    size = 0
    if agent != ADVERSARY:
        size = append_offset(obs, size, xy, agent, num_agents + goal[env_index])
    return append_all_offsets(obs, size, xy, agent, num_agents)


def _write_measures(env_index: int, world: ParticleWorld, measures: np.ndarray) -> None:
    measures[0], measures[1] = _compute_goal_distances(env_index, world)


def _compute_goal_distances(env_index: int, world: ParticleWorld) -> tuple[float, float]:
    """Return the distances from the goal to the nearest good agent and to the adversary."""
    xy, num_agents, (goal,) = world.position[env_index], world.velocity.shape[1], world.task
    landmark, nearest = num_agents + goal[env_index], math.inf
    for agent in range(1, num_agents):
        nearest = min(nearest, compute_distance(xy, agent, landmark))
    return nearest, compute_distance(xy, ADVERSARY, landmark)


class Adversary(ParticleEnv):
    """Group `agent` must reach a goal landmark without revealing it to the `adversary`."""

    N: TeamSize = 2
    """Number of good agents, and of landmarks."""

    measure_names = ("final_agent_distance", "final_adversary_distance")
    simulator = Simulator(
        _start_episode, _advance_episode, _write_observation, measure=_write_measures
    )

    def setup(self) -> TeamSpec:
        self.goal = np.zeros(self.copies, np.int64)
        agents = {"adversary_0": AGENT} | {f"agent_{i}": AGENT for i in range(self.N)}
        obs_sizes = [4 * self.N] + [4 * self.N + 2] * self.N
        return self.create_world(agents, [LANDMARK] * self.N, obs_sizes)

    def get_task(self) -> tuple[Any, ...]:
        return (self.goal,)
