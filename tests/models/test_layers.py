import copy

import pytest
import torch
from torch import nn

from rllib_graphmarl.kernels import linear
from rllib_graphmarl.models.agent_network import combine_dueling_streams
from rllib_graphmarl.models.layers import MLP, Dense, LayerNorm, PerAgent, apply_branches, build_mlp
from rllib_graphmarl.models.running_mean_std import RunningMeanStd
from rllib_graphmarl.utils.threads import limit_torch_threads


@pytest.fixture(autouse=True)
def use_one_thread():
    torch.manual_seed(0)
    with limit_torch_threads(1):
        yield


def apply_reference(layers, x):
    for layer in layers:
        if isinstance(layer, MLP):
            x = apply_reference(layer, x)
        elif isinstance(layer, Dense):
            x = nn.functional.linear(x, layer.weight, layer.bias)
            x = x.relu() if layer.relu else x
        else:
            x = layer(x)
    return x


def compute_output_and_gradients(function, module, x, output_grad):
    y = function(module, x)
    variables = [v for v in (x, *module.parameters()) if v.requires_grad]
    return y, *torch.autograd.grad(y, variables, output_grad)


def assert_matches_float64(mlp, x):
    output_grad = torch.randn(mlp(x).shape)
    actual = compute_output_and_gradients(MLP.forward, mlp, x, output_grad)
    expected = compute_output_and_gradients(
        apply_reference, copy.deepcopy(mlp).double(), x.double(), output_grad.double()
    )
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4, check_dtype=False)
    with torch.no_grad():
        assert torch.equal(mlp(x), actual[0])


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("num_rows", [0, 3, 32, 97, 205])
@pytest.mark.parametrize(
    "sizes",
    [(1, 7, 1), (18, 64, 64, 5), (33, 9, 17, 31), (16, 8, 24, None), (300, 130, 40)],
    ids=str,
)
def test_mlp_values_and_gradients_match_torch(sizes, num_rows, layer_norm):
    mlp = build_mlp(sizes[0], sizes[1:-1], sizes[-1], layer_norm=layer_norm)
    for parameter in mlp.parameters():
        if parameter.dim() == 1:
            nn.init.normal_(parameter)
    assert_matches_float64(mlp, torch.randn(num_rows, sizes[0], requires_grad=True))


@pytest.mark.parametrize("layer_norm", [False, True])
def test_mlp_may_start_with_an_activation(layer_norm):
    mlp = MLP(*[LayerNorm(12)] * layer_norm, nn.ReLU(), Dense(12, 3))
    assert_matches_float64(mlp, (torch.randn(5, 9, 12) + 30 * layer_norm).requires_grad_())


@pytest.mark.parametrize("num_frozen", [0, 1, 3, 5])
def test_mlp_supports_frozen_parameters_and_strided_inputs(num_frozen):
    mlp = build_mlp(10, [20], 3, layer_norm=True)
    for parameter in list(mlp.parameters())[:num_frozen]:
        parameter.requires_grad = False
    assert_matches_float64(mlp, torch.randn(20, 7, 11).permute(2, 1, 0)[..., ::2])


@pytest.mark.parametrize("input_requires_grad", [False, True])
def test_branches_match_separate_modules(input_requires_grad):
    branches = nn.ModuleList(
        [build_mlp(7, [20], 3), Dense(7, 9, relu=True), MLP(LayerNorm(7), Dense(7, 1))]
    )
    x = torch.randn(2, 101, 7, requires_grad=input_requires_grad)
    output_grad = torch.randn(2, 101, 13)
    actual, expected = (
        compute_output_and_gradients(function, branches, x, output_grad)
        for function in (
            lambda modules, x: torch.cat(apply_branches(modules, x), -1),
            lambda modules, x: torch.cat([apply_reference(MLP(m), x) for m in modules], -1),
        )
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_mlp_calls_hooks_and_unsupported_modules():
    mlp, x, shapes = build_mlp(4, [9], 2), torch.randn(50, 4), []
    torch.testing.assert_close(MLP(*mlp, nn.Tanh())(x), mlp(x).tanh())
    mlp[0].register_forward_hook(lambda _, __, output: shapes.append(output.shape))
    mlp(x)
    assert shapes == [(50, 9)]


def test_mlp_output_may_be_changed_in_place():
    mlp = build_mlp(4, [9], 2)
    mlp(torch.randn(50, 4)).mul_(3).sum().backward()
    assert mlp[-1].bias.grad.tolist() == [150, 150]


@pytest.mark.parametrize("num_actions", [3, 41])
def test_dueling_streams_center_advantages_on_the_value(num_actions):
    outputs = torch.tensor([100.0, *range(num_actions)])
    expected = 100.0 + torch.arange(num_actions) - num_actions // 2
    with torch.inference_mode():
        torch.testing.assert_close(combine_dueling_streams(outputs), expected)
    combine_dueling_streams(outputs.requires_grad_()).sum().backward()
    torch.testing.assert_close(outputs.grad, torch.tensor([num_actions] + [0.0] * num_actions))


def test_mlp_supports_second_derivatives():
    mlp, x = build_mlp(4, [9], 1, layer_norm=True), torch.randn(50, 4, requires_grad=True)
    results = []
    for y in (mlp(x), apply_reference(mlp, x)):
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), mlp[0].weight))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("layer_norm", [False, True])
def test_mlp_propagates_nan_only_within_its_row(layer_norm):
    x = torch.randn(50, 5)
    x[7, 0] = torch.nan
    is_nan = build_mlp(5, [11], 3, layer_norm=layer_norm)(x).isnan()
    assert is_nan[7].all()
    assert is_nan.sum() == 3


def test_linear_without_bias_matches_torch():
    x, weight = torch.randn(70, 40), torch.randn(30, 40, requires_grad=True)
    results = [
        (y, *torch.autograd.grad(y.sum(), weight))
        for y in (linear.apply_linear(x, weight), x @ weight.T)
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("num_rows", [1, 10_000])
def test_dense_rejects_wrong_input_size(num_rows):
    with pytest.raises(RuntimeError, match="6"):
        Dense(5, 3)(torch.zeros(num_rows, 6))


@pytest.mark.parametrize(
    ("num_threads", "num_rows", "is_fused"), [(1, 1000, True), (2, 100, True), (2, 1000, False)]
)
def test_large_layers_use_torch_with_several_threads(num_threads, num_rows, is_fused):
    with limit_torch_threads(num_threads):
        y = Dense(128, 128)(torch.zeros(num_rows, 128))
    assert ("Fused" in y.grad_fn.name()) == is_fused


def test_mlp_compiles_to_one_graph():
    mlp, x = build_mlp(4, [9], 2, layer_norm=True), torch.randn(50, 4)
    compiled = torch.compile(mlp, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), apply_reference(mlp, x))


def test_per_agent_gradients_reach_only_that_agents_module():
    layers = PerAgent(lambda: Dense(2, 1), num_agents=3)
    layers(torch.ones(5, 3, 2))[:, 1].sum().backward()
    assert [layer.bias.grad.item() for layer in layers] == [0, 5, 0]


def test_running_mean_std_matches_hand_computed_values():
    normalizer = RunningMeanStd(2)
    normalizer.update(torch.tensor([[1.0, 7.0], [5.0, 7.0]]))
    # Mean 3 and standard deviation 2; the constant feature is only shifted.
    assert normalizer(torch.tensor([7.0, 8.0])).tolist() == [2, 1]


def test_running_mean_std_is_finite_for_zero_and_empty_samples():
    normalizer = RunningMeanStd(1)
    normalizer.update(torch.zeros(0, 1))
    normalizer.update(torch.zeros(9, 1))
    assert (normalizer(torch.zeros(1)).item(), normalizer.get_root_mean_square().item()) == (0, 1)
