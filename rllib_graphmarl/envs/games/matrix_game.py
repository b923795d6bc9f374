"""A one-step cooperative game."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete
from pydantic import AfterValidator

from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.envs.canvas import AMBER, LIGHT_GRAY, Canvas
from rllib_graphmarl.envs.compiled_env import CompiledEnv
from rllib_graphmarl.envs.simulator import Simulator
from rllib_graphmarl.kernels.arrays import Array, to_numpy
from rllib_graphmarl.kernels.threads import (
    thread_range,
)


def _validate_payoff(table: list[Any]) -> list[Any]:
    try:
        values = np.array(table, float)
    except TypeError, ValueError:
        raise ValueError("rows must be equally long and hold numbers") from None
    if not values.size or not np.isfinite(values).all():
        raise ValueError("the table must hold finite numbers")
    return table


PayoffTable = Annotated[list[Any], AfterValidator(_validate_payoff)]


class MatrixWorld(NamedTuple):
    """The arrays of a `MatrixGame`."""

    flat_table: np.ndarray
    action_counts: np.ndarray
    last_actions: np.ndarray


def _start_episode(env_index: int, world: MatrixWorld, rng: np.ndarray) -> None:
    for agent in thread_range(len(world.action_counts)):
        world.last_actions[env_index, agent] = -1


def _advance_episode(
    env_index: int,
    world: MatrixWorld,
    rng: np.ndarray,
    actions: np.ndarray,
    reward: np.ndarray,
    respawned: np.ndarray,
) -> bool:
    joint_action = 0
    for agent in range(len(reward)):
        count = world.action_counts[agent]
        joint_action = joint_action * count + int(actions[agent, 0]) % count
    for agent in thread_range(len(reward)):
        world.last_actions[env_index, agent] = actions[agent, 0]
        reward[agent] = world.flat_table[joint_action] / len(reward)
    return True


def _write_observation(env_index: int, agent: int, world: MatrixWorld, obs: np.ndarray) -> int:
    obs[0] = 1
    return 1


class MatrixGame(CompiledEnv):
    """A one-step cooperative game. Monotonic mixers cannot represent the default payoff."""

    payoff: PayoffTable = [[8, -12, -12], [-12, 0, 0], [-12, 0, 0]]
    """The team's reward, with one axis per agent. The agents share it equally."""

    simulator = Simulator(_start_episode, _advance_episode, _write_observation)
    obs_size = 1

    def setup(self) -> TeamSpec:
        self.table = np.array(self.payoff, float)
        self.action_counts = np.array(self.table.shape)
        self.last_actions = np.zeros((self.copies, self.table.ndim), np.int64)
        return TeamSpec(
            agents=[f"agent_{i}" for i in range(self.table.ndim)],
            observation_spaces=[Box(0, 1, (1,))] * self.table.ndim,
            action_spaces=[Discrete(size) for size in self.table.shape],
            state_size=1,
        )

    def get_world(self) -> MatrixWorld:
        return MatrixWorld(self.table.reshape(-1), self.action_counts, self.last_actions)

    def state(self, obs: Array) -> Array:
        return obs[:, 0]

    def draw(self, env_index: int) -> Canvas:
        return draw_payoff_table(to_numpy(self.table), tuple(self.last_actions[env_index].tolist()))


def draw_payoff_table(table: np.ndarray, joint_action: tuple[int, ...]) -> Canvas:
    """Draw a row per action of the first agent, and a column per joint action of the others."""
    rows, columns = table.reshape(len(table), -1).shape
    canvas = Canvas((-0.5, 0.5 - rows), (columns - 0.5, 0.5))
    for index, (actions, payoff) in enumerate(np.ndenumerate(table)):
        center = (index % columns, -(index // columns))
        canvas.draw_box(center, (0.94, 0.94), AMBER if actions == joint_action else LIGHT_GRAY)
        canvas.draw_text(center, f"{payoff:g}", 0.3)
    return canvas
