"""Time each algorithm and environment in each interface: `python benchmarks/wide.py TABLE`."""

import contextlib
import io
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from results import record_row
from timing import build_warm_algorithm, format_number, measure_call_rate, measure_cost

from rllib_graphmarl import load_policy, make_env
from rllib_graphmarl.cli.main import app
from rllib_graphmarl.experiment.result_logger import STEPS, read_results
from rllib_graphmarl.experiment.settings import Settings, write_settings
from rllib_graphmarl.tuning.comparison import Comparison
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.registry import ALGORITHMS, ENVIRONMENTS

SECONDS = 2
TEAM_OPTIONS = {100: {}, 1000: {"num_agents": 1000, "size": 95, "num_sources": 80}}
"""Options of `surviving` by number of agents, at equal density."""
CROWD_OPTIONS: dict[str, list[Settings]] = {
    "spread": [{"N": n} for n in (3, 30, 1000)],
    "routing": [{"num_packets": n} for n in (20, 200, 1000)],
    "vehicular-cloud": [{"max_requests": n} for n in (10, 100, 1000)],
    "highway-fast": [{"controlled_vehicles": n, "vehicles_count": 5 * n} for n in (4, 40)],
    "crossroads": [{"num_vehicles": n} for n in (6, 60)],
}


def make_settings(algorithm: str, env: str, **options: Any) -> Settings:
    settings = {"algorithm": algorithm, "env": env, "env_config": options}
    settings |= {"repeatable": True, "device": "cpu"}
    is_off_policy = ALGORITHMS.get(algorithm).off_policy
    return settings | ({"num_steps_sampled_before_learning_starts": 0} if is_off_policy else {})


def measure_python_api(settings: Settings) -> dict[str, float]:
    """Return steps per second, peak megabytes, and milliseconds per checkpoint and policy step."""
    initial_rss = psutil.Process().memory_info().rss
    algo = build_warm_algorithm(settings)
    rate = measure_cost(algo, SECONDS).step_rate
    megabytes = (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_rss) / 1e6
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        algo.save_checkpoint(directory)
        checkpoint_seconds = time.perf_counter() - start_time
        policy = load_policy(Path(directory, "policy"))
    algo.stop()
    with contextlib.closing(make_env(settings["env"], **algo.multi_agent_spec.env_config)) as env:
        policy_seconds = 1 / measure_call_rate(
            partial(policy.act, *env.reset(seed=0)), SECONDS / 10
        )
    return {
        "rate": rate,
        "MB": megabytes,
        "checkpoint_ms": 1000 * checkpoint_seconds,
        "policy_ms": 1000 * policy_seconds,
    }


def measure_command_line(settings: Settings) -> dict[str, float]:
    """Also measure the rate of `graphmarl train`, from its arguments to its last checkpoint."""
    metrics = measure_python_api(settings)
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()):
        write_settings(directory := Path(name), "c.yaml", settings | {"budget_seconds": SECONDS})
        start_time = time.process_time()
        arguments = [
            "train",
            "--config",
            str(directory / "c.yaml"),
            "--out",
            str(directory / "run"),
        ]
        app(arguments, standalone_mode=False)
        seconds = time.process_time() - start_time
        return metrics | {"cli_rate": list(read_results(directory / "run"))[-1][STEPS] / seconds}


def measure_tune_rates(cases: dict[str, Settings]) -> dict[str, float]:
    """Return training steps per second by case, from sequential trials after a warm-up trial."""
    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 1}'
    cases = {"warm-up": make_settings("gcrl-mha", "spread"), **cases}
    variants = {name: settings | {"budget_seconds": SECONDS} for name, settings in cases.items()}
    with tempfile.TemporaryDirectory() as name:
        write_settings(output_directory := Path(name), "marker.yaml", {})
        Comparison(
            output_directory, "marker.yaml", variants, [0], dict.fromkeys(variants, 1)
        ).train("tune", lambda _: None)
        last_results = {
            name: list(read_results(output_directory / name / "seed-0"))[-1] for name in variants
        }
    return {name: result[STEPS] / result["time_total_s"] for name, result in last_results.items()}


def run_in_subprocess(measure: Any, settings: Any) -> Any:
    """Call `measure` in a subprocess, which isolates its peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(measure, settings).result()


def benchmark_interfaces(table_name: str, cases: dict[str, Settings]) -> None:
    metrics = {
        name: run_in_subprocess(measure_command_line, settings) for name, settings in cases.items()
    }
    tune_rates = run_in_subprocess(measure_tune_rates, cases)
    for name, case_metrics in metrics.items():
        rates = (case_metrics["rate"], case_metrics["cli_rate"], tune_rates[name])
        times = (case_metrics["checkpoint_ms"], case_metrics["policy_ms"])
        record_row(table_name, f"`{name}`", *map(format_number, rates + times))


def benchmark_algorithms(names: list[str]) -> None:
    def get_env_name(name: str) -> str:
        return "spread" if ALGORITHMS.get(name).has_network else "formation"

    benchmark_interfaces(
        "algorithms",
        {name: make_settings(name, get_env_name(name)) for name in names or ALGORITHMS.paths},
    )


def benchmark_environments(names: list[str]) -> None:
    benchmark_interfaces(
        "environments",
        {name: make_settings("gcrl-mha", name) for name in names or ENVIRONMENTS.paths},
    )


def measure_scaling(settings: Settings) -> list[str]:
    try:
        metrics = run_in_subprocess(measure_python_api, settings)
    except UserError:
        return ["Refused", "", ""]
    return [format_number(metrics[name]) for name in ("rate", "MB", "policy_ms")]


def benchmark_teams(names: list[str]) -> None:
    for name in names or [n for n in ALGORITHMS.paths if ALGORITHMS.get(n).has_network]:
        sizes = (
            measure_scaling(make_settings(name, "surviving", **options))
            for options in TEAM_OPTIONS.values()
        )
        record_row("teams", f"`{name}`", *(cell for cells in sizes for cell in cells))


def benchmark_crowds(names: list[str]) -> None:
    """Time `gcrl-mha` on the other environments with increasing numbers of agents."""
    for name in names or CROWD_OPTIONS:
        for options in CROWD_OPTIONS[name]:
            settings = make_settings("gcrl-mha", name, **options) | {"rollout_fragment_length": 2}
            label = " ".join(f"{key}={value}" for key, value in options.items())
            record_row("crowds", f"`{name}`", f"`{label}`", *measure_scaling(settings))


def benchmark_episodes(names: list[str]) -> None:
    """Measure steps per second on `spread` by episode length."""
    lengths = (5, 25, 250, 2500)
    for name in names or ["qmix", "pqn-vdn", "mappo", "maddpg"]:
        for gru in (False, True):
            cases = (
                make_settings(name, "spread", max_cycles=n) | {"use_gru": gru} for n in lengths
            )
            rates = (run_in_subprocess(measure_python_api, settings)["rate"] for settings in cases)
            record_row("episodes", f"`{name}`" + " with a GRU" * gru, *map(format_number, rates))


if __name__ == "__main__":
    tables = {
        "algorithms": benchmark_algorithms,
        "environments": benchmark_environments,
        "teams": benchmark_teams,
        "crowds": benchmark_crowds,
        "episodes": benchmark_episodes,
    }
    if len(sys.argv) < 2 or sys.argv[1] not in tables:
        sys.exit(f"Usage: wide.py {'|'.join(tables)} [NAME ...]")
    tables[sys.argv[1]](sys.argv[2:])
