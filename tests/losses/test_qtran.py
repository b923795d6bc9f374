import pytest
import torch
from helpers import build_objective, compute_first_loss, make_transition_batch, set_constant_outputs

from rllib_graphmarl.data.specs import Dims

Q = [[1.0, 2.0], [3.0, 5.0]]
JOINT = torch.tensor([[4.0, 2.0], [10.0, 6.0]])


def compute_heads(critic, encoding, action, step):
    """Return each agent's slice of the joint Q-table at its teammate's action."""
    return torch.stack([JOINT.T[action[..., 1]], JOINT[action[..., 0]]], dim=-2)


def compute_metrics(name):
    """The joint action is (1, 0), with reward 3. Its greedy actions are (1, 1), and V is 1."""
    objective = build_objective(name, Dims(agents=2, obs=1, actions=2, state=1))
    set_constant_outputs(objective.actor.networks[0].head, Q)
    set_constant_outputs(objective.target_actor.network.head, [[1.0, 0.0], [0.0, 1.0]])
    set_constant_outputs(objective.state_value, [1.0])
    objective._compute_heads = compute_heads
    return compute_first_loss(objective, make_transition_batch([1, 0], [1.0, 2.0]))[1]


@pytest.mark.parametrize("name", ["qtran", "qtran-alt"])
def test_qtran_td_and_opt_losses_match_hand_computed_values(name):
    metrics = compute_metrics(name)
    # The target network selects (0, 1), with joint Q-value 2.
    assert metrics["td_loss"] == (10 - (3 + 2 / 2)) ** 2
    assert metrics["opt_loss"] == (2 + 5 - 6 + 1) ** 2


def test_qtran_penalizes_a_sum_below_the_joint_value():
    assert compute_metrics("qtran")["nopt_loss"] == (2 + 3 - 10 + 1) ** 2


def test_qtran_alt_penalizes_each_agents_smallest_gap():
    # First agent: 1 + 3 - 4 + 1 = 1 or 2 + 3 - 10 + 1 = -4. Second: -4 or 2 + 5 - 6 + 1 = 2.
    assert compute_metrics("qtran-alt")["nopt_loss"] == (4**2 + 4**2) / 2
