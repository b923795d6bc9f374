"""Time training on a GPU: `python benchmarks/devices.py TABLE [NAME ...]`."""

import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from results import describe_hardware, record_row
from timing import NUM_RUNS, format_median_and_range, format_number
from wide import TEAM_OPTIONS, make_settings

from rllib_graphmarl.algorithms.algorithm import TeamAlgorithm
from rllib_graphmarl.experiment.configs import build_config
from rllib_graphmarl.experiment.settings import Settings, read_settings
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.registry import ALGORITHMS

WORKLOADS = Path(__file__).parent / "workloads"
QMIX = read_settings(WORKLOADS / "jaxmarl-qmix.yaml")
PQN = read_settings(WORKLOADS / "gpu/jaxmarl-pqn.yaml")
IPPO = read_settings(WORKLOADS / "gpu/jaxmarl-ippo.yaml")
IPPO_1024 = {"num_envs_per_env_runner": 1024, "train_batch_size": 2**17, "minibatch_size": 2**15}
SURVIVING = make_settings("gcrl-eda", "surviving") | {"comm_layers": 2}
WARM_UP_STEPS = 8
"""Training steps, which include the capture of each usual graph."""


class Case(NamedTuple):
    settings: Settings
    num_seeds: int = 1
    seconds: float = 1.0


class Timing(NamedTuple):
    start_seconds: float
    rates: list[float]


GPU_WORKLOADS = {
    "`jaxmarl-qmix`": Case(QMIX),
    "`jaxmarl-qmix`, 16 seeds": Case(QMIX, 16),
    "`jaxmarl-pqn`": Case(PQN),
    "`jaxmarl-pqn`, 16 seeds": Case(PQN, 16),
    "`jaxmarl-ippo`": Case(IPPO),
    "`jaxmarl-ippo`, 1,024 environments": Case(IPPO | IPPO_1024),
    "`gcrl-eda surviving`": Case(SURVIVING),
}


def run_training_steps(algo: TeamAlgorithm, count: int = 0, seconds: float = 0) -> int:
    """Run one iteration of at least `count` training steps and `seconds`. Return its env steps."""
    initial_steps, deadline = algo.training_progress.steps, time.perf_counter() + seconds
    remaining = iter(range(count - 1))
    algo.after_training_step = lambda: (
        next(remaining, None) is None and time.perf_counter() >= deadline
    )
    algo.train()
    return algo.training_progress.steps - initial_steps


def time_case(case: Case, barrier: Any, lock: Any) -> Timing | None:
    """Warm up beside the other processes, then time this one alone. None: it is refused."""
    start_time, algos = time.perf_counter(), []
    budgets = {"budget_steps": 10**10, "min_sample_timesteps_per_iteration": 10**10}
    with ThreadPoolExecutor(case.num_seeds) as pool:
        try:
            with suppress(UserError):
                configs = (case.settings | budgets | {"seed": n} for n in range(case.num_seeds))
                algos = [build_config(settings).build_algo() for settings in configs]
            count = WARM_UP_STEPS if case.settings["device"] == "cuda" else 1
            list(pool.map(lambda algo: run_training_steps(algo, count), algos))
            timing = Timing(time.perf_counter() - start_time, [])
        finally:
            barrier.wait()
        with lock:
            for _ in range(NUM_RUNS * bool(algos)):
                start_time = time.perf_counter()
                steps = sum(pool.map(lambda algo: run_training_steps(algo, 1, case.seconds), algos))
                timing.rates.append(steps / (time.perf_counter() - start_time))
    return timing if algos else None


def time_cases(cases: list[Case]) -> Iterator[Timing | None]:
    """Time each case in a new process. As many as there are cores start together."""
    context = multiprocessing.get_context("fork")
    for group in batched(cases, os.process_cpu_count() or 1, strict=False):
        with context.Manager() as manager, context.Pool(len(group)) as pool:
            barrier, lock = manager.Barrier(len(group)), manager.Lock()
            yield from pool.starmap(time_case, [(case, barrier, lock) for case in group], 1)


def benchmark_workloads(names: list[str]) -> Iterator[tuple[str, ...]]:
    labels = [label for label in GPU_WORKLOADS if label[1:].startswith(tuple(names or [""]))]
    cases = [
        case._replace(settings=case.settings | {"device": "cuda", "torch_compile": compiles})
        for case in map(GPU_WORKLOADS.__getitem__, labels)
        for compiles in (False, True)
    ]
    for label, timings in zip(labels, batched(time_cases(cases), 2, strict=True), strict=True):
        cells = [
            (format_median_and_range(t.rates), format_number(t.start_seconds)) for t in timings
        ]
        yield label, *cells[0], *cells[1]


def benchmark_teams(names: list[str]) -> Iterator[tuple[str, ...]]:
    names = names or [name for name in ALGORITHMS.paths if ALGORITHMS.get(name).has_network]
    teams = [("spread", {}), *(("surviving", options) for options in TEAM_OPTIONS.values())]
    cases = [
        Case(
            make_settings(name, env, **options) | {"device": device, "torch_compile": False}, 1, 0.1
        )
        for name in names
        for env, options in teams
        for device in ("cpu", "cuda")
    ]
    for name, timings in zip(names, batched(time_cases(cases), 6, strict=True), strict=True):
        yield f"`{name}`", *(format_number(median(t.rates)) if t else "Refused" for t in timings)


if __name__ == "__main__":
    tables = {"gpu-workloads": benchmark_workloads, "gpu-teams": benchmark_teams}
    if len(sys.argv) < 2 or sys.argv[1] not in tables:
        sys.exit(f"Usage: devices.py {'|'.join(tables)} [NAME ...]")
    # Reading the GPU's name initializes CUDA, which must follow the last fork.
    for row in list(tables[sys.argv[1]](sys.argv[2:])):
        record_row(
            sys.argv[1], *row, hardware=f"{torch.cuda.get_device_name()}, {describe_hardware()}"
        )
