import numpy as np
import pytest
from mpe2 import simple_adversary_v3, simple_speaker_listener_v4, simple_spread_v4, simple_tag_v4

from rllib_graphmarl import make_env

CASES = [
    ("spread", simple_spread_v4, {}),
    ("spread", simple_spread_v4, {"N": 7, "local_ratio": 0.2, "max_cycles": 40}),
    ("speaker-listener", simple_speaker_listener_v4, {}),
    ("tag", simple_tag_v4, {"max_cycles": 60}),
    ("tag", simple_tag_v4, {"num_good": 3, "num_adversaries": 5, "num_obstacles": 4}),
    ("tag", simple_tag_v4, {"num_adversaries": 1, "num_obstacles": 0}),
    ("adversary", simple_adversary_v3, {}),
    ("adversary", simple_adversary_v3, {"N": 4}),
]


def assert_close(actual, expected):
    assert list(actual) == list(expected)
    for agent in expected:
        np.testing.assert_allclose(actual[agent], expected[agent], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize(("name", "module", "options"), CASES)
def test_env_matches_mpe2_at_every_step(name, module, options, continuous):
    options = options | {"continuous_actions": continuous}
    env, reference = make_env(name, **options), module.parallel_env(**options)
    for index, agent in enumerate(reference.possible_agents):
        assert env.observation_space(agent) == reference.observation_space(agent)
        assert env.action_space(agent) == reference.action_space(agent)
        reference.action_space(agent).seed(index)
    for seed in (0, None, 7):
        assert_close(env.reset(seed=seed)[0], reference.reset(seed=seed)[0])
        while reference.agents:
            actions = {agent: reference.action_space(agent).sample() for agent in reference.agents}
            actual, expected = env.step(actions), reference.step(actions)
            assert_close(actual[0], expected[0])
            assert_close(actual[1], dict(expected[1]))
            assert actual[2:4] == expected[2:4]
            assert env.agents == reference.agents
            np.testing.assert_allclose(env.state(), reference.state(), atol=2e-4, rtol=1e-4)


def test_tag_catch_rewards_every_predator_and_is_counted():
    env = make_env("tag", num_obstacles=0, max_cycles=1)
    env.reset(seed=0)
    env.team_env.position[0] = [[0, 0], [0.5, 0.5], [-0.5, 0.5], [0.1, 0]]
    rewards = env.step(dict.fromkeys(env.agents, 0))[1]
    assert list(rewards.values()) == [10, 10, 10, -10]
    assert env.team_env.measures(0) == (1,)
