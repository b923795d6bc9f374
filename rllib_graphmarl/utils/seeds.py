"""Independent random streams from one seed."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np
import torch


class SeedStream(IntEnum):
    """The consumers of random numbers. Changing a value changes the results of every seed."""

    ENVIRONMENT = 0
    ACTING = 1
    EVALUATION = 2
    WEIGHTS = 3
    REPLAY = 4
    LEARNER = 5
    GLOBAL = 6


def make_seed_sequence(seed: int, stream: SeedStream, *indices: int) -> np.random.SeedSequence:
    """Return a sequence that is independent of those for any other arguments, even `seed + 1`."""
    return np.random.SeedSequence(seed, spawn_key=(stream, *indices))


def generate_seed() -> int:
    """Return a seed from the operating system's entropy."""
    return int(np.random.default_rng().integers(2**31))


def seed_global_generators(seed_sequence: np.random.SeedSequence) -> None:
    """Seed `random` and `np.random`, which many environments use instead of `reset`'s seed."""
    seed = int(seed_sequence.generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)


class GlobalRandomState:
    """A private copy of the states of `random`, `np.random` and torch's CPU generator."""

    def __init__(self) -> None:
        self._store_states()

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Continue the global generators from this copy, and update it after the block."""
        random.setstate(self._python_state)
        np.random.set_state(self._numpy_state)
        torch.set_rng_state(self._torch_state)
        try:
            yield
        finally:
            self._store_states()

    def _store_states(self) -> None:
        self._python_state, self._numpy_state = random.getstate(), np.random.get_state(legacy=False)
        self._torch_state = torch.get_rng_state()
