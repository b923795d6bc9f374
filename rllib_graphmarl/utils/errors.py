"""The package's exception types."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_LISTED_CHOICES = 24
MIN_SIMILARITY = 0.7
"""The `difflib` ratio that a suggested name must reach."""


class UserError(ValueError):
    """An invalid name, setting or file. The command line prints it without a traceback."""


class EnvError(UserError):
    """An environment returned invalid data."""


class SimulatorError(EnvError):
    """A simulator crashed or timed out. Rebuilding the environment may recover from it."""


class StorageError(UserError):
    """A run's files cannot be written or fetched."""


class CorruptedFileError(UserError):
    """A stored file is incomplete, or has changed since it was written."""


class DivergedError(UserError):
    """A gradient is not finite. The preceding updates have probably corrupted the weights."""


class StopRequestedError(Exception):
    """A call was interrupted because a signal asked the run to save and stop."""


def make_unknown_name_error(kind: str, name: object, choices: Iterable[str]) -> UserError:
    """Return an error that suggests a near match of `name`, or else lists up to 24 `choices`.

    Args:
        kind: What `name` should have named, such as "algorithm".
        name: The unknown name.
        choices: The valid names.
    """
    choices, hint = sorted(choices), ""
    by_lower_case = {choice.lower(): choice for choice in choices}
    if matches := get_close_matches(str(name).lower(), by_lower_case, 1, MIN_SIMILARITY):
        hint = f" Did you mean {by_lower_case[matches[0]]!r}?"
    elif 0 < len(choices) <= MAX_LISTED_CHOICES:
        hint = f" Choose from: {', '.join(choices)}."
    return UserError(f"Unknown {kind} {name!r}.{hint}")
