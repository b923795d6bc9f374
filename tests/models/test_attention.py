import math

import numpy as np
import pytest
import torch

from rllib_graphmarl.kernels import attention_cpu
from rllib_graphmarl.kernels.attention import (
    compute_attention,
    compute_attention_in_torch,
    sum_relative_entropy,
)
from rllib_graphmarl.kernels.dispatch import enable_cpu_kernels


def make_random_neighbors(graphs=3, agents=7, views=2, length=4):
    order = torch.rand(graphs, agents, views, agents).argsort(-1)[..., :length]
    neighbors = order.masked_fill(torch.rand(order.shape) < 0.3, -1)
    neighbors[0, 0] = -1
    return neighbors


def compute_dense_attention(packed, neighbors, key_size):
    query, key, value = packed.tensor_split((key_size, 2 * key_size), dim=-1)
    slots = neighbors[..., None] == torch.arange(packed.shape[1])
    adjacency = slots.any(-2)[..., None]
    score = torch.einsum("bighd,bjghd->bigjh", query, key) / max(key_size, 1) ** 0.5
    weight = score.masked_fill(~adjacency, -1e9).softmax(-2) * adjacency
    return torch.einsum("bigjh,bjghv->bighv", weight, value), slots.float() @ weight


@pytest.mark.parametrize("function", [compute_attention, compute_attention_in_torch])
@pytest.mark.parametrize(("heads", "key", "value"), [(1, 0, 16), (2, 8, 8), (3, 5, 7)])
@pytest.mark.parametrize("loss_outputs", [(0,), (1,), (0, 1)])
def test_attention_values_and_gradients_match_dense_formula(
    function, heads, key, value, loss_outputs
):
    neighbors = make_random_neighbors()
    packed = torch.randn(3, 7, 2, heads, 2 * key + value, requires_grad=True)
    output_grads = torch.randn(3, 7, 2, heads, value), torch.randn(*neighbors.shape, heads)
    results = []
    for compute in (function, compute_dense_attention):
        outputs = compute(packed, neighbors, key)
        loss = sum((outputs[i] * output_grads[i]).sum() for i in loss_outputs)
        results.append((*outputs, *torch.autograd.grad(loss, packed)))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def test_attention_matches_hand_computed_values():
    # Agent 0 scores agent 0 at 0 and agent 1 at log 3, so its output is 1/4 * 4 + 3/4 * 8.
    packed = torch.tensor([[1.0, 0.0, 4.0], [0.0, 1.0986123, 8.0]]).view(2, 1, 1, 3)
    output, weight = compute_attention(packed, torch.tensor([[[0, 1]], [[-1, -1]]]), key_size=1)
    assert output.flatten().tolist() == pytest.approx([7, 0])
    assert weight.flatten().tolist() == pytest.approx([0.25, 0.75, 0, 0])


def test_attention_is_finite_for_large_scores():
    packed = 1e4 * torch.randn(3, 7, 2, 2, 24)
    assert compute_attention(packed, make_random_neighbors(), key_size=8)[0].isfinite().all()


def test_exp_and_log_have_float32_precision():
    for x in np.linspace(-30, 0, 1001, dtype=np.float32):
        assert attention_cpu.compute_exp(x) == pytest.approx(math.exp(x), rel=2e-6)
    for x in np.geomspace(1e-12, 1e12, 1001, dtype=np.float32):
        assert attention_cpu.compute_log(x) == pytest.approx(math.log(x), rel=1e-6)


@pytest.mark.parametrize("has_reference", [False, True])
def test_relative_entropy_kernel_matches_torch(has_reference):
    weight, reference = torch.randn(2, 50, 7).relu()
    weight, results = weight.requires_grad_(), []
    for enabled in (True, False):
        with enable_cpu_kernels(enabled):
            total = sum_relative_entropy(weight, reference if has_reference else None)
        results.append((total, *torch.autograd.grad(2 * total, weight)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-5)
