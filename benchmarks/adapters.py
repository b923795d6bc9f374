"""Measure the time that the adapters add to an environment's own `step`, `reset` and `last`."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from pettingzoo import AECEnv
from results import record_row
from timing import format_number

from rllib_graphmarl import make_env
from rllib_graphmarl.env_runners.exploration import sample_random_actions
from rllib_graphmarl.envs.factory import make_team_env
from rllib_graphmarl.envs.hooks import VectorEnvConfig

NUM_ENVS, NUM_STEPS, NUM_RUNS = 16, 100, 9
ROOT = Path(__file__).parents[1]
CASES = {
    "mpe2's Spread": "mpe2.simple_spread_v4:parallel_env",
    "rware tiny-4ag": "rware:rware-tiny-4ag-v2",
    "lbforaging 8x8-2p-2f-coop": "lbforaging:Foraging-8x8-2p-2f-coop-v3",
    "Connect Four, turn-based": "pettingzoo.classic.connect_four_v3:env",
    "`envs/litter.py`, with masks": f"{ROOT}/envs/litter.py:Litter",
    "`benchmarks/drone_env.py`, with `Dict` spaces": f"{ROOT}/benchmarks/drone_env.py:Drones",
}


def record_episodes(name: str) -> tuple[list[np.ndarray], list[Callable[[], object]]]:
    """Return random actions, and the calls that they cause, bound to environments of their own."""
    calls = []

    def create_env() -> Any:
        env, bare_env = make_env(name), make_env(name)
        env.reset, env.step = (
            log_calls(env.reset, bare_env.reset),
            log_calls(env.step, bare_env.step),
        )
        if isinstance(env, AECEnv):
            env.observe = log_calls(env.observe, lambda agent: bare_env.last())
        return env

    def log_calls(method: Callable[..., Any], bare_method: Callable[..., Any]) -> Any:
        def call_method(*args: Any, **kwargs: Any) -> Any:
            calls.append(partial(bare_method, *args, **kwargs))
            return method(*args, **kwargs)

        return call_method

    env, rng = make_team_env(create_env, {}, VectorEnvConfig(NUM_ENVS)), np.random.default_rng(0)
    calls.clear()
    actions, step = [], env.reset(range(NUM_ENVS))
    for _ in range(NUM_STEPS):
        actions.append(sample_random_actions(step, rng).astype(step.action.dtype))
        step = env.step(actions[-1])
    return actions, calls


def measure_step_times(name: str) -> tuple[float, float]:
    """Return the bare microseconds per environment step, and the adapter's relative overhead."""
    actions, calls = record_episodes(name)
    env, bare_times, overheads = make_team_env(name, {}, VectorEnvConfig(NUM_ENVS)), [], []
    for _ in range(NUM_RUNS):
        start = time.process_time()
        for call in calls:
            call()
        middle = time.process_time()
        env.reset(range(NUM_ENVS))
        for action in actions:
            env.step(action)
        bare_times.append(1e6 * (middle - start) / (NUM_ENVS * NUM_STEPS))
        overheads.append((time.process_time() - middle) / (middle - start) - 1)
    return median(bare_times), median(overheads)


if __name__ == "__main__":
    for label, name in CASES.items():
        bare, overhead = measure_step_times(name)
        cells = format_number(bare), f"{bare * overhead:.1f}", f"{overhead:.0%}"
        record_row("adapters", label, *cells)
