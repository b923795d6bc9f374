"""The two-step game of Rashid et al. (2018)."""

from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete

from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.envs.canvas import Canvas
from rllib_graphmarl.envs.compiled_env import CompiledEnv
from rllib_graphmarl.envs.games.matrix_game import draw_payoff_table
from rllib_graphmarl.envs.simulator import Simulator
from rllib_graphmarl.kernels.arrays import Array
from rllib_graphmarl.kernels.threads import (
    get_thread_index,
    synchronize_threads,
    thread_range,
)

INITIAL_STAGE = 0
PAYOFFS = np.array([[[0, 0], [0, 0]], [[7, 7], [7, 7]], [[0, 1], [1, 8]]])
"""The team's reward in the initial stage, the safe stage and the risky stage."""


class TwoStepWorld(NamedTuple):
    """The arrays of a `TwoStep` game."""

    payoffs: np.ndarray
    stage: np.ndarray


def _start_episode(env_index: int, world: TwoStepWorld, rng: np.ndarray) -> None:
    if get_thread_index() == 0:
        world.stage[env_index] = INITIAL_STAGE


def _advance_episode(
    env_index: int,
    world: TwoStepWorld,
    rng: np.ndarray,
    actions: np.ndarray,
    reward: np.ndarray,
    respawned: np.ndarray,
) -> bool:
    stage, first, second = world.stage[env_index], actions[0, 0] & 1, actions[1, 0] & 1
    for agent in thread_range(len(reward)):
        reward[agent] = world.payoffs[stage, first, second] / 2
    synchronize_threads()
    if get_thread_index() == 0 and stage == INITIAL_STAGE:
        world.stage[env_index] = 1 + first
    return stage != INITIAL_STAGE


def _write_observation(env_index: int, agent: int, world: TwoStepWorld, obs: np.ndarray) -> int:
    for stage in range(len(obs)):
        obs[stage] = stage == world.stage[env_index]
    return len(obs)


class TwoStep(CompiledEnv):
    """The first agent selects a safe reward of 7, or a game that yields 8 if both cooperate."""

    simulator = Simulator(_start_episode, _advance_episode, _write_observation)
    obs_size = len(PAYOFFS)

    def setup(self) -> TeamSpec:
        self.payoffs = PAYOFFS.copy()
        self.stage = np.zeros(self.copies, np.int64)
        return TeamSpec(
            agents=["agent_0", "agent_1"],
            observation_spaces=[Box(0, 1, (len(PAYOFFS),))] * 2,
            action_spaces=[Discrete(2)] * 2,
            state_size=len(PAYOFFS),
        )

    def get_world(self) -> TwoStepWorld:
        return TwoStepWorld(self.payoffs, self.stage)

    def state(self, obs: Array) -> Array:
        return obs[:, 0]

    def draw(self, env_index: int) -> Canvas:
        return draw_payoff_table(PAYOFFS[int(self.stage[env_index])], joint_action=())
