"""Converts each supported action mask layout to one mask over the columns of an action."""

from collections.abc import Mapping, Sequence
from functools import reduce
from math import prod
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete

from rllib_graphmarl.data.action_codec import ActionCodec


def flatten_masks(codec: ActionCodec, masks: Sequence[Any]) -> np.ndarray:
    """Return `flatten_mask` of each of `masks` as a row. Unequal shapes raise ValueError too."""
    if isinstance(codec.space, Discrete) and set(map(type, masks)) == {np.ndarray}:
        return np.array(masks).reshape(len(masks), -1)
    return np.array([flatten_mask(codec, mask) for mask in masks])


def flatten_mask(codec: ActionCodec, mask: Any) -> np.ndarray:
    """Return a mask with one value per discrete column of `codec.layout`.

    Raises:
        ValueError: If the layout is unknown. The message continues "The action mask ...".
    """
    space = codec.space
    if mask is None or not codec.layout.discrete:
        return np.ones(codec.layout.num_logits, bool)
    if isinstance(space, Discrete):
        try:
            return np.ravel(mask)
        except ValueError:
            raise ValueError(f"must be one array for {space}, not {mask!r:.60}.") from None
    if isinstance(space, Dict) and isinstance(mask, Mapping):
        if unknown := [key for key in mask if key not in codec.parts]:
            raise ValueError(f"has the key {unknown[0]!r}, which is not in {list(codec.parts)}.")
        return _join_subspaces(codec, list(map(mask.get, codec.parts)))
    if isinstance(mask, Mapping):
        raise ValueError(f"is a dict, but {space} is not a Dict.")
    return _read_joint_mask(space, mask) if codec.is_joint else _read_components(codec, mask)


def is_joint_mask(space: Space[Any], mask: Any) -> bool:
    """Return True if `mask` can only be one value per combination of a `MultiDiscrete`."""
    if not isinstance(space, MultiDiscrete) or mask is None:
        return False
    sizes, lengths = space.nvec.ravel().tolist(), list(map(len, _collect_vectors(mask)))
    return len(set(lengths)) == 1 and sum(sizes) != sum(lengths) == prod(sizes)


def _read_components(codec: ActionCodec, mask: Any) -> np.ndarray:
    """Read one mask per component (listed, stacked or concatenated), or one per subspace."""
    space, sizes, total = codec.space, list(codec.layout.discrete), codec.layout.num_logits
    if isinstance(mask, np.ndarray) and mask.shape == (total,):
        return mask
    vectors = _collect_vectors(mask)
    if (lengths := list(map(len, vectors))) in (sizes, [total]):
        return np.concatenate(vectors)
    if codec.parts and isinstance(mask, tuple | list) and len(mask) == len(codec.parts):
        return _join_subspaces(codec, mask)
    if lengths == [max(sizes)] * len(sizes):  # Stacked, and padded to the largest component.
        return np.concatenate([row[:size] for row, size in zip(vectors, sizes, strict=True)])
    if isinstance(space, MultiBinary) and sum(lengths) == len(sizes):
        return _read_binary_mask(np.concatenate(vectors))
    hint = f" To mask combinations, set max_joint_actions={sum(lengths)}."
    raise ValueError(
        f"has the lengths {lengths}. {space} takes one mask per component, of lengths {sizes}, or "
        f"their concatenation, of length {total}.{hint * is_joint_mask(space, mask)}"
    )


def _join_subspaces(codec: ActionCodec, masks: Sequence[Any]) -> np.ndarray:
    columns = []
    for (key, part), mask in zip(codec.parts.items(), masks, strict=True):
        columns.append(values := flatten_mask(part, mask))
        if len(values) != part.layout.num_logits:
            raise ValueError(f"has {len(values)} values for {key!r}, not {part.layout.num_logits}.")
    return np.concatenate(columns)


def _read_binary_mask(values: np.ndarray) -> np.ndarray:
    """Read one value per bit: a boolean that allows a 1, or Gymnasium's 0, 1 and 2 (either)."""
    if values.dtype != bool and values.max() == 1:
        raise ValueError(
            f"is ambiguous: in {values.tolist()}, a 1 can allow a bit or, as in Gymnasium, force "
            "it. Return booleans to allow bits, or a pair [allows 0, allows 1] for each bit."
        )
    return np.stack([(values != 1) | (values.dtype == bool), values != 0], -1).ravel()


def _read_joint_mask(space: Any, mask: Any) -> np.ndarray:
    """Read one mask per dimension of a `MultiDiscrete`, or one value per combination."""
    sizes = space.nvec.ravel().tolist()
    # Two common layouts skip the general parser: this runs for every agent in every step.
    if isinstance(mask, np.ndarray):
        if mask.shape == (prod(sizes),) != (sum(sizes),):
            return mask
    elif isinstance(mask, tuple) and [getattr(part, "size", 0) for part in mask] == sizes:
        return _combine_dimensions(mask)
    parts = _collect_vectors(mask)
    if isinstance(mask, tuple | list) and list(map(len, parts)) == sizes:
        return _combine_dimensions(parts)
    # A tuple of several vectors is Gymnasium's per-dimension layout, so it is unambiguous.
    if len({len(part) for part in parts}) == 1 and not (isinstance(mask, tuple) and len(parts) > 1):
        values = np.concatenate(parts).astype(bool)
        is_joint = len(values) == prod(sizes)
        if len(values) == sum(sizes) and len(parts) in (1, len(sizes)):
            combined = _combine_dimensions(np.split(values, np.cumsum(sizes[:-1], dtype=int)))
            if not is_joint:
                return combined
            # Both layouts match. A per-dimension mask that allows no action cannot be intended.
            if combined.any() and not np.array_equal(values, combined):
                raise ValueError(
                    f"is ambiguous: for {space}, {values.astype(int).tolist()} can be one mask per "
                    "dimension or one value per combination. Return a tuple with one mask per "
                    f"dimension, or use the action space Discrete({len(values)}) to mask "
                    "combinations."
                )
        if is_joint:
            return values
    raise ValueError(
        f"has the lengths {[len(part) for part in parts]}. {space} takes one mask per dimension, "
        f"of lengths {sizes}; their concatenation, of length {sum(sizes)}; or one value per "
        f"combination, of length {prod(sizes)}."
    )


def _collect_vectors(mask: Any) -> list[Any]:
    """Return the innermost sequences of a nested, possibly ragged, mask."""
    if mask is None or isinstance(mask, Mapping):
        return [()]
    if not isinstance(mask, tuple | list):
        mask = np.atleast_1d(mask)
        if mask.dtype != object:
            return list(mask.reshape(-1, mask.shape[-1]))
    if len(mask) and (mask[0] is None or hasattr(mask[0], "__len__")):
        return [vector for part in mask for vector in _collect_vectors(part)]
    return [mask]


def _combine_dimensions(parts: Sequence[Any]) -> np.ndarray:
    return np.asarray(reduce(np.multiply.outer, parts)).ravel()
