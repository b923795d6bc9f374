"""Reads the trial directories that a user's own `tune.Tuner` writes."""

import re
from typing import Any

from rllib_graphmarl.checkpoints.serialization import read_state
from rllib_graphmarl.experiment.settings import Settings
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.filesystem import Location, fetch_directory, list_files

TRIAL_MARKER, EXPERIMENT_MARKER = "params.json", "tuner.pkl"
CHECKPOINT_METADATA, CHECKPOINT_CONFIG = "rllib_checkpoint.json", "config.json"


def find_trial_checkpoint(directory: Location) -> Location | None:
    """Return a trial's newest checkpoint that has a policy. None if there is none."""
    if not (directory / TRIAL_MARKER).is_file():
        return None
    matches = (
        re.fullmatch(r"(checkpoint_\d+)/policy/policy\.json", f) for f in list_files(directory)
    )
    names = [match[1] for match in matches if match]
    return directory / max(names) if names else None


def read_checkpoint_settings(checkpoint: Location) -> Settings:
    """Return the settings in a checkpoint's `config.json`, or `{}` if it has no such file."""
    if not all((checkpoint / name).is_file() for name in (CHECKPOINT_METADATA, CHECKPOINT_CONFIG)):
        return {}
    try:
        with fetch_directory(checkpoint) as directory:
            stored = _convert_reprs(read_state(directory / CHECKPOINT_CONFIG))
        options = stored["options"].items()
        settings = {k: v for k, v in options if k != "algo_class" and not k.startswith("_")}
        return {"algorithm": stored["algorithm"]} | settings
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise UserError(f"Cannot read {checkpoint / CHECKPOINT_CONFIG}: {error!r}") from None


def _convert_reprs(value: Any) -> Any:
    """Convert the `repr` of a class to its import path, and remove the addresses of objects."""
    if isinstance(value, dict):
        return {key: _convert_reprs(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_convert_reprs, value))
    if not isinstance(value, str):
        return value
    value = re.sub(r"^<class '([\w.]+)\.(\w+)'>$", r"\1:\2", value)
    return re.sub(r" at 0x[0-9a-f]+>", ">", value)
