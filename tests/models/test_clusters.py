import math

import pytest
import torch
from helpers import make_time_step
from scipy.sparse.csgraph import connected_components

from rllib_graphmarl.models.communication.clusters import (
    ClusterAttention,
    find_connected_components,
)
from rllib_graphmarl.models.options import NetworkOptions

# With a range of 1, agents 0 to 2 form a chain, 3 and 4 a pair, and 5 is isolated.
POSITIONS = [[[[0.0], [0.9], [1.8], [5.0], [5.5], [9.0]]]]


def build_block(**options):
    return ClusterAttention(8, NetworkOptions(**options))


def run_block(x):
    block = build_block(cluster_by="position", cluster_range=1, cluster_extra_range=0)
    return block, block(x, make_time_step(x, position=POSITIONS), encoding=x, previous=x)


def test_cluster_messages_stay_within_the_cluster():
    x = torch.randn(1, 1, 6, 8, requires_grad=True)
    features = run_block(x)[1].features[0, 0, :, :8]
    for agent, cluster in enumerate([{0, 1, 2}] * 3 + [{3, 4}] * 2 + [{5}]):
        (gradient,) = torch.autograd.grad(features[agent].sum(), x, retain_graph=True)
        assert set(gradient[0, 0].abs().sum(-1).nonzero()[:, 0].tolist()) == cluster


def test_singleton_cluster_gets_no_message():
    x = torch.randn(1, 1, 6, 8)
    torch.testing.assert_close(run_block(x)[1].features[0, 0, 5], x[0, 0, 5].tile(2))


def test_cluster_members_share_head_parameters():
    block, messages = run_block(torch.randn(1, 1, 6, 8))
    features = messages.features[0, 0].clone()
    features[:, :8] = 1  # Now only the parameters differ.
    outputs = block.build_head(1)(features)[:, 0].tolist()
    assert outputs == pytest.approx([outputs[0]] * 3 + [outputs[3]] * 2 + [outputs[5]])
    assert len({outputs[0], outputs[3], outputs[5]}) == 3


def test_cluster_metrics_count_clusters_and_messages():
    metrics = run_block(torch.randn(1, 1, 6, 8))[1].metrics
    assert metrics["cluster_size"].flatten().tolist() == [3, 3, 3, 2, 2, 1]
    assert metrics["clusters"][0, 0, 0] == pytest.approx(3)
    assert metrics["messages"][0, 0, 0] == 3 * 2 + 2 * 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        # The norm goes from 1 to 5. With k = 1 that is u = 4.
        ({"cluster_k": 1, "cluster_response": "gradual"}, 2 + 10 * 4 / 5),
        ({"cluster_k": 1, "cluster_response": "sensitive"}, 2 + 10 * math.tanh(2)),
        ({"cluster_k": 1e12, "cluster_response": "gradual"}, 2),
        ({"cluster_k": 1e12, "cluster_response": "sensitive"}, 2),
    ],
)
def test_cluster_range_grows_with_change_unless_k_is_large(options, expected):
    block = build_block(cluster_range=2, cluster_extra_range=10, **options)
    agent_range = block.compute_range(torch.tensor([3.0, 4.0]), previous=torch.tensor([0.0, 1.0]))
    assert agent_range.item() == pytest.approx(expected, abs=1e-4)


def test_link_needs_only_one_agent_in_range():
    step = make_time_step(torch.zeros(1, 1, 3, 1), position=[[[[0.0], [2.0], [4.0]]]])
    links = build_block(cluster_by="position").compute_links(
        None, torch.tensor([[[2.5, 0.0, 0.0]]]), step
    )
    assert links[0, 0].int().tolist() == [[1, 1, 0], [1, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_default_ranges_link_no_pair_or_all_pairs_at_any_scale(scale):
    encoding, block = scale * torch.randn(1, 1, 20, 256).relu(), build_block()
    base, extra = NetworkOptions.cluster_range, NetworkOptions.cluster_extra_range
    for agent_range, expected_links in ((base, 20), (base + extra, 400)):
        assert (
            block.compute_links(
                encoding, torch.full((1, 1, 20), agent_range), make_time_step(encoding)
            ).sum()
            == expected_links
        )


@pytest.mark.parametrize("agents", [1, 2, 3, 5, 18, 33])
def test_connected_components_match_scipy(agents):
    chain = torch.ones(agents - 1).diag(1) > 0
    for links in (chain, torch.rand(agents, agents) < 1 / agents):
        labels = torch.tensor(connected_components(links.numpy(), directed=False)[1])
        assert torch.equal(find_connected_components(links | links.T), labels[:, None] == labels)
