"""Trains several runs in one process: in time slices, or in threads if all are on a GPU."""

import time
from collections.abc import Callable, Sequence
from threading import Event, Thread

from rllib_graphmarl.algorithms.algorithm import TeamAlgorithm
from rllib_graphmarl.experiment.training_run import TrainingRun
from rllib_graphmarl.utils.registry import ENVIRONMENTS
from rllib_graphmarl.utils.threads import limit_torch_threads
from rllib_graphmarl.utils.watchdog import STOP_TIMEOUT_S, WATCHDOG

TIME_SLICE_S = 0.5
"""A slice lasts until the next iteration boundary, so that slicing changes no run's results."""
POLL_INTERVAL_S = 0.1
type PauseCondition = Callable[[TrainingRun], bool]


def train_runs(
    runs: Sequence[TrainingRun],
    should_pause: PauseCondition = lambda _: False,
    on_progress: Callable[[], None] = lambda: None,
) -> None:
    """Train each run until its budget is exhausted, it pauses or fails, or a stop is requested.

    A run's exception is stored in its `error`, and does not affect the other runs.

    Args:
        runs: The open runs.
        should_pause: Called after each training step, on the thread that trains the run.
        on_progress: Called frequently, and only on the calling thread.
    """
    if can_use_threads([run.algo for run in runs]):
        _train_in_threads(runs, should_pause, on_progress)
    else:
        _train_in_time_slices(runs, should_pause, on_progress)


def can_use_threads(algos: Sequence[TeamAlgorithm]) -> bool:
    """Return whether `train_runs` trains the runs of `algos` concurrently."""
    # A user's environment may hang, or draw from the global generators, which threads share.
    is_built_in = all(algo.config.env in ENVIRONMENTS.built_in for algo in algos)
    return len(algos) > 1 and is_built_in and all(algo.runs_on_device for algo in algos)


def save_runs(runs: Sequence[TrainingRun]) -> None:
    """Save each run that has not failed. A run's exception is stored in its `error`."""
    for run in runs:
        if not run.error:
            with run.store_error():
                run.save_checkpoint()


def _train_in_time_slices(
    runs: Sequence[TrainingRun], should_pause: PauseCondition, on_progress: Callable[[], None]
) -> None:
    def report_and_check() -> bool:
        on_progress()
        return should_pause(run)

    pending_runs = list(runs)
    while pending_runs and not WATCHDOG.stop_requested:
        run = min(pending_runs, key=lambda r: r.algo.training_progress.budget_fraction)
        with run.random_state.activate(), run.store_error():
            run.train(report_and_check, TIME_SLICE_S)
        if run.error or run.algo.is_budget_exhausted:
            pending_runs.remove(run)
        pending_runs = [r for r in pending_runs if not should_pause(r)]


def _train_in_threads(
    runs: Sequence[TrainingRun], should_pause: PauseCondition, on_progress: Callable[[], None]
) -> None:
    """The runs' CUDA streams overlap, because a thread that waits for the GPU releases the GIL."""
    is_cancelled = Event()

    def train_run(run: TrainingRun) -> None:
        with run.store_error():
            run.train(lambda: is_cancelled.is_set() or should_pause(run))

    # Daemon threads let a second Ctrl-C end the process while a run is blocked.
    threads = [Thread(target=train_run, args=[r], name=r.name, daemon=True) for r in runs]
    with limit_torch_threads(1):  # New threads inherit this count, and restore it in any order.
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    thread.join(POLL_INTERVAL_S)
                    on_progress()
        finally:
            is_cancelled.set()
            deadline = time.monotonic() + STOP_TIMEOUT_S
            for thread in filter(Thread.is_alive, threads):
                thread.join(max(0, deadline - time.monotonic()))
