"""A ring of time steps, each stored once in its own dtype and linked to its successor."""

from itertools import count as count_from
from math import gcd
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from rllib_graphmarl.data.batch import Batch, IndexedBatch, TrainBatch
from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.kernels.arrays import to_device, to_numpy
from rllib_graphmarl.kernels.jit import compile_kernel
from rllib_graphmarl.utils.state_dicts import StateDict, unpack_state

ReplayMode = Literal["transitions", "chunks", "episodes"]
NULL_INDEX = -1
INDEX_BYTES_PER_ROW = 14
LOAD_CHUNK_ROWS = 1024
"""Rows are restored in chunks, so that no second copy of the storage is in memory."""
GOLDEN_RATIO = (1 + 5**0.5) / 2


class Tail(NamedTuple):
    """Where a runner's latest rollout ends. The arrays have an entry per environment."""

    runner_row: int
    rows: np.ndarray
    episode_start_rows: np.ndarray
    episode_start_runner_rows: np.ndarray


class ReplayStorage:
    """Samples windows: n-step transitions, chunks of a fixed length, or whole episodes.

    Rows are numbered in the order of arrival, and row r is at index r % capacity. A row's
    successor is newer, so it is never overwritten first. The links let any number of runners and
    environments share the ring, and let a runner fail. The links stay on the host, so that sampling
    never waits for a device.

    Args:
        capacity: The number of rows.
        mode: The kind of window.
        length: n for transitions, and the length of a chunk. Episodes ignore it.
        with_replacement: Sample windows independently. Otherwise a full ring yields each window
            once before it repeats any.

    Attributes:
        device: Where the time steps are stored; None is host memory.
    """

    def __init__(
        self, capacity: int, mode: ReplayMode, length: int, *, with_replacement: bool = True
    ) -> None:
        self.capacity, self.mode, self.length = capacity, mode, length
        self._with_replacement, self._last_start = with_replacement, 0
        self.num_rows_written = self.num_valid_starts = self._max_episode_length = 0
        self._transitions_per_window: float = 1 if mode == "transitions" else length
        self.device: torch.device | None = None
        self._steps: TimeStep[Any] | None = None
        self._next_index = np.zeros(capacity, np.int64)
        self._stops_sequence = np.zeros(capacity, bool)
        self._episode_length = np.zeros(capacity, np.int32)
        """Nonzero at the first row of each complete episode."""
        self._is_valid_start = np.zeros(capacity, bool)
        self._tails: dict[int, Tail] = {}

    def __len__(self) -> int:
        return min(self.num_rows_written, self.capacity)

    @staticmethod
    def get_row_bytes(step: TimeStep[np.ndarray], mode: ReplayMode) -> int:
        """Return the stored size of one environment of a `[num_envs]` step."""
        return sum(field[0].nbytes for field in _select_stored(step, mode)) + INDEX_BYTES_PER_ROW

    def allocate_steps(self, rows: TimeStep[Any], device: torch.device | None) -> TimeStep[Any]:
        """Allocate the ring on `device`, for steps like `rows`. Otherwise it is on the host."""

        def allocate_field(field: Any) -> Any:
            empty, shape = to_device(field[:0], device), (self.capacity, *field.shape[1:])
            return empty.new_zeros(shape) if device else np.zeros(shape, empty.dtype)

        self.device, self._steps = (
            device,
            _select_stored(rows, self.mode).map_fields(allocate_field),
        )
        return self._steps

    def add_steps(self, steps: TimeStep[Any], runner_index: int, start_row: int) -> None:
        """Store `[T + 1, num_envs]` steps that begin at the runner's row `start_row`."""
        steps = _select_stored(steps, self.mode)
        max_length = max(1, self.capacity // steps.done.shape[1] // 2 - 1)
        for start in range(0, len(steps.done) - 1, max_length):
            chunk = steps.slice_fields(slice(start, start + max_length + 1))
            self._add_chunk(chunk, runner_index, start_row + start)
        self._count_valid_starts()

    def sample(self, size: int, num_shards: int, rng: np.random.Generator) -> TrainBatch:
        """Return `num_shards` independent sets of windows, each of about `size` transitions."""
        assert self._steps is not None
        num_windows = num_shards * max(1, round(size / self._transitions_per_window))
        starts = self._sample_starts(num_windows, rng)
        length = self.length
        if self.mode == "episodes":  # On a device, each new length is another CUDA graph.
            length = self._max_episode_length if self.device else self._episode_length[starts].max()
        index = _get_window_indices(starts, int(length), self._next_index, self._stops_sequence)
        valid = index[1:] != index[:-1]
        if self.mode == "chunks":  # A chunk continues past an episode's last row: no valid start.
            valid &= self._is_valid_start[index[:-1]]
        fields = valid, size * num_shards, self.mode != "transitions"
        priority_fields = self._get_priority_fields(starts)
        if self.device:
            return IndexedBatch(self._steps, index, *fields, **priority_fields)
        steps = self._steps.map_fields(lambda field: field.take(index, axis=0))
        return Batch(steps, *fields, **priority_fields)

    def get_state(self, *, copy: bool = True) -> StateDict:
        arrays = {name: to_numpy(array[: len(self)]) for name, array in self._get_arrays().items()}
        return {
            "capacity": self.capacity,
            "mode": self.mode,
            "num_rows_written": self.num_rows_written,
            **({} if self._with_replacement else {"last_start": self._last_start}),
            "tails": {runner_index: tail._asdict() for runner_index, tail in self._tails.items()},
            "arrays": {name: np.array(array, copy=copy) for name, array in arrays.items()},
        }

    def is_compatible(self, state: StateDict, example_step: TimeStep[np.ndarray]) -> bool:
        """Return whether the rows in `state` have the shapes of a `[num_envs]` step."""
        expected = _select_stored(example_step, self.mode).get_shapes(1)
        return not state["num_rows_written"] or _get_steps(state).get_shapes(1) == expected

    def set_state(self, state: StateDict) -> None:
        """Restore the rows of a storage with the same mode. A smaller capacity keeps the newest."""
        keys = ("capacity", "mode", "num_rows_written", "last_start", "tails", "arrays")
        state = {"last_start": 0} | state  # Sampling with replacement does not store it.
        saved_capacity, _, row_count, self._last_start, tails, arrays = unpack_state(state, *keys)
        self.num_rows_written = row_count
        self._tails = {runner_index: Tail(**tail) for runner_index, tail in tails.items()}
        rows = np.arange(max(0, row_count - min(saved_capacity, self.capacity)), row_count)
        offset = 0 if saved_capacity == self.capacity or not len(rows) else int(rows[0])
        source, target = rows % saved_capacity, (rows - offset) % self.capacity
        self._is_valid_start[:], self._episode_length[:] = False, 0
        if len(rows):
            if not self._steps:
                self.allocate_steps(_get_steps(state), None)
            for name, array in self._get_arrays().items():
                for start in range(0, len(rows), LOAD_CHUNK_ROWS):
                    chunk = slice(start, start + LOAD_CHUNK_ROWS)
                    device = self.device if name in TimeStep._fields else None
                    array[target[chunk]] = to_device(arrays[name][source[chunk]], device)
        if saved_capacity != self.capacity:
            new_index = np.full(saved_capacity + 1, NULL_INDEX)
            new_index[source] = target
            self._next_index[target] = new_index[self._next_index[target]]
            self.num_rows_written, self._tails = len(rows), {}
        self._count_valid_starts()

    def _count_valid_starts(self) -> None:
        count = self.num_valid_starts = int(np.count_nonzero(self._is_valid_start[: len(self)]))
        if self.mode == "episodes" and count:
            self._transitions_per_window = self._episode_length[: len(self)].sum() / count
            self._max_episode_length = int(self._episode_length.max())

    def _get_arrays(self) -> dict[str, Any]:
        names = ("next_index", "stops_sequence", "episode_length", "is_valid_start")
        index_arrays = {name: getattr(self, f"_{name}") for name in names}
        return index_arrays | (self._steps._asdict() if self._steps else {})

    def _add_chunk(self, steps: TimeStep[Any], runner_index: int, start_row: int) -> None:
        storage = self._steps or self.allocate_steps(steps.slice_fields(0), None)
        done = to_numpy(steps.done)
        length, num_envs = done.shape
        tail = self._tails.get(runner_index)
        oldest_row = self.num_rows_written + length * num_envs - self.capacity
        is_next = tail and tail.runner_row == start_row and len(tail.rows) == num_envs
        tail = tail if tail and is_next and tail.rows.min() >= oldest_row else None
        overlap = int(tail is not None)  # The first step is then stored already, as the tail.

        rows = np.arange(-overlap * num_envs, (length - overlap) * num_envs).reshape(-1, num_envs)
        rows += self.num_rows_written
        if tail:
            rows[0] = tail.rows
        for array, field in zip(storage, steps, strict=True):
            new_rows = to_device(field[overlap:], self.device)
            _write_ring(array, self.num_rows_written % self.capacity, new_rows)
        self.num_rows_written += (length - overlap) * num_envs
        index = rows % self.capacity
        new_index = index[overlap:]
        self._next_index[index[:-1]], self._next_index[index[-1]] = index[1:], NULL_INDEX
        self._episode_length[new_index], self._is_valid_start[new_index] = 0, False
        # An n-step return must stop wherever any agent bootstraps. Chunks span episodes.
        self._stops_sequence[index] = self.mode != "chunks" and done
        if self.mode == "transitions":
            self._stops_sequence[index] |= to_numpy(steps.truncated_mask.any(-1))
        if self.mode != "episodes":
            self._is_valid_start[index[:-1]] = ~done[:-1]

        # For each step, the row and the runner's row at which its episode started.
        is_start = np.concatenate([np.full((1, num_envs), start_row == 0), done[:-1]])
        runner_rows = np.broadcast_to(start_row + np.arange(length)[:, None], rows.shape)
        starts = np.where(is_start, [rows, runner_rows], NULL_INDEX)
        if tail:
            starts[:, 0] = tail.episode_start_rows, tail.episode_start_runner_rows
        first_rows, first_runner_rows = starts = np.maximum.accumulate(starts, axis=1)
        self._tails[runner_index] = Tail(start_row + length - 1, rows[-1], *starts[:, -1])
        if self.mode == "episodes":
            is_whole = done & (first_rows >= max(0, self.num_rows_written - self.capacity))
            first_index = first_rows[is_whole] % self.capacity
            self._episode_length[first_index] = (runner_rows - first_runner_rows)[is_whole]
            self._is_valid_start[first_index] = True

    def _sample_starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample valid start indices uniformly, by rejection."""
        starts, num_rows = np.zeros(0, np.int64), len(self)
        size = 2 * count * num_rows // self.num_valid_starts
        while len(starts) < count:
            candidates = (
                rng.integers(num_rows, size=size)
                if self._with_replacement
                else _get_cyclic_indices(self._last_start, size, num_rows)
            )
            starts = np.concatenate([starts, candidates[self._is_valid_start[candidates]]])[:count]
            self._last_start = int((starts if len(starts) == count else candidates)[-1])
        return starts

    def _get_priority_fields(self, starts: np.ndarray) -> dict[str, Any]:
        """Return a batch's `priority` and `start_index`, which uniform sampling omits."""
        return {}


@compile_kernel()
def _get_window_indices(
    starts: np.ndarray, length: int, next_index: np.ndarray, stops_sequence: np.ndarray
) -> np.ndarray:
    """Return `[length + 1, windows]` indices. A window that ends early repeats its last."""
    indices = np.empty((length + 1, len(starts)), np.int64)
    indices[0] = starts
    for t, window in np.ndindex(length, len(starts)):
        index = indices[t, window]
        has_ended = next_index[index] == NULL_INDEX or (t > 0 and stops_sequence[index])
        indices[t + 1, window] = index if has_ended else next_index[index]
    return indices


def _get_cyclic_indices(previous: int, size: int, num_rows: int) -> np.ndarray:
    """Return the `size` indices after `previous` in a cycle through all of `range(num_rows)`.

    A stride near `num_rows / GOLDEN_RATIO` spreads any part of the cycle evenly over the rows.
    """
    stride = next(s for s in count_from(round(num_rows / GOLDEN_RATIO)) if gcd(s, num_rows) == 1)
    return (previous + stride * np.arange(1, size + 1)) % num_rows


def _write_ring(ring: Any, start: int, steps: Any) -> None:
    """Write the `[T, B]` entries of `steps` to consecutive indices from `start`, cyclically."""
    rows = steps.reshape(len(steps) * steps.shape[1], *steps.shape[2:])
    count = min(len(rows), len(ring) - start)
    ring[start : start + count] = rows[:count]
    if count < len(rows):
        ring[: len(rows) - count] = rows[count:]


def _get_steps(state: StateDict) -> TimeStep[np.ndarray]:
    return TimeStep(*(state["arrays"][name] for name in TimeStep._fields))


def _select_stored(steps: TimeStep[Any], mode: ReplayMode) -> TimeStep[Any]:
    """Drop the hidden state of whole episodes, which start from zeros."""
    return steps._replace(hidden_state=steps.hidden_state[..., :0]) if mode == "episodes" else steps
