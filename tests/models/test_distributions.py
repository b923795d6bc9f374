import numpy as np
import pytest
import torch
from torch import tensor

from rllib_graphmarl.models.distributions import Categorical, Gaussian

MASK = tensor([True, True, False])


def test_categorical_matches_masked_softmax():
    policy = Categorical(tensor([1.0, 3.0, 99.0]).log(), MASK)
    assert policy.probs.tolist() == pytest.approx([0.25, 0.75, 0])
    assert policy.entropy().item() == pytest.approx(0.5623351)
    frequencies = policy.sample(np.random.default_rng(0), 20_000).bincount(minlength=3) / 20_000
    assert frequencies.tolist() == pytest.approx([0.25, 0.75, 0], abs=0.01)
    assert frequencies[2] == 0


def test_categorical_epsilon_covers_only_valid_actions():
    policy = Categorical(tensor([1.0, 3.0, 99.0]).log(), MASK, epsilon=0.2)
    assert policy.probs.tolist() == pytest.approx([0.8 * 0.25 + 0.1, 0.8 * 0.75 + 0.1, 0])


def test_categorical_is_finite_for_an_empty_mask():
    assert Categorical(torch.ones(3), torch.zeros(3, dtype=torch.bool), 0.1).entropy().isfinite()


def test_gumbel_softmax_is_one_hot_and_has_a_gradient():
    logits = torch.zeros(50, 3, requires_grad=True)
    action = Categorical(logits, MASK).rsample(np.random.default_rng(0))
    assert set(map(tuple, action.tolist())) == {(1, 0, 0), (0, 1, 0)}
    action[:, 0].sum().backward()
    assert logits.grad.sum(0).sign().tolist() == [1, -1, 0]


def test_gaussian_matches_torch_on_unpadded_dimensions():
    raw_mean, log_std, action = torch.randn(3), -torch.rand(3), torch.randn(3)
    policy = Gaussian(raw_mean, log_std, MASK)
    normal = torch.distributions.Normal(raw_mean.tanh()[:2], log_std.exp()[:2])
    torch.testing.assert_close(policy.log_prob(action), normal.log_prob(action[:2]).sum())
    torch.testing.assert_close(policy.entropy(), normal.entropy().sum())
    std = policy.sample(np.random.default_rng(0), 20_000).std(0)
    assert std.tolist() == pytest.approx([*normal.stddev.tolist(), 0], rel=0.03)


def test_gaussian_entropy_has_no_gradient_above_unit_standard_deviation():
    log_std = torch.tensor([-1.0, 2.0, -1.0], requires_grad=True)
    (entropy := Gaussian(torch.zeros(3), log_std, MASK).entropy()).backward()
    assert entropy.item() == pytest.approx(2 * 1.4189385 - 1)  # ln(2 pi e) / 2 per dimension.
    assert log_std.grad.tolist() == [1, 0, 0]


def test_categorical_log_probs_of_a_large_batch_equal_log_softmax():
    logits = torch.randn(2, 300, 4, 5)
    policy = Categorical(logits, torch.ones_like(logits, dtype=torch.bool))
    torch.testing.assert_close(policy.log_probs, logits.log_softmax(-1))
