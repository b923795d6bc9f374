import numpy as np
import pytest
import torch
from helpers import assert_weights_equal, build_algorithm

from rllib_graphmarl.inference.policy_files import read_policy
from rllib_graphmarl.models.weight_average import WeightAverage

HEAD = "networks.0.head.bias"


def test_average_matches_hand_computed_values():
    layer = torch.nn.Linear(1, 1, bias=False)
    average, seen = WeightAverage(layer, share=0.5), []
    for value in (3.0, 6.0, 9.0):  # They count by 1, 2/3 and 1/2.
        layer.weight.data.fill_(value)
        average.update_average()
        seen.append(average.networks.weight.item())
    assert seen == pytest.approx([3, 5, 7])


def test_averaging_changes_the_policy_but_not_training(tmp_path):
    states = []
    for share in (0, 0.5):
        with build_algorithm("qmix", "spread", quick=True, weight_averaging=share) as algo:
            for _ in range(3):
                algo.train()
            algo.save_policy(tmp_path / str(share))
            states.append(algo.get_weights()["default_policy"])
    plain, averaged = states
    assert all(np.array_equal(array, averaged[name]) for name, array in plain.items())
    saved = read_policy(tmp_path / "0.5")[1]["default_policy"].state_dict()[HEAD].numpy()
    assert np.array_equal(saved, averaged[f"average.{HEAD}"])
    assert not np.array_equal(saved, averaged[f"actor.{HEAD}"])


@pytest.mark.parametrize("saved_fraction", [0, 0.5])
def test_checkpoint_restores_or_starts_the_average(tmp_path, saved_fraction):
    with build_algorithm("qmix", "spread", quick=True, weight_averaging=saved_fraction) as first:
        for _ in range(3):
            first.train()
        first.save_to_path(tmp_path)
        with build_algorithm("qmix", "spread", quick=True, weight_averaging=0.5) as second:
            second.restore_from_path(tmp_path)
            assert_weights_equal(*(algo.get_module().get_state() for algo in (first, second)))
