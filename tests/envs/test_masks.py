import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers import collect_rollout
from tasks import Task

from rllib_graphmarl import UserError

PAIR = Tuple([Discrete(2), Discrete(3)])
HYBRID = Dict(channel=Discrete(2), power=Box(0, 1, (1,)), slot=MultiDiscrete([3]))


def read_allowed_actions(sizes, mask):
    steps = collect_rollout(
        Task, 1, act_space=MultiDiscrete(sizes), get_info=lambda _: {"action_mask": mask}
    )
    return np.flatnonzero(steps.action_mask[0, 0, 0]).tolist()


@pytest.mark.parametrize(
    ("sizes", "mask", "expected"),
    [
        ([2, 3], ([0, 1], [1, 0, 1]), [3, 5]),
        ([2, 3], [np.int8([0, 1]), np.int8([1, 0, 1])], [3, 5]),
        ([2, 3], (np.int8([0, 1]), np.int8([1, 0, 1])), [3, 5]),
        ([2, 3], np.int8([0, 1, 1, 0, 1]), [3, 5]),
        ([2, 3], (0, 1, 1, 0, 1), [3, 5]),
        ([2, 3], np.int8([1, 0, 0, 0, 0, 1]), [0, 5]),
        ([2, 3], [[1, 0, 0], [0, 0, 1]], [0, 5]),
        ([3, 3], np.int8([[0, 1, 0], [1, 0, 1]]), [3, 5]),
        ([[2, 2], [1, 2]], (([0, 1], [1, 0]), ([1], [1, 1])), [4, 5]),
        ([3], np.int8([1, 0, 1]), [0, 2]),
        ([2, 2], ([1, 0], [0, 1]), [1]),
        ([2, 2], [[1, 0], [0, 1]], [1]),
        ([2, 2], np.int8([1, 1, 1, 1]), [0, 1, 2, 3]),  # Both layouts agree.
        ([2, 2], np.int8([1, 1, 0, 0]), [0, 1]),  # The per-dimension layout allows no action.
    ],
)
def test_multi_discrete_mask_is_read_in_every_layout(sizes, mask, expected):
    assert read_allowed_actions(sizes, mask) == expected


@pytest.mark.parametrize(
    ("sizes", "mask", "message"),
    [
        ([2, 2], np.int8([1, 0, 0, 1]), "agent 'a' is ambiguous.*Return a tuple"),
        ([2, 2], np.int8([[1, 0], [0, 1]]), "ambiguous"),
        ([1, 2, 3], np.int8([1, 0, 1, 1, 0, 1]), "ambiguous"),
        ([2, 3], ([1, 1, 0], [1, 1]), r"has the lengths \[3, 2\]"),
        ([2, 3], np.ones(4), "concatenation, of length 5"),
        ([2, 3], np.int8([1, 1, 0, 0, 0]), "allows no action"),
    ],
)
def test_multi_discrete_mask_is_rejected_if_ambiguous_or_invalid(sizes, mask, message):
    with pytest.raises(UserError, match=message):
        read_allowed_actions(sizes, mask)


def read_component_mask(space, mask):
    steps = collect_rollout(Task, 1, act_space=space, get_info=lambda _: {"action_mask": mask})
    return "".join(map(str, steps.action_mask[0, 0, 0].astype(int)))


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (PAIR, (np.int8([0, 1]), np.int8([1, 0, 1])), "01101"),
        (PAIR, [0, 1, 1, 0, 1], "01101"),
        (PAIR, np.int8([[0, 1, 0], [1, 0, 1]]), "01101"),
        (PAIR, (None, [1, 0, 1]), "11101"),
        (HYBRID, {"channel": [0, 1], "power": None, "slot": ([1, 0, 1],)}, "011011"),
        (HYBRID, {"slot": [1, 0, 1]}, "111011"),
        (HYBRID, np.int8([0, 1, 1, 0, 1]), "011011"),
        (MultiBinary(3), np.int8([0, 1, 2]), "100111"),
        (MultiBinary(2), np.array([False, True]), "1011"),
        (MultiBinary(2), [[0, 1], [1, 1]], "0111"),
    ],
)
def test_component_mask_is_read_in_every_layout(space, mask, expected):
    assert read_component_mask(space, mask) == expected


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (MultiBinary(2), np.int8([0, 1]), "ambiguous.*Return booleans"),
        (PAIR, ([1, 1, 0], [1, 1]), "has 3 values for 0, not 2"),
        (PAIR, np.ones(6), "concatenation, of length 5"),
        (PAIR, {"first": [1, 1]}, "is not a Dict"),
        (PAIR, ([1, 1], [0, 0, 0]), "allows no value of component 1"),
        (HYBRID, {"chanel": [1, 1]}, "has the key 'chanel'"),
    ],
)
def test_component_mask_is_rejected_if_ambiguous_or_invalid(space, mask, message):
    with pytest.raises(UserError, match=message):
        read_component_mask(space, mask)
