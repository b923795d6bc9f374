"""Measure the cost of sampling and learning, and the sampling rate with one and two runners."""

import time
from math import ceil

from results import record_row
from timing import (
    NUM_RUNS,
    build_warm_algorithm,
    format_median_and_range,
    format_number,
    measure_cost,
)

from rllib_graphmarl import QMIXConfig

ENV = "highway-fast"
SECONDS = 8
TASKS = {
    "`qmix spread`": ("qmix", "spread"),
    "`gcrl-eda surviving`": ("gcrl-eda", "surviving"),
    "`qmix` on mpe2's Spread": ("qmix", "mpe2.simple_spread_v4:parallel_env"),
    "`gcrl-mha signals`": ("gcrl-mha", "signals"),
    "`gcrl-mha highway-fast`": ("gcrl-mha", ENV),
}


def measure_sampling_rates(num_runners: int) -> list[float]:
    """Return environment steps per wall-clock second, without updates."""
    config = QMIXConfig().environment(ENV).env_runners(num_env_runners=num_runners)
    config.training(num_steps_sampled_before_learning_starts=10**9, rollout_fragment_length=4)
    algo = config.build_algo()
    for _ in range(4):
        algo.training_step()
    rates = []
    for _ in range(NUM_RUNS):
        steps, start_time = algo.training_progress.steps, time.perf_counter()
        while time.perf_counter() < start_time + SECONDS:
            algo.training_step()
        rates.append((algo.training_progress.steps - steps) / (time.perf_counter() - start_time))
    algo.stop()
    return rates


if __name__ == "__main__":
    for label, (algorithm, env) in TASKS.items():
        algo = build_warm_algorithm({"algorithm": algorithm, "env": env})
        cost = measure_cost(algo, SECONDS / 2)
        algo.stop()
        step_ms = (
            1000 * seconds / cost.num_env_steps for seconds in (cost.sampling, cost.learning)
        )
        useful_runners = ceil(cost.sampling / cost.learning)
        record_row("runner-costs", label, *map(format_number, step_ms), str(useful_runners))
    for num_runners in (1, 2):
        rates = measure_sampling_rates(num_runners)
        record_row("runner-scaling", str(num_runners), format_median_and_range(rates))
