import pytest
import torch
from helpers import make_time_step

from rllib_graphmarl.models.communication.bidirectional import BidirectionalRNN
from rllib_graphmarl.models.options import NetworkOptions
from rllib_graphmarl.models.recurrent import GRU, MAX_LOOP_STEPS


@pytest.mark.parametrize(
    ("steps", "agents", "width", "scale"),
    [(1, 3, 1, 1), (9, 4, 13, 1), (5, 3, 64, 30), (6, 90, 48, 1)],
)
def test_gru_kernel_values_and_gradients_match_torch(steps, agents, width, scale):
    gru, output_grad = GRU(6, width), torch.randn(steps, 2, agents, width)
    x, hidden_state = scale * torch.randn(steps, 2, agents, 6), torch.randn(2, agents, width)
    is_first, results = torch.rand(steps, 2, agents, 1) < 0.2 / agents, []
    for dtype in (torch.float32, torch.float64):  # Only float32 uses the kernel.
        inputs = [tensor.to(dtype).requires_grad_() for tensor in (x, hidden_state)]
        output = gru.to(dtype)(*inputs, is_first)
        gradients = torch.autograd.grad((output * output_grad).sum(), [*inputs, *gru.parameters()])
        with torch.no_grad():
            results.append([r.float() for r in (output, gru(*inputs, is_first), *gradients)])
    torch.testing.assert_close(*results, atol=1e-5 * scale, rtol=1e-4)


def test_frozen_gru_propagates_input_gradients():
    gru, x = GRU(2, 4).requires_grad_(False), torch.ones(3, 1, 1, 2, requires_grad=True)
    gru(x, torch.zeros(1, 1, 4), torch.zeros(3, 1, 1, 1, dtype=torch.bool))[-1].sum().backward()
    assert x.grad.all()


@pytest.mark.parametrize("sender_fraction", [1, 0.6])
def test_bidirectional_rnn_kernel_matches_torch(sender_fraction):
    torch.manual_seed(0)
    channel, x = BidirectionalRNN(6, NetworkOptions()), torch.randn(1, 2, MAX_LOOP_STEPS + 1, 6)
    step, results = make_time_step(x, active=torch.rand(x.shape[:-1]) < sender_fraction), []
    for dtype in (torch.float32, torch.float64):
        inputs = x.to(dtype).requires_grad_()
        features = channel.to(dtype)(inputs, step).features
        results.append((features, *torch.autograd.grad(features.square().sum(), inputs)))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4, check_dtype=False)


def test_gru_matches_nn_gru_and_has_its_state_keys():
    gru, reference, x = GRU(3, 4), torch.nn.GRU(3, 4), torch.randn(5, 2, 3)
    reference.load_state_dict(gru.cell.state_dict())
    output = gru(x[:, None], torch.zeros(1, 2, 4), torch.zeros(5, 1, 2, 1, dtype=torch.bool))
    torch.testing.assert_close(output[:, 0], reference(x)[0])
