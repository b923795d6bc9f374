"""Nested state as JSON, with its arrays in safetensors and `.npy` files.

A value that JSON lacks becomes a one-key object: `$tensor`, `$npy`, `$tuple`, `$dict` (keys that
are not strings), `$float` (NaN and infinity) or `$objects` (an array of Python objects).
"""

import json
from collections import defaultdict, deque
from collections.abc import Mapping
from functools import cache
from math import isfinite
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

BUFFERS = "buffers"
"""The component whose arrays are `.npy` files, so that no copy of a replay buffer is in memory."""
SEQUENCE_TYPES = list | tuple | deque


def is_serializable(value: object) -> bool:
    """Return whether `write_state` preserves `value`. It stores other objects as their `repr`."""
    if isinstance(value, np.ndarray):
        return value.dtype != object or is_serializable(value.tolist())
    if isinstance(value, Mapping | SEQUENCE_TYPES):
        return all(map(is_serializable, value.items() if isinstance(value, Mapping) else value))
    return isinstance(value, str | int | float | np.number | np.bool_ | None)


def write_state(file: Path, state: Mapping[str, Any]) -> list[str]:
    """Write `state` to the JSON `file` and to array files beside it, and return their names."""
    tensors: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    npy_arrays: dict[str, np.ndarray] = {}

    def encode_array(array: np.ndarray, path: tuple[str, ...]) -> dict[str, Any]:
        if array.dtype == object:
            return {"$objects": [array.shape, encode_value(list(array.flat), path)]}
        array = np.asarray(array, order="C")
        if path[0] == BUFFERS or array.dtype.kind not in "biuf":
            npy_arrays[name := f"{file.stem}.{len(npy_arrays)}.npy"] = array
            return {"$npy": name}
        name, key = f"{file.stem}.{path[0]}.safetensors", "/".join(path[1:])
        tensors[name][key] = array
        return {"$tensor": [name, key]}

    def encode_value(value: Any, path: tuple[str, ...]) -> Any:
        match value := value.item() if isinstance(value, np.generic) else value:
            case np.ndarray():
                return encode_array(value, path)
            case Mapping():
                items = {key: encode_value(item, (*path, str(key))) for key, item in value.items()}
                if all(isinstance(key, str) and not key.startswith("$") for key in items):
                    return items
                return {"$dict": [[encode_value(key, path), items[key]] for key in items]}
            case list() | tuple() | deque():
                values = [encode_value(item, (*path, str(i))) for i, item in enumerate(value)]
                return {"$tuple": values} if isinstance(value, tuple) else values
            case float() if not isfinite(value):
                return {"$float": str(value)}
        return value if is_serializable(value) else repr(value)

    file.write_text(json.dumps(encode_value(state, ())), encoding="utf-8")
    for name, arrays in tensors.items():
        file.with_name(name).write_bytes(safetensors.numpy.save(arrays))
    for name, array in npy_arrays.items():
        with file.with_name(name).open("wb") as stream:
            # `np.save` would hide the cause of a failed write.
            header = np.lib.format.header_data_from_array_1_0(array)
            np.lib.format.write_array_header_1_0(stream, header)
            stream.write(array.reshape(-1).view(np.uint8).data)
    return [file.name, *tensors, *npy_arrays]


def read_state(file: Path) -> dict[str, Any]:
    """Return what `write_state` wrote. The arrays of `.npy` files are memory-mapped."""
    load_tensors = cache(lambda name: safetensors.numpy.load_file(file.with_name(name)))

    def decode_object(data: dict[str, Any]) -> Any:
        match data:
            case {"$tensor": [name, key]}:
                return load_tensors(name)[key]
            case {"$npy": name}:
                return np.load(file.with_name(name), mmap_mode="r")
            case {"$objects": [shape, items]}:
                return np.fromiter(items, object).reshape(shape)
            case {"$dict": items}:
                return dict(items)
            case {"$tuple": items}:
                return tuple(items)
            case {"$float": text}:
                return float(text)
        return data

    return json.loads(file.read_bytes(), object_hook=decode_object)
