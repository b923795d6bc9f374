"""Timing and formatting functions that the benchmarks share."""

import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

from rllib_graphmarl.algorithms.algorithm import TeamAlgorithm
from rllib_graphmarl.experiment.configs import build_config
from rllib_graphmarl.utils.threads import limit_torch_threads

NUM_RUNS = 3


class Cost(NamedTuple):
    """The cost of some training steps. `sampling` and `learning` are in the meter's unit."""

    num_env_steps: int
    num_updates: int
    sampling: float
    learning: float

    @property
    def step_rate(self) -> float:
        return self.num_env_steps / (self.sampling + self.learning)


def build_warm_algorithm(settings: Mapping[str, Any]) -> TeamAlgorithm:
    """Build a single-threaded algorithm and run it past its first update, to load its kernels."""
    algo = build_config({**settings, "repeatable": True, "device": "cpu"}).build_algo()
    with limit_torch_threads(1):
        while not all(map(algo.training_metrics.get_update_count, algo.buffers)):
            algo.training_step()
    return algo


def measure_cost(
    algo: TeamAlgorithm, seconds: float, meter: Callable[[], float] = time.process_time
) -> Cost:
    """Run training steps on one thread for `seconds` and at least one update, reading `meter`."""
    collect_samples, sampling = algo.sampler.collect_samples, 0.0

    def collect_metered_samples(*arguments: object) -> object:
        nonlocal sampling
        start = meter()
        samples = collect_samples(*arguments)
        sampling += meter() - start
        return samples

    def count_updates() -> int:
        return sum(map(algo.training_metrics.get_update_count, algo.buffers))

    algo.sampler.collect_samples = collect_metered_samples
    initial_steps, initial_updates, start = algo.training_progress.steps, count_updates(), meter()
    deadline = time.process_time() + seconds
    with limit_torch_threads(1):
        while count_updates() == initial_updates or time.process_time() < deadline:
            algo.training_step()
    algo.sampler.collect_samples = collect_samples
    learning = meter() - start - sampling
    num_env_steps = algo.training_progress.steps - initial_steps
    return Cost(num_env_steps, count_updates() - initial_updates, sampling, learning)


def measure_call_rate(function: Callable[[], Any], seconds: float) -> float:
    """Return the calls of `function` per CPU second, after one warm-up call."""
    function()
    call_count, start_time = 0, time.process_time()
    while (elapsed := time.process_time() - start_time) < seconds:
        function()
        call_count += 1
    return call_count / elapsed


def format_number(value: float) -> str:
    """Format `value` with three significant digits."""
    return f"{float(f'{value:.3g}'):,.10g}"


def format_median_and_range(values: Sequence[float]) -> str:
    return "{} ({} to {})".format(*map(format_number, (median(values), min(values), max(values))))
