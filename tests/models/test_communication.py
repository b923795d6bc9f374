import pytest
import torch
from helpers import make_time_step

from rllib_graphmarl.data.specs import Dims
from rllib_graphmarl.kernels.dispatch import enable_cpu_kernels
from rllib_graphmarl.losses.regularizers import (
    compute_attention_entropy,
    compute_attention_kl,
    compute_l2_penalty,
)
from rllib_graphmarl.models.communication.graph_layers import sample_by_rank, sample_by_window
from rllib_graphmarl.models.q_actors import QActor, QNetworkOptions
from rllib_graphmarl.utils.registry import COMMUNICATION

GRAPH_BLOCKS = ["mean", "multi-head", "dilated"]
AGENTS = 8


def build_network(block, **options):
    options = QNetworkOptions(communication=block, observe_agent_id=False, **options)
    return QActor(Dims(AGENTS, obs=3, actions=2), options).networks[0]


def make_chain_step(obs):
    """Return a step whose graph is a path over the agents."""
    neighbors = [[i - 1, i + 1] for i in range(AGENTS)]
    neighbors[0], neighbors[-1] = [1, -1], [AGENTS - 2, -1]
    return make_time_step(obs, neighbors=[[neighbors]])


def get_first_agent_dependencies(network, step):
    obs = step.obs.clone().requires_grad_()
    network(step._replace(obs=obs)).values[0, 0, 0].sum().backward()
    return (obs.grad[0, 0].abs().sum(-1) > 0).tolist()


@pytest.mark.parametrize("block", [*GRAPH_BLOCKS, "cluster"])
def test_communication_is_permutation_equivariant(block):
    network, step = build_network(block), make_chain_step(torch.randn(1, 1, AGENTS, 3))
    order = torch.randperm(AGENTS)
    new_index = torch.cat([order.argsort(), torch.tensor([-1])])
    shuffled = step._replace(
        obs=step.obs[:, :, order], neighbors=new_index[step.neighbors[:, :, order]]
    )
    torch.testing.assert_close(network(shuffled).values, network(step).values[:, :, order])


@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize("block", GRAPH_BLOCKS)
def test_receptive_field_equals_comm_layers(block, layers):
    dependencies = get_first_agent_dependencies(
        build_network(block, comm_layers=layers), make_chain_step(torch.randn(1, 1, 8, 3))
    )
    assert dependencies == [hops <= layers for hops in range(AGENTS)]


@pytest.mark.parametrize("block", GRAPH_BLOCKS)
def test_isolated_agent_depends_only_on_itself(block):
    network = build_network(block)
    step = make_time_step(torch.randn(1, 1, AGENTS, 3), neighbors=torch.full((1, 1, AGENTS, 2), -1))
    assert network(step).values.isfinite().all()
    assert get_first_agent_dependencies(network, step) == [True] + [False] * (AGENTS - 1)


@pytest.mark.parametrize("block", sorted(COMMUNICATION.built_in.keys() - GRAPH_BLOCKS))
def test_graphless_block_depends_on_exactly_the_live_agents(block):
    alive = torch.tensor([[[True, True, False, True, False, True, True, True]]])
    step = make_time_step(torch.randn(1, 1, AGENTS, 3), alive_mask=alive, active=alive)
    assert (
        get_first_agent_dependencies(build_network(block, cluster_by="all"), step)
        == alive.flatten().tolist()
    )


def test_rank_sampler_takes_every_dth_neighbor():
    step = make_time_step(torch.zeros(1, 1, 1, 1), neighbors=[[[[10, 11, 12, 13, 14, 15, 16]]]])
    neighbors = sample_by_rank(step, [1, 2, 3])[0, 0, 0].tolist()
    selected = [[other for other in view if other >= 0] for view in neighbors]
    assert selected == [[10, 11, 12, 13, 14, 15, 16], [11, 13, 15], [12, 15]]


def test_window_sampler_takes_cells_of_a_dilated_square():
    cells = [[5, 5], [5, 5], [6, 4], [7, 5], [7, 6], [2, 8], [8, 8]]
    neighbors = torch.full((1, 1, 7, 5), -1)
    neighbors[0, 0, 0] = torch.tensor([1, 2, 3, 4, 5])  # Agent 6 fits a window but is out of range.
    step = make_time_step(torch.zeros(1, 1, 7, 1), neighbors=neighbors, position=[[cells]])
    views = sample_by_window(step, [1, 2, 3])[0, 0, 0].tolist()
    assert [[other for other in view if other >= 0] for view in views] == [[1, 2], [1, 3], [1, 5]]


def compute_regularized_loss(network, step):
    output = network(step)
    loss = output.values.square().sum() + compute_l2_penalty(network)
    if attention := output.attention:
        next_weight = attention.weight[1:].detach()
        loss = loss + compute_attention_kl(attention, next_weight, step.active[1:])
        loss = loss + compute_attention_entropy(attention, step.alive_mask)
    return loss


def make_random_step():
    """Return three time steps with padding, resets and absent agents."""
    shape = (3, 4, AGENTS)
    alive = torch.rand(shape) < 0.8
    return make_time_step(
        torch.randn(*shape, 3),
        alive_mask=alive,
        active=alive,
        is_first=torch.rand(shape) < 0.2,
        neighbors=torch.randint(-3, AGENTS, (*shape, 3)),
        position=torch.randint(3, (*shape, 2)),
    )


BLOCK_CASES = [
    *((block, {}) for block in COMMUNICATION.built_in),
    ("dilated", {"dilation_sampler": "window"}),
]


FOLDED_CASES = [
    (block, {"num_heads": 1, "fcnet_hiddens": [8], "layer_norm": block == "cluster"})
    for block in ("multi-head", "cluster")
]


@pytest.mark.parametrize(("block", "options"), BLOCK_CASES + FOLDED_CASES)
def test_torch_form_matches_cpu_kernels_and_reads_no_values(block, options):
    network, step = build_network(block, use_gru=True, **options), make_random_step()
    results = []
    for enabled in (True, False):
        with enable_cpu_kernels(enabled):
            loss = compute_regularized_loss(network, step)
        results.append((loss, *torch.autograd.grad(loss, list(network.parameters()))))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
    # A meta tensor has no values, so a data-dependent shape or branch raises an error.
    compute_regularized_loss(network.to("meta"), step.map_fields(lambda x: x.to("meta"))).backward()


@pytest.mark.parametrize(("block", "options"), BLOCK_CASES)
def test_network_compiles_without_graph_breaks(block, options):
    network, step = build_network(block, use_gru=True, **options), make_random_step()
    torch.compiler.reset()
    compiled = torch.compile(compute_regularized_loss, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(network, step), compute_regularized_loss(network, step))
