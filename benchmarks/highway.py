"""Compare the steps per CPU second of the batched driving tasks and of those on highway-env."""

import time
from typing import Any

import numpy as np
from results import record_row
from timing import format_number

from rllib_graphmarl.data.graph import GraphOptions
from rllib_graphmarl.envs.factory import make_team_env
from rllib_graphmarl.envs.hooks import VectorEnvConfig

NUM_ENVS, SECONDS = 128, 3
CASES = {
    "`highway-batched` with 54 vehicles": ("highway", {}),
    "`highway-batched` with 54 vehicles at 5 Hz": ("highway", {"simulation_frequency": 5}),
    "`intersection-batched`": ("intersection", {}),
}


def measure_rate(name: str, options: dict[str, Any], num_envs: int) -> float:
    """Return the rate under random actions. Resets take time, and do not count as steps."""
    env = make_team_env(name, options, VectorEnvConfig(num_envs, graph=GraphOptions()))
    step, rng, step_count = env.reset(range(num_envs)), np.random.default_rng(0), 0
    start_time = time.process_time()
    while (seconds := time.process_time() - start_time) < SECONDS:
        step_count += int(np.sum(~step.done))
        step = env.step(rng.integers(env.spec.action_sizes, size=step.action.shape))
    return step_count / seconds


if __name__ == "__main__":
    for label, (name, options) in CASES.items():
        rate = measure_rate(f"{name}-batched", options, NUM_ENVS)
        reference_rate = measure_rate(name, options, 1)
        record_row(
            "components",
            f"Stepping {label}",
            format_number(rate),
            f"highway-env: {format_number(reference_rate)}",
            format_number(rate / reference_rate),
        )
