"""`vmas:SCENARIO` against the package."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import vmas

from rllib_graphmarl import load_policy, make_env
from rllib_graphmarl.envs.factory import make_team_env
from rllib_graphmarl.envs.hooks import VectorEnvConfig
from rllib_graphmarl.envs.wrappers.vmas_env import VmasEnv
from rllib_graphmarl.experiment.run_reader import needs_user_code
from rllib_graphmarl.kernels.arrays import to_device, to_numpy
from rllib_graphmarl.utils.errors import UserError


def create_env(name, num_envs=3, device=None, **options):
    return make_team_env(f"vmas:{name}", options, VectorEnvConfig(num_envs, device=device))


def assert_observations(step, expected):
    for i, value in enumerate(expected):
        value = torch.cat([value[k] for k in sorted(value)], 1) if type(value) is dict else value
        np.testing.assert_allclose(to_numpy(step.obs)[:, i, : value.shape[1]], value, atol=1e-5)


@pytest.mark.parametrize("device", [None, torch.device("cpu")])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("navigation", {"n_agents": 2, "continuous_actions": False}),
        ("simple_speaker_listener", {"continuous_actions": True}),
        ("simple_reference", {"continuous_actions": False, "multidiscrete_actions": True}),
    ],
)
def test_vmas_matches_package(name, options, device):
    env = create_env(name, device=device, max_steps=4, **options)
    reference = vmas.make_env(name, 3, **options)
    step, rng, layout = env.reset([1, 2, 3]), np.random.default_rng(0), env.spec.action_layout
    assert_observations(step, reference.reset(env.simulator_seed))
    for _ in range(4):
        assert not step.done.any()
        scores = rng.uniform(-1, 1, (3, 2, layout.size)).astype(np.float32)
        scores[:, ~env.spec.action_padding_mask] = -1
        actions = scores.argmax(-1) if layout.is_index else scores
        decoded = layout.decode_actions(actions)
        expected, rewards, *_ = reference.step(
            [np.array(env.spec.to_env_actions(i, decoded[:, i])) for i in range(2)]
        )
        step = env.step(to_device(actions, device))
        assert torch.is_tensor(step.obs) == (device is not None)
        assert_observations(step, expected)
        np.testing.assert_allclose(step.reward, torch.stack(rewards, 1), atol=1e-5)
    assert step.truncated.all()
    assert_observations(env.step(to_device(actions, device)), reference.reset())


def test_vmas_termination_resets_one_environment():
    env = create_env("navigation", n_agents=1)
    env.reset([0, 1, 2])
    (agent,) = env.simulator.agents
    with torch.inference_mode():
        agent.goal.set_pos(agent.state.pos[1], batch_index=1)
    actions = env.spec.make_zero_actions(3)
    final = env.step(actions)
    assert final.terminated.tolist() == final.done.tolist() == [False, True, False]
    step = env.step(actions)
    assert step.is_first[:, 0].tolist() == [False, True, False]
    assert step.reward[1] == 0
    assert np.linalg.norm(step.obs[1, 0, 4:6]) > 0.1  # The offset of the new goal.
    np.testing.assert_array_equal(step.obs[::2], final.obs[::2])


def test_vmas_seeds_repeat_despite_other_instances():
    def record_resets(seeds, other=None):
        env = create_env("simple_spread", 2, max_steps=1)
        steps = [env.reset(seeds)]
        for _ in range(2):
            if other:
                other.reset([7])
            steps.append(env.step(env.spec.make_zero_actions(2)))
        return np.array([step.obs for step in steps])

    global_state, expected = torch.get_rng_state(), record_resets([0, 1])
    np.testing.assert_array_equal(record_resets([0, 1], create_env("simple_spread")), expected)
    assert not np.array_equal(record_resets([0, 2]), expected)
    assert torch.equal(torch.get_rng_state(), global_state)


def test_vmas_subclass_runs_custom_scenario_with_dict_observations():
    from vmas.scenarios.mpe.simple import Scenario

    class DictScenario(Scenario):
        def observation(self, agent):
            return {"position": agent.state.pos, "velocity": agent.state.vel}

    class CustomEnv(VmasEnv):
        task = DictScenario

    env = make_team_env(CustomEnv, {}, VectorEnvConfig(2))
    step = env.reset([0, 1])
    assert_observations(step, [env.simulator.scenario.observation(env.simulator.agents[0])])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("navigaton", {}, "Did you mean 'navigation'"),
        ("balance", {"n_agent": 3}, "n_agent.*not used by the scenario"),
        ("balance", {"max_steps": 0}, "Bad value 0 for max_steps"),
    ],
)
def test_vmas_rejects_invalid_settings(name, options, message):
    with pytest.raises(UserError, match=message):
        create_env(name, **options)


def test_vmas_missing_package_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "vmas", None)
    monkeypatch.delitem(sys.modules, VmasEnv.__module__)
    with pytest.raises(UserError, match=r'pip install "\.\[vmas\]"'):
        create_env("balance")


def test_vmas_run_is_evaluated_and_loaded_without_trusting_code(run):
    options = "env.max_steps=5 num_envs_per_env_runner=4 train_batch_size=32 minibatch_size=32"
    code, _, error = run(f"train mappo vmas:simple_speaker_listener {options} --steps 64 --out run")
    assert code == 0, error
    assert not needs_user_code(Path("run"))
    code, _, error = run("evaluate run --episodes 2")
    assert code == 0, error
    policy, env = load_policy("run"), make_env("vmas:simple_speaker_listener")
    actions = policy.act(*env.reset(seed=0))
    assert [env.action_space(agent).contains(actions[agent]) for agent in env.agents] == [True] * 2
