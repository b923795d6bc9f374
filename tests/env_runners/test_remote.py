"""Training with remote env runners and learners on a local Ray instance."""

import os
import signal
import threading
from contextlib import closing
from functools import partial
from unittest.mock import Mock

import pytest
import ray
from hanging_envs import HangingEnv
from helpers import (
    assert_weights_equal,
    build_algorithm,
    get_weights,
    make_config,
    make_quick_settings,
    wait_until,
)
from tasks import Echo, Faulty, Gated

from rllib_graphmarl import UserError, load_policy
from rllib_graphmarl.cli.progress import run_with_progress
from rllib_graphmarl.env_runners.env_runner import TeamEnvRunner
from rllib_graphmarl.env_runners.env_runner_group import EnvRunnerError
from rllib_graphmarl.env_runners.multi_agent_spec import MultiAgentSpec
from rllib_graphmarl.experiment.result_logger import read_results
from rllib_graphmarl.experiment.training_run import TrainingRun

pytestmark = pytest.mark.usefixtures("cluster")
SAMPLING_METHODS = "submit_task", "wait_for_calls"


def test_remote_runners_have_distinct_seeds_and_restart_after_kill(tmp_path):
    with build_algorithm(
        "qmix", "mpe2.simple_spread_v4:parallel_env", quick=True, num_env_runners=2
    ) as algo:
        result, group = algo.train(), algo.env_runner_group
        assert result["learners"]["default_policy"]["num_updates_lifetime"] == 64 / 16
        pids = group.foreach_env_runner(lambda _: os.getpid(), local_env_runner=False)
        assert len({os.getpid(), *pids}) == 3
        arrays = algo.buffers["default_policy"].storage.get_state()["arrays"]
        assert len(set(arrays["obs"][arrays["is_first"][:, 0], 0, 2].tolist())) == 2 * 4

        algo.save_to_path(tmp_path)
        saved = algo.env_runner.module.get_state()["default_policy"]
        algo.train()
        algo.restore_from_path(tmp_path)
        for state in group.foreach_env_runner(lambda runner: runner.module.get_state()):
            assert_weights_equal(state["default_policy"], saved)

        for pid in pids:
            os.kill(pid, 9)
        assert algo.train()["env_runners"]["num_env_steps_sampled"] >= 64


@pytest.mark.extended
def test_runner_with_large_constructor_arguments_restarts():
    env_config = {"padding": "x" * 200_000}  # Above the size that Ray passes inline.
    with build_algorithm(
        "ippo", lambda padding: Echo(), env_config, quick=True, num_env_runners=1
    ) as algo:
        algo.train()
        (pid,) = algo.env_runner_group.foreach_env_runner(
            lambda _: os.getpid(), local_env_runner=False
        )
        os.kill(pid, 9)
        assert algo.train()["fault_tolerance"]["num_remote_worker_restarts"] == 1


def test_remote_runner_error_includes_user_traceback():
    with (
        build_algorithm("vdn", Faulty, {"field": "code"}, quick=True, num_env_runners=1) as algo,
        pytest.raises(EnvRunnerError, match=r"(?s)tasks\.py.*the user's own bug"),
    ):
        algo.train()


@pytest.mark.extended
def test_slow_runner_does_not_block_others_or_change_update_ratio(tmp_path):
    options = {"num_env_runners": 2, "repeatable": False}
    with build_algorithm(
        "vdn", Gated, {"gate": str(tmp_path / "gate")}, quick=True, **options
    ) as algo:
        for _ in range(3):
            result = algo.train()
        assert (
            result["learners"]["default_policy"]["num_updates_lifetime"]
            == algo.training_progress.steps // 16
        )
        tails = algo.buffers["default_policy"].storage.get_state
        assert list(tails()["tails"]) == [2]
        (tmp_path / "gate").touch()
        wait_until(lambda: algo.train() and 1 in tails()["tails"])


def train_to_budget(algo):
    """Return the final weights."""
    while not algo.train()["done"]:
        pass
    return get_weights(algo)


@pytest.mark.parametrize("name", ["qmix", "mappo"])
@pytest.mark.extended
def test_overlapping_runners_are_reproducible_across_checkpoint(name, tmp_path):
    with build_algorithm(name, "spread", quick=True, num_env_runners=2, budget_steps=500) as algo:
        algo.train(), algo.train()
        state = algo.get_state()
        assert len(state["sampler"]["pending_rollouts"]) == 2  # Sampled during the last updates.
        algo.save_to_path(tmp_path)
        expected = train_to_budget(algo)
        assert 500 <= algo.training_progress.steps < 508
        algo.restore_from_path(tmp_path)
        assert_weights_equal(train_to_budget(algo), expected)
        assert 500 <= algo.training_progress.steps < 508


def test_seeded_runner_does_not_wait_for_another_and_the_result_is_unchanged(tmp_path):
    options = {"num_env_runners": 2, "budget_steps": 500}
    with build_algorithm("mappo", "spread", quick=True, **options) as algo:
        algo.training_step()
        algo.save_to_path(tmp_path)
        group = Mock(wraps=algo.env_runner_group)
        group.local_env_runner = algo.env_runner
        algo.training_step()
        algo.sampler.group = group
        algo.training_step()
        calls = [name for name, *_ in group.method_calls if name in SAMPLING_METHODS]
        assert calls == ["submit_task", "submit_task", "wait_for_calls"]
        expected = train_to_budget(algo)
        algo.restore_from_path(tmp_path)
        algo.sampler._queue_samples = lambda *_: {}
        assert_weights_equal(train_to_budget(algo), expected)


@pytest.mark.extended
def test_remote_runner_constructor_error_is_raised():
    class FailingRunner(TeamEnvRunner):
        def __init__(self, **kwargs):
            if kwargs["worker_index"]:
                raise KeyError("constructor failed")
            super().__init__(**kwargs)

    config = make_config("vdn", "two-step", num_env_runners=1)
    with pytest.raises(KeyError, match="constructor failed"):
        config.env_runners(env_runner_cls=FailingRunner).build_algo()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_env_runners": 5}, "needs 5 CPU for 5 processes"),
        ({"num_learners": 1, "num_gpus_per_learner": 9}, "needs 9 GPU"),
    ],
)
def test_request_beyond_cluster_resources_raises(options, message, tmp_path):
    config = make_config("qmix", "spread", **options)
    with pytest.raises(UserError, match=message):
        config.build_algo()
    with pytest.raises(UserError, match="cannot be placed"):
        config.get_algorithm_class().default_resource_request(config.to_dict())


@pytest.mark.extended
def test_user_files_reach_worker_that_lacks_them(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "sibling.py").write_text("LENGTH = 7")
    code = "import tasks\n\ndef make():\n import sibling\n return tasks.Task(length=sibling.LENGTH)"
    (tmp_path / "project" / "env.py").write_text(code)
    spec = MultiAgentSpec(make_config("vdn", f"{tmp_path}/project/env.py:make"), 0)
    (tmp_path / "project").rename(tmp_path / "moved")
    length = ray.remote(lambda spec: spec.make_env(1).envs[0].length)
    assert ray.get(length.remote(spec)) == 7


def test_learners_keep_identical_weights_and_restart_after_kill(tmp_path):
    groups = {"agent": {"algorithm": "maddpg"}}
    settings = make_quick_settings("qmix", "tag", num_learners=2, groups=groups, budget_steps=400)
    with closing(TrainingRun.start(settings, tmp_path)) as training:
        training.train(lambda: training.algo.training_progress.steps > 100)
        training.save_checkpoint()
        training.train(lambda: training.algo.training_progress.steps > 200)
        (pid, _) = training.algo.learner_group.foreach_learner(lambda _: os.getpid())
        os.kill(pid.get(), 9)
        training.train(lambda: False)
        learners = training.algo.learner_group
        first, second = (r.get() for r in learners.foreach_learner(lambda x: x.module.get_state()))
    for group in ("adversary", "agent"):
        assert_weights_equal(first[group], second[group])
    results = read_results(tmp_path)
    steps = [result["num_env_steps_sampled_lifetime"] for result in results]
    assert steps == sorted(set(steps))
    assert results[-1]["fault_tolerance"]["num_learner_restarts"] == 1
    assert results[-1]["learners"]["agent"]["num_updates_lifetime"] > 20


@pytest.mark.extended
def test_hung_remote_env_is_rebuilt_or_its_runner_restarted(tmp_path, caplog):
    trigger = tmp_path / "trigger"

    def select_fault(fault, runner):
        runner.config.environment(env_config={"trigger": str(trigger), "fault": fault})
        runner.config.env_timeout_s = 1
        runner.make_env()

    with build_algorithm(
        "ippo", HangingEnv, {"trigger": str(trigger)}, quick=True, num_env_runners=1
    ) as algo:
        algo.train()  # The short timeout must not include imports.
        for fault, crash_count, restart_count in [("sleep", 1, 0), ("native", 2, 1)]:
            algo.env_runner_group.foreach_env_runner(partial(select_fault, fault))
            trigger.touch()
            counts = algo.train()["fault_tolerance"]
            assert counts["num_simulator_crashes"] == crash_count
            assert counts["num_remote_worker_restarts"] == restart_count
    assert "environment HangingEnv on runner 1" in caplog.text


@pytest.mark.extended
def test_signal_saves_while_one_runner_hangs_and_after_the_last_died(tmp_path):
    trigger = tmp_path / "trigger"
    settings = make_quick_settings("vdn", "hanging_envs:HangingEnv", num_env_runners=1)
    settings |= {"env_config": {"trigger": str(trigger)}, "budget_steps": 10**9}

    def send_signal_when(condition):
        def send_signal():
            wait_until(condition)
            os.kill(os.getpid(), signal.SIGTERM)

        threading.Thread(target=send_signal, daemon=True).start()

    training = TrainingRun.start(settings, tmp_path / "a")
    training.train(lambda: True)
    # The fault must start in a sample that `run_with_progress` requests.
    training.algo.sampler.wait_for_pending_samples()
    trigger.touch()
    send_signal_when(lambda: not trigger.exists())
    assert run_with_progress(training) == signal.SIGTERM
    assert training.run_directory.list_checkpoints() == [
        f"step_{training.algo.training_progress.steps:012d}"
    ]

    training = TrainingRun.resume(tmp_path / "a", {})
    training.train(lambda: True)
    (name,) = (name for name in ray.util.list_named_actors() if name.startswith("a: runner"))
    ray.kill(ray.get_actor(name))
    send_signal_when(lambda: not training.algo.env_runner_group.num_healthy_remote_workers())
    assert run_with_progress(training) == signal.SIGTERM
    assert (
        training.run_directory.list_checkpoints()[1]
        == f"step_{training.algo.training_progress.steps:012d}"
    )
    load_policy(tmp_path / "a" / "policy")


@pytest.mark.extended
def test_env_options_and_info_measures_work_on_remote_runners():
    class Timed(Echo):
        def get_info(self, agent):
            return {"time": self.time}

    options = {"num_env_runners": 1, "env_schedule": {"length": [[0, 2]]}}
    with build_algorithm("ippo", Timed, quick=True, **options) as algo:
        assert algo.train()["env_runners"]["measures"]["time_last"] == 2
        algo.set_env_options(length=3)
        assert algo.train()["env_runners"]["episode_len_max"] == 3


def test_on_policy_runners_overlap_updates_and_a_straggler_stalls_no_round(tmp_path):
    options = {"num_env_runners": 2, "repeatable": False, "rollout_fragment_length": "auto"}
    with build_algorithm(
        "mappo", Gated, {"gate": str(tmp_path / "gate")}, quick=True, **options
    ) as algo:
        for _ in range(3):
            algo.training_step()
        assert algo.training_metrics.get_update_count("default_policy") == 3 * 32 / 16
        (tmp_path / "gate").touch()
        pending = wait_until(lambda: algo.get_state()["sampler"]["pending_rollouts"])
        assert all("default_policy" in rollout["behavior_log_probs"] for rollout in pending)
