"""Measure the speedup from the learner thread: `python benchmarks/cores.py`.

Run it on an idle machine.
"""

import time
from pathlib import Path
from typing import Any

from results import record_row
from timing import NUM_RUNS, format_median_and_range

from rllib_graphmarl.experiment.configs import build_config
from rllib_graphmarl.experiment.settings import Settings, read_settings

SECONDS = 2
PRESETS = {
    "`gcrl-eda surviving`": ("gcrl-eda", "surviving"),
    "`gcrl-mha routing`": ("gcrl-mha", "routing"),
    "`gcrl-mha signals`": ("gcrl-mha", "signals"),
    "`qmix spread`": ("qmix", "spread"),
    "`qmix` on mpe2's Spread": ("qmix", "mpe2.simple_spread_v4:parallel_env"),
}


def measure_rate(algo: Any) -> float:
    """Return the environment steps per wall-clock second of one iteration."""
    steps, start_time = algo.training_progress.steps, time.perf_counter()
    algo.after_training_step = lambda: time.perf_counter() > start_time + SECONDS
    algo.train()
    return (algo.training_progress.steps - steps) / (time.perf_counter() - start_time)


def measure_rates(settings: Settings, *, repeatable: bool) -> list[float]:
    overrides = {"budget_steps": 10**9, "min_time_s_per_iteration": SECONDS}
    algo = build_config(settings | overrides | {"repeatable": repeatable}).build_algo()
    while not all(map(algo.training_metrics.get_update_count, algo.buffers)):
        measure_rate(algo)
    rates = [measure_rate(algo) for _ in range(NUM_RUNS)]
    algo.stop()
    return rates


if __name__ == "__main__":
    cases = {
        "`dgn-surviving`": read_settings(Path(__file__).parent / "workloads/dgn-surviving.yaml")
    }
    cases |= {
        name: {"algorithm": algorithm, "env": env} for name, (algorithm, env) in PRESETS.items()
    }
    for name, settings in cases.items():
        rates = (measure_rates(settings, repeatable=value) for value in (True, False))
        record_row("second-core", name, *map(format_median_and_range, rates))
