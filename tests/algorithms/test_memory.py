import pytest
import torch
from helpers import build_algorithm

from rllib_graphmarl import UserError
from rllib_graphmarl.algorithms import memory


def test_tracker_reports_the_peak_of_live_storage():
    with memory.PeakMemoryTracker() as tracker:
        first = torch.zeros(100)
        first.view(10, 10).add_(1)
        second = torch.zeros(50)
        del first, second
        torch.zeros(120)
    assert tracker.peak_bytes == 4 * 150


@pytest.mark.parametrize("name", ["mappo", "gcrl-mha"])
def test_batch_is_rejected_if_only_activations_exceed_memory(name, monkeypatch):
    """The inputs are 100 agents x 256 steps x 0.5 kB; one layer's activations are 100 MB."""
    monkeypatch.setattr(memory, "get_available_memory", lambda: 200_000_000)
    options = {"train_batch_size": 256, "num_envs_per_env_runner": 2}
    options |= {"replay_capacity": 100} if name == "gcrl-mha" else {"minibatch_size": 256}
    with build_algorithm(name, "surviving", fcnet_hiddens=[16], **options):
        pass
    with pytest.raises(UserError, match="Set train_batch_size below"):
        build_algorithm(name, "surviving", fcnet_hiddens=[1024], **options).__enter__()
