"""Replaces the spaces that a network cannot read as they are."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
from gymnasium import Space, spaces
from pydantic import Field

from rllib_graphmarl.data.spaces import MAX_ACTIONS, PaddedSequence, get_subspaces
from rllib_graphmarl.utils.options import Options, PositiveFloat, PositiveInt


class SpaceOptions(Options):
    max_joint_actions: Annotated[int, Field(ge=0, le=MAX_ACTIONS)] = MAX_ACTIONS
    """A `MultiDiscrete` action with at most this many combinations has one head over them. A
    larger one has one head per component."""
    max_one_hot_size: PositiveInt | None = None
    """A `MultiDiscrete` observation with a larger range is read as numbers, not one-hot."""
    encode_state_images: bool = False
    """Mixers and critics read images in `state_space` as `encoder` reads those in observations."""
    max_sequence_length: Annotated[int, Field(ge=1, le=100_000)] = 16
    """Elements to which a `Sequence` observation is padded. A longer one is an error."""
    unbounded_action_range: PositiveFloat = 10.0
    """Replaces an infinite bound of a `Box` action: its distance from the other bound, or 0."""


def copy_space_options(source: SpaceOptions, **overrides: Any) -> SpaceOptions:
    """Return the `SpaceOptions` attributes of `source`, such as a config, with `overrides`."""
    values = {name: getattr(source, name) for name in SpaceOptions.get_option_types()}
    return SpaceOptions(**values | overrides)


def limit_action_spaces(
    action_spaces: Sequence[Space[Any]], options: SpaceOptions
) -> list[Space[Any]]:
    """Return `action_spaces` with finite bounds."""

    def convert_space(space: Any) -> Space[Any]:
        if not isinstance(space, spaces.Box) or space.is_bounded():
            return space
        below, above = space.bounded_below, space.bounded_above
        extent, dtype = options.unbounded_action_range, space.low.dtype
        low = np.where(below, space.low, np.where(above, space.high, 0) - extent)
        high = np.where(above, space.high, np.where(below, space.low, 0) + extent)
        return spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype.type)

    return _convert_spaces(action_spaces, convert_space)


def convert_observation_spaces(
    observation_spaces: Sequence[Space[Any]], options: SpaceOptions
) -> list[Space[Any]]:
    """Return `observation_spaces` with padded sequences, and with large counts as Boxes."""

    def convert_space(space: Any) -> Space[Any]:
        if isinstance(space, spaces.Sequence):
            element_space = _convert_leaves(space.feature_space, convert_space)
            return PaddedSequence(element_space, options.max_sequence_length, stack=space.stack)
        limit = options.max_one_hot_size
        if isinstance(space, spaces.MultiDiscrete) and limit and space.nvec.max() > limit:
            return spaces.Box(space.start, space.start + (space.nvec - 1), dtype=np.int64)
        return space

    return _convert_spaces(observation_spaces, convert_space)


def _convert_spaces(
    originals: Sequence[Space[Any]], convert: Callable[[Any], Space[Any]]
) -> list[Space[Any]]:
    """Agents that share a space object also share its replacement."""
    distinct = {id(space): space for space in originals}
    converted = {key: _convert_leaves(space, convert) for key, space in distinct.items()}
    return [converted[id(space)] for space in originals]


def _convert_leaves(space: Space[Any], convert: Callable[[Any], Space[Any]]) -> Space[Any]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return convert(space)
    parts: Any = [(key, _convert_leaves(part, convert)) for key, part in get_subspaces(space)]
    if all(part is space[key] for key, part in parts):
        return space
    is_dict = isinstance(space, spaces.Dict)
    return spaces.Dict(parts) if is_dict else spaces.Tuple([part for _, part in parts])
