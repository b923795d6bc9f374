"""Random numbers as a pure function of a counter, so that a CUDA graph can draw them."""

from math import prod, tau

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64
MIX_STEPS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
"""The shifts and multipliers of SplitMix64 (Steele et al., 2014), as signed integers."""
MANTISSA_BITS = 24


class CounterNoise:
    """The sampling methods of `numpy.random.Generator`, for float32 tensors on a device."""

    def __init__(self, device: torch.device) -> None:
        self.counter = torch.zeros((), dtype=torch.int64, device=device)

    def seed_from(self, rng: np.random.Generator) -> None:
        """Move the counter to a random position, so that `rng` is the only state to save."""
        self.counter.fill_(int(rng.integers(2**62)))

    def random(self, size: tuple[int, ...], dtype: DTypeLike = np.float32, /) -> Tensor:
        count = prod(size)
        bits = (
            torch.arange(1, count + 1, device=self.counter.device) + self.counter
        ) * GOLDEN_GAMMA
        self.counter.add_(count)
        for shift, multiplier in MIX_STEPS:
            bits = (bits ^ _shift_right(bits, shift)) * multiplier
        return (_shift_right(bits, 64 - MANTISSA_BITS).float() / 2**MANTISSA_BITS).view(size)

    def standard_exponential(self, size: tuple[int, ...], dtype: DTypeLike, /) -> Tensor:
        return -(1 - self.random(size)).log()

    def standard_normal(self, size: tuple[int, ...], dtype: DTypeLike, /) -> Tensor:
        """Use the Box-Muller transform."""
        radius_uniform, angle_uniform = self.random((2, *size))
        return (-2 * (1 - radius_uniform).log()).sqrt() * (tau * angle_uniform).cos()


type RandomGenerator = np.random.Generator | CounterNoise


def sample_uniform(rng: RandomGenerator, size: tuple[int, ...], device: torch.device) -> Tensor:
    """Return float32 samples from [0, 1) on `device`."""
    return torch.as_tensor(rng.random(tuple(size), np.float32), device=device)


def _shift_right(bits: Tensor, shift: int) -> Tensor:
    """Shift in zeros, as for an unsigned integer."""
    return (bits >> shift) & (2 ** (64 - shift) - 1)
