import pytest
import torch
from torch import nn

from rllib_graphmarl.kernels.gru import run_fused_gru


def test_gru_tanh_has_float32_precision():
    cell = nn.GRUCell(1, 1).requires_grad_(False)
    for parameter in cell.parameters():
        parameter.zero_()
    # With the update gate closed and a hidden state of 0, the output is tanh(x).
    cell.weight_ih[2], cell.bias_ih[1] = 1, -100
    x = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([1e30])])[None, :, None]
    y = run_fused_gru(cell, x, torch.zeros_like(x[0]))
    torch.testing.assert_close(y.double(), x.double().tanh(), atol=5e-7, rtol=0)


def unroll_reference(cell, x, state, is_first):
    outputs = []
    for step_input, step_is_first in zip(x, is_first, strict=True):
        outputs.append(state := cell(step_input, state * ~step_is_first[:, None]))
    return torch.stack(outputs)


@pytest.mark.parametrize("reset_probability", [0, 0.3])
@pytest.mark.parametrize(
    ("num_steps", "num_rows", "width"),
    [(3, 0, 4), (1, 1, 1), (1, 5, 110), (1, 100, 9), (4, 7, 33), (5, 200, 64)],
)
def test_gru_values_and_gradients_match_torch(num_steps, num_rows, width, reset_probability):
    torch.manual_seed(0)
    cell, output_grad = nn.GRUCell(5, width), torch.randn(num_steps, num_rows, width)
    x = torch.randn(num_steps, num_rows, 5, requires_grad=True)
    state = torch.randn(num_rows, width, requires_grad=True)
    is_first = torch.rand(num_steps, num_rows) < reset_probability
    arguments = cell, x, state, is_first if reset_probability else None
    actual, expected = (
        (y, *torch.autograd.grad(y, [x, state, *cell.parameters()], output_grad))
        for y in (run_fused_gru(*arguments), unroll_reference(cell, x, state, is_first))
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(run_fused_gru(*arguments), expected[0])


def test_gru_rejects_initial_state_of_wrong_shape():
    with pytest.raises(RuntimeError, match=r"initial_state of shape \[3, 4\]"):
        run_fused_gru(nn.GRUCell(5, 4), torch.zeros(2, 3, 5), torch.zeros(2, 4))
