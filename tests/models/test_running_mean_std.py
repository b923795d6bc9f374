import pytest
import torch

from rllib_graphmarl.models.running_mean_std import RunningMeanStd


@pytest.mark.parametrize(("mean", "std"), [(0, 1e-5), (0, 1e-20), (1, 1e-5), (1e6, 1)])
def test_running_mean_std_standardizes_features_of_any_scale(mean, std):
    normalizer, samples = RunningMeanStd(1), torch.tensor([[mean - std], [mean + std]]).float()
    normalizer.update(samples)
    assert normalizer(samples).flatten().tolist() == pytest.approx([-1, 1], abs=0.02)


def test_running_mean_std_does_not_scale_constant_features():
    normalizer, constants = RunningMeanStd(1000), torch.randn(1000) * 100
    for sample_count in range(1, 300, 7):
        normalizer.update(constants.expand(sample_count, -1))
    assert (normalizer.scale == 1).all()
