import pytest
import torch
from torch import nn

from rllib_graphmarl.core.muon import orthogonalize_matrices
from rllib_graphmarl.core.optimizer import FlatOptimizer, UpdateRuleOptions
from rllib_graphmarl.kernels.dispatch import enable_cpu_kernels


@pytest.mark.parametrize("seed", range(3))
def test_orthogonalization_keeps_singular_vectors_and_equalizes_values(seed):
    torch.manual_seed(seed)
    matrices = torch.randn(2, 16, 40) * torch.logspace(-1, 0, 16)[:, None] * 10.0 ** (3 - 3 * seed)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    rotated = left.mT @ orthogonalize_matrices(matrices) @ right.mT
    values = rotated.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(rotated, values.diag_embed(), atol=1e-4, rtol=0)
    assert 0.65 < values.min() < values.max() < 1.25


@pytest.mark.parametrize("shape", [(1, 16, 16), (3, 19, 45), (2, 73, 128), (1, 40, 17)])
def test_orthogonalization_kernel_matches_torch_and_keeps_its_input(shape):
    matrices = torch.randn(shape[::-1]).permute(2, 1, 0)
    original = matrices.clone()
    with enable_cpu_kernels(False):
        expected = orthogonalize_matrices(matrices)
    torch.testing.assert_close(orthogonalize_matrices(matrices), expected)
    assert torch.equal(matrices, original)


def build_optimizer():
    shapes = {"wide": (16, 25), "tall": (25, 16), "head": (5, 25), "bias": (25,), "idle": (16, 25)}
    parameters = {name: nn.Parameter(torch.zeros(shape)) for name, shape in shapes.items()}
    optimizer = FlatOptimizer(parameters, None, UpdateRuleOptions(optimizer="muon"))
    optimizer.set_learning_rate(0.5)
    return parameters, optimizer


def test_muon_orthogonalizes_matrices_and_leaves_the_rest_to_adam():
    parameters, optimizer = build_optimizer()
    wide, tall, head, bias, idle = parameters.values()
    loss = 7 * wide.diagonal().sum() - tall.diagonal().sum() + head.sum() + bias.sum()
    optimizer.apply_gradient(optimizer.compute_gradient(loss))
    # The 16 singular values start at 1 / 4, and each step maps x to ax + bx^3 + cx^5.
    value = 0.25
    for _ in range(5):
        value = 3.4445 * value - 4.775 * value**3 + 2.0315 * value**5
    step = 0.5 * 0.2 * 25**0.5 * value * torch.eye(16, 25)
    torch.testing.assert_close((wide.data, tall.data), (-step, step.T))
    assert head.flatten().tolist() + bias.tolist() == pytest.approx([-0.5] * 150)
    assert not idle.any()


def test_muon_skips_an_infinite_gradient():
    parameters, optimizer = build_optimizer()
    optimizer.apply_gradient(optimizer.compute_gradient(parameters["wide"].sum()))
    expected = parameters["wide"].clone()
    optimizer.apply_gradient(optimizer.compute_gradient(parameters["wide"].sum() * torch.inf))
    assert torch.equal(parameters["wide"], expected)
