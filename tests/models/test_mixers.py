import copy

import pytest
import torch
from helpers import build_objective, make_time_step

from rllib_graphmarl.data.specs import Dims
from rllib_graphmarl.losses.mixing import mix_q_values
from rllib_graphmarl.models.actor import select_greedy_actions
from rllib_graphmarl.models.mixers import AgentInputs, DuplexMixer, MixerOptions, MonotonicMixer
from rllib_graphmarl.utils.registry import MIXERS


@pytest.mark.parametrize("name", MIXERS.built_in)
def test_mixer_is_monotonic_in_agent_values(name):
    mixer = MIXERS.get(name)(Dims(5, obs=1, actions=2, state=7), MixerOptions())
    for parameter in mixer.parameters():
        torch.nn.init.normal_(parameter)
    values = (3 * torch.randn(10, 100, 5)).requires_grad_()
    mixer(values, torch.randn(10, 100, 7)).sum().backward()
    assert (values.grad >= 0).all()
    assert values.grad.mean() > 0


def run_duplex_mixer(**options):
    """Return the mixed value of the Q-values 1 and 2, and its gradient with respect to them."""
    mixer = DuplexMixer(Dims(2, obs=1, actions=2, state=1), MixerOptions(mixer_heads=1, **options))
    # The bias, the agents' weights, the head's weight, and gates whose sigmoid is 0.5.
    mixer.state_terms.forward = lambda _: torch.tensor([[[10.0, -2, 3, -12, 0, 0]]])
    mixer.action_gates.forward = lambda _: torch.zeros(1, 1, 2)
    values, zeros = torch.tensor([[[1.0, 2.0]]], requires_grad=True), torch.zeros(1, 1, 2, 2)
    agents = AgentInputs(zeros, zeros, values > 0)
    total = mixer(values, torch.zeros(1, 1, 1), agents, values - torch.tensor([5.0, 2.0]))
    return total.item(), *torch.autograd.grad(total, values)[0].flatten().tolist()


@pytest.mark.parametrize(("uses_signs", "advantage"), [(False, -8), (True, -1)])
def test_duplex_mixer_weights_advantages_but_not_the_agents_gradient(uses_signs, advantage):
    # State values 2 * 5 + 3 * 2, and the advantage 2 * (1 - 5) with the weight 12 / 4.
    assert run_duplex_mixer(mix_advantage_signs=uses_signs) == (10 + 16 + advantage * 3, 2, 3)


def test_residual_duplex_mixer_adds_a_tenth_of_its_output_to_the_sum():
    result = run_duplex_mixer(mix_advantage_signs=False, mixer_residual=True)
    assert result == pytest.approx((1 + 2 + (10 + 16 - 8 * 3) / 10, 1 + 2 / 10, 1 + 3 / 10))


@pytest.mark.parametrize(
    "dims", [Dims(3, 1, 5, state=1), Dims(3, 1, 5, state=1, components=(3, 2))]
)
def test_duplex_mixer_is_highest_at_the_greedy_legal_actions(dims):
    torch.manual_seed(0)
    (mixer,), layout = build_objective("qplex", dims).mixers, dims.action_layout
    step, q = make_time_step(torch.zeros(1, 500, 3, 1), 5), torch.randn(1, 500, 3, 5)
    step.action_mask[..., 0] = step.active[:, ::2, 1] = False
    best, other = (
        mix_q_values(
            mixer, q, select_greedy_actions(x, step.action_mask, layout), step.active, step
        )
        for x in (q, torch.randn_like(q))
    )
    assert (best >= other - 1e-5).all()
    assert (best > other).float().mean() > 0.8


def test_bounded_mixer_saturates_for_large_states():
    dims = Dims(2, obs=1, actions=2, state=2)
    unbounded, bounded = (
        MonotonicMixer(dims, MixerOptions(bound_mixer_state=b)) for b in (False, True)
    )
    bounded.load_state_dict(unbounded.state_dict())
    values, state = torch.randn(1, 1, 2), torch.tensor([[[0.0, 4.0]]])
    # The mean square is 8, and sqrt(8 + 1) is 3.
    torch.testing.assert_close(bounded(values, state), unbounded(values, state / 3))
    torch.testing.assert_close(bounded(values, 1e3 * state), bounded(values, 1e6 * state))


@pytest.mark.parametrize(
    ("is_residual", "expected"), [(False, -6.5), (True, pytest.approx(1 + 2 - 0.65))]
)
def test_monotonic_mixer_makes_weights_non_negative_but_not_biases(is_residual, expected):
    options = MixerOptions(mixer_dim=1, mixer_residual=is_residual)
    mixer = MonotonicMixer(Dims(2, obs=1, actions=2, state=1), options)
    mixer.first_weight.forward = lambda _: torch.tensor([[[-2.0, 3.0]]])
    mixer.first_bias.forward = lambda _: torch.tensor([[[-1.0]]])
    mixer.second_weight.forward = lambda _: torch.tensor([[[-0.5]]])
    mixer.second_bias.forward = lambda _: torch.tensor([[[-10.0]]])
    # elu(2 * 1 + 3 * 2 - 1) * 0.5 - 10
    assert mixer(torch.tensor([[[1.0, 2.0]]]), torch.zeros(1, 1, 1)).item() == expected


@pytest.mark.parametrize("scale", [1, 30])
@pytest.mark.parametrize(
    ("num_rows", "num_agents", "width"), [(0, 2, 8), (1, 1, 1), (40, 3, 32), (7, 10, 21)]
)
def test_monotonic_mixer_values_and_gradients_match_float64(num_rows, num_agents, width, scale):
    torch.manual_seed(0)
    mixer = MonotonicMixer(Dims(num_agents, 1, 2, state=5), MixerOptions(mixer_dim=width))
    inputs = scale * torch.randn(2, num_rows, num_agents), torch.randn(2, num_rows, 5)
    output_grad, results = torch.randn(2, num_rows, 1), []
    for dtype in (torch.float32, torch.float64):
        module, (values, state) = copy.deepcopy(mixer).to(dtype), (x.to(dtype) for x in inputs)
        y = module(values.requires_grad_(), state)
        results.append((y, *torch.autograd.grad(y, [values, *module.parameters()], output_grad)))
    torch.testing.assert_close(*results, atol=2e-5 * scale, rtol=1e-4, check_dtype=False)


def test_monotonic_mixer_supports_second_derivatives():
    mixer = MonotonicMixer(Dims(3, obs=1, actions=2, state=5), MixerOptions()).requires_grad_(False)
    inputs, results = torch.randn(1, 4, 8), []
    for dtype in (torch.float32, torch.float64):
        values, state = inputs.to(dtype).requires_grad_().split([3, 5], -1)
        y = mixer.to(dtype)(values, state)
        (slope,) = torch.autograd.grad(y.sum(), values, create_graph=True)
        results.append(torch.autograd.grad(slope.sum(), [values, state]))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4, check_dtype=False)
