import pytest
import torch

from rllib_graphmarl.data.batch import Transitions
from rllib_graphmarl.losses.returns import (
    average_over_agents,
    compute_lambda_returns,
    compute_masked_mean,
)


def compute_returns(*, loss_mask=(1, 1, 1), not_terminated=(1, 1, 1), **options):
    """Return the targets for rewards 1, 2, 4, next values 10, 20, 40, and gamma 0.5."""
    transitions = Transitions(
        torch.tensor([1.0, 2, 4]), torch.tensor(loss_mask) > 0, torch.tensor(not_terminated) > 0
    )
    return compute_lambda_returns(
        transitions, torch.tensor([10.0, 20, 40]), gamma=0.5, **options
    ).tolist()


def test_one_step_return_bootstraps_immediately():
    assert compute_returns(lambda_=0) == [1 + 5, 2 + 10, 4 + 20]


def test_two_step_return_is_shortened_at_the_sequence_end():
    assert compute_returns(lambda_=1, n_step=2) == [1 + 1 + 20 / 4, 2 + 2 + 40 / 4, 4 + 20]


def test_lambda_return_mixes_bootstrap_and_return():
    # Backwards: 24; 2 + (20 + 24) / 4 = 13; 1 + (10 + 13) / 4.
    assert compute_returns(lambda_=0.5) == [6.75, 13, 24]


def test_return_does_not_bootstrap_after_termination():
    assert compute_returns(lambda_=1, not_terminated=(1, 0, 1))[:2] == [1 + 1, 2]


def test_return_bootstraps_after_truncation_and_ignores_the_next_episode():
    assert compute_returns(lambda_=1, loss_mask=(1, 0, 1))[0] == 1 + 5


def test_masked_means_ignore_padding():
    values, mask = torch.tensor([1.0, torch.nan, 5.0]), torch.tensor([True, False, True])
    assert compute_masked_mean(values, mask).item() == average_over_agents(values, mask).item() == 3
    assert compute_masked_mean(values, mask & False).item() == pytest.approx(0)
