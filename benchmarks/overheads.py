"""Measure start-up, the replay buffer's memory, checkpoints and reports."""

import shutil
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
from results import record_row
from timing import NUM_RUNS, build_warm_algorithm, format_median_and_range, format_number

from rllib_graphmarl.experiment.reports.page import render_report
from rllib_graphmarl.experiment.settings import read_settings, write_settings
from rllib_graphmarl.experiment.training_run import TrainingRun


def record_duration(label: str, function: Callable[[], object]) -> None:
    function()  # Warms the caches.
    durations = timeit.repeat(function, "import gc; gc.enable()", number=1, repeat=NUM_RUNS)
    record_row("overheads", label, f"{format_median_and_range(durations)} s")


def run_until_output(text: str, *arguments: str) -> None:
    command = [sys.executable, "-m", "rllib_graphmarl", *arguments]
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True) as process,
    ):
        next(line for line in process.stdout or () if text in line)
        process.kill()


def benchmark_replay(capacity: int, directory: Path) -> None:
    settings = {"algorithm": "gcrl-mha", "env": "surviving", "env_steps_per_update": 1000}
    algo, rss_bytes = build_warm_algorithm(settings | {"replay_capacity": capacity}), []
    for fill_count in (1, 2):
        while algo.training_progress.steps < fill_count * capacity:
            algo.train()
        rss_bytes.append(psutil.Process().memory_info().rss)
    (buffer,) = algo.buffers.values()
    step_size = f"{format_number(buffer.full_bytes / capacity / 1000)} kB"
    record_row("overheads", "Replay buffer, per step", step_size)
    growth = f"{rss_bytes[1] / rss_bytes[0] - 1:.1%} over {capacity:,} more steps"
    record_row("overheads", "Process growth after the replay buffer is full", growth)
    checkpoint = f"a checkpoint with {capacity:,} steps"
    record_duration(f"Saving {checkpoint}", partial(algo.save_to_path, directory))
    record_duration(f"Restoring {checkpoint}", partial(algo.restore_from_path, directory))
    algo.stop()


def benchmark_reports(directory: Path) -> None:
    settings = {"algorithm": "idqn", "env": "spread", "budget_steps": 100_000, "seed": 0}
    training = TrainingRun.start(settings, directory / "run")
    training.train(lambda: False)
    training.close()
    for num_variants in (2, 20):
        report_directory = directory / str(num_variants)
        for variant in range(num_variants):
            for seed in range(3):
                run_path = report_directory / str(variant) / f"seed-{seed}"
                shutil.copytree(directory / "run", run_path, ignore=lambda *_: ["checkpoints"])
                overrides = {"seed": seed, "n_step": 1 + variant}
                run_settings = read_settings(run_path / "config.yaml") | overrides
                write_settings(run_path, "config.yaml", run_settings)
        label = f"Report of {3 * num_variants} runs"
        record_duration(label, partial(render_report, [report_directory]))


if __name__ == "__main__":
    record_duration("`--help`", partial(run_until_output, "Usage", "--help"))
    start_training = partial(run_until_output, "steps/s", "train", "gcrl-eda", "surviving")
    record_duration("First progress line", start_training)
    with tempfile.TemporaryDirectory() as directory:
        for capacity in (5000, 50_000):
            benchmark_replay(capacity, Path(directory, str(capacity)))
        benchmark_reports(Path(directory))
