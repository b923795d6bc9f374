"""Searches on real Ray processes."""

import json
import os
import signal

import psutil
import pytest
import yaml
from helpers import kill_tree, make_config, make_quick_settings, start_cli_process, wait_until
from ray import tune
from ray.tune.logger import CSVLoggerCallback
from ray.tune.schedulers import PopulationBasedTraining

from rllib_graphmarl import register
from rllib_graphmarl.experiment.result_logger import STEPS, read_results

pytestmark = pytest.mark.slow


def write_search_file(directory, search, env="tasks:Echo", **options):
    defaults = {"budget_steps": 1200, "epsilon": 0.5, "evaluation_epsilon": 0, "lr_final_scale": 1}
    settings = make_quick_settings("vdn", env, **defaults | options)
    search = {"seeds": 1, "confirm_seeds": 2, "stages": 5} | search
    (directory / "s.yaml").write_text(yaml.safe_dump(settings | {"search": search}))


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


def read_learning_rates(run_directory):
    return [r["learners"]["default_policy"]["learning_rate"] for r in read_results(run_directory)]


@pytest.mark.extended
def test_search_exits_when_its_own_node_dies(tmp_path):
    write_search_file(
        tmp_path, {"space": {"lr": [0, 0.01]}}, budget_steps=10**9, checkpoint_interval_s=0.1
    )
    with start_cli_process("tune", "s.yaml", "--out=out", cwd=tmp_path) as process:
        wait_until(lambda: list(tmp_path.glob("out/points/*/seed-0/policy")))
        driver = psutil.Process(process.pid)
        children = driver.children(recursive=True)
        try:
            next(child for child in children if child.name() == "raylet").kill()
            assert process.wait(120) != 0
        finally:
            for root in (*children, driver):  # The children outlive a driver that has exited.
                kill_tree(root)


@pytest.mark.extended
def test_search_survives_a_killed_trial_and_an_interruption(run, tmp_path):
    search = {"space": {"lr": [0, 0.01], "env.length": [1]}, "seeds": 2}
    write_search_file(tmp_path, search, lr=0, budget_steps=4000, checkpoint_interval_s=0.1)
    output_directory = tmp_path / "out"
    with start_cli_process("tune", "s.yaml", "--out=out", cwd=tmp_path) as process:
        first_run = wait_until(lambda: list(output_directory.glob("points/*/seed-0/policy")))[
            0
        ].parent
        killed_pid = read_results(first_run)[-1]["pid"]
        os.kill(killed_pid, 9)
        wait_until(lambda: any(result["pid"] != killed_pid for result in read_results(first_run)))
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait(240) == 130
    assert not [p for p in psutil.wait_procs(children, 60)[1] if p.status() != "zombie"]
    before = read_results(first_run)
    assert before[0]["pid"] == killed_pid
    assert (first_run / "checkpoints" / f"step_{before[-1][STEPS]:012d}").is_dir()

    with start_cli_process("tune", "s.yaml", "--out=out", cwd=tmp_path) as process:
        assert process.wait(400) == 0, (tmp_path / "log").read_text()
    assert read_results(first_run)[: len(before)] == before
    summary = read_summary(output_directory)
    assert [(p["point"]["lr"], len(p["scores"])) for p in summary["points"]] == [(0.01, 2), (0, 2)]
    assert (summary["fresh_seeds"], summary["best"]) == ([2, 3], [2, 2])
    assert max(summary["default"]) < 2
    assert len(list(output_directory.glob("points/*/*/config.yaml"))) == 4
    assert run("train --config out/best.yaml --steps 100 --out best")[0] == 0
    assert read_learning_rates(tmp_path / "best")[-1] == pytest.approx(0.01)
    write_search_file(tmp_path, search)
    assert "holds another experiment" in run("tune s.yaml --out out")[2]


@pytest.mark.usefixtures("cluster")
@pytest.mark.extended
def test_search_over_tasks_ranks_trials_by_mean_normalized_score(run, tmp_path):
    # Echo pays at most 2 per step, so the best normalized scores are 2 / 4 and 4 / 4.
    tasks = [{"env": "tasks:Echo", "env.length": n, "score_range": [0, 4]} for n in (1, 2)]
    write_search_file(tmp_path, {"space": {"lr": [0.01]}, "tasks": tasks, "stages": 1}, lr=0)
    code, _, error = run("tune s.yaml --out out")
    assert code == 0, error
    summary = read_summary(tmp_path / "out")
    assert (summary["points"][0]["score"], summary["best"]) == (0.75, [0.75, 0.75])
    assert (tmp_path / "out/default/Echo,length=2/seed-2/config.yaml").is_file()
    assert run("report out --out report.html")[0] == 0


@pytest.mark.usefixtures("cluster")
@pytest.mark.extended
def test_optuna_with_asha_stops_weak_trials_early(run, tmp_path):
    search = {"method": "optuna", "scheduler": "asha", "samples": 6, "max_concurrent": 1}
    write_search_file(tmp_path, search | {"space": {"lr": [0, 0.02]}}, evaluation_duration=40)
    code, output, error = run("tune s.yaml --out out")
    assert code == 0, error
    trials = read_summary(tmp_path / "out")["points"]
    assert (len(trials), trials[0]["point"], trials[0]["progress"]) == (6, {"lr": 0.02}, 1)
    assert trials[-1]["progress"] < 1
    assert list(tmp_path.glob(f"out/points/{trials[-1]['trial_id']}/*/checkpoints/step_*"))
    assert "On 2 fresh seeds" in output


@pytest.mark.usefixtures("cluster")
@pytest.mark.extended
def test_pbt_exploit_changes_the_learning_rate(run, tmp_path):
    search = {"scheduler": "pbt", "space": {"lr": {"low": 1e-7, "high": 1e-5}}, "samples": 2}
    search["stages"] = 2
    write_search_file(tmp_path, search, budget_steps=10_000, evaluation_duration=40)
    assert run("tune s.yaml --out out")[0] == 0
    runs = list(tmp_path.glob("out/points/*/seed-0"))
    changed = [
        directory
        for directory in runs
        if abs(read_learning_rates(directory)[-1] / read_learning_rates(directory)[0] - 1) > 1e-6
    ]
    assert (len(runs), bool(changed)) == (2, True)
    final = yaml.safe_load((changed[0] / "config.yaml").read_text())["lr"]
    assert read_learning_rates(changed[0])[-1] == pytest.approx(final)


@pytest.mark.usefixtures("cluster")
@pytest.mark.extended
def test_user_exception_stops_the_search_with_its_traceback(run, tmp_path):
    write_search_file(
        tmp_path, {"space": {"lr": [0.1]}}, "tasks:Faulty", env_config={"field": "code"}
    )
    code, _, error = run("tune s.yaml --out out")
    assert (code, "the user's own bug" in error, "tasks.py" in error) == (2, True, True)


@pytest.mark.usefixtures("cluster")
@pytest.mark.extended
def test_plain_tuner_runs_pbt_with_tune_loggers(tmp_path):
    register()
    config = make_config("vdn", "tasks:Echo", quick=True, budget_steps=4000, lr_final_scale=1)
    config.training(lr=tune.grid_search([1e-7, 0.02]))
    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=20,
        hyperparam_mutations={"lr": [0.005]},
        synch=True,
    )
    results = tune.Tuner(
        "VDN",
        param_space=config,
        tune_config=tune.TuneConfig(
            metric="env_runners/team_return_mean", mode="max", scheduler=scheduler
        ),
        run_config=tune.RunConfig(
            storage_path=str(tmp_path),
            callbacks=[CSVLoggerCallback()],
            verbose=0,
            stop={"training_iteration": 30},
        ),
    ).fit()
    learning_rates = results[0].metrics_dataframe["learners/default_policy/learning_rate"]
    assert learning_rates.iloc[-1] == pytest.approx(0.005)  # The trial started with 1e-7.
