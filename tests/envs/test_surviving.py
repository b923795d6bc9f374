import numpy as np
import pytest
from helpers import collect_rollout, make_collector

from rllib_graphmarl import make_env
from rllib_graphmarl.data.graph import GraphOptions

LEFT, EAT = 0, 4


def make_corner_env(**options):
    """Two agents in the corner cell, which holds 3 units of food, and one beside them."""
    env = make_env("surviving", num_agents=3, num_sources=0, **options)
    env.reset(seed=0)
    env.team_env.cell[0] = [[1, 1], [1, 1], [2, 1]]
    env.team_env.food[0, 1, 1], env.team_env.health[0] = 3, 1
    return env


@pytest.mark.parametrize(("food_value", "health"), [(2, 6), (1, 3)])
def test_first_agent_to_eat_consumes_all_food(food_value, health):
    env = make_corner_env(food_value=food_value)
    observations, rewards, *_ = env.step(dict.fromkeys(env.agents, EAT))
    assert [obs[-1] for obs in observations.values()] == [health, 0, 0]
    assert list(rewards.values()) == pytest.approx([0.4, -0.2, -0.2])


def test_observation_matches_hand_computed_values():
    env = make_corner_env()
    observations, *_ = env.step({"agent_0": LEFT, "agent_1": LEFT, "agent_2": EAT})
    x = y = [1, 0, 0, 0, 0]
    food, occupied = [-1, -1, -1, -1, 3, 0, -1, 0, 0], [0, 0, 0, 0, 1, 0, 0, 1, 0]
    assert observations["agent_0"].tolist() == [*x, *y, *food, *occupied, 0]


def test_neighbors_are_all_agents_in_range_nearest_first():
    step = collect_rollout("surviving", 20, graph=GraphOptions(max_neighbors=99)).slice_fields(
        (-1, 0)
    )
    offsets = step.position[:, None].astype(int) - step.position
    for agent, neighbors in enumerate(step.neighbors):
        neighbors = neighbors[neighbors >= 0]
        expected = np.flatnonzero(np.abs(offsets[agent]).max(-1) <= 3)
        assert sorted([agent, *neighbors]) == expected.tolist()
        assert (np.diff(np.square(offsets[agent, neighbors]).sum(-1)) >= 0).all()


def test_food_stays_within_its_limits():
    collector = make_collector("surviving", num_agents=10, size=8)
    for _ in range(200):
        collector.collect(1, [])
        inside = collector.env.food[0, 1:-1, 1:-1]
        assert 0 <= inside.min() <= inside.max() <= 5
        assert inside.sum() == collector.env.total_food[0] <= 24 + 8 * 5


def test_random_policy_return_matches_the_original():
    episodes = make_collector("surviving", 16).run_episodes(range(16))
    assert np.mean([e.team_return / 100 for e in episodes]) == pytest.approx(-78.9, abs=1.5)
