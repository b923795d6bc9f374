import pytest
import torch
from helpers import train_algorithm
from tasks import Task

from rllib_graphmarl import load_policy
from rllib_graphmarl.losses.neighborhood import NeighborhoodOptions, add_neighbor_errors


class Donation(Task):
    """Action 1 costs its agent 1, and gives the other agent 3."""

    def get_info(self, agent):
        return {"neighbors": self.possible_agents}

    def reward(self, agent, actions):
        return sum(-1 if other == agent else 3 for other in actions if actions[other] == 1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1 + 0.5 * (2 + 4), 2 + 0.5 * 1, 4, 8 + 0.5 * (4 + 1)]),
        ({"num_weighted_neighbors": 1}, [1 + 0.5 * 2, 2, 4, 8 + 0.5 * 4]),
        ({"individual_rewards": False}, [1, 2, 4, 8]),
        ({"mixer": "sum"}, [1, 2, 4, 8]),
    ],
)
def test_neighbor_errors_exclude_padding_and_masked_agents(options, expected):
    neighbors = torch.tensor([[1, 2], [3, 0], [-1, -1], [2, 0]], dtype=torch.int8)
    errors, mask = torch.tensor([1.0, 2, 4, 8]), torch.tensor([True, True, True, False])
    options = NeighborhoodOptions(neighbor_weight=0.5, **options)
    assert add_neighbor_errors(errors, mask, neighbors, options).tolist() == expected


@pytest.mark.parametrize("name", ["idqn", "ippo"])
@pytest.mark.parametrize(("weight", "donates"), [(0, False), (1, True)])
def test_neighbor_weight_resolves_a_social_dilemma(name, weight, donates, tmp_path):
    with train_algorithm(name, Donation, 1500, quick=True, lr=0.01, neighbor_weight=weight) as algo:
        algo.save_policy(tmp_path)
    # The saved policy needs no graph.
    actions = load_policy(tmp_path).act({"a": [1.0], "b": [1.0]}, deterministic=True)
    assert [action == 1 for action in actions.values()] == [donates, donates]
