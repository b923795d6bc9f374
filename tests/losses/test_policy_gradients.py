from math import atanh, log

import numpy as np
import pytest
import torch
from helpers import (
    build_objective,
    compute_first_loss,
    make_time_step,
    make_transition_batch,
    set_constant_outputs,
)
from torch import tensor

from rllib_graphmarl.data.specs import Dims
from rllib_graphmarl.losses.objective import Context
from rllib_graphmarl.losses.policy_gradient import (
    compute_clipped_surrogate,
    compute_counterfactual_advantages,
)

DIMS = Dims(agents=2, obs=1, actions=2, state=1)
LOGITS = [[0.0, log(3)], [0.0, 0.0]]
"""Action probabilities (1/4, 3/4) for the first agent, and (1/2, 1/2) for the second."""
ENTROPY = (0.5623351 + log(2)) / 2
Q = [[4.0, 8.0], [2.0, 6.0]]


def build_constant_objective(name, dims=DIMS, logits=LOGITS, **options):
    objective = build_objective(name, dims, **options)
    return objective, set_constant_outputs(objective.actor.networks[0].head, logits)


def test_ppo_clips_only_changes_that_increase_the_objective():
    surrogate = compute_clipped_surrogate(
        tensor([1.5, 1.5, 0.5, 0.5]), tensor([2.0, -2, 2, -2]), clip=0.2
    )
    assert surrogate.tolist() == pytest.approx([2.4, -3, 1, -1.6])


@pytest.mark.parametrize("name", ["ippo", "mappo"])
def test_ppo_loss_matches_hand_computed_values(name):
    objective, logits = build_constant_objective(
        name, individual_rewards=True, normalize_values=False, entropy_coeff=0
    )
    set_constant_outputs(objective.critic.head, [[1.0], [7.0]], [[4.0], [4.0]])
    total, metrics = compute_first_loss(objective, make_transition_batch([1, 0], [1.0, 2.0]))
    # Returns 3 and 4 give advantages 2 and -3, which are 1 and -1 once standardized.
    assert metrics["vf_loss"] == (2**2 + 3**2) / 2
    assert metrics["entropy"] == pytest.approx(ENTROPY)
    total.backward()
    # -advantage * (one-hot - probabilities) / 2 agents
    assert logits.grad.flatten().tolist() == pytest.approx([1 / 8, -1 / 8, 1 / 4, -1 / 4], abs=1e-5)


@pytest.mark.parametrize(
    ("earlier_reward", "reward", "floor", "expected"),
    [
        (1.0, 0.0, 0, 1),  # The advantages 1 and -1 are already standardized.
        (1.0, 0.0, 5, 1 / 5),
        (2.0, 0.0, 5, 1 / 10),
        (0.0, 0.0, 5, 0),
        (1.0, 3.0, 5, 1),
    ],
)
def test_advantages_without_rewards_are_not_amplified(earlier_reward, reward, floor, expected):
    objective = build_objective("ippo", DIMS, normalize_values=False, advantage_floor=floor)
    objective.update_normalizers(make_transition_batch([1, 0], [earlier_reward] * 2))
    set_constant_outputs(objective.critic.head, [[1.0], [3.0]], [[4.0], [4.0]])
    batch = objective.preprocess_batch(make_transition_batch([1, 0], [reward] * 2))
    _, advantages = objective.compute_targets(batch, batch.steps.hidden_state)
    assert advantages.flatten().tolist() == pytest.approx([expected, -expected], abs=1e-5)


def test_vdac_fits_mixed_value_to_team_return():
    objective, _ = build_constant_objective("vdac", mixer="sum", normalize_values=False)
    set_constant_outputs(objective.critic.head, [[1.0], [7.0]], [[4.0], [2.0]])
    metrics = compute_first_loss(objective, make_transition_batch([1, 0], [1.0, 2.0]))[1]
    assert metrics["vf_loss"] == (8 - (3 + 6 / 2)) ** 2


def test_coma_all_action_gradient_is_the_expected_policy_gradient():
    objective, logits = build_constant_objective("coma", entropy_coeff=0)
    objective.critic.compute_all_q_values = lambda _: tensor([[Q]])
    compute_first_loss(objective, make_transition_batch([1, 0], [1.0, 2.0]))[0].backward()
    # The advantages are [-3, 1] and [-2, 2]. The sampled ones have a mean square of 2.5.
    expected = -tensor([[-3 / 4, 3 / 4], [-1, 1]]) / 2.5**0.5 / 2
    torch.testing.assert_close(logits.grad[0, 0], expected)


@pytest.mark.parametrize(
    ("fraction", "values", "advantages"), [(0, (8, 2), (1, -2)), (0.5, (7.5, 3), (0.5, -1))]
)
def test_coma_loss_matches_hand_computed_values(fraction, values, advantages):
    """The Q-values are 8 and 2, and their baselines 7 and 4."""
    options = {"all_action_gradient": False, "advantage_learning": fraction}
    objective, _ = build_constant_objective("coma", **options)
    objective.critic.compute_all_q_values = lambda _: tensor([[Q]])
    objective.target.network.compute_all_q_values = lambda _: tensor([[[[0.0, 4.0], [1.0, 1.0]]]])
    metrics = compute_first_loss(objective, make_transition_batch([1, 0], [1.0, 2.0]))[1]
    # The expected next values are 3 and 1, so the target is 3 + 2 / 2.
    assert metrics["td_loss"] == pytest.approx(sum((value - 4) ** 2 for value in values) / 2)
    expected = -(advantages[0] * log(3 / 4) + advantages[1] * log(1 / 2)) / 2
    assert metrics["policy_loss"] == pytest.approx(expected)


def test_counterfactual_advantages_have_zero_mean_under_the_policy():
    q, probs = torch.randn(100, 5), torch.randn(100, 5).softmax(-1)
    advantages = compute_counterfactual_advantages(q, probs)
    assert (probs * advantages).sum(-1).abs().max() < 1e-6
    torch.testing.assert_close(advantages.diff(), q.diff())


def test_central_critic_context_excludes_the_agents_own_action():
    critic, step = build_objective("maddpg", DIMS).critic, make_time_step(torch.randn(1, 1, 2, 1))
    actions = torch.rand(1, 1, 2, 2, requires_grad=True)
    q = critic.compute_all_q_values(critic.encode_context(step, step.hidden_state, actions))
    q[0, 0, 0].sum().backward()
    assert (actions.grad[0, 0].abs().sum(-1) > 0).tolist() == [False, True]


@pytest.mark.parametrize("name", ["ddpg", "maddpg", "bicnet"])
def test_ddpg_loss_matches_hand_computed_values(name):
    dims, half = Dims(agents=2, obs=1, actions=1, continuous=True, state=1), atanh(0.5)
    objective, raw_mean = build_constant_objective(
        name, dims, [[half], [0.0]], individual_rewards=True, logit_coeff=0
    )
    set_constant_outputs(objective.target_actor.network.head, [[-half], [half]])
    objective.critic.compute_q_values = lambda _, action, step: 4 * action[..., 0]
    objective.target_critic.network.compute_q_values = lambda _, action, step: 8 * action[..., 0]
    total, metrics = compute_first_loss(
        objective, make_transition_batch([[1.0], [0.25]], [1.0, 2.0])
    )
    # Values 4 and 1; targets 1 - 4 / 2 and 2 + 4 / 2.
    assert metrics["td_loss"] == pytest.approx((5**2 + 3**2) / 2)
    assert metrics["policy_loss"] == pytest.approx(-(2 + 0) / 2)
    total.backward()
    assert raw_mean.grad.flatten().tolist() == pytest.approx([-4 * 0.75 / 2, -4 / 2])


@pytest.mark.parametrize("name", ["ddpg", "maddpg", "bicnet", "macddpg"])
def test_policy_loss_does_not_train_the_critic(name):
    objective = build_objective(name, DIMS)
    context = Context(np.random.default_rng(0))
    loss = next(
        objective.losses(
            objective.preprocess_batch(make_transition_batch([1, 0], [1.0, 2.0])), context
        )
    )
    loss.metrics["policy_loss"].backward()
    assert all(p.grad is None and p.requires_grad for p in objective.critic.parameters())
    assert any(p.grad is not None for p in objective.actor.parameters())


def test_macddpg_loss_matches_hand_computed_values():
    objective, _ = build_constant_objective(
        "macddpg", action_samples=1024, logit_coeff=0, entropy_coeff=2
    )
    objective.critic.compute_all_q_values = lambda _: tensor([[Q]])
    objective.target_critic.network.compute_all_q_values = lambda _: tensor(
        [[[[4.0, 4.0], [2.0, 2.0]]]]
    )
    total, metrics = compute_first_loss(objective, make_transition_batch([1, 0], [1.0, 2.0]))
    assert metrics["td_loss"] == pytest.approx((8 + 2 - (3 + 6 / 2)) ** 2)
    # Advantages (-3, 1) and (-2, 2): the second agent's log-probabilities are equal, and cancel.
    expected = -(1 / 4 * -3 * log(1 / 4) + 3 / 4 * log(3 / 4)) / 2
    assert metrics["policy_loss"] == pytest.approx(expected, abs=0.05)
    assert total.item() == pytest.approx(16 + metrics["policy_loss"] - 2 * ENTROPY)


@pytest.mark.parametrize("continuous", [False, True])
def test_macddpg_advantage_has_zero_mean_only_if_counterfactual(continuous):
    objective = build_objective(
        "macddpg", Dims(2, obs=1, actions=2, continuous=continuous, state=1)
    )
    objective.critic.head[-1].bias.data += 5
    step = make_time_step(torch.randn(1, 1, 2, 1))
    output = objective.actor.networks[0](step)
    policy = objective.actor.get_distribution(output.values + tensor([1.0, 0.0]), step.action_mask)
    encoding = objective.critic.encode_context(step, output.hidden_state, torch.rand(1, 1, 2, 2))
    actions = policy.sample(np.random.default_rng(0), 20_000)
    advantage = objective.compute_advantages(policy, actions, encoding, step)
    assert (advantage.mean(0).abs() < 0.03 * advantage.std(0)).all()
    objective.options.counterfactual = False
    assert (objective.compute_advantages(policy, actions, encoding, step).mean(0) > 3).all()
