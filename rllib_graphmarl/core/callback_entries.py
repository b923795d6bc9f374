"""The setting `callbacks`: RLlib callbacks and Tune loggers that are named by import reference."""

from collections.abc import Iterable
from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.tune.logger import LoggerCallback

from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.imports import import_reference
from rllib_graphmarl.utils.paths import resolve_reference

CLASS_KEY = "class"
LOGGERS = {
    "wandb": "ray.air.integrations.wandb:WandbLoggerCallback",
    "mlflow": "ray.air.integrations.mlflow:MLflowLoggerCallback",
}
SECRET_VARIABLES = {"api_key": "WANDB_API_KEY", "tracking_token": "MLFLOW_TRACKING_TOKEN"}
type CallbackEntry = dict[str, Any]
"""The reference under `class`, and the keyword arguments of the constructor."""


def parse_callback_entries(value: object) -> list[CallbackEntry]:
    """Validate an entry or a list of entries, without importing them. A string is a `class`."""
    items = [] if value is None else value if isinstance(value, list) else [value]
    entries = []
    for item in items:
        entry = item if isinstance(item, dict) else {CLASS_KEY: item}
        for key in entry.keys() & SECRET_VARIABLES.keys():
            raise UserError(
                f"A callback's {key} would be stored in the run's config. "
                f"Set the environment variable {SECRET_VARIABLES[key]} instead."
            )
        reference = entry.get(CLASS_KEY)
        if not (isinstance(reference, str) and (":" in reference or reference in LOGGERS)):
            raise UserError(
                f"Bad value {item!r} in callbacks: expected wandb, mlflow, file.py:Class or "
                "package.module:Class, or a mapping with one of these as `class`."
            )
        entries.append(entry | {CLASS_KEY: resolve_reference(reference)})
    return entries


def import_callback_class(entry: CallbackEntry) -> type:
    """Import the class of `entry`, subject to `set_code_trust`."""
    reference: str = entry[CLASS_KEY]
    cls = import_reference(LOGGERS.get(reference, reference))
    if not (isinstance(cls, type) and issubclass(cls, RLlibCallback | LoggerCallback)):
        raise UserError(
            f"Invalid callback {reference}: not a subclass of RLlibCallback or LoggerCallback."
        )
    return cls


def load_callbacks(entries: Iterable[CallbackEntry], base: type) -> list[Any]:
    """Return an instance for each of the `entries` whose class is a subclass of `base`."""
    callbacks = []
    for entry in entries:
        if issubclass(cls := import_callback_class(entry), base):
            try:
                callbacks.append(cls(**{k: v for k, v in entry.items() if k != CLASS_KEY}))
            except (ImportError, RuntimeError, TypeError, ValueError) as error:
                raise UserError(
                    f"Cannot create the callback {entry[CLASS_KEY]}: {error}"
                ) from error
    return callbacks
