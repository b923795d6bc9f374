"""A training run that checkpoints periodically, resumes, and recovers from learner failures."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from math import inf
from pathlib import Path
from typing import Any, Self

from rllib_graphmarl.algorithms.algorithm import TeamAlgorithm
from rllib_graphmarl.algorithms.zero_sum import ZeroSumError
from rllib_graphmarl.core.learner_group import has_failed_learner
from rllib_graphmarl.core.metrics import CRASHES, LEARNER_RESTARTS
from rllib_graphmarl.env_runners.env_runner_group import RESTART_TIMEOUT_S
from rllib_graphmarl.experiment.configs import build_config, get_resolved_settings, get_run_label
from rllib_graphmarl.experiment.run_directory import (
    CONFIG,
    RunDirectory,
    make_run_path,
    require_unused_directory,
)
from rllib_graphmarl.experiment.settings import Settings, apply_overrides
from rllib_graphmarl.experiment.tune_loggers import TuneLoggers
from rllib_graphmarl.utils import ray_private, ray_startup
from rllib_graphmarl.utils.errors import (
    CorruptedFileError,
    DivergedError,
    SimulatorError,
    StopRequestedError,
    StorageError,
    UserError,
)
from rllib_graphmarl.utils.filesystem import Location
from rllib_graphmarl.utils.paths import resolve_reference
from rllib_graphmarl.utils.seeds import GlobalRandomState
from rllib_graphmarl.utils.watchdog import WATCHDOG

logger = logging.getLogger(__name__)

MIN_INTERVAL_RATIO = 10
"""The minimum checkpoint interval, as a multiple of the duration of the last save."""
MAX_RECOVERIES = 3
"""The maximum number of recoveries from learner failures without a new checkpoint."""


class TrainingRun:
    """An algorithm and its run directory. Call `start` or `resume`, then `train`, then `close`."""

    algo: TeamAlgorithm
    random_state: GlobalRandomState
    """Runs that alternate in one process each activate their own."""
    error: Exception | None = None
    """Set by `store_error`."""

    def __init__(self, run_directory: RunDirectory, settings: Settings, name: str | None) -> None:
        self.run_directory, self._settings = run_directory, settings
        self.name = settings.get("run_name") or name or run_directory.location.name
        self._saved_counters: Counter[str] | None = None
        """The lifetime counters in the newest checkpoint."""
        self._is_training = self._is_recovering = False
        self._recovery_count, self._is_config_written = 0, False

    @classmethod
    def start(cls, settings: Settings, location: Location | None, name: str | None = None) -> Self:
        """Start a new run. Nothing remains on disk if `settings` are invalid.

        Args:
            settings: The algorithm, the environment and their options.
            location: An unused directory or URI. None: a new one under `runs`.
            name: The run's name in Ray's dashboard and metrics, unless `run_name` is set.
        """
        config = build_config(settings)
        run_directory = RunDirectory(location or make_run_path(get_run_label(config)))
        with ExitStack() as cleanup:
            cleanup.callback(run_directory.close)
            require_unused_directory(run_directory.location)
            cleanup.callback(run_directory.discard_directory)
            run = cls(run_directory, settings, name)
            run._build_algorithm()
            cleanup.callback(run.algo.stop)
            run._resolve_settings()
            run._set_up_loggers()
            run._write_config()
            cleanup.pop_all()
        run.random_state = GlobalRandomState()
        WATCHDOG.exit_callbacks.append(run._save_before_exit)
        return run

    @classmethod
    def resume(
        cls,
        location: Location,
        overrides: Mapping[str, Any],
        *,
        extra_seconds: float | None = None,
        name: str | None = None,
        lock_timeout_s: float = 0,
    ) -> Self:
        """Resume from the newest intact checkpoint. Invalid `overrides` leave the run unchanged.

        Args:
            location: The run's directory or URI.
            overrides: Settings that replace the stored ones.
            extra_seconds: A new time budget, counted from now.
            name: As in `start`.
            lock_timeout_s: How long to wait for another process to release the directory.
        """
        if not (location / CONFIG).is_file():
            raise UserError(f"{location} is not a run: it has no {CONFIG}.")
        run_directory = RunDirectory(location, lock_timeout_s)
        with ExitStack() as cleanup:
            cleanup.callback(run_directory.close)
            stored = run_directory.read_config()
            if extra_seconds is not None:
                overrides = {**overrides, "budget_seconds": extra_seconds}
            run = cls(run_directory, apply_overrides(stored, overrides), name)
            if resolve_reference(run._settings.get("algorithm")) != stored.get("algorithm"):
                raise UserError("The algorithm of a resumed run cannot be changed.")
            run._build_algorithm()
            cleanup.callback(run.algo.stop)
            run._restore_latest_checkpoint()
            if extra_seconds is not None:
                run.algo.extend_budget(extra_seconds)
            steps, budget = run.steps, run.algo.config.budget_steps
            if budget and budget <= steps and budget != stored.get("budget_steps"):
                raise UserError(f"The run has {steps:,} steps, and --steps counts those too.")
            run._resolve_settings()
            run._set_up_loggers()
            run_directory.result_logger.truncate_results(run.steps)
            cleanup.pop_all()
        run.random_state = GlobalRandomState()
        WATCHDOG.exit_callbacks.append(run._save_before_exit)
        return run

    @property
    def steps(self) -> int:
        """The number of environment steps sampled over the run's lifetime."""
        return self.algo.training_progress.steps

    def train(self, should_pause: Callable[[], bool], time_slice_s: float = inf) -> None:
        """Train until the budget is exhausted, a stop is requested or `should_pause` is True.

        Args:
            should_pause: Called after each training step. True also ends the iteration.
            time_slice_s: Return at the first end of an iteration after this many seconds.
        """
        is_paused, deadline = False, time.monotonic() + time_slice_s
        if self.algo.is_budget_exhausted:  # A kill may have come between checkpoint and policy.
            self.run_directory.save_policy(self.algo)

        def should_end_iteration() -> bool:
            nonlocal is_paused
            is_paused = should_pause()
            return is_paused or time.monotonic() >= self._next_save_time

        while not (self.algo.is_budget_exhausted or is_paused or WATCHDOG.stop_requested):
            self.algo.after_training_step = should_end_iteration
            self._is_training, steps_before = True, self.steps
            try:
                result = self.algo.train()
                self._write_config()
                if self.steps > steps_before or self.algo.is_budget_exhausted:
                    self.run_directory.result_logger.append_result(result)
                    self._loggers.log_result(result)
                if self.algo.is_budget_exhausted or time.monotonic() >= self._next_save_time:
                    self.save_checkpoint()
            except Exception as error:
                self._handle_training_error(error)
            finally:
                self._is_training = False
            is_paused |= time.monotonic() >= deadline

    @contextmanager
    def store_error(self) -> Iterator[None]:
        """Store an exception of the block in `error`, instead of raising it."""
        try:
            yield
        except Exception as error:
            self.error = error

    def save_checkpoint(self) -> None:
        """Write a checkpoint and the policy, if the run has advanced since the last.

        Before the first step, only a stop request writes them.
        """
        if self._is_recovering or not (self.steps or WATCHDOG.stop_requested):
            return
        if self._get_counters() == self._saved_counters:
            return
        start_time = time.monotonic()
        self._write_config()
        self.run_directory.save_checkpoint(self.algo)
        self._saved_counters, self._recovery_count = self._get_counters(), 0
        self._schedule_save(time.monotonic() - start_time)

    def restore_checkpoint(self, checkpoint: Path) -> None:
        """Restore another run's checkpoint, keeping this run's settings."""
        with self.random_state.activate():
            self.algo.restore_from_path(checkpoint)
        self.run_directory.result_logger.truncate_results(self.steps)
        self._saved_counters = None

    def close(self) -> None:
        with suppress(ValueError):
            WATCHDOG.exit_callbacks.remove(self._save_before_exit)
        self._loggers.close(failed=self.error is not None)
        self.algo.stop()
        self.run_directory.close()

    def _get_counters(self) -> Counter[str]:
        pending = Counter(pending=int(bool(self.algo.pending_updates)))
        return self.algo.training_metrics.lifetime + pending

    def _save_before_exit(self, error: Exception) -> None:
        """The main thread is blocked in an environment, so it changes none of the saved state."""
        if self.error:
            return
        self.algo.wait_for_learner_thread()
        if self._is_training and isinstance(error, SimulatorError):
            self.algo.training_metrics.lifetime[CRASHES] += 1
        self.save_checkpoint()
        if self._saved_counters is not None:
            logger.warning(f"Saved. To continue, resume {self.run_directory.location}")

    def _build_algorithm(self, **overrides: object) -> None:
        if ray_private.is_submitted_job():
            ray_startup.start_ray(self.name)  # Metrics need Ray, even in a single process.
        if self.run_directory.has_policy():  # A checkpoint replaces the initial weights.
            overrides["init_from"] = None
        config = build_config(self._settings | {"run_name": self.name} | overrides)
        self.algo = WATCHDOG.run_call(config.build_algo, "The start of the run")
        self._schedule_save(0)

    def _resolve_settings(self) -> None:
        config = build_config(self._settings)  # Without the overrides of `_build_algorithm`.
        resolved = get_resolved_settings(self.algo, self._settings["algorithm"])
        self._settings = resolved | {"run_name": config.run_name, "init_from": config.init_from}

    def _set_up_loggers(self) -> None:
        entries = self.algo.config.get_callback_entries()
        self._loggers = TuneLoggers(entries, self.name, self.run_directory.path, self._settings)

    def _write_config(self) -> None:
        """Write the config once. A resumed run does so only after training with its overrides."""
        if not self._is_config_written:
            self.run_directory.write_config(self._settings)
            self._is_config_written = True

    def _restore_latest_checkpoint(self) -> None:
        """Restore the newest intact checkpoint. A run that has never saved restarts at step 0."""
        first_error = None
        for name in reversed(self.run_directory.list_checkpoints()):
            try:
                with self.run_directory.fetch_checkpoint(name) as checkpoint:
                    self.algo.restore_from_path(checkpoint)
            except CorruptedFileError as error:
                logger.warning(error)
                first_error = first_error or error
            else:
                self._saved_counters = self._get_counters()
                return
        if self.run_directory.has_policy():
            message = f"{self.run_directory.location} has no checkpoint left to resume from."
            raise first_error or UserError(message)

    def _schedule_save(self, duration_s: float) -> None:
        interval_s = max(self.algo.config.checkpoint_interval_s, MIN_INTERVAL_RATIO * duration_s)
        self._next_save_time = time.monotonic() + interval_s

    def _handle_training_error(self, error: Exception) -> None:
        if not has_failed_learner(self.algo.learner_group):
            # A failed environment step affects neither the replay buffer nor the weights.
            is_refused = isinstance(error, ZeroSumError) and not self.algo.iteration
            is_untrained = is_refused or not self.steps
            if is_untrained and self._is_config_written and self._saved_counters is None:
                self.run_directory.discard_directory()
            elif not isinstance(error, StorageError | DivergedError):
                with suppress(Exception):
                    self.save_checkpoint()
            raise error
        if (recovery_count := self._recovery_count + 1) > MAX_RECOVERIES:
            raise error
        logger.warning("A learner failed. Restoring the last checkpoint.")
        restart_count = self.algo.training_metrics.lifetime[LEARNER_RESTARTS] + 1
        self._is_recovering = True
        self.algo.stop()
        try:
            self._build_algorithm(node_wait_s=RESTART_TIMEOUT_S)
            self._restore_latest_checkpoint()
        except StopRequestedError:
            return  # The newest checkpoint is the only remaining state.
        self._is_recovering = False
        self.run_directory.result_logger.truncate_results(self.steps)
        self.algo.training_metrics.lifetime[LEARNER_RESTARTS] = restart_count
        self._recovery_count = recovery_count
