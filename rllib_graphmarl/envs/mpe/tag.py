"""Predator and prey: mpe2's `simple_tag_v4`."""

import math
from typing import Annotated, Any

import numpy as np
from pydantic import Field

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
from rllib_graphmarl.kernels.threads import get_thread_index, synchronize_threads, thread_range

PREDATOR = Body(radius=0.075, collides=True, acceleration=3.0, max_speed=1.0)
PREY = Body(radius=0.05, collides=True, acceleration=4.0, max_speed=1.3)
OBSTACLE = Body(radius=0.2, collides=True)
CATCH_REWARD = 10
CATCH_DISTANCE = PREDATOR.radius + PREY.radius


def _start_episode(env_index: int, world: ParticleWorld, rng: np.ndarray) -> None:
    scatter_bodies(env_index, world, rng)
    catches, _ = world.task
    if get_thread_index() == 0:
        catches[env_index] = 0


def _advance_episode(
    env_index: int,
    world: ParticleWorld,
    rng: np.ndarray,
    actions: np.ndarray,
    reward: np.ndarray,
    respawned: np.ndarray,
) -> bool:
    move_agents(env_index, world, actions)
    xy, contacts = world.position[env_index], world.scratch[env_index]
    catches, num_predators = world.task
    for index in thread_range(len(reward) - num_predators):
        prey, count = num_predators + index, 0
        for predator in range(num_predators):
            count += compute_distance(xy, prey, predator) < CATCH_DISTANCE
        contacts[prey, 0] = count
        penalty = _compute_boundary_penalty(xy[prey, 0]) + _compute_boundary_penalty(xy[prey, 1])
        reward[prey] = -CATCH_REWARD * count - penalty
    synchronize_threads()
    total = 0
    for prey in range(num_predators, len(reward)):
        total += int(contacts[prey, 0])
    for predator in thread_range(num_predators):
        reward[predator] = CATCH_REWARD * total
    if get_thread_index() == 0:
        catches[env_index] += total
    return False


def _compute_boundary_penalty(coordinate: float) -> float:
    extent = abs(coordinate)
    return max(extent - 0.9, 0.0) * 10 if extent < 1 else min(math.exp(2 * extent - 2), 10.0)


def _write_observation(env_index: int, agent: int, world: ParticleWorld, obs: np.ndarray) -> int:
    xy, velocity = world.position[env_index], world.velocity[env_index]
    _, num_predators = world.task
    size = append_row(obs, append_row(obs, 0, velocity, agent), xy, agent)
    size = append_all_offsets(obs, size, xy, agent, len(velocity))
    for prey in range(num_predators, len(velocity)):
        if prey != agent:
            size = append_row(obs, size, velocity, prey)
    return size


def _write_measures(env_index: int, world: ParticleWorld, measures: np.ndarray) -> None:
    catches, _ = world.task
    measures[0] = catches[env_index]


class Tag(ParticleEnv):
    """Slow predators (group `adversary`) chase faster prey (group `agent`) around obstacles."""

    num_good: TeamSize = 1
    """Number of prey."""
    num_adversaries: TeamSize = 3
    """Number of predators."""
    num_obstacles: Annotated[int, Field(ge=0, le=2000)] = 2
    """Number of obstacles."""

    measure_names = ("catches",)
    landmark_range = 0.9

    simulator = Simulator(
        _start_episode, _advance_episode, _write_observation, measure=_write_measures
    )

    def setup(self) -> TeamSpec:
        self.catches = np.zeros(self.copies, np.int64)
        agents = {f"adversary_{i}": PREDATOR for i in range(self.num_adversaries)}
        agents |= {f"agent_{i}": PREY for i in range(self.num_good)}
        size = 2 * (1 + self.num_obstacles + len(agents) + self.num_good)
        obs_sizes = [size] * self.num_adversaries + [size - 2] * self.num_good
        return self.create_world(agents, [OBSTACLE] * self.num_obstacles, obs_sizes)

    def get_task(self) -> tuple[Any, ...]:
        return self.catches, self.num_adversaries
