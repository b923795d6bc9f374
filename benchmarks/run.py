"""Time the workloads and the peers that are on PyPI, on one core. `make bench` runs this."""

import subprocess
import sys
from argparse import ArgumentParser
from collections.abc import Callable
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from mpe2 import simple_spread_v4
from results import record_row
from timing import (
    NUM_RUNS,
    build_warm_algorithm,
    format_median_and_range,
    format_number,
    measure_call_rate,
    measure_cost,
)
from torch.utils.flop_counter import FlopCounterMode

from rllib_graphmarl.data.graph import GraphOptions
from rllib_graphmarl.envs.factory import make_team_env
from rllib_graphmarl.envs.hooks import VectorEnvConfig
from rllib_graphmarl.experiment.settings import Settings, read_settings
from rllib_graphmarl.kernels.dispatch import enable_cpu_kernels
from rllib_graphmarl.models import layers
from rllib_graphmarl.utils.threads import limit_torch_threads

BENCHMARK_DIRECTORY = Path(__file__).parent
SECONDS = 6
MPE2 = "mpe2.simple_spread_v4:parallel_env"
RateFunction = Callable[[], float]


class Peer(NamedTuple):
    name: str
    measure_rate: RateFunction


def load_workloads() -> dict[str, Settings]:
    """Return the settings by name, with an mpe2 variant where the peer steps mpe2."""
    workloads = {}
    for file in sorted((BENCHMARK_DIRECTORY / "workloads").glob("*.yaml")):
        workloads[file.stem] = settings = read_settings(file)
        if file.stem.startswith(("epymarl", "benchmarl")):
            workloads[f"{file.stem}, on mpe2"] = settings | {"env": MPE2}
    return workloads


def run_peer(python: Path, script: str, *arguments: str) -> float:
    command = [python, BENCHMARK_DIRECTORY / "peers" / script, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{script} failed:\n{result.stderr}")
    return float(result.stdout.split()[-1])


@cache
def measure_peak_flops() -> float:
    a, b = torch.randn(2, 1024, 1024)
    with limit_torch_threads(1), torch.no_grad():
        products = (partial(torch.mm, a, b), partial(layers.Dense(1024, 1024), a))
        return 2 * 1024**3 * max(measure_call_rate(product, 1) for product in products)


def count_update_flops(algo: Any) -> float:
    """Return the FLOPs of one update's matrix products."""
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    counter = FlopCounterMode(display=False, custom_mapping=in_place)
    with enable_cpu_kernels(False), counter:
        cost = measure_cost(algo, 0, counter.get_total_flops)
    return cost.learning / cost.num_updates


def format_ratio(rates: list[float], peer_rates: list[float]) -> str:
    return format_number(median(rates) / median(peer_rates))


def time_workload(name: str, settings: Settings, peer: Peer | None) -> None:
    """Alternate our runs with the peer's, so that both are exposed to the same machine load."""
    algo, costs, peer_rates = build_warm_algorithm(settings | {"budget_steps": 10**9}), [], []
    for _ in range(NUM_RUNS):
        costs.append(measure_cost(algo, SECONDS))
        peer_rates += [peer.measure_rate()] if peer else []
    update_seconds = median(cost.learning / cost.num_updates for cost in costs)
    utilization = count_update_flops(algo) / measure_peak_flops() / update_seconds
    algo.stop()
    rates = [cost.step_rate for cost in costs]
    label = "`{}`{}{}".format(*name.partition(","))
    update_cells = format_number(1000 * update_seconds), f"{utilization:.0%}"
    record_row("workloads", label, format_median_and_range(rates), *update_cells)
    if peer:
        peer_cells = format_median_and_range(peer_rates), format_ratio(rates, peer_rates)
        record_row("peers", label, peer.name, *peer_cells)


def measure_sampling_rate(settings: Settings) -> float:
    algo = build_warm_algorithm(settings | {"budget_steps": 10**9})
    cost = measure_cost(algo, SECONDS / 3)
    algo.stop()
    return cost.num_env_steps / cost.sampling


def measure_stepping_rate(name: str, vector_config: VectorEnvConfig) -> float:
    env = make_team_env(name, {}, vector_config)
    env.reset(range(vector_config.num_envs))
    actions = cycle(np.random.default_rng(0).integers(5, size=(101, *env.active.shape)))
    rate = measure_call_rate(lambda: env.step(next(actions)), SECONDS / 3)
    # Each episode has one additional call, which resets.
    return vector_config.num_envs * rate * env.time_limit() / (env.time_limit() + 1)


def measure_mpe2_rate() -> float:
    env, rng = simple_spread_v4.parallel_env(), np.random.default_rng(0)

    def run_episode() -> None:
        env.reset()
        for actions in rng.integers(5, size=(25, 3)).tolist():
            env.step(dict(zip(env.agents, actions, strict=True)))

    return 25 * measure_call_rate(run_episode, SECONDS / 3)


def time_component(name: str, measure_rate: RateFunction, peer: Peer | None = None) -> None:
    rates, peer_rates = [], []
    for _ in range(NUM_RUNS):
        rates.append(measure_rate())
        peer_rates += [peer.measure_rate()] if peer else []
    reference = f"{peer.name}: {format_median_and_range(peer_rates)}" if peer else ""
    ratio = format_ratio(rates, peer_rates) if peer else ""
    record_row("components", name, format_median_and_range(rates), reference, ratio)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="Directory of the peers' virtual environments.")
    parser.add_argument("only", nargs="*", help="Run only the rows with these name prefixes.")
    arguments = parser.parse_args()
    process = psutil.Process()
    process.cpu_affinity(process.cpu_affinity()[:1])

    rllib = partial(run_peer, Path(sys.executable), "rllib_ppo.py")
    benchmarl = partial(run_peer, arguments.peers / "benchmarl/bin/python", "benchmarl_qmix.py")
    jaxmarl = partial(run_peer, arguments.peers / "jaxmarl/bin/python", "jaxmarl_spread.py")
    peers = {"benchmarl-qmix": Peer("BenchMARL", benchmarl), "rllib-ppo": Peer("RLlib", rllib)}
    workloads = load_workloads()
    components = {
        "Stepping Spread, 128 environments": (
            partial(measure_stepping_rate, "spread", VectorEnvConfig(128)),
            Peer("JaxMARL", jaxmarl),
        ),
        "Stepping Surviving with neighbor lists, 16 environments": (
            partial(measure_stepping_rate, "surviving", VectorEnvConfig(16, graph=GraphOptions())),
        ),
        "Sampling for `rllib-ppo`": (
            partial(measure_sampling_rate, workloads["rllib-ppo"]),
            Peer("RLlib", partial(rllib, "sampling")),
        ),
        "Sampling mpe2 with `idqn`": (
            partial(measure_sampling_rate, {"algorithm": "idqn", "env": MPE2}),
            Peer("mpe2 alone", measure_mpe2_rate),
        ),
    }
    prefixes = tuple(arguments.only or [""])
    print(f"Steps per CPU second: the median and range of {NUM_RUNS} runs.")
    print(f"The core's peak rate is {measure_peak_flops() / 1e9:.0f} GFLOP/s.\n")
    for name, settings in workloads.items():
        if name.startswith(prefixes):
            time_workload(name, settings, peers.get(name))
    for name, functions in components.items():
        if name.startswith(prefixes):
            time_component(name, *functions)


if __name__ == "__main__":
    main()
