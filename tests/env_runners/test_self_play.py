"""Self-play, pools of policies, win rates, and mixers over rewards that cancel."""

import json

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from helpers import assert_weights_equal, build_algorithm, get_weights, train_algorithm
from tasks import Task

from rllib_graphmarl import UserError, load_policy

TICTACTOE = "pettingzoo.classic.tictactoe_v3:env"
SELF_PLAY = {"b": {"policy": "self"}}


class Duel(Task):
    """The higher score wins. The score of `a` is its action; that of `b` is 2 minus its action."""

    obs_space = Discrete(2)

    def observe(self, agent):
        return int(agent == "b")

    def reward(self, agent, actions):
        return float(np.sign(actions["a"] - (2 - actions["b"])) * (1 if agent == "a" else -1))


def make_constant_script(action):
    return lambda step, rng: np.full_like(step.action, action)


@pytest.mark.parametrize("swap_sides", [True, False])
def test_self_play_trains_both_sides_only_if_they_are_swapped(swap_sides, tmp_path):
    options = {"groups": SELF_PLAY, "swap_sides": swap_sides, "snapshot_interval_steps": 100}
    with train_algorithm("idqn", Duel, 800, quick=True, lr=0.01, **options) as algo:
        (rollout,) = algo.env_runner.sample(num_timesteps=64)
        algo.save_policy(tmp_path)
    steps = rollout.steps["a"]
    assert set(steps.obs[steps.active][:, 1].tolist()) == {0, swap_sides}
    assert steps.reward[1:].sum() == sum(e.group_returns[0] for e in rollout.episodes)
    actions = load_policy(tmp_path).act({"a": 0, "b": 1})
    assert actions["a"] == 2
    assert actions["b"] == 0 or not swap_sides


def test_runner_keeps_the_most_recent_snapshots_unchanged():
    options = {"groups": SELF_PLAY, "snapshot_interval_steps": 64, "snapshots_kept": 2}
    with build_algorithm("idqn", Duel, quick=True, **options) as algo:
        history = {}
        for _ in range(4):
            history[algo.training_metrics.steps] = get_weights(algo)
            algo.train()
        versions = algo.env_runner.snapshots.versions["a"]
    assert list(versions) == [128, 192]
    for steps, policy in versions.items():
        for name, tensor in policy.actor.state_dict().items():
            np.testing.assert_array_equal(tensor, history[steps][f"a/actor.{name}"])


def test_pool_samples_one_member_per_episode():
    groups = {"b": {"policy": [make_constant_script(0), make_constant_script(2)]}}
    with build_algorithm("idqn", Duel, {"length": 3}, quick=True, groups=groups) as algo:
        collector = algo.env_runner.collector
        collector.reset(range(4))
        actions = collector.collect(4 * 3 * 10, ["b"]).steps["b"].action[:, :, 0]
    episodes = actions.T.reshape(-1, 4)[:, 1:]
    assert {tuple(episode) for episode in episodes.tolist()} == {(0, 0, 0), (2, 2, 2)}


def test_resume_continues_self_play_exactly(tmp_path):
    groups = {"agent_1": {"policy": ["self", "random"]}}
    options = {"groups": groups, "snapshot_interval_steps": 32, "snapshots_kept": 3}
    arguments = "idqn", "spread", {"N": 2}
    options |= {"use_gru": True, "quick": True}
    with build_algorithm(*arguments, **options) as original:
        for _ in range(3):
            original.train()
        original.save_to_path(tmp_path)
        expected = [original.train()["env_runners"]["team_return_mean"] for _ in range(3)]
        with build_algorithm(*arguments, **options) as resumed:
            resumed.restore_from_path(tmp_path)
            assert [
                resumed.train()["env_runners"]["team_return_mean"] for _ in range(3)
            ] == expected
            assert_weights_equal(get_weights(original), get_weights(resumed))
            np.testing.assert_equal(*(a.get_state()["snapshots"] for a in (original, resumed)))


def test_checkpoint_without_snapshots_starts_self_play_from_its_weights(tmp_path):
    arguments = "idqn", "spread", {"N": 2}
    with build_algorithm(*arguments, quick=True, groups={"agent_1": {"policy": "random"}}) as algo:
        algo.train()
        algo.save_to_path(tmp_path)
        steps = algo.training_metrics.steps
    with build_algorithm(*arguments, quick=True, groups={"agent_1": {"policy": "self"}}) as algo:
        algo.restore_from_path(tmp_path)
        algo.train()
        assert list(algo.get_state()["snapshots"]["agent_0"]) == [steps]


def test_win_rates_are_by_group():
    groups = {"b": {"policy": make_constant_script(1)}}
    with train_algorithm("idqn", Duel, 500, quick=True, lr=0.01, groups=groups) as algo:
        result = algo.evaluate()["env_runners"]
    assert (result["win_rate"], result["draw_rate"]) == ({"a": 1, "b": 0}, 0)


def test_win_rates_are_by_agent_if_one_group_competes():
    with build_algorithm("idqn", Duel, quick=True) as algo:
        result = algo.train()["env_runners"]
    assert min(result["win_rate"]["a"], result["win_rate"]["b"], result["draw_rate"]) > 0
    assert sum(result["win_rate"].values()) + result["draw_rate"] == pytest.approx(1)
    with build_algorithm("idqn", Task, quick=True) as algo:
        assert "win_rate" not in algo.train()["env_runners"]


@pytest.mark.parametrize(
    ("name", "env", "policy", "message"),
    [
        ("idqn", Duel, {"b": []}, "must list one or more policies"),
        ("idqn", Duel, {"b": "snapshots:c"}, "trainable group 'c'"),
        ("idqn", Duel, {"a": "self", "b": "random"}, "needs another group"),
        ("idqn", "spread", {"agent_0": "self", "agent_1": None}, "is ambiguous"),
        ("idqn", "tag", {"agent": "self"}, "cannot run the snapshots of group 'adversary'"),
    ],
)
def test_invalid_opponent_is_refused(name, env, policy, message):
    groups = {group: {"policy": entry} for group, entry in policy.items()}
    with pytest.raises(UserError, match=message), build_algorithm(name, env, groups=groups):
        pass


def test_named_agent_leaves_the_rest_of_its_group_together():
    groups = {"agent_0": {"policy": "random"}}
    with build_algorithm("idqn", "spread", quick=True, groups=groups) as algo:
        assert algo.multi_agent_spec.spec.groups == {"agent_0": [0], "default_policy": [1, 2]}


def test_team_reward_that_cancels_without_a_mixer_logs_a_warning(caplog):
    with build_algorithm("mappo", Duel, quick=True) as algo:
        algo.train()
    assert caplog.text.count("the team reward that mappo learns from is always 0") == 1


@pytest.mark.parametrize("name", ["qmix", "qtran"])
def test_mixer_over_rewards_that_cancel_is_refused(name, run, tmp_path):
    code, _, error = run(f"train {name} {TICTACTOE} --steps 5000 --seed 0 --out a")
    assert (code, (tmp_path / "a").exists()) == (2, False)
    assert f"cancel, so the team reward that {name} learns from is always 0" in error


def test_commands_report_win_rates_of_self_play(run, monkeypatch):
    monkeypatch.setattr("rllib_graphmarl.experiment.scores.store_final_evaluation", lambda *_: 0)
    options = "groups.player_2.policy=self num_envs_per_env_runner=2"
    code, output, _ = run(f"train ippo {TICTACTOE} {options} --steps 40 --out a")
    assert (code, "player_1 wins" in output, "team return" in output) == (0, True, False)
    assert run("resume a groups.player_2.policy=[self,a,random] --steps 80")[0] == 0
    code, output, _ = run("evaluate a --episodes 2")
    assert (code, "player_2 wins" in output, "team return" in output) == (0, True, False)
    score = json.loads(run("evaluate a groups.player_2.policy=[self,a] --episodes 4 --json")[1])
    assert sum(score["win_rate"].values()) + score["draw_rate"] == 1
