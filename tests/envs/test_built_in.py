from contextlib import closing

import numpy as np
import pytest
import ray
from helpers import SMALL_ENV_CONFIGS, build_algorithm, make_collector
from pettingzoo.test import parallel_api_test, parallel_seed_test

from rllib_graphmarl import UserError, make_env
from rllib_graphmarl.data.graph import GraphOptions
from rllib_graphmarl.env_runners.env_runner import TeamEnvRunner
from rllib_graphmarl.envs.factory import make_team_env
from rllib_graphmarl.envs.hooks import VectorEnvConfig
from rllib_graphmarl.utils.registry import ENVIRONMENTS

pytestmark = pytest.mark.usefixtures("cluster")  # For a second SUMO simulation.
every_env = pytest.mark.parametrize("name", ENVIRONMENTS.built_in)
batched_envs = pytest.mark.parametrize(
    "name", [name for name in ENVIRONMENTS.built_in if ENVIRONMENTS.get(name).restorable]
)


@every_env
def test_env_passes_pettingzoo_api_and_seed_tests(name):
    with closing(make_env(name, **SMALL_ENV_CONFIGS.get(name, {}))) as env:
        parallel_api_test(env, num_cycles=30)
    parallel_seed_test(lambda: make_env(name, **SMALL_ENV_CONFIGS.get(name, {})), num_cycles=30)


@every_env
def test_render_shows_the_env_and_its_graph(name):
    frames = []
    for max_neighbors in (0, 24):
        options = SMALL_ENV_CONFIGS.get(name, {}) | {
            "max_neighbors": max_neighbors,
            "neighbor_radius": 1000,
        }
        with closing(make_env(name, render_mode="rgb_array", **options)) as env:
            _, infos = env.reset(seed=0)
            for _ in range(20 * (name == "vehicular-cloud")):
                infos = env.step(dict.fromkeys(env.agents, 1))[-1]
            frames.append(env.render())
    assert (frames[0].dtype, frames[0].shape[2]) == (np.uint8, 3)
    assert frames[0].std() > 5
    assert any(info["neighbors"] for info in infos.values())
    assert (frames[0] != frames[1]).any() == bool(env.team_env.spec.position_size)


@pytest.mark.extended
def test_every_env_trains_locally_and_samples_on_a_remote_runner():
    """One Ray worker runs all environments in sequence, to avoid starting one for each."""

    @ray.remote
    def sample_remotely(multi_agent_spec, config):
        runner = TeamEnvRunner(config=config, env_creator=multi_agent_spec, worker_index=1)
        rollouts = runner.sample(num_timesteps=32)
        runner.stop()
        return rollouts

    for name in ENVIRONMENTS.built_in:
        options = {"num_envs_per_env_runner": 1, "min_sample_timesteps_per_iteration": 24}
        options |= {"mixer": "monotonic", "communication": "mean", "evaluation_duration": 1}
        with build_algorithm(
            "qmix", name, SMALL_ENV_CONFIGS.get(name), quick=True, **options
        ) as algo:
            learners = algo.train()["learners"]
            assert all(np.isfinite(learners[group]["td_loss"]) for group in algo.buffers), name
            (rollout,) = ray.get(sample_remotely.remote(algo.multi_agent_spec, algo.config))
            for buffer in algo.buffers.values():
                buffer.add_rollout(rollout)
                assert next(buffer.iterate_batches()).valid_mask.any(), name


@batched_envs
def test_sub_env_is_independent_of_the_batch(name):
    vector_options = {"state": True, "graph": GraphOptions()}
    options = SMALL_ENV_CONFIGS.get(name, {})
    batched_env, single_env = (
        make_team_env(name, options, VectorEnvConfig(num_envs, **vector_options))
        for num_envs in (3, 1)
    )
    steps, rng = [batched_env.reset([5, 6, 7]), single_env.reset([6])], np.random.default_rng(0)
    for _ in range(60):
        for batched, single in zip(steps[0].slice_fields(1), steps[1].slice_fields(0), strict=True):
            np.testing.assert_array_equal(batched, single)
        actions = (rng.random(steps[0].action_mask.shape) + steps[0].action_mask).argmax(-1)
        steps = [batched_env.step(actions), single_env.step(actions[1:2])]


@batched_envs
def test_restored_env_resumes_mid_episode(name):
    first, second = (make_collector(name, 2, **SMALL_ENV_CONFIGS.get(name, {})) for _ in range(2))
    groups = first.env.spec.groups
    first.collect(15, groups)
    second.set_state(first.get_state())
    expected, actual = first.collect(80, groups), second.collect(80, groups)
    np.testing.assert_equal(actual.steps, expected.steps)
    np.testing.assert_equal(actual.episodes, expected.episodes)


def test_game_rewards_match_the_payoff_tables():
    game = make_env("matrix-game", payoff=[[1, 2], [3, 4]])
    game.reset()
    assert sum(game.step({"agent_0": 1, "agent_1": 0})[1].values()) == 3
    for first, second, expected_reward in [
        (0, (1, 1), 7),
        (1, (0, 0), 0),
        (1, (0, 1), 1),
        (1, (1, 1), 8),
    ]:
        game = make_env("two-step")
        game.reset()
        assert sum(game.step({"agent_0": first, "agent_1": 0})[1].values()) == 0
        assert (
            sum(game.step(dict(zip(game.agents, second, strict=True)))[1].values())
            == expected_reward
        )
        assert not game.agents


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("sprad", {}, "Did you mean 'spread'"),
        ("spread", {"max_cycle": 3}, "Did you mean 'max_cycles'"),
        ("spread", {"N": 0}, "Bad value 0 for N"),
        ("surviving", {"num_agents": 10**9}, "less than or equal to 30000"),
        ("matrix-game", {"payoff": [[1, 2], [3]]}, "equally long"),
        ("nowhere.py:make", {}, "no file"),
        ("tasks:Ecko", {}, "Did you mean 'Echo'"),
    ],
)
def test_invalid_option_error_names_the_cause(name, options, message):
    with pytest.raises(UserError, match=message):
        make_env(name, **options)
