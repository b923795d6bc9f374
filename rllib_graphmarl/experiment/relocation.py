"""Updates the absolute paths in a run's settings after its project was moved or copied."""

import logging
import os
import stat
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

MAX_PATH_LENGTH = 1024


def iterate_strings(value: object) -> Iterator[str]:
    """Yield every string in nested dicts and lists, except the keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iterate_strings(item)


def relocate_paths(value: Any, config_file: Path, original_directory: str | None) -> Any:
    """Return `value` with its absolute paths and `file.py:name` references updated.

    `original_directory` is where `config_file` was written. Formats 1 and 2 do not store it.
    """
    if isinstance(value, dict):
        return {k: relocate_paths(v, config_file, original_directory) for k, v in value.items()}
    if isinstance(value, list):
        return [relocate_paths(item, config_file, original_directory) for item in value]
    if not (isinstance(value, str) and len(value) < MAX_PATH_LENGTH and Path(value).is_absolute()):
        return value
    source = value.rpartition(":")[0]
    stored_path = source if source.endswith(".py") else value
    path = _find_path(Path(stored_path), config_file, original_directory)
    return value if path == Path(stored_path) else f"{path}{value.removeprefix(stored_path)}"


def _find_path(stored_path: Path, config_file: Path, original_directory: str | None) -> Path:
    config_file = Path(os.path.normpath(config_file.absolute()))
    if original_directory and Path(original_directory).anchor == stored_path.anchor:
        relative_path = os.path.relpath(stored_path, original_directory)
        moved_path = Path(os.path.normpath(config_file.parent.resolve() / relative_path))
        if moved_path.exists():
            return moved_path
        if stored_path.exists() or config_file.parent == Path(original_directory):
            return stored_path
    return _search_ancestors(stored_path, config_file)


def _search_ancestors(stored_path: Path, config_file: Path) -> Path:
    """Look for a suffix of `stored_path` in the nearest ancestor of `config_file` that has one."""
    for root in config_file.parents[:-1]:
        if root.stat().st_mode & stat.S_ISVTX:  # Other users can write to it, as to /tmp.
            break
        candidates = {old: root / stored_path.relative_to(old) for old in stored_path.parents[:-1]}
        matches = {old: path for old, path in candidates.items() if path.exists()}
        if not matches:
            continue
        if stored_path in (paths := [path.resolve() for path in matches.values()]):
            break
        if stored_path.exists():  # The project is a copy only if the original has this run.
            run_path = config_file.relative_to(root)
            matches = {old: path for old, path in matches.items() if (old / run_path).exists()}
        if len(matches) == 1:
            path = matches.popitem()[1].resolve()
            _warn_once(f"Using {path} instead of {stored_path}, which the run's config names.")
            return path
        _warn_once(
            f"Keeping {stored_path}, which the run's config names. To use "
            f"{' or '.join(map(str, paths))} instead, edit {config_file.name}."
        )
        break
    return stored_path


@cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)
