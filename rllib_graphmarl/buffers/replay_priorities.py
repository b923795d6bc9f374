"""Proportional prioritized replay (Schaul et al., 2016)."""

from typing import Any

import numpy as np
from torch import Tensor

from rllib_graphmarl.buffers.replay_storage import ReplayMode, ReplayStorage
from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.kernels.arrays import to_numpy
from rllib_graphmarl.utils.state_dicts import StateDict

MIN_TD_ERROR = 1e-3
"""Added to each absolute TD error, so that every window can be sampled."""


class PrioritizedReplayStorage(ReplayStorage):
    """Samples a window in proportion to the priority of its first row.

    The distribution changes only in `add`. Updates therefore never wait for a device or a remote
    learner, a TD error never refers to an overwritten row, and prefix sums replace a sum tree.

    Args:
        capacity: The number of rows.
        mode: The kind of window.
        length: That of `ReplayStorage`.
        exponent: A priority is the absolute TD error to this power.
    """

    def __init__(self, capacity: int, mode: ReplayMode, length: int, exponent: float) -> None:
        super().__init__(capacity, mode, length)
        self._exponent = exponent
        self._priority = np.ones(capacity, np.float32)
        self._sampling_priority = self._priority.copy()
        """`_priority` as of the last `add`."""
        self._prefix_sums = np.zeros(0)
        self._unread_errors: list[tuple[np.ndarray, Tensor]] = []

    def record_td_errors(self, start_index: np.ndarray, td_errors: Tensor) -> None:
        """Queue the absolute `td_errors` of a batch's windows, without waiting for their device."""
        self._unread_errors.append((start_index, td_errors))

    def add_steps(self, steps: TimeStep[Any], runner_index: int, start_row: int) -> None:
        """Store `steps` with the highest priority of any window."""
        self._read_td_errors()
        size, first_row = len(self), self.num_rows_written
        max_priority = (self._priority[:size] * self._is_valid_start[:size]).max(initial=0) or 1
        super().add_steps(steps, runner_index, start_row)
        self._priority[np.arange(first_row, self.num_rows_written) % self.capacity] = max_priority
        self._sampling_priority[: len(self)] = self._priority[: len(self)]
        self._update_prefix_sums()

    def get_state(self, *, copy: bool = True) -> StateDict:
        self._read_td_errors()
        return super().get_state(copy=copy)

    def set_state(self, state: StateDict) -> None:
        """Restore the rows. Those of a uniform storage get equal priorities."""
        ones = np.ones(len(state["arrays"]["is_valid_start"]), np.float32)
        arrays = {"priority": ones, "sampling_priority": ones} | state["arrays"]
        super().set_state(state | {"arrays": arrays})
        self._unread_errors.clear()
        self._update_prefix_sums()

    def _get_arrays(self) -> dict[str, Any]:
        priorities = {"priority": self._priority, "sampling_priority": self._sampling_priority}
        return super()._get_arrays() | priorities

    def _sample_starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self._prefix_sums.searchsorted(rng.random(count) * self._prefix_sums[-1], "right")

    def _get_priority_fields(self, starts: np.ndarray) -> dict[str, Any]:
        return {"priority": self._sampling_priority[starts], "start_index": starts}

    def _read_td_errors(self) -> None:
        for start_index, td_errors in self._unread_errors:
            # The learner reports a non-finite error as divergence.
            errors = np.nan_to_num(to_numpy(td_errors), posinf=0)
            self._priority[start_index] = (errors + MIN_TD_ERROR) ** self._exponent
        self._unread_errors.clear()

    def _update_prefix_sums(self) -> None:
        priorities = self._sampling_priority[: len(self)] * self._is_valid_start[: len(self)]
        self._prefix_sums = priorities.cumsum(dtype=np.float64)
