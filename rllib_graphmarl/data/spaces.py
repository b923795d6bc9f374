"""Converts Gymnasium spaces and their values to flat arrays, and spaces to JSON."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import iterate

from rllib_graphmarl.utils.errors import UserError

MAX_ACTIONS = 30_000
MASK_KEY = "action_mask"


class Image(NamedTuple):
    """The offset and shape of an image or grid in a flat observation."""

    start: int
    shape: tuple[int, int, int]
    channels_first: bool

    @property
    def stop(self) -> int:
        return self.start + prod(self.shape)

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        """Height and width."""
        return self.shape[1:] if self.channels_first else self.shape[:2]

    @property
    def channels(self) -> int:
        return self.shape[0 if self.channels_first else 2]


class PaddedSequence(spaces.Sequence):
    """A `Sequence` whose flat form has `max_length` rows: a 1 and an element, or zeros."""

    def __init__(self, space: Space[Any], max_length: int, *, stack: bool) -> None:
        super().__init__(space, stack=stack)
        self.max_length, self.row_size = max_length, 1 + spaces.flatdim(space)

    @property
    def is_np_flattenable(self) -> bool:
        return True

    def list_elements(self, value: Any) -> list[Any]:
        """Return the elements of `value`, which is a tuple of them or stacked."""
        return list(iterate(self.stacked_feature_space, value) if self.stack else value)


@spaces.flatdim.register
def _get_sequence_size(space: PaddedSequence) -> int:
    return space.max_length * space.row_size


@spaces.flatten.register
def _flatten_sequence(space: PaddedSequence, value: Any) -> np.ndarray:  # type: ignore[misc]
    elements = space.list_elements(value)
    if len(elements) > space.max_length:
        raise ValueError(
            f"a Sequence has {len(elements)} elements, and max_sequence_length={space.max_length}"
        )
    rows = np.zeros((space.max_length, space.row_size), np.float32)
    for row, element in zip(rows, elements, strict=False):
        row[0], row[1:] = 1, flatten_value(space.feature_space, element).reshape(len(row) - 1)
    return rows.ravel()


@spaces.flatten_space.register
def _flatten_sequence_space(space: PaddedSequence) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, (spaces.flatdim(space),))


def find_images(space: Space[Any], start: int = 0) -> tuple[Image, ...]:
    """Return each 3-D Box and each 2-D uint8 Box in `space`, with offsets counted from `start`.

    Channels are first if the first axis is shorter than the last and differs from the second.
    """
    if isinstance(space, spaces.Dict | spaces.Tuple):
        images: tuple[Image, ...] = ()
        for _, part in get_subspaces(space):
            images += find_images(part, start)
            start += spaces.flatdim(part)
        return images
    if not isinstance(space, spaces.Box):
        return ()
    shape = space.shape + (1,) * (len(space.shape) == 2 and space.dtype == np.uint8)
    if len(shape) != 3:
        return ()
    first, second, third = shape
    return (Image(start, (first, second, third), first != second and first < third),)


def list_fields(space: Space[Any], name: str = "") -> tuple[tuple[str, tuple[int, ...], bool], ...]:
    """Return each leaf's path, its shape in the flat form, and whether it is a `Sequence`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        paths = ((f"{name}/{key}" if name else str(key), s) for key, s in get_subspaces(space))
        return tuple(field for path, part in paths for field in list_fields(part, path))
    shape = space.shape if isinstance(space, spaces.Box | spaces.MultiBinary) else None
    if isinstance(space, PaddedSequence):
        shape = space.max_length, space.row_size
    sizes = tuple(map(int, shape or (spaces.flatdim(space),)))
    return ((name or "obs", sizes, isinstance(space, PaddedSequence)),)


def remove_action_mask(space: Space[Any]) -> Space[Any]:
    """Return an observation space without PettingZoo's `action_mask` entry."""
    if isinstance(space, spaces.Dict) and MASK_KEY in space.spaces:
        return spaces.Dict([(k, part) for k, part in space.spaces.items() if k != MASK_KEY])
    return space


def get_observation_size(space: Space[Any]) -> int:
    """Return the flat size of `space`. Raise UserError if it is not supported."""
    to_json(space, bounds=False)  # Fail before training if the policy could not be saved.
    return spaces.flatdim(space)


def get_storage_dtype(observation_spaces: Sequence[Space[Any]]) -> np.dtype:
    """Return the spaces' common dtype if it has one byte, otherwise float32."""
    distinct = {id(space): space for space in observation_spaces}.values()
    dtypes = (spaces.flatten_space(space).dtype for space in distinct)
    dtype = np.result_type(*(dtype for dtype in dtypes if dtype is not None))
    return dtype if dtype.itemsize == 1 else np.dtype(np.float32)


def flatten_value(space: Space[Any], value: Any) -> np.ndarray:
    """Return `value`, an element of `space`, as a vector."""
    return flatten_values(space, [value])[0]


def flatten_values(space: Space[Any], values: Sequence[Any]) -> np.ndarray:
    """Return a row for each of `values`, which are elements of `space` with equal shapes.

    Each leaf of `space` is converted once, for all `values`.
    """
    count = len(values)
    match space:
        case spaces.Box():
            array = np.array(values)
            if array.ndim - 1 == len(space.shape) == 3 and array.shape[1:] != space.shape:
                raise ValueError(f"its shape is {array.shape[1:]}, not {space.shape}")
            return array.reshape(count, -1)
        case spaces.Discrete() | spaces.MultiDiscrete():
            return _encode_one_hot(space, np.array(values))
        case spaces.MultiBinary():
            return np.array(values, space.dtype).reshape(count, -1)
        case spaces.Dict() | spaces.Tuple():
            parts = get_subspaces(space)
            return np.concatenate([flatten_values(s, [v[k] for v in values]) for k, s in parts], 1)
    return np.array([spaces.flatten(space, value) for value in values])


def _encode_one_hot(space: spaces.Discrete | spaces.MultiDiscrete, rows: np.ndarray) -> np.ndarray:
    """Concatenate the one-hot vectors of each row's values. Raise ValueError if one is invalid."""
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
    rows = rows.reshape(len(rows), len(sizes))
    indices = rows - np.array(space.start, np.int64).ravel()
    if (is_invalid := (indices < 0) | (indices >= sizes)).any():
        raise ValueError(f"{rows[is_invalid][0]} is out of range for {space}")
    one_hot = np.zeros((len(rows), sizes.sum()), space.dtype)
    one_hot[np.arange(len(rows))[:, None], sizes.cumsum() - sizes + indices] = 1
    return one_hot


def partition_spaces(agent_spaces: Sequence[Space[Any]], *, bounds: bool) -> list[int]:
    """Return the index of the first space with the same `to_json`, for each of `agent_spaces`."""
    distinct = {id(space): space for space in agent_spaces}
    texts = {key: repr(to_json(space, bounds=bounds)) for key, space in distinct.items()}
    first_indices: dict[str, int] = {}
    return [first_indices.setdefault(texts[id(s)], i) for i, s in enumerate(agent_spaces)]


def get_subspaces(space: spaces.Dict | spaces.Tuple) -> list[tuple[str | int, Space[Any]]]:
    """Return the `(key, subspace)` pairs of a Dict, or the `(index, subspace)` of a Tuple."""
    return list(parts.items() if isinstance(parts := space.spaces, dict) else enumerate(parts))


def to_env_action(space: Space[Any], action: Any) -> Any:
    """Convert an action index, or a padded vector in [-1, 1], to an element of `space`.

    Except for a `Discrete` space, `action` may have leading batch axes.
    """
    if isinstance(space, spaces.Discrete):
        return int(action) + int(space.start)
    action = np.asarray(action)
    if isinstance(space, spaces.MultiDiscrete):
        indices = np.stack(np.unravel_index(action.astype(np.int64), space.nvec.ravel()), -1)
        return (indices.reshape(action.shape + space.shape) + space.start).astype(space.dtype)
    assert isinstance(space, spaces.Box)
    values = action[..., : space.low.size].reshape(action.shape[:-1] + space.shape)
    fraction = (np.minimum(np.maximum(values, -1), 1) + 1) / 2  # Faster than `clip`.
    scaled = (1 - fraction) * space.low + fraction * space.high
    scaled = scaled if space.low.dtype.kind == "f" else scaled.round()
    return np.asarray(np.minimum(np.maximum(scaled, space.low), space.high), space.dtype)


def to_json(space: Space[Any], *, bounds: bool) -> dict[str, Any]:
    """Describe `space` as JSON. A Box includes `low` and `high` only if `bounds` is True."""
    match space:
        case spaces.Box():
            limits = {"low": space.low.tolist(), "high": space.high.tolist()} if bounds else {}
            return {"type": "Box", "shape": space.shape, "dtype": str(space.dtype), **limits}
        case spaces.Discrete():
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
        case spaces.MultiDiscrete():
            sizes = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
            return {"type": "MultiDiscrete", "dtype": str(space.dtype), **sizes}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "shape": space.shape}
        case PaddedSequence():
            parts = [to_json(space.feature_space, bounds=bounds)]
            length = {"max_length": space.max_length, "stack": space.stack}
            return {"type": "Sequence", "parts": parts, **length}
        case spaces.Tuple():
            return {"type": "Tuple", "parts": [to_json(s, bounds=bounds) for s in space.spaces]}
        case spaces.Dict():
            items = [[key, to_json(s, bounds=bounds)] for key, s in space.spaces.items()]
            return {"type": "Dict", "parts": items}
    raise UserError(
        f"The space {space} is not supported. "
        "Use Box, Discrete, MultiDiscrete or MultiBinary, or a Dict, Tuple or Sequence of them."
    )


def from_json(data: dict[str, Any]) -> Space[Any]:
    """Invert `to_json`. A Box without bounds gets [0, 1]."""
    match data["type"]:
        case "Box":
            shape, dtype = tuple(data["shape"]), np.dtype(data["dtype"])
            low = np.full(shape, data.get("low", 0), dtype)
            return spaces.Box(low, np.full(shape, data.get("high", 1), dtype), shape, dtype.type)
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], data["dtype"], start=data["start"])
        case "MultiBinary":
            return spaces.MultiBinary(data["shape"])
        case "Sequence":
            element_space = from_json(data["parts"][0])
            return PaddedSequence(element_space, data["max_length"], stack=data["stack"])
        case "Tuple":
            return spaces.Tuple([from_json(part) for part in data["parts"]])
        case "Dict":
            return spaces.Dict([(key, from_json(part)) for key, part in data["parts"]])
    raise ValueError(f"unknown space type {data['type']!r}")
