"""Strict reading of the dicts that `get_state` returns."""

from collections.abc import Mapping
from typing import Any

from rllib_graphmarl.utils.errors import CorruptedFileError

type StateDict = dict[str, Any]


def unpack_state(state: Mapping[str, Any], *keys: str) -> list[Any]:
    """Return the values of `keys`, which must be exactly the keys of `state`."""
    missing, unknown = sorted(set(keys) - state.keys()), sorted(state.keys() - set(keys))
    if missing or unknown:
        raise CorruptedFileError(f"The state has missing keys {missing}, unknown keys {unknown}.")
    return [state[key] for key in keys]
