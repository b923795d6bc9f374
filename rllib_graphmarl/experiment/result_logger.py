"""Writes a run's results to `result.json` and as TensorBoard events."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rllib_graphmarl.utils.filesystem import wrap_storage_errors

if TYPE_CHECKING:
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event

RESULTS, STEPS = "result.json", "num_env_steps_sampled_lifetime"


class ResultLogger:
    """Appends training results to the files in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._file = directory / RESULTS
        self._event_writer: EventsWriter | None = None

    def append_result(self, result: Mapping[str, Any]) -> None:
        from tensorboardX.proto.event_pb2 import Event  # Not needed to read a run.
        from tensorboardX.proto.summary_pb2 import Summary

        record = to_json_compatible({k: v for k, v in result.items() if k != "config"})
        values = [Summary.Value(tag=k, simple_value=v) for k, v in iterate_scalars(record)]
        with wrap_storage_errors(f"Cannot write {self._file}"):
            with self._file.open("a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")
            self._write_event(Event(step=result[STEPS], summary=Summary(value=values)))

    def truncate_results(self, steps: int) -> None:
        """Delete the results after step `steps`, when training is rolled back to a checkpoint."""
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        if not self._file.is_file():
            return
        size = sum(size for result, size in _iterate_results(self._file) if result[STEPS] <= steps)
        if size < self._file.stat().st_size:
            with wrap_storage_errors(f"Cannot write {self._file}"):
                os.truncate(self._file, size)
                restart = SessionLog(status=SessionLog.START)
                self._write_event(Event(step=steps + 1, session_log=restart))

    def close(self) -> None:
        if self._event_writer:
            with suppress(OSError):  # Every event was flushed, or its failure reported.
                self._event_writer.close()

    def _write_event(self, event: Event) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        if self._event_writer is None:
            prefix = str(self._file.absolute().with_name("events"))
            self._event_writer = EventsWriter(prefix, f".{time.time_ns() % 10**9:09d}")
        event.wall_time = time.time()
        self._event_writer.write_event(event)
        self._event_writer.flush()


def read_results(directory: Path) -> list[dict[str, Any]]:
    file = directory / RESULTS
    return [result for result, _ in _iterate_results(file)] if file.is_file() else []


def _iterate_results(file: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield each result and its size in bytes, up to a line truncated by a killed run."""
    with file.open("rb") as lines, suppress(ValueError):
        for line in lines:
            if line.endswith(b"\n"):
                yield json.loads(line), len(line)


def to_json_compatible(value: Any) -> Any:
    """Convert `value` to JSON types. NaN and infinity, which JSON lacks, become None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): to_json_compatible(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_compatible(item) for item in value]
    if isinstance(value, float) and not isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


def iterate_scalars(values: dict, prefix: str = "ray/tune") -> Iterator[tuple[str, float]]:
    """Yield TensorBoard tags with Tune's prefix, so that both are plotted in the same chart."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from iterate_scalars(value, f"{prefix}/{key}")
        elif isinstance(value, int | float) and key not in ("pid", "timestamp", "done"):
            yield f"{prefix}/{key}", value
