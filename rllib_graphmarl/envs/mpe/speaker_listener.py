"""Cooperative communication: mpe2's `simple_speaker_listener_v4`."""

from dataclasses import replace
from typing import Any

import numpy as np

from rllib_graphmarl.data.specs import DEFAULT_GROUP, TeamSpec
from rllib_graphmarl.envs.mpe.particles import Body, ParticleEnv
from rllib_graphmarl.envs.mpe.physics import (
    NUM_MOVES,
    ParticleWorld,
    append_offset,
    append_row,
    compute_distance,
    get_action_weight,
    move_agents,
    scatter_bodies,
)
from rllib_graphmarl.envs.simulator import Simulator
from rllib_graphmarl.kernels.pcg64 import draw_integer
from rllib_graphmarl.kernels.threads import get_thread_index, thread_range

SPEAKER, LISTENER = 0, 1
AGENTS = {"speaker_0": Body(radius=0.075), "listener_0": Body(radius=0.075, acceleration=5.0)}
LANDMARK = Body(radius=0.04)
NUM_LANDMARKS = 3
"""Also the size of the speaker's message."""
OBS_SIZE = 2 + 3 * NUM_LANDMARKS
FIRST_LANDMARK = len(AGENTS)


def _start_episode(env_index: int, world: ParticleWorld, rng: np.ndarray) -> None:
    goal, message = world.task
    if get_thread_index() == 0:
        goal[env_index] = draw_integer(rng, NUM_LANDMARKS)
    for index in thread_range(NUM_LANDMARKS):
        message[env_index, index] = 0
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
    xy, (goal, message) = world.position[env_index], world.task
    for index in thread_range(NUM_LANDMARKS):
        message[env_index, index] = get_action_weight(actions, SPEAKER, index)
    landmark = FIRST_LANDMARK + goal[env_index]
    dx, dy = xy[landmark, 0] - xy[LISTENER, 0], xy[landmark, 1] - xy[LISTENER, 1]
    for agent in thread_range(len(reward)):
        reward[agent] = -(dx * dx + dy * dy)
    return False


def _write_observation(env_index: int, agent: int, world: ParticleWorld, obs: np.ndarray) -> int:
    goal, message = world.task
    if agent == SPEAKER:
        for index in range(NUM_LANDMARKS):
            obs[index] = 0.65 if index == goal[env_index] else 0.15  # The goal's color.
        return NUM_LANDMARKS
    size = append_row(obs, 0, world.velocity[env_index], agent)
    for index in range(NUM_LANDMARKS):
        size = append_offset(obs, size, world.position[env_index], agent, FIRST_LANDMARK + index)
    for index in range(NUM_LANDMARKS):
        obs[size + index] = message[env_index, index]
    return OBS_SIZE


def _write_measures(env_index: int, world: ParticleWorld, measures: np.ndarray) -> None:
    xy, (goal, _) = world.position[env_index], world.task
    measures[0], measures[1] = compute_distance(xy, LISTENER, FIRST_LANDMARK + goal[env_index]), 1
    for landmark in range(FIRST_LANDMARK, len(xy)):
        if compute_distance(xy, LISTENER, landmark) < measures[0]:
            measures[1] = 0


class SpeakerListener(ParticleEnv):
    """An immobile speaker communicates to a listener which landmark is the goal."""

    measure_names = ("final_distance", "nearest_is_goal")
    simulator = Simulator(
        _start_episode, _advance_episode, _write_observation, measure=_write_measures
    )

    def setup(self) -> TeamSpec:
        self.goal = np.zeros(self.copies, np.int64)
        self.message = np.zeros((self.copies, NUM_LANDMARKS))
        spec = self.create_world(AGENTS, [LANDMARK] * NUM_LANDMARKS, [NUM_LANDMARKS, OBS_SIZE])
        spaces = [self.make_action_space(size) for size in (NUM_LANDMARKS, NUM_MOVES)]
        return replace(spec, action_spaces=spaces, groups={DEFAULT_GROUP: [SPEAKER, LISTENER]})

    def get_task(self) -> tuple[Any, ...]:
        return self.goal, self.message
