"""Cooperative algorithms maximize the group's return."""

import pytest
import torch
from gymnasium.spaces import Discrete
from helpers import build_objective, train_and_evaluate
from tasks import Task

from rllib_graphmarl.data.specs import Dims

pytestmark = pytest.mark.slow


class Donation(Task):
    """Action 1 gives its agent -1 and the teammate +3. The optimal team return is 4."""

    act_space = Discrete(2)

    def reward(self, agent, actions):
        return 3.0 * actions["b" if agent == "a" else "a"] - actions[agent]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        *((name, {}, 4) for name in ("mappo", "maddpg", "bicnet", "sra-maddpg", "macddpg", "vdn")),
        *((name, {"individual_rewards": False}, 4) for name in ("ippo", "idqn", "gcrl-mha")),
        ("mappo", {"individual_rewards": True}, 0),
    ],
)
def test_agents_pay_a_cost_for_the_team_unless_rewards_are_individual(name, options, expected):
    assert train_and_evaluate(name, Donation, 2100, **options) == expected


def test_terminated_agent_bootstraps_from_its_teammates_estimates():
    mixer = build_objective("mappo", Dims(agents=3, obs=1, actions=2)).mixer
    values, alive_mask = torch.tensor([2.0, 99.0, 4.0]), torch.tensor([True, False, True])
    assert mixer(values, alive_mask, None).tolist() == [2, 3, 4]
