"""The columns of a network's output, of an action mask and of an encoded action."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, zip_longest
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ActionLayout:
    """One column per value of each discrete component, then one per continuous dimension.

    An action of a single discrete component is an index. Any other is a float vector with these
    columns: one-hot for each component, and in [-1, 1] for each dimension. Methods take NumPy
    arrays or tensors, and process consecutive components of equal size in one operation.
    """

    discrete: tuple[int, ...] = ()
    """The number of values of each of the C discrete components."""
    continuous: int = 0
    """The number D of continuous dimensions."""

    @cached_property
    def num_logits(self) -> int:
        """The number L of discrete columns."""
        return sum(self.discrete)

    @cached_property
    def size(self) -> int:
        """The number A of columns."""
        return self.num_logits + self.continuous

    @cached_property
    def is_index(self) -> bool:
        """Whether an action is an index instead of a vector."""
        return len(self.discrete) == 1 and not self.continuous

    @cached_property
    def is_composite(self) -> bool:
        """Whether an action is a vector with one-hot components."""
        return bool(self.discrete) and not self.is_index

    @cached_property
    def starts(self) -> list[int]:
        """The first column of each component, then that of the continuous dimensions."""
        return [0, *accumulate(self.discrete)]

    @cached_property
    def blocks(self) -> list[tuple[int, int, int]]:
        """The first component, the count and the size of each run of components of equal size."""
        runs = [(len(list(run)), size) for size, run in groupby(self.discrete)]
        firsts = accumulate((count for count, _ in runs), initial=0)
        return [(first, *run) for first, run in zip(firsts, runs, strict=False)]

    def __str__(self) -> str:
        if not self.is_composite:
            return f"{self.size} {'discrete' if self.is_index else 'continuous'} actions"
        dimensions = f" and {self.continuous} continuous dimensions" * bool(self.continuous)
        return f"action components of sizes {list(self.discrete)}{dimensions}"

    def get_columns(self, subset: ActionLayout) -> np.ndarray:
        """Return the indices of the columns of `subset`, from which this layout was merged."""
        spans = [
            *zip(self.starts, subset.discrete, strict=False),
            (self.num_logits, subset.continuous),
        ]
        return np.concatenate([np.arange(start, start + size) for start, size in spans])

    def split_blocks(self, values: Any) -> list[Any]:
        """Return the discrete columns of `values`, as `[..., count, size]` for each block."""
        return [
            values[..., self.starts[first] : self.starts[first + count]].reshape(
                *values.shape[:-1], count, size
            )
            for first, count, size in self.blocks
        ]

    def find_indices(self, scores: Any) -> Any:
        """Return `[..., C]`: the index of the highest of `scores` in each component."""
        return concatenate_columns([block.argmax(-1) for block in self.split_blocks(scores)])

    def reduce_any(self, mask: Any) -> Any:
        """Return `[..., C]`: whether `mask` is True in any column of each component."""
        return concatenate_columns([block.any(-1) for block in self.split_blocks(mask)])

    def encode_indices(self, indices: Any) -> Any:
        """Return `[..., C]` `indices` as boolean one-hot `[..., L]` columns."""
        arange, parts = _get_module(indices).arange, []
        for first, count, size in self.blocks:
            values = arange(size, device=indices.device)
            one_hot = indices[..., first : first + count, None] == values
            parts.append(one_hot.reshape(*indices.shape[:-1], count * size))
        return concatenate_columns(parts)

    def decode_actions(self, actions: Any) -> Any:
        """Return `actions` with indices for components, and continuous values clipped to [-1, 1].

        A composite action becomes `[..., C + D]`, which is integer if D is 0.
        """
        if not self.is_composite:
            return actions if self.is_index else actions.clip(-1, 1)
        indices, values = self.find_indices(actions), actions[..., self.num_logits :].clip(-1, 1)
        # ONNX concatenates only equal dtypes.
        return concatenate_columns([1.0 * indices, values]) if self.continuous else indices


def merge_layouts(layouts: Iterable[ActionLayout]) -> ActionLayout:
    """Return the smallest layout that holds each of `layouts`, padded component by component."""
    distinct = set(layouts)
    sizes = zip_longest(*(layout.discrete for layout in distinct), fillvalue=0)
    return ActionLayout(tuple(map(max, sizes)), max(layout.continuous for layout in distinct))


def concatenate_columns(parts: Sequence[Any]) -> Any:
    """Concatenate arrays or tensors along their last axis."""
    return parts[0] if len(parts) == 1 else _get_module(parts[0]).concatenate(parts, -1)


def _get_module(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return np
    import torch

    return torch
