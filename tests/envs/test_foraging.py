import gymnasium
import numpy as np
import pytest
from lbforaging.foraging import ForagingEnv

from rllib_graphmarl import UserError, make_env
from rllib_graphmarl.envs.factory import make_team_env
from rllib_graphmarl.envs.grid.foraging_kernels import EAST, LEVEL, LOAD, NONE, NORTH, SOUTH, WEST
from rllib_graphmarl.envs.grid.foraging_reference import make_lbforaging
from rllib_graphmarl.envs.hooks import VectorEnvConfig

REGISTERED_SCENARIOS = ["8x8-2p-2f-coop", "2s-10x10-3p-3f", "6x6-9p-4f"]


def make_registered_env(scenario):
    return gymnasium.make(f"Foraging-{scenario}-v3", disable_env_checker=True).unwrapped


def select_action(reference, player, rng):
    """Approach and load the first food item, with a random action in 30% of the steps."""
    rows, columns = np.argwhere(reference.field)[0] - player.position
    if rng.random() < 0.3:
        return int(rng.integers(LOAD + 1))
    if abs(rows) + abs(columns) == 1:
        return LOAD
    if abs(rows) > abs(columns):
        return SOUTH if rows > 0 else NORTH
    return EAST if columns > 0 else WEST


def reset_reference(reference, seed):
    for player in reference.players:
        player.position = None  # lbforaging excludes the previous episode's cells from spawning.
    return reference.reset(seed=seed)[0]


def assert_episodes_match(env, reference: ForagingEnv):
    assert env.possible_agents == list(range(reference.n_agents))
    assert env.observation_space(0) == reference.observation_space[0]
    assert env.action_space(0) == reference.action_space[0]
    rng, total_reward = np.random.default_rng(0), 0
    for seed in (0, None, None, None, 7, None):
        obs = env.reset(seed=seed)[0]
        np.testing.assert_array_equal(list(obs.values()), reset_reference(reference, seed))
        while env.agents:
            actions = [select_action(reference, player, rng) for player in reference.players]
            obs, rewards, terminated, truncated, _ = env.step(dict(enumerate(actions)))
            expected_obs, expected_rewards, is_done, *_ = reference.step(actions)
            has_food = reference.field.any()
            assert (terminated[0], truncated[0]) == (not has_food, is_done and has_food)
            np.testing.assert_allclose(list(rewards.values()), expected_rewards, rtol=1e-6)
            if has_food:
                np.testing.assert_array_equal(list(obs.values()), expected_obs)
            total_reward += sum(expected_rewards)
    assert total_reward > 0


@pytest.mark.parametrize("scenario", REGISTERED_SCENARIOS)
def test_env_matches_the_registered_scenario_at_every_step(scenario):
    assert_episodes_match(make_env("foraging", scenario=scenario), make_registered_env(scenario))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("scenario", ["15x15-4p-5f", "1s-7x7-3p-2f-coop"])
def test_env_matches_make_lbforaging_at_every_step(scenario, version):
    options = {"scenario": scenario, "version": version, "max_cycles": 40}
    assert_episodes_match(make_env("foraging", **options), make_lbforaging(**options))


@pytest.mark.parametrize(("version", "excluded_count"), [(1, 1), (2, 0)])
def test_initial_levels_and_cells_are_uniform_in_the_range_of_the_version(version, excluded_count):
    options = {"scenario": "10x10-4p-3f", "version": version}
    env = make_team_env("foraging", options, VectorEnvConfig(2000))
    env.reset(range(env.copies))
    level_sums = np.sort(env.agents[..., LEVEL])[:, :3].sum(1)
    for level_sum in range(3, 7):
        counts = np.bincount(env.food[level_sums == level_sum, :, LEVEL].ravel())
        assert (counts[0], len(counts) - 1) == (0, level_sum - excluded_count)
        np.testing.assert_allclose(counts[1:], counts[1:].mean(), rtol=0.35)
    counts = np.bincount(env.agents[..., :LEVEL].ravel())
    assert len(counts) == 10 - excluded_count
    np.testing.assert_allclose(counts, counts.mean(), rtol=0.1)


def test_loaders_share_the_reward_by_level_and_the_team_return_is_one():
    env = make_env("foraging", scenario="5x5-2p-1f-coop")
    env.reset(seed=0)
    world = env.team_env
    world.agents[0], world.food[0], world.total_level[0] = [(1, 2, 1), (2, 1, 2)], [(2, 2, 3)], 3
    assert env.step({0: NONE, 1: LOAD})[1] == {0: 0, 1: 0}
    assert env.step({0: LOAD, 1: LOAD})[1] == pytest.approx({0: 1 / 3, 1: 2 / 3})
    assert not env.agents


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scenario": "8x9-2p-2f"}, "such as 10x10-3p-3f"),
        ({"scenario": "4x4-2p-2f"}, "SIZE must be 5 to 100"),
        ({"scenario": "5x5-17p-1f"}, "AGENTS 2 to"),
        ({"scenario": "8x8-2p-0f"}, "FOOD at least 1"),
        ({"version": 3}, "version"),
    ],
)
@pytest.mark.parametrize("source", ["foraging", make_lbforaging])
def test_invalid_option_error_names_the_cause(source, options, message):
    with pytest.raises(UserError, match=message):
        make_env(source, **options)
