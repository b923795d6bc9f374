"""Environments in this process that hang, exit, never end an episode, or are replaced."""

import signal
import sys

import pytest
from hanging_envs import HangingEnv, SlowEnv
from helpers import build_algorithm, make_collector
from tasks import Task

from rllib_graphmarl.env_runners.collector import Collector
from rllib_graphmarl.env_runners.env_guard import EnvGuard
from rllib_graphmarl.utils import watchdog
from rllib_graphmarl.utils.errors import SimulatorError, UserError


@pytest.mark.parametrize(
    ("call", "fault", "message"),
    [
        ("step", "sleep", "timed out after 0.5 s"),
        ("step", "loop", "timed out after 0.5 s"),
        ("reset", "socket", "timed out after 0.5 s"),
        ("constructor", "sleep", "timed out after 0.5 s"),
        ("step", "exit", "called sys.exit(0)"),
        ("constructor", "exit", "called sys.exit(0)"),
    ],
)
def test_failed_env_is_named_rebuilt_and_counted(tmp_path, caplog, call, fault, message):
    env_config = {"trigger": str(tmp_path / "trigger"), "call": call, "fault": fault}
    with build_algorithm("vdn", HangingEnv, env_config, quick=True) as algo:
        algo.env_runner.config.env_timeout_s = 0.5
        (tmp_path / "trigger").touch()
        result = algo.train()
    assert result["fault_tolerance"]["num_simulator_crashes"] == 1
    assert result["num_env_steps_sampled_lifetime"] >= 64
    assert f"The {call} of environment HangingEnv on runner 0 {message}" in caplog.text


def test_hanging_close_does_not_block_stop(tmp_path, caplog):
    env_config = {"trigger": str(tmp_path / "trigger"), "call": "close"}
    with build_algorithm("vdn", HangingEnv, env_config, quick=True) as algo:
        algo.train()
        algo.env_runner.config.env_timeout_s = 0.2
        (tmp_path / "trigger").touch()
    assert "The close of environment HangingEnv on runner 0 timed out" in caplog.text


@pytest.mark.parametrize("call", ["constructor", "reset", "step"])
def test_sys_exit_in_env_fails_the_command(run, tmp_path, call):
    (tmp_path / "trigger").touch()
    options = f"env.call={call} env.fault=exit env.repeat=true"
    status, _, error = run(f"train vdn hanging_envs:HangingEnv {options} --steps 100 --out a")
    assert (status, "called sys.exit(0)" in error) == (2, True)


def test_sys_exit_in_signal_handler_propagates():
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(number))
    try:
        with pytest.raises(SystemExit):
            EnvGuard("environment").run_call("step", lambda: signal.raise_signal(signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, previous)


def test_collector_times_out_by_default(tmp_path, monkeypatch):
    collector = make_collector(HangingEnv, trigger=str(tmp_path / "trigger"))
    monkeypatch.setattr("rllib_graphmarl.env_runners.collector.DEFAULT_ENV_TIMEOUT_S", 0.2)
    (tmp_path / "trigger").touch()
    with pytest.raises(SimulatorError, match="The step of environment HangingEnv timed out"):
        Collector(collector.env, collector.policies, collector.rng).run_episodes([0])


def test_endless_episode_is_truncated_with_one_warning(caplog):
    episodes = make_collector(Task, 2, length=10**9).run_episodes(range(3), max_episode_steps=7)
    assert [(episode.length, episode.team_return) for episode in episodes] == [(7, 14)] * 3
    assert caplog.text.count("evaluation_max_episode_steps") == 1


def test_max_episode_steps_does_not_truncate_finite_episodes(caplog):
    assert make_collector("spread").run_episodes([0], max_episode_steps=7)[0].length == 25
    assert make_collector(Task, length=7).run_episodes([0], max_episode_steps=7)[0].length == 7
    assert "truncated" not in caplog.text


def test_evaluation_truncates_at_evaluation_max_episode_steps():
    with build_algorithm(
        "vdn", Task, {"length": 10**9}, quick=True, evaluation_max_episode_steps=9
    ) as algo:
        assert algo.evaluate()["env_runners"]["episode_len_mean"] == 9


def test_stop_request_interrupts_evaluation_and_leaves_it_pending(monkeypatch):
    monkeypatch.setattr(watchdog, "STOP_TIMEOUT_S", 0.1)
    options = {"evaluation_interval": 1, "evaluation_max_episode_steps": 10**9}
    with build_algorithm("vdn", Task, {"length": 10**9}, quick=True, **options) as algo:
        monkeypatch.setattr(watchdog.WATCHDOG, "stop_requested", True)
        assert algo.train()["evaluation"]["training_iteration"] == 0
        assert algo.get_state("is_evaluation_pending")["is_evaluation_pending"]


@pytest.mark.parametrize(("name", "ratio"), [("vdn", {"env_steps_per_update": 1}), ("ippo", {})])
def test_time_budget_ends_long_rollout_and_still_trains(name, ratio):
    options = {"rollout_fragment_length": 10**6, "budget_seconds": 0.3}
    with build_algorithm(name, SlowEnv, quick=True, **ratio, **options) as algo:
        assert algo.train()["done"]
        assert algo.training_metrics.get_update_count("default_policy") > 0


def test_time_budget_leaves_a_backlog_of_updates_pending():
    options = {"replay_mode": "episodes", "env_steps_per_update": 0.001, "budget_seconds": 1}
    with build_algorithm("vdn", Task, {"length": 50}, quick=True, **options) as algo:
        while not algo.train()["done"]:
            pass
        assert algo.pending_updates
        update_count = algo.training_metrics.get_update_count("default_policy")
        assert 0 < update_count < 1000 * algo.training_progress.steps


def test_make_env_applies_the_current_env_config():
    with build_algorithm(
        "vdn", Task, {"length": 2}, quick=True, metrics_num_episodes_for_smoothing=4
    ) as algo:
        assert algo.train()["env_runners"]["episode_len_mean"] == 2
        runner = algo.env_runner
        runner.config.environment(env_config={"length": 4})
        runner.make_env()
        assert runner.env.envs[0].length == 4
        assert algo.train()["env_runners"]["episode_len_mean"] == 4


def test_make_env_rejects_different_sizes():
    with build_algorithm("vdn", "spread", quick=True) as algo:
        algo.env_runner.config.environment(env_config={"N": 5})
        with pytest.raises(UserError, match="The new environment gives group"):
            algo.env_runner.make_env()
