"""The first stop signal saves the run, wherever it interrupts training."""

import os
import signal
import threading
from contextlib import closing, contextmanager

import pytest
import yaml
from helpers import format_overrides, make_quick_settings, start_cli_process, wait_until

from rllib_graphmarl import load_policy
from rllib_graphmarl.cli.progress import run_with_progress
from rllib_graphmarl.core.optimizer import FlatOptimizer
from rllib_graphmarl.envs.base import TeamEnv
from rllib_graphmarl.experiment.result_logger import read_results
from rllib_graphmarl.experiment.training_run import TrainingRun
from rllib_graphmarl.utils import watchdog

HANGING_ENV = "hanging_envs:HangingEnv"


def assert_saved(run_directory):
    assert list(run_directory.glob("checkpoints/step_*"))
    load_policy(run_directory / "policy")


def read_weights(run_directory):
    return (run_directory / "policy" / "weights.safetensors").read_bytes()


def send_signal_in_call(monkeypatch, owner, name, call_number):
    original, calls = getattr(owner, name), []

    def count_call(*args, **kwargs):
        calls.append(None)
        if len(calls) == call_number:
            signal.raise_signal(signal.SIGTERM)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, count_call)


@contextmanager
def start_command(*arguments, cwd):
    with start_cli_process(*arguments, cwd=cwd) as process:
        try:
            yield process
        finally:
            process.kill()


def inject_fault(trigger, process):
    trigger.touch()
    wait_until(lambda: not trigger.exists() or process.poll() is not None)


@pytest.mark.parametrize(
    ("name", "owner", "method", "call_number"),
    [
        ("qmix", TeamEnv, "step", 20),
        ("qmix", FlatOptimizer, "apply_gradient", 11),
        ("qmix", FlatOptimizer, "apply_gradient", 37),  # After the last sample.
        ("mappo", TeamEnv, "step", 20),
        ("mappo", TeamEnv, "step", 16),  # The last step of a rollout, before its update.
    ],
)
def test_signal_within_a_training_step_resumes_exactly(
    tmp_path, monkeypatch, name, owner, method, call_number
):
    ratio = {"env_steps_per_update": 4} if name == "qmix" else {}
    settings = make_quick_settings(name, "spread", budget_steps=160, lr_final_scale=0.1, **ratio)
    assert run_with_progress(TrainingRun.start(settings, tmp_path / "expected")) is None
    training_run = TrainingRun.start(settings, tmp_path / "stopped")
    send_signal_in_call(monkeypatch, owner, method, call_number)
    assert run_with_progress(training_run) == signal.SIGTERM
    if owner is FlatOptimizer:
        assert training_run.algo.training_metrics.get_update_count("default_policy") == call_number
    else:
        assert training_run.algo.training_progress.steps == 4 * call_number
    assert run_with_progress(TrainingRun.resume(tmp_path / "stopped", {})) is None
    assert read_weights(tmp_path / "stopped") == read_weights(tmp_path / "expected")


@pytest.mark.parametrize(
    ("call", "fault"), [("step", "socket"), ("reset", "loop"), ("constructor", "sleep")]
)
def test_signal_saves_while_env_hangs(tmp_path, monkeypatch, call, fault):
    monkeypatch.setattr(watchdog, "STOP_TIMEOUT_S", 0.1)
    trigger = tmp_path / "trigger"
    env_config = {"trigger": str(trigger), "call": call, "fault": fault}
    settings = make_quick_settings("vdn", HANGING_ENV, env_config=env_config, budget_steps=64)
    training_run = TrainingRun.start(settings, tmp_path / "a")

    def send_signal_once_hung():
        wait_until(lambda: not trigger.exists())
        os.kill(os.getpid(), signal.SIGINT)

    trigger.touch()
    threading.Thread(target=send_signal_once_hung, daemon=True).start()
    assert run_with_progress(training_run) == signal.SIGINT
    assert_saved(tmp_path / "a")
    assert run_with_progress(TrainingRun.resume(tmp_path / "a", {})) is None


@pytest.mark.slow
@pytest.mark.extended
def test_signal_saves_while_native_code_blocks(tmp_path):
    settings = make_quick_settings("vdn", HANGING_ENV, budget_steps=10**9, repeatable=False)
    arguments = ["train", *format_overrides(settings), "env.fault=native", "--out", "a"]
    with start_command(*arguments, cwd=tmp_path) as process:
        wait_until(lambda: read_results(tmp_path / "a") or process.poll() is not None)
        inject_fault(tmp_path / "trigger", process)
        process.terminate()
        assert process.wait(120) == 143, (tmp_path / "log").read_text()
    assert f"The step of environment {HANGING_ENV} on runner 0" in (tmp_path / "log").read_text()
    with closing(TrainingRun.resume(tmp_path / "a", {})) as training_run:
        assert training_run.algo.training_progress.steps >= 64
    assert_saved(tmp_path / "a")


@pytest.mark.slow
@pytest.mark.cluster
@pytest.mark.extended
def test_signal_saves_a_search_while_a_trial_hangs(tmp_path):
    env_config = {"trigger": str(tmp_path / "trigger")}
    settings = make_quick_settings("vdn", HANGING_ENV, env_config=env_config, budget_steps=10**9)
    search = {"space": {"lr": [0.01]}, "seeds": 1}
    (tmp_path / "search.yaml").write_text(yaml.safe_dump(settings | {"search": search}))
    with start_command("tune", "search.yaml", "--out", "out", cwd=tmp_path) as process:
        wait_until(lambda: any(tmp_path.glob("out/*/*/*/result.json")) or process.poll())
        inject_fault(tmp_path / "trigger", process)
        process.terminate()
        assert process.wait(100) == 143, (tmp_path / "log").read_text()
    (run_directory,) = tmp_path.glob("out/points/*/seed-0")
    assert_saved(run_directory)
