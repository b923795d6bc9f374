import numpy as np
import pytest
import torch
from torch import nn

from rllib_graphmarl.core.optimizer import FlatOptimizer, UpdateRuleOptions
from rllib_graphmarl.kernels.noise import CounterNoise

SHAPES = {"a": (3, 5), "b": (16,), "c": (), "d": (2, 17)}


def build_parameters():
    torch.manual_seed(0)
    return {name: nn.Parameter(torch.randn(shape)) for name, shape in SHAPES.items()}


def take_step(optimizer, loss):
    optimizer.apply_gradient(gradient := optimizer.compute_gradient(loss))
    return gradient.norm


def compute_loss(parameters, names):
    return sum((parameters[name] ** 3).sum() for name in names)


@pytest.mark.parametrize("max_norm", [None, 0.5])
def test_flat_adam_equals_torch_when_parameters_skip_steps_and_after_a_restore(max_norm):
    actual, expected = build_parameters(), build_parameters()
    optimizer, reference = FlatOptimizer(actual, max_norm), torch.optim.Adam(expected.values(), 0.1)
    for index, names in enumerate(["abcd", "ab", "cd", "abcd", "b", "acd", "abcd", "abcd"]):
        if index == 6:
            moments, optimizer = optimizer.get_moments(), FlatOptimizer(actual, max_norm)
            optimizer.set_moments(moments)
        optimizer.set_learning_rate(0.1)
        norm = take_step(optimizer, compute_loss(actual, names))
        reference.zero_grad()
        compute_loss(expected, names).backward()
        expected_norm = nn.utils.clip_grad_norm_(expected.values(), max_norm or torch.inf)
        reference.step()
        torch.testing.assert_close((norm, actual), (expected_norm, expected))


@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSprop", "SGD"])
def test_update_rule_equals_torch_and_skips_an_infinite_gradient(name):
    actual, expected = build_parameters(), build_parameters()
    options = UpdateRuleOptions(optimizer=name.lower(), weight_decay=0.1, optimizer_epsilon=0.01)
    optimizer, epsilon = FlatOptimizer(actual, 0.5, options), {} if name == "SGD" else {"eps": 0.01}
    reference = getattr(torch.optim, name)(expected.values(), 0.1, weight_decay=0.1, **epsilon)
    optimizer.set_learning_rate(0.1)
    for names in ["abcd", "ab", "acd"]:
        take_step(optimizer, compute_loss(actual, names))
        reference.zero_grad()
        compute_loss(expected, names).backward()
        nn.utils.clip_grad_norm_(expected.values(), 0.5)
        reference.step()
        torch.testing.assert_close(actual, expected)
    take_step(optimizer, compute_loss(actual, "abcd") * torch.inf)
    torch.testing.assert_close(actual, expected)


def test_flat_optimizer_keeps_training_a_parameter_whose_storage_was_replaced():
    parameters = build_parameters()
    optimizer = FlatOptimizer(parameters, None)
    optimizer.set_learning_rate(0.5)
    take_step(optimizer, parameters["c"] * 2)
    parameters["c"].data = torch.tensor(7.0)
    take_step(optimizer, parameters["c"] * 2)
    assert parameters["c"].item() == pytest.approx(6.5)  # A constant gradient moves it by lr.


def test_counter_noise_matches_splitmix64_and_its_distributions():
    noise = CounterNoise(torch.device("cpu"))
    first_outputs = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    samples = [*noise.random((2,)).tolist(), *noise.random((1,)).tolist()]
    assert samples == [(bits >> 40) / 2**24 for bits in first_outputs]
    noise.seed_from(np.random.default_rng(0))
    for method, mean in ((noise.standard_normal, 0), (noise.standard_exponential, 1)):
        values = method((200, 200), np.float32)
        assert [values.mean(), values.std()] == pytest.approx([mean, 1], abs=0.02)
