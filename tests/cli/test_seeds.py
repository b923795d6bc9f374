"""Several seeds in one process, in time slices and in threads."""

import json
import random
import signal
import threading
from math import inf

import numpy as np
import pytest
import torch
from helpers import format_overrides, make_quick_settings, subsample_cases, wait_until
from tasks import Echo

from rllib_graphmarl.algorithms.algorithm import TeamAlgorithm
from rllib_graphmarl.experiment import scheduling, seed_runs
from rllib_graphmarl.experiment.result_logger import STEPS, read_results
from rllib_graphmarl.tuning import trial
from rllib_graphmarl.tuning.comparison import Comparison
from rllib_graphmarl.utils.errors import DivergedError
from rllib_graphmarl.utils.threads import limit_torch_threads
from rllib_graphmarl.utils.watchdog import WATCHDOG


class GlobalEcho(Echo):
    def begin(self):
        self.cues = {"a": random.randrange(3), "b": np.random.randint(3)}


@pytest.fixture(autouse=True)
def _use_shortest_time_slices(monkeypatch):
    monkeypatch.setattr(scheduling, "TIME_SLICE_S", 0)


@pytest.fixture(params=[False, True], ids=["slices", "threads"])
def uses_threads(request, monkeypatch):
    monkeypatch.setattr(TeamAlgorithm, "runs_on_device", request.param, raising=False)
    return request.param


def format_train_command(env="spread", name="vdn", **options):
    settings = make_quick_settings(name, env, **{"budget_steps": 256} | options)
    return f"train {' '.join(format_overrides(settings))}"


def read_weights(directory):
    return (directory / "policy" / "weights.safetensors").read_bytes()


def read_returns(directory):
    return [(r[STEPS], r["env_runners"]["team_return_mean"]) for r in read_results(directory)]


def add_training_step_hook(monkeypatch, hook):
    training_step = TeamAlgorithm.training_step

    def run_hook_and_step(algo):
        hook(algo)
        training_step(algo)

    monkeypatch.setattr(TeamAlgorithm, "training_step", run_hook_and_step)


@pytest.mark.parametrize(
    ("env", "name", "uses_threads"),
    [(f"{__file__}:GlobalEcho", "vdn", False), ("spread", "qmix", True), ("spread", "mappo", True)],
    ids=["global-generators", "qmix-threads", "mappo-threads"],
    indirect=["uses_threads"],
)
def test_each_seed_equals_its_single_run(run, tmp_path, monkeypatch, env, name, uses_threads):
    monkeypatch.setattr("rllib_graphmarl.experiment.scores.store_final_evaluation", print)
    calls = []
    add_training_step_hook(monkeypatch, lambda a: calls.append((a.seed, threading.get_ident())))
    train = format_train_command(env, name, evaluation_interval=2, evaluation_duration=2)
    code, output, error = run(f"{train} --seed 9 --seeds 2 --out all")
    assert (code, "Mean training return of 2 seeds" in output) == (0, True), error
    seeds, threads = zip(*calls, strict=True)
    assert (threading.get_ident() not in threads) == uses_threads
    assert uses_threads or list(seeds) != sorted(seeds)
    for seed in (9, 10):
        assert run(f"{train} --seed {seed} --out {seed}")[0] == 0
        assert read_weights(tmp_path / f"all/seed-{seed}") == read_weights(tmp_path / str(seed))
        assert read_returns(tmp_path / f"all/seed-{seed}") == read_returns(tmp_path / str(seed))


@pytest.mark.usefixtures("uses_threads")
@pytest.mark.parametrize("signal_step", subsample_cases([96, 0], 2))
def test_signal_saves_every_seed_and_resume_is_exact(run, tmp_path, monkeypatch, signal_step):
    def send_signal(algo):
        if (algo.seed, algo.training_progress.steps) == (0, signal_step):
            signal.raise_signal(signal.SIGTERM)
            wait_until(lambda: WATCHDOG.stop_requested, interval=0.001)

    train = f"{format_train_command()} --seeds 2"
    assert run(f"{train} --out expected")[0] == 0
    with monkeypatch.context() as context:
        add_training_step_hook(context, send_signal)
        code, output, _ = run(f"{train} --out stopped")
    assert (code, output.endswith("graphmarl resume stopped\n")) == (143, True)
    assert len(list(tmp_path.glob("stopped/seed-*/policy"))) == 2
    assert "its own seed" in run("resume stopped seed=3")[2]
    assert run("resume stopped")[0] == 0
    for name in ("seed-0", "seed-1"):
        assert len({read_weights(tmp_path / key / name) for key in ("stopped", "expected")}) == 1


@pytest.mark.usefixtures("uses_threads")
def test_failed_seed_does_not_affect_the_others(run, tmp_path, monkeypatch):
    def raise_divergence(algo):
        if algo.seed == 1 and algo.training_progress.steps >= 128:
            raise DivergedError("The gradient is not finite.")

    add_training_step_hook(monkeypatch, raise_divergence)
    code, _, error = run(f"{format_train_command()} --seeds 3 --out a")
    assert (code, "a/seed-1 failed: The gradient" in error, "1 of 3" in error) == (2, True, True)
    assert [read_results(tmp_path / f"a/seed-{s}")[-1][STEPS] for s in range(3)] == [256, 128, 256]
    assert not (tmp_path / "a/seed-1/policy").exists()
    _, output, error = run("evaluate a --episodes 2")
    assert ("mean of 2 seeds" in output, "Skipping a/seed-1" in error) == (True, True)
    with pytest.raises(ExceptionGroup, match=r"failed: b/seed-1$"):
        seed_runs.train_seeds(make_quick_settings("vdn", "spread", budget_steps=160), 2, "b")
    assert read_results(tmp_path / "b/seed-0")[-1]["done"]


@pytest.mark.parametrize("uses_threads", [True], indirect=True)
def test_threads_report_progress_on_the_caller_and_restore_torch_threads(tmp_path, uses_threads):
    settings = make_quick_settings("vdn", "spread", budget_steps=10**6)
    progress_threads = set()
    runs = seed_runs.start_seed_runs(settings, 3, tmp_path)
    with seed_runs.close_runs_on_exit(runs), limit_torch_threads(2):
        scheduling.train_runs(
            runs,
            lambda run: bool(progress_threads) and run.steps >= 64,
            lambda: progress_threads.add(threading.get_ident()),
        )
        assert torch.get_num_threads() == 2
    assert progress_threads == {threading.get_ident()}
    assert [(run.error, run.steps >= 64) for run in runs] == [(None, True)] * 3


@pytest.mark.usefixtures("uses_threads")
def test_trial_reports_its_seeds_at_each_stage_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "REPORT_INTERVAL_S", inf)
    monkeypatch.setattr(WATCHDOG, "enable_process_timeout", lambda _: None)
    (tmp_path / "marker").touch()
    settings = make_quick_settings("vdn", "spread", budget_steps=256, num_evaluations=2)
    plan = Comparison(tmp_path, "marker", {"a": settings}, [9, 10], {"a": 2})
    results = []
    for _ in range(2):
        trainable = trial.MultiSeedTrainable.bind_plan(plan)({"run": ["a", 9, 10]})
        results.append(trainable.step())
        trainable.stop()
    assert [(r["stage"], r["progress"], r["done"]) for r in results] == [(1, 0.5, 0), (2, 1, 1)]
    stored = [json.loads((tmp_path / f"a/seed-{s}/evaluation.json").read_text()) for s in (9, 10)]
    assert results[1]["scores"] == [record["score"]["team_return_mean"] for record in stored]


@pytest.mark.parametrize("is_uri", [False, True])
def test_parent_directory_can_be_extended_evaluated_and_reported(run, tmp_path, is_uri):
    parent = f"file://{tmp_path}/a" if is_uri else "a"
    assert run(f"{format_train_command(budget_steps=64)} --seeds 2 --out {parent}")[0] == 0
    assert run(f"resume {parent} --steps 128")[0] == 0
    assert [read_results(path)[-1][STEPS] for path in tmp_path.glob("a/*")] == [128, 128]
    result = json.loads(run(f"evaluate {parent} --episodes 3 --json")[1])
    single = json.loads(run(f"evaluate {parent}/seed-1 --episodes 3 --json")[1])
    returns = [score["team_return_mean"] for score in result["seeds"].values()]
    assert (returns[1], result["random"]) == (single["team_return_mean"], single["random"])
    assert result["team_return_mean"] == pytest.approx(np.mean(returns))
    assert np.ptp(result["team_return_ci95"]) == pytest.approx(12.706 * np.ptp(returns), 1e-3)
    assert "needs a single run" in run(f"evaluate {parent} --video a.gif")[2]
    assert run(f"report {parent} --no-evaluate --out a.html")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--seeds 0", "from 1 to 256"),
        ("--seeds 1000000000", "from 1 to 256"),
        ("--seeds 2 gama=1", "Did you mean 'gamma'"),
        ("--seeds 2 env.n=1", "Did you mean 'N'"),
        (f"--seeds 2 --seed {2**63 - 1}", "seed"),
        ("--seeds 200 replay_capacity=100000", "at a time, or lower replay_capacity"),
        ("--seeds 2 env=tasks:Faulty", "2 of 2 runs failed"),
    ],
)
def test_invalid_seed_runs_leave_no_files(run, tmp_path, monkeypatch, arguments, message):
    monkeypatch.setattr(seed_runs, "get_available_memory", lambda: 2 * 10**9)
    code, _, error = run(f"{format_train_command()} {arguments} --out a/b")
    assert (code, message in error, list(tmp_path.iterdir())) == (2, True, []), error
