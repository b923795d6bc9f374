"""`jaxmarl:NAME` against the package."""

import os
import sys
from functools import cache

import numpy as np
import pytest
import torch
from helpers import subsample_cases

from rllib_graphmarl.env_runners.exploration import sample_random_actions
from rllib_graphmarl.envs.factory import make_team_env
from rllib_graphmarl.envs.hooks import VectorEnvConfig
from rllib_graphmarl.kernels.arrays import to_device, to_numpy
from rllib_graphmarl.utils.errors import UserError

pytestmark = pytest.mark.slow
MODULE = "rllib_graphmarl.envs.wrappers.jaxmarl_env"
OPTIONS = {
    "smax": {"map_name": "3m", "max_steps": 14},
    "hanabi": {"num_colors": 2, "hand_size": 2},
    "overcooked": {"layout": "coord_ring", "max_steps": 5, "shaped_reward_weight": 0.5},
    "MPE_simple_speaker_listener_v4": {"action_type": "Continuous", "max_steps": 3},
}
DEVICES = {"MPE_simple_speaker_listener_v4": torch.device("cpu")}


@pytest.fixture(scope="module", autouse=True)
def jax():
    """Imports JAX only in the process that runs this module, and shortens its compilation."""
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    return jax


@cache
def get_env(name):
    config = VectorEnvConfig(2, state=True, device=DEVICES.get(name))
    return make_team_env(f"jaxmarl:{name}", OPTIONS[name], config)


def step_randomly(env, step, rng):
    actions = sample_random_actions(step, rng).astype(step.action.dtype)
    return env.step(to_device(actions, env.device)).map_fields(to_numpy)


@pytest.mark.parametrize("name", subsample_cases(OPTIONS, 4))
def test_jaxmarl_matches_package(name, jax):
    env, rng = get_env(name), np.random.default_rng(0)
    package, agents = env.simulator, env.simulator.agents
    reset, step_env = jax.jit(package.reset), jax.jit(package.step_env)
    get_masks = {"smax": "get_avail_actions", "hanabi": "get_legal_moves"}.get(name)
    get_masks = get_masks and jax.jit(getattr(package, get_masks))
    step, dones, episode_count = env.reset([4, 5]).map_fields(to_numpy), {"__all__": True}, 0
    key = np.random.default_rng(5).integers(2**32, size=2).astype(np.uint32)
    while episode_count < 3:
        key, subkey = jax.random.split(key)
        if dones["__all__"]:
            obs, state = jax.tree.map(np.asarray, reset(subkey))
            dones, rewards = {"__all__": False}, dict.fromkeys(agents, 0)
            assert step.is_first[1].all()
        else:
            actions = {
                agent: np.asarray(env.spec.to_env_action(i, step.action[1, i]))
                for i, agent in enumerate(agents)
            }
            obs, state, rewards, dones, info = jax.tree.map(
                np.asarray, step_env(subkey, state, actions)
            )
            for agent, value in info.get("shaped_reward", {}).items():
                rewards[agent] = rewards[agent] + 0.5 * value
        assert step.done[1] == dones["__all__"]
        np.testing.assert_allclose(step.reward[1], [rewards[a] for a in agents], atol=1e-4)
        np.testing.assert_allclose(step.state[1], obs.get("world_state", []), atol=1e-4)
        for i in np.flatnonzero(step.alive_mask[1]):
            expected = obs[agents[i]].ravel()
            np.testing.assert_allclose(step.obs[1, i, : len(expected)], expected, atol=1e-4)
            if get_masks:
                np.testing.assert_array_equal(step.action_mask[1, i], get_masks(state)[agents[i]])
        if step.done[1]:
            episode_count += 1
            assert name == "smax" or step.terminated[1] == (name == "hanabi")
        else:
            assert step.active[1].tolist() == [not dones.get(agent) for agent in agents]
        step = step_randomly(env, step, rng)


@pytest.mark.parametrize(
    ("dead_units", "length", "alive", "is_done", "has_won"),
    [
        ([0], 0, [False, True, True], False, False),
        ([0], 14, [False, True, True], True, False),
        ([0, 1, 2], 0, [False] * 3, True, False),
        ([0, 3, 4, 5], 0, [False] * 3, True, True),
        ([3, 4, 5], 14, [False] * 3, True, True),
        ([0, 1, 2, 3, 4, 5], 0, [False] * 3, True, False),
    ],
)
def test_smax_reports_deaths_truncation_and_wins(dead_units, length, alive, is_done, has_won):
    env = get_env("smax")
    env.reset([0, 1])
    for _ in range(length):
        env.step(np.full((2, 3), 4))  # The stop action.
        if env.clock[0] < length:  # Restores the initial positions, so that no battle starts.
            battle = env.episodes.state.state
            if env.clock[0] == 1:
                positions = battle.unit_positions
            replace_battle(env, unit_positions=positions)
    replace_battle(env, unit_health=env.episodes.state.state.unit_health.at[0, dead_units].set(0))
    step = env.step(np.full((2, 3), 4))
    assert (step.alive_mask[0].tolist(), step.done[0]) == (alive, is_done)
    assert env.measures(0) == [has_won] == env.get_all_measures()[0].tolist()
    assert step.reward[0].tolist() == [float(has_won)] * 3


def replace_battle(env, **fields):
    state = env.episodes.state
    env.episodes = env.episodes._replace(state=state.replace(state=state.state.replace(**fields)))


def test_jaxmarl_state_restores_episodes():
    env = get_env("smax")

    def record_observations(step):
        rng = np.random.default_rng(0)
        return [(step := step_randomly(env, step, rng)).obs for _ in range(20)]

    step, state = env.reset([0, 1]), env.get_state()
    expected = record_observations(step)
    env.reset([2])
    env.set_state(state)
    np.testing.assert_array_equal(record_observations(step), expected)
    np.testing.assert_array_equal(record_observations(env.reset([0, 1])), expected)


def test_jaxmarl_import_disables_preallocation():
    get_env("smax")
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("hanaby", {}, "Did you mean 'hanabi'"),
        ("smax", {"map_name": "2s3y"}, "Did you mean '2s3z'"),
        ("overcooked", {"max_step": 3}, "unexpected keyword argument 'max_step'"),
    ],
)
def test_jaxmarl_rejects_invalid_settings(name, options, message):
    with pytest.raises(UserError, match=message):
        make_team_env(f"jaxmarl:{name}", options, VectorEnvConfig())


def test_jaxmarl_missing_package_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    monkeypatch.delitem(sys.modules, MODULE, raising=False)
    with pytest.raises(UserError, match=r'pip install "\.\[jaxmarl\]"'):
        make_team_env("jaxmarl:smax", {}, VectorEnvConfig())
