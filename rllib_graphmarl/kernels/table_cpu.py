"""Numba loops for the Q-table: hash lookup and the Q-learning update."""

import numpy as np
from numba import uint64
from numpy import ndarray

from rllib_graphmarl.kernels.jit import compile_kernel

DEFAULT_ROW = 0
"""The row of every observation that is not in the table. Its values stay 0."""


@compile_kernel()
def find_rows(keys: ndarray, obs_bits: ndarray, insert_mask: ndarray, capacity: int) -> ndarray:
    """Return the `[B, N]` row of each pair of agent and observation, by linear probing.

    Args:
        keys: The hash in each row, or 0 if it is free. `keys[DEFAULT_ROW]` counts the used rows.
        obs_bits: `[B, N, D]` observations, reinterpreted as integers.
        insert_mask: `[B, N]`, True where a missing pair is inserted.
        capacity: Maximum number of used rows.
    """
    rows = np.full(insert_mask.shape, DEFAULT_ROW)
    for team, agent in np.ndindex(insert_mask.shape):
        digest = uint64(agent + 1) * uint64(0xD1B54A32D192ED03)
        for word in obs_bits[team, agent]:
            digest = (digest ^ uint64(word)) * uint64(0x9E3779B97F4A7C15)
            digest ^= digest >> uint64(29)
        key = np.int64(digest >> uint64(2)) + 1
        row = 1 + key % (len(keys) - 1)
        while keys[row] and keys[row] != key:
            row = 1 + row % (len(keys) - 1)
        if not keys[row] and insert_mask[team, agent] and keys[DEFAULT_ROW] < capacity:
            keys[row] = key
            keys[DEFAULT_ROW] += 1
        if keys[row]:
            rows[team, agent] = row
    return rows


@compile_kernel()
def update_q_values(q_table: ndarray, transitions: tuple[ndarray, ...], lr: float) -> ndarray:
    """Apply Watkins' update to `q_table` for each transition in order, and return the TD errors.

    Args:
        q_table: `[rows, A]` Q-values.
        transitions: Arrays of row, action, reward, discount, next row and next action mask.
        lr: The step size (alpha).
    """
    row, action, reward, discount, next_row, next_mask = transitions
    td_errors = np.empty(len(row))
    for i in range(len(row)):
        next_value = q_table[next_row[i]][next_mask[i]].max() if next_mask[i].any() else 0.0
        td_errors[i] = reward[i] + discount[i] * next_value - q_table[row[i], action[i]]
        q_table[row[i], action[i]] += lr * td_errors[i]
    return td_errors
