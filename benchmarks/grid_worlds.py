"""Compare the steps per CPU second of `foraging` and `warehouse` with their packages'."""

from collections.abc import Callable
from itertools import cycle
from statistics import median

import numpy as np
from results import record_row
from timing import NUM_RUNS, format_median_and_range, format_number, measure_call_rate

from rllib_graphmarl import make_env
from rllib_graphmarl.envs.factory import make_team_env
from rllib_graphmarl.envs.hooks import VectorEnvConfig

NUM_ENVS, NUM_ACTION_BATCHES, SECONDS = 128, 1000, 1.0
CASES = [
    ("foraging", "8x8-2p-2f-coop", "lbforaging:Foraging-{}-v3"),
    ("foraging", "15x15-4p-3f", "lbforaging:Foraging-{}-v3"),
    ("warehouse", "tiny-4ag", "rware:rware-{}-v2"),
]


def measure_rates(step: Callable[[], object], num_envs: int) -> list[float]:
    return [num_envs * measure_call_rate(step, SECONDS) for _ in range(NUM_RUNS)]


def record_case(name: str, scenario: str, reference_pattern: str) -> None:
    """Step both with uniformly random actions, including the resets."""
    env = make_team_env(name, {"scenario": scenario}, VectorEnvConfig(NUM_ENVS))
    zeros = env.reset(range(NUM_ENVS)).action
    shape, rng = (NUM_ACTION_BATCHES, *zeros.shape), np.random.default_rng(0)
    actions = rng.integers(env.spec.action_sizes, size=shape).astype(zeros.dtype)
    batches, reference_actions = cycle(actions), cycle(actions[:, 0].tolist())
    reference = make_env(reference_pattern.format(scenario)).unwrapped
    reference.reset(seed=0)

    def step_reference() -> None:
        if reference.step(next(reference_actions))[2]:
            reference.reset()

    rates = measure_rates(lambda: env.step(next(batches)), NUM_ENVS)
    reference_rates = measure_rates(step_reference, 1)
    record_row(
        "components",
        f"Stepping `{name}` {scenario}, {NUM_ENVS} environments",
        format_median_and_range(rates),
        f"{reference_pattern.partition(':')[0]}: {format_median_and_range(reference_rates)}",
        format_number(median(rates) / median(reference_rates)),
    )


if __name__ == "__main__":
    for case in CASES:
        record_case(*case)
