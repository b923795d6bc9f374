"""Runs Tune's `LoggerCallback`s, such as those of W&B and MLflow, for a run outside Tune."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from secrets import token_hex
from typing import Any

from ray.tune.logger import LoggerCallback
from ray.tune.result import TIMESTEPS_TOTAL, TRAINING_ITERATION

from rllib_graphmarl.core.callback_entries import CallbackEntry, load_callbacks
from rllib_graphmarl.experiment.result_logger import STEPS, iterate_scalars, to_json_compatible
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.ray_startup import start_ray


@dataclass(eq=False)
class RunTrial:
    """The attributes of Tune's `Trial` that loggers read."""

    name: str
    local_path: str
    config: dict[str, Any]
    trial_id: str = field(default_factory=partial(token_hex, 8))
    checkpoint: None = None

    def __str__(self) -> str:
        return self.name

    @property
    def experiment_dir_name(self) -> str:
        """The seeds of one command, and the runs of one search, have the same."""
        return self.name.partition("/")[0]

    def init_local_path(self) -> None:
        Path(self.local_path).mkdir(parents=True, exist_ok=True)


class TuneLoggers:
    """The loggers among a run's `callbacks`. After their setup, a failure is only a warning.

    Args:
        entries: The setting `callbacks`.
        name: The run's name.
        directory: The run's local directory.
        settings: The run's resolved settings, which are logged as its parameters.
    """

    def __init__(
        self, entries: list[CallbackEntry], name: str, directory: Path, settings: Mapping[str, Any]
    ) -> None:
        config = {key: value for key, value in settings.items() if key != "callbacks"}
        self._trial: Any = RunTrial(name, str(directory.absolute()), to_json_compatible(config))
        self._loggers: list[LoggerCallback] = load_callbacks(entries, LoggerCallback)
        self._has_started = False
        self._warnings: set[str] = set()
        for logger in self._loggers:
            try:
                logger.setup()
            except Exception as error:
                raise UserError(f"Cannot set up {type(logger).__name__}: {error}") from error
            if any(cls.__name__ == "WandbLoggerCallback" for cls in type(logger).__mro__):
                start_ray(name)  # It creates actors, which would call `ray.init()`.

    def log_result(self, result: Mapping[str, Any]) -> None:
        """Log the finite numbers in `result`, under flat keys that MLflow accepts."""
        if not self._loggers:
            return
        if not self._has_started:
            self._has_started = True
            self._call_loggers(lambda logger: logger.log_trial_start(self._trial))
        record = to_json_compatible({k: v for k, v in result.items() if k != "config"})
        values = {re.sub(r"[^\w./ -]", "_", k[1:]): v for k, v in iterate_scalars(record, "")}
        values[TIMESTEPS_TOTAL], iteration = result[STEPS], result[TRAINING_ITERATION]
        self._call_loggers(
            lambda logger: logger.log_trial_result(iteration, self._trial, {**values})
        )

    def close(self, *, failed: bool) -> None:
        if self._has_started:
            self._has_started = False
            self._call_loggers(lambda logger: logger.log_trial_end(self._trial, failed))
            self._call_loggers(lambda logger: logger.on_experiment_end([self._trial]))

    def _call_loggers(self, call: Callable[[LoggerCallback], object]) -> None:
        for logger in self._loggers:
            try:
                call(logger)
            except Exception as error:
                if (message := f"{type(logger).__name__} failed: {error!r}") not in self._warnings:
                    self._warnings.add(message)
                    logging.getLogger(__name__).warning(message)
