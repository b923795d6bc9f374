import json
from math import inf, nan

import numpy as np

from rllib_graphmarl.checkpoints.serialization import is_serializable, read_state, write_state


def test_state_round_trips_through_strict_json(tmp_path):
    state = {
        "runners": {0: (1, [2.5, None, True]), ("a", 1): {"$tuple": "text"}},
        "numbers": [nan, -inf, 2**100, np.float32(0.5)],
        "arrays": {
            "scalar": np.array(3.0),
            "empty": np.zeros((2, 0), np.int8),
            "strided": np.arange(6).reshape(2, 3).T,
            "text": np.array(["a", "bc"]),
            "objects": np.array([[1, "a"], [None, 2]], object),
        },
        "buffers": {"../group": np.eye(2, dtype=bool), "empty": np.zeros((3, 0))},
    }
    assert is_serializable(state)
    names = write_state(tmp_path / "state.json", state)
    assert sorted(names) == sorted(path.name for path in tmp_path.iterdir())
    json.dumps(json.loads((tmp_path / "state.json").read_text()), allow_nan=False)
    restored = read_state(tmp_path / "state.json")
    np.testing.assert_equal(restored, state)
    assert restored["runners"] == state["runners"]
    for name, array in state["arrays"].items():
        np.testing.assert_array_equal(restored["arrays"][name], array, strict=True)


def test_unknown_object_is_stored_as_its_repr(tmp_path):
    state = {"metrics": {"item": range(2)}}
    assert not is_serializable(state)
    write_state(tmp_path / "state.json", state)
    assert read_state(tmp_path / "state.json") == {"metrics": {"item": "range(0, 2)"}}
