"""Independent runs that differ only in their seed, as `seed-S` directories of one parent."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from os import PathLike
from typing import Any

from rllib_graphmarl.algorithms.memory import get_available_memory
from rllib_graphmarl.experiment.configs import build_config, get_run_label
from rllib_graphmarl.experiment.run_directory import (
    CONFIG,
    make_run_path,
    require_unused_directory,
)
from rllib_graphmarl.experiment.scheduling import save_runs, train_runs
from rllib_graphmarl.experiment.settings import Settings, apply_overrides, read_settings
from rllib_graphmarl.experiment.training_run import TrainingRun
from rllib_graphmarl.utils import ray_private, resources
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.filesystem import Location, resolve_location

MAX_SEEDS = 256
"""Each run keeps two files open, and a common limit is 1,024 per process."""
RUN_BYTES, ACTOR_BYTES = 5_000_000, 300_000_000
"""Rough estimates of the memory of a run without its replay buffers, and of a Ray actor."""


def train_seeds(
    settings: Settings, num_seeds: int, output_directory: str | PathLike[str] | None = None
) -> list[Location]:
    """Train runs as `graphmarl train --seeds` does, and return their directories.

    Args:
        settings: The content of a config file: `algorithm`, `env`, `env_config` and options.
        num_seeds: The number of runs. Their seeds count up from `seed`, or from a random one.
        output_directory: An unused directory or URI. None: a new one under `runs`.

    Raises:
        ExceptionGroup: The errors of the runs that failed, after the others have finished.
    """
    parent = resolve_location(output_directory) if output_directory else None
    with close_runs_on_exit(runs := start_seed_runs(settings, num_seeds, parent)):
        train_runs(runs)
        save_runs(runs)
    if errors := {run.name: run.error for run in runs if run.error}:
        raise ExceptionGroup(f"These runs failed: {', '.join(errors)}", list(errors.values()))
    return [run.run_directory.location for run in runs]


def start_seed_runs(
    settings: Settings, num_seeds: int, parent: Location | None
) -> list[TrainingRun]:
    """Start `num_seeds` runs in `parent`. Nothing remains on disk unless all of them start."""
    if not 1 <= num_seeds <= MAX_SEEDS:
        raise UserError(f"The number of seeds must be from 1 to {MAX_SEEDS}, but is {num_seeds}.")
    config, available_bytes = build_config(settings), get_available_memory()
    config.validate()
    assert config.seed is not None
    seeds = range(config.seed, config.seed + num_seeds)
    config.validate_option("seed", seeds[-1])
    parent = parent or make_run_path(get_run_label(config))
    require_unused_directory(parent)
    settings = settings | resources.split_resources(config, num_seeds)
    runs: list[TrainingRun] = []
    with ExitStack() as cleanup:
        for seed in seeds:
            name = f"{config.run_name or parent.name}/seed-{seed}"
            overrides = {"seed": seed} | ({"run_name": name} if config.run_name else {})
            runs.append(TrainingRun.start(settings | overrides, parent / f"seed-{seed}", name))
            cleanup.callback(runs[-1].run_directory.discard_directory)
            cleanup.callback(runs[-1].close)
            if len(runs) == 1:
                _require_capacity(runs[0], num_seeds, available_bytes)
        cleanup.pop_all()
    return runs


def resume_seed_runs(
    locations: Sequence[Location], overrides: Mapping[str, Any], extra_seconds: float | None
) -> list[TrainingRun]:
    """Resume the runs at `locations`. The other arguments are those of `TrainingRun.resume`."""
    for key in overrides.keys() & {"seed", "run_name"}:
        raise UserError(f"Each run has its own {key}. To change it, resume that run alone.")
    available_bytes = get_available_memory()
    runs: list[TrainingRun] = []
    with ExitStack() as cleanup:
        for location in locations:
            config = build_config(apply_overrides(read_settings(location / CONFIG), overrides))
            split = resources.split_resources(config, len(locations))
            # The stored GPU counts are already split.
            split = {k: v for k, v in split.items() if k in overrides or "gpus" not in k}
            name = f"{location.parent.name}/{location.name}"
            run = TrainingRun.resume(
                location, {**overrides, **split}, extra_seconds=extra_seconds, name=name
            )
            runs.append(cleanup.enter_context(closing(run)))
            if len(runs) == 1:
                _require_capacity(run, len(locations), available_bytes)
        cleanup.pop_all()
    return runs


@contextmanager
def close_runs_on_exit(runs: Sequence[TrainingRun]) -> Iterator[None]:
    """Close every run on exit, in reverse order: the first may have created the parent."""
    with ExitStack() as stack:
        for run in runs:
            stack.callback(run.close)
        yield


def _require_capacity(run: TrainingRun, run_count: int, available_bytes: int) -> None:
    """Raise a `UserError` unless `run_count` runs like `run` fit in memory and in the cluster."""
    algo = run.algo
    if bundles := resources.get_actor_bundles(algo.config, algo.evaluation_config):
        resources.require_resources(bundles * run_count, algo.config.node_wait_s, run_count)
    host_buffers = [] if algo.runs_on_device else algo.buffers.values()
    replay_bytes = sum(getattr(buffer, "full_bytes", 0) for buffer in host_buffers)
    local_actor_count = len(bundles) if ray_private.is_private_instance() else 0
    run_bytes = RUN_BYTES + replay_bytes + ACTOR_BYTES * local_actor_count
    if run_count > 1 and run_count * run_bytes > available_bytes:
        hint = ", or lower replay_capacity" if replay_bytes else ""
        raise UserError(
            f"{run_count} runs need {run_count * run_bytes / 1e9:,.1f} GB, and "
            f"{available_bytes / 1e9:.1f} GB are free. "
            f"Train at most {max(1, available_bytes // run_bytes)} at a time{hint}."
        )
