"""Paths and file references that remain valid in other processes."""

from pathlib import Path
from typing import Any


def resolve_reference(entry: Any) -> Any:
    """Make the path of each `file.py:name` reference portable. Return other values unchanged."""
    if isinstance(entry, list):
        return [resolve_reference(item) for item in entry]
    source, _, name = entry.rpartition(":") if isinstance(entry, str) else ("", "", "")
    if source.endswith(".py") and Path(source).expanduser().is_file():
        return f"{resolve_portable_path(source)}:{name}"
    return entry


def resolve_portable_path(name: str | Path) -> Path:
    """Return an absolute path, or a relative one in a Ray job's directory, which varies by node."""
    path = Path(name).expanduser().resolve()
    is_job_file = is_in_job_directory(path) and path.is_relative_to(Path.cwd())
    return path.relative_to(Path.cwd()) if is_job_file else path


def is_in_job_directory(path: Path) -> bool:
    """Return whether `path` is in the `working_dir` that Ray unpacked for a job."""
    return "working_dir_files" in path.parts
