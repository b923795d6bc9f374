"""The GPU's code path, on CPU tensors. `test_cuda.py` runs it on a GPU."""

from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from device_cases import CASES, SPREAD, SURVIVING, train_case
from graph_emulation import emulate_gpu
from helpers import (
    assert_weights_equal,
    build_algorithm,
    get_weights,
    make_config,
    subsample_cases,
    train_and_evaluate,
)

from rllib_graphmarl import Mixer
from rllib_graphmarl.algorithms import builders, devices
from rllib_graphmarl.kernels import fusion
from rllib_graphmarl.kernels.capture import GraphRunner
from rllib_graphmarl.utils.errors import DivergedError, UserError


def get_metrics(result):
    runners = {k: v for k, v in result["env_runners"].items() if not k.endswith("per_second")}
    return runners, result["learners"]


@pytest.mark.parametrize(("name", "env", "options"), subsample_cases(CASES, 3))
def test_replayed_graphs_do_not_synchronize_and_equal_eager_training(name, env, options):
    with emulate_gpu() as graphs:
        expected, expected_weights = train_case(name, env, options | {"cuda_graphs": False})
        assert not graphs
        result, weights = train_case(name, env, options)
    assert sum(graph.replay_count > 1 for graph in graphs) >= 1 + isinstance(env[0], str)
    assert_weights_equal(weights, expected_weights)
    np.testing.assert_equal(get_metrics(result), get_metrics(expected))


@pytest.mark.parametrize(
    ("name", "env"),
    [("gcrl-eda", SURVIVING), ("mappo", SPREAD), ("coma", SPREAD), ("maddpg", SPREAD)],
)
def test_traced_functions_equal_their_python_source(name, env, monkeypatch):
    modules = []
    monkeypatch.setattr(fusion, "compile_graph", lambda module: modules.append(module) or module)
    monkeypatch.setattr(fusion, "_compiled_graphs", {})
    with emulate_gpu():
        weights = [train_case(name, env, {"torch_compile": x})[1] for x in (True, False)]
    assert len(modules) >= 3
    assert_weights_equal(*weights)


@pytest.mark.parametrize(("name", "env"), [("gcrl-eda", SURVIVING), ("mappo", SPREAD)])
def test_checkpoint_continues_exactly_on_the_device_and_opens_on_the_host(name, env, tmp_path):
    with emulate_gpu(), build_algorithm(name, *env, quick=True, use_gru=True) as algo:
        algo.train()
        algo.save_to_path(tmp_path / "device")
        saved_weights = get_weights(algo)
        algo.train(), algo.train()
        expected = get_weights(algo)
        algo.restore_from_path(tmp_path / "device")  # The graphs exist already.
        algo.train(), algo.train()
        assert_weights_equal(get_weights(algo), expected)
    with build_algorithm(name, *env, quick=True, use_gru=True) as algo:
        algo.restore_from_path(tmp_path / "device")
        assert_weights_equal(get_weights(algo), saved_weights)
        algo.save_to_path(tmp_path / "host")
    with emulate_gpu(), build_algorithm(name, *env, quick=True, use_gru=True) as algo:
        algo.restore_from_path(tmp_path / "host")
        algo.train(), algo.train()
        assert_weights_equal(get_weights(algo), expected)


@pytest.mark.parametrize("name", ["qmix", "pqn-vdn", "mappo"])
def test_device_path_learns_a_game(name):
    options = {"payoff": [[0, 1], [1, 8]]}
    with emulate_gpu():
        assert train_and_evaluate(name, "matrix-game", 2500, options, quick=True, lr=0.01) == 8


def test_failed_capture_and_compilation_fall_back_to_the_same_weights(monkeypatch, caplog):
    def raise_error(*_, **__):
        raise RuntimeError("operation not permitted")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=raise_error))
    monkeypatch.setattr(fusion, "COMPILER_OPTIONS", None)
    monkeypatch.setattr(fusion, "_compiled_graphs", {})
    with emulate_gpu():
        _, expected = train_case("pqn-vdn", SPREAD, {})
        with patch.object(GraphRunner, "capture_call", raise_error):
            assert_weights_equal(
                train_case("pqn-vdn", SPREAD, {"torch_compile": True})[1], expected
            )
    assert "without CUDA graphs" in caplog.text
    assert "without torch_compile" in caplog.text


def test_replay_in_host_memory_trains_the_same_weights(monkeypatch):
    with emulate_gpu():
        _, expected = train_case("qmix", SPREAD, {})
        monkeypatch.setattr(builders, "move_replay_buffers", lambda *_: None)
        assert_weights_equal(train_case("qmix", SPREAD, {})[1], expected)


@pytest.mark.parametrize("declares_support", [False, True])
def test_user_module_is_captured_only_if_it_declares_support(declares_support):
    calls = []

    class CountingMixer(Mixer):
        supports_capture = declares_support

        def forward(self, values, state):
            calls.append(len(values))
            return values.sum(-1, keepdim=True)

    with emulate_gpu():
        result, _ = train_case("vdn", SPREAD, {"mixer": CountingMixer, "advantage_learning": 0})
    num_updates = result["learners"]["default_policy"]["num_updates_lifetime"]
    assert (len(calls) == 2 * num_updates) != declares_support


@pytest.mark.parametrize(
    ("name", "env", "options"), [("mappo", SPREAD, {"use_gru": True}), ("gcrl-eda", SURVIVING, {})]
)
def test_bfloat16_losses_are_close_to_float32(name, env, options):
    with emulate_gpu():
        results = [
            train_case(name, env, options | {"precision": p}, 1) for p in ("tf32", "bfloat16")
        ]
    first, second = (result["learners"]["default_policy"]["total_loss"] for result, _ in results)
    assert first != second == pytest.approx(first, rel=0.1)


def test_divergence_on_the_device_is_reported_and_keeps_the_weights_finite():
    with emulate_gpu(), build_algorithm("idqn", *SPREAD, quick=True, lr=1e30) as algo:
        with pytest.raises(DivergedError, match="lower lr"):
            algo.train()
        assert all(np.isfinite(array).all() for array in get_weights(algo).values())


def test_out_of_memory_is_a_user_error_that_names_options():
    def raise_error(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9 GiB.")

    with build_algorithm("idqn", *SPREAD, quick=True) as algo:
        algo.learner_group._learner.get_optimizer().compute_gradient = raise_error
        with pytest.raises(UserError, match=r"train_batch_size.*device=cpu.*9 GiB"):
            algo.train()


@pytest.mark.parametrize(
    ("options", "uses_gpu", "compiles"),
    [
        ({"device": "auto", "budget_seconds": 600}, False, True),
        ({"device": "cuda", "budget_seconds": 60}, True, False),
        ({"num_gpus_per_learner": 1, "budget_steps": 10**7}, True, True),
        ({"device": "cpu", "num_gpus_per_learner": 1, "budget_steps": 10**5}, False, False),
    ],
)
def test_gpu_is_used_on_request_and_long_runs_compile(options, uses_gpu, compiles, monkeypatch):
    config = make_config("qmix", "spread", env_steps_per_update=16, **options)
    monkeypatch.setattr(devices, "has_gpu", lambda: True)
    monkeypatch.setattr(devices, "CAN_RUN_TRITON", True)
    assert devices.select_device(config, builders.build_spec(config, 0)).uses_gpu == uses_gpu
    assert devices.should_compile(config) == compiles


def test_missing_gpu_is_an_error_only_if_requested(run, monkeypatch):
    monkeypatch.setattr(devices, "has_gpu", lambda: False)
    code, _, error = run("train qmix two-step --device cuda")
    assert (code, "CUDA is not available" in error) == (2, True)
    code, output, _ = run("train qmix two-step --steps 100 --device auto")
    assert (code, "Device: CPU" in output) == (0, True)
