"""Runs a `TrialPlan` as a Tune experiment that can be interrupted and resumed."""

import logging
import os
import signal
import time
import warnings
from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar

import ray
from ray import tune
from ray.tune.experiment import Trial

from rllib_graphmarl.experiment.signals import StopSignalHandler
from rllib_graphmarl.tuning.stop_flag import set_stop_flag
from rllib_graphmarl.tuning.trial import SHUTDOWN_TIMEOUT_S, MultiSeedTrainable, TrialPlan
from rllib_graphmarl.utils import ray_private, ray_startup
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.resources import is_own_node_alive

MAX_FAILURES = 10
"""How often a trial is restarted after its process dies. Exceptions are not retried."""
NODE_CHECK_INTERVAL_S = 5.0
TUNE_ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",  # The newer output cannot be silenced.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # A job's files have paths relative to its working directory.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "5",
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
}
TrialResults = Sequence[dict[str, Any]]
"""The latest result of each trial that has one."""
type ProgressCallback = Callable[[TrialResults], None]


class ExperimentInterruptedError(Exception):
    def __init__(self, signal_number: int) -> None:
        self.signal = signal_number


def run_tune_experiment(
    plan: TrialPlan, name: str, space: dict[str, Any], on_progress: ProgressCallback, **options: Any
) -> TrialResults:
    """Run or resume a Tune experiment, and return the last result of each trial.

    Args:
        plan: Maps each trial's config to its runs.
        name: The subdirectory of `plan.directory` for Tune's files.
        space: The search space.
        on_progress: Called with the latest results after each step of Tune's event loop.
        **options: Passed to `tune.TuneConfig`.
    """
    ray_startup.start_ray(plan.directory.name)
    root = plan.directory.absolute() if isinstance(plan.directory, Path) else plan.directory
    trainable, experiment_path = MultiSeedTrainable.bind_plan(plan), str(root / name)
    SupervisorCallback.current = state = SupervisorCallback.State(on_progress, plan.stop_flag_name)
    with ray_startup.override_environ(TUNE_ENVIRONMENT | dict(os.environ)), state.signal_handler:
        for library in ("ray.tune", "tensorboardX"):  # Neither expects a score to begin as NaN.
            logging.getLogger(library).setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", "Consider boosting PBT")  # Reuse would retain locks.
        warnings.filterwarnings("ignore", "Choices for a categorical")  # They are never stored.
        if tune.Tuner.can_restore(experiment_path):
            tuner = tune.Tuner.restore(experiment_path, trainable, resume_errored=True)
        else:
            run_config = tune.RunConfig(
                name=name,
                storage_path=str(root),
                verbose=0,
                callbacks=[SupervisorCallback()],
                failure_config=tune.FailureConfig(MAX_FAILURES),
                checkpoint_config=tune.CheckpointConfig(num_to_keep=4, checkpoint_at_end=False),
            )
            tune_config = tune.TuneConfig(trial_dirname_creator=attrgetter("trial_id"), **options)
            tuner = tune.Tuner(
                trainable, param_space=space, tune_config=tune_config, run_config=run_config
            )
        result_grid = tuner.fit()
    if state.fault:
        raise UserError(f"{state.fault}\nAfter fixing it, repeat the command to resume.")
    if state.signal_handler.signal:
        raise ExperimentInterruptedError(state.signal_handler.signal)
    for error in result_grid.errors:
        raise UserError(f"A trial died {MAX_FAILURES + 1} times: {error}")
    return [result.metrics for result in result_grid]


class SupervisorCallback(tune.Callback):
    """Reports progress, and makes all trials save before a signal or a fault stops them."""

    class State:
        """Process-local state, stored outside the callback because Tune pickles callbacks."""

        def __init__(self, on_progress: ProgressCallback, stop_flag_name: str) -> None:
            self.on_progress, self.signal_handler = on_progress, StopSignalHandler()
            self.stop_flag_name = stop_flag_name
            self.fault: str | None = None
            self.next_node_check_time = 0.0

    current: ClassVar[State]

    def on_trial_result(self, *, result: dict[str, Any], **_: object) -> None:
        self.current.fault = self.current.fault or result.get("fault")

    def on_step_end(self, *, trials: list[Trial], **_: object) -> None:
        state = self.current
        state.on_progress([trial.last_result for trial in trials if "score" in trial.last_result])
        if time.monotonic() > state.next_node_check_time:  # Tune would wait for it forever.
            state.next_node_check_time = time.monotonic() + NODE_CHECK_INTERVAL_S
            if not is_own_node_alive():
                state.fault = "The Ray node of this process has died. It may be out of memory."
                signal.raise_signal(signal.SIGUSR1)
                return
        if state.fault or state.signal_handler.signal:
            running = [trial for trial in trials if trial.status == trial.RUNNING]
            actors = filter(None, map(ray_private.get_trial_actor, running))
            if calls := {actor.pause_training.remote(): actor for actor in actors}:
                with set_stop_flag(state.stop_flag_name):
                    _, pending_calls = ray.wait(
                        list(calls), num_returns=len(calls), timeout=SHUTDOWN_TIMEOUT_S
                    )
                for call in pending_calls:
                    ray.kill(calls[call])
            signal.raise_signal(signal.SIGUSR1)  # Tune's signal for a resumable stop.
