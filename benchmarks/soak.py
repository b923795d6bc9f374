"""Train under random faults, and compare the result with undisturbed runs.

    python benchmarks/soak.py DIRECTORY [--minutes 30] [--seed 0]

It starts its own Ray instance, and signals only its own descendants. The environment sleeps so
that the budget outlasts the faults. The exit status is 1 if a check fails.
"""

import argparse
import os
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from math import sqrt
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

import psutil
import ray
from scipy import stats

from rllib_graphmarl.algorithms.presets import get_preset
from rllib_graphmarl.experiment.evaluation import PolicyEvaluator
from rllib_graphmarl.experiment.result_logger import STEPS, read_results
from rllib_graphmarl.experiment.run_directory import CONFIG
from rllib_graphmarl.experiment.scores import SEED, get_policy_steps
from rllib_graphmarl.experiment.seed_runs import train_seeds
from rllib_graphmarl.experiment.settings import write_settings
from rllib_graphmarl.utils.filesystem import write_file
from rllib_graphmarl.utils.ray_startup import start_ray

BUDGET_STEPS, NUM_ENVS, NUM_RUNNERS, NUM_LEARNERS = 256_000, 32, 2, 2
PACED_FRACTION = 0.9
"""The fraction of the budget that should be spent when the faults end."""
MAX_DELAY_S, TIMEOUT_S = 0.5, 900
NUM_REFERENCE_SEEDS, NUM_EPISODES = 5, 500
MAX_MEMORY_GROWTH = 0.1
SETTINGS = get_preset("qmix", "spread") | {
    "algorithm": "qmix",
    "budget_steps": BUDGET_STEPS,
    "num_envs_per_env_runner": NUM_ENVS,
    "min_sample_timesteps_per_iteration": 1600,
}
CLUSTER_SETTINGS = {
    "env": f"{Path(__file__).with_name('soak_env.py')}:SleepingSpread",
    "num_env_runners": NUM_RUNNERS,
    "num_learners": NUM_LEARNERS,
    "num_cpus_per_env_runner": 0,
    "num_cpus_per_learner": 0,
    "repeatable": False,
    "checkpoint_interval_s": 10,
    "env_timeout_s": 45,
}
PROCESS_TITLES = {"runner": "ray::TeamEnvRunner", "learner": "ray::_WrappedExecutable"}
SIGNALS = {"kill": signal.SIGKILL, "terminate": signal.SIGTERM, "freeze": signal.SIGSTOP}
FAULTS = [
    *((action, role) for action in SIGNALS for role in ("runner", "learner", "driver")),
    ("hang", "runner"),
    ("native-hang", "runner"),
]


class SoakTest:
    """Supervises a run in `directory / "run"`, and injects faults for `duration_s`."""

    def __init__(self, directory: Path, duration_s: float, seed: int) -> None:
        self.directory, self.run_directory = directory, directory / "run"
        self.fault_counts: Counter[str] = Counter()
        self.memory_samples: list[float] = []
        self._rng, self._end_time = random.Random(seed), time.monotonic() + duration_s
        settings = {"seed": seed, "env_config": {"control_directory": str(directory)}}
        write_settings(directory, CONFIG, SETTINGS | CLUSTER_SETTINGS | settings)
        self._update_delay()
        self._start_driver("train", f"--config={directory / CONFIG}", f"--out={self.run_directory}")

    def train_to_budget(self) -> None:
        """Inject every kind of fault in random order, repeatedly. Then wait for the run to end."""
        faults: list[tuple[str, str]] = []
        try:
            self._wait_for_recovery()
            while time.monotonic() < self._end_time and self._driver.poll() is None:
                self.memory_samples.append(measure_memory_mb())
                faults = faults or self._rng.sample(FAULTS, len(FAULTS))
                self._inject_fault(*faults.pop())
                self._wait_for_recovery()
                self._supervise_run(self._rng.uniform(0, 10))
            while self._driver.poll() != 0:
                self._wait_for_recovery()
        finally:
            with suppress(psutil.NoSuchProcess):
                self._driver.kill()

    def _inject_fault(self, action: str, role: str) -> None:
        self._wait_until(lambda: list_processes(role) if role != "driver" else True)
        process = self._driver if role == "driver" else self._rng.choice(list_processes(role))
        self.fault_counts[f"{action} {role}"] += 1
        steps, memory_mb = self._get_latest_result()[STEPS], self.memory_samples[-1]
        print(f"{time.strftime('%X')}, step {steps:,}, {memory_mb:.0f} MB: {action} {role}")
        if action not in SIGNALS:
            (marker := self.directory / f"{action}-{process.pid}").touch()
            self._wait_until(lambda: not (marker.exists() and process.is_running()))
            return
        process.send_signal(SIGNALS[action])
        if action == "freeze":
            try:
                self._supervise_run(self._rng.uniform(5, 30))
            finally:
                with suppress(psutil.NoSuchProcess):
                    process.resume()
        elif role == "driver":
            process.wait(TIMEOUT_S)
            self._start_driver("resume", str(self.run_directory))

    def _wait_for_recovery(self) -> None:
        """Wait for a result from all runners, and a checkpoint beyond the steps so far."""
        steps = self._get_latest_result()[STEPS] + SETTINGS["min_sample_timesteps_per_iteration"]
        self._wait_until(
            lambda: (
                (get_policy_steps(self.run_directory) or 0) > steps
                and self._get_latest_result()["fault_tolerance"]["num_healthy_workers"]
                == NUM_RUNNERS
            )
        )

    def _wait_until(self, condition: Callable[[], object]) -> None:
        """Return early if the run has ended. Raise if it has failed or stalled."""
        deadline = time.monotonic() + TIMEOUT_S
        while (status := self._driver.poll()) != 0 and not condition():
            if status or time.monotonic() > deadline:
                problem = f"exited with status {status}" if status else "stalled"
                raise RuntimeError(f"The driver {problem}. See {self.directory / 'log'}.")
            self._update_delay()
            time.sleep(1)

    def _supervise_run(self, duration_s: float) -> None:
        end_time = time.monotonic() + duration_s
        self._wait_until(lambda: time.monotonic() >= end_time)

    def _update_delay(self) -> None:
        remaining_steps = max(1, PACED_FRACTION * BUDGET_STEPS - self._get_latest_result()[STEPS])
        remaining_s = max(0, self._end_time - time.monotonic())
        delay_s = min(MAX_DELAY_S, remaining_s * NUM_RUNNERS * NUM_ENVS / remaining_steps)
        write_file(self.directory, "delay", str(delay_s).encode())

    def _get_latest_result(self) -> dict[str, Any]:
        return (read_results(self.run_directory) or [{STEPS: 0}])[-1]

    def _start_driver(self, *arguments: str) -> None:
        command = [sys.executable, "-m", "rllib_graphmarl", *arguments]
        environment = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
        with (self.directory / "log").open("a") as log:
            self._driver = psutil.Popen(command, env=environment, stdout=log, stderr=log)


def list_processes(role: str) -> list[psutil.Process]:
    processes = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith(PROCESS_TITLES[role]):
                processes.append(process)
    return processes


def measure_memory_mb() -> float:
    """Return the summed unique set size of the driver and all of Ray's processes."""
    total_bytes = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total_bytes += process.memory_full_info().uss
    return total_bytes / 1e6


def evaluate_run(directory: Path) -> float:
    evaluator = PolicyEvaluator(directory, {}, SEED)
    return evaluator.evaluate_policy(NUM_EPISODES)["team_return_mean"]


def count_updates(directory: Path) -> int:
    return read_results(directory)[-1]["learners"]["default_policy"]["num_updates_lifetime"]


def check_run(test: SoakTest, references: list[Path]) -> dict[str, bool]:
    """Return whether each check passed, by its description."""
    steps = [result[STEPS] for result in read_results(test.run_directory)]
    updates, expected_updates = count_updates(test.run_directory), count_updates(references[0])
    count = max(1, len(test.memory_samples) // 3)
    first_mb, last_mb = median(test.memory_samples[:count]), median(test.memory_samples[-count:])
    score, scores = evaluate_run(test.run_directory), list(map(evaluate_run, references))
    margin = stats.t.ppf(0.975, len(scores) - 1) * stdev(scores) * sqrt(1 + 1 / len(scores))
    low, high = fmean(scores) - margin, fmean(scores) + margin
    return {
        f"{steps[-1]:,} steps of {BUDGET_STEPS:,}": steps[-1] == BUDGET_STEPS,
        "results have increasing steps": all(a < b for a, b in pairwise(steps)),
        f"{updates:,} updates; undisturbed {expected_updates:,}": updates == expected_updates,
        f"median memory {first_mb:.0f} MB in the first third, {last_mb:.0f} MB in the last": (
            last_mb <= (1 + MAX_MEMORY_GROWTH) * first_mb
        ),
        f"score {score:.2f}; undisturbed 95% prediction interval {low:.2f} to {high:.2f}": (
            low <= score <= high
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Train under random faults.")
    parser.add_argument("directory", type=Path, help="A new directory for the runs and the log.")
    parser.add_argument("--minutes", type=float, default=30, help="How long to inject faults.")
    parser.add_argument("--seed", type=int, default=0, help="Seed of the run and the faults.")
    arguments = parser.parse_args()
    (directory := arguments.directory.resolve()).mkdir(parents=True)
    os.environ.update(RAY_ADDRESS="local", RAY_worker_niceness="0")
    start_ray("soak")
    test = SoakTest(directory, 60 * arguments.minutes, arguments.seed)
    test.train_to_budget()
    ray.shutdown()
    settings = SETTINGS | {"env": "spread", "num_env_runners": 0, "seed": arguments.seed + 1}
    checks = check_run(test, train_seeds(settings, NUM_REFERENCE_SEEDS, directory / "references"))
    print(f"{test.fault_counts.total()} faults: {dict(test.fault_counts)}")
    for description, has_passed in checks.items():
        print(f"{'Passed' if has_passed else 'FAILED'}: {description}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
