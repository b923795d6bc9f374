import numpy as np
import pytest
from helpers import collect_rollout

from rllib_graphmarl import make_env

UP, DOWN, LEFT, RIGHT, STAY = range(5)


def step_from_cells(cells, actions, goals=None):
    env = make_env("formation", num_agents=len(cells))
    env.reset()
    env.team_env.cell[0] = cells
    if goals:
        env.team_env.goal[0] = goals
    observations, rewards, *_ = env.step(dict(zip(env.agents, actions, strict=True)))
    return [obs[:2].tolist() for obs in observations.values()], list(rewards.values()), env.agents


def test_walls_and_obstacle_block_and_penalize_moves():
    cells, rewards, _ = step_from_cells([[1, 1], [12, 10], [3, 3]], [LEFT, RIGHT, UP])
    assert (cells, rewards) == ([[1, 1], [12, 10], [3, 4]], [-2, -2, -1])


def test_cell_conflict_blocks_both_agents_and_their_follower():
    start = [[2, 2], [4, 2], [1, 2]]
    assert step_from_cells(start, [RIGHT, LEFT, RIGHT])[:2] == (start, [-2, -2, -2])


def test_episode_ends_when_all_agents_are_on_their_goals():
    goals = [[2, 2], [5, 5]]
    _, rewards, agents = step_from_cells([[2, 2], [5, 3]], [STAY, UP], goals)
    assert (rewards, len(agents)) == (pytest.approx([-0.1, -1]), 2)
    assert step_from_cells([[2, 2], [5, 4]], [STAY, UP], goals)[2] == []


def test_agents_have_distinct_cells_and_goals():
    steps = collect_rollout(
        "formation", 2000, 4, size=8, num_agents=4, random_starts=True, max_cycles=50
    )
    for cells in (steps.obs[..., :2], steps.obs[..., 2:]):
        assert (np.diff(np.sort(cells @ np.array([100, 1]), axis=-1)) > 0).all()
