"""Training on a GPU equals its emulation on the CPU. Skipped without a GPU."""

from contextlib import nullcontext

import numpy as np
import pytest
import ray
import torch
from device_cases import CASES, SPREAD, SURVIVING, train_case
from graph_emulation import emulate_gpu
from helpers import (
    assert_weights_equal,
    build_algorithm,
    format_overrides,
    get_weights,
    make_quick_settings,
    run_cli_process,
    train_and_evaluate,
)
from tasks import Relay

from rllib_graphmarl.experiment.result_logger import STEPS, read_results
from rllib_graphmarl.utils.errors import UserError

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CUDA = {"device": "cuda", "precision": "float32"}
SLOW_LEARNING = {"lr": 1e-5}
"""Rounding differences then rarely change a greedy action, after which two runs diverge."""


@pytest.fixture(autouse=True)
def _disable_tf32_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(autouse=True)
def _reject_fallbacks(caplog, request):
    yield
    fallbacks = [r.message for r in caplog.get_records("call") if "Continuing without" in r.message]
    assert not fallbacks or "out_of_memory" in request.node.name


def assert_results_close(actual, expected):
    for group, metrics in expected["learners"].items():
        approx = pytest.approx(metrics, rel=5e-3, abs=1e-4, nan_ok=True)
        assert actual["learners"][group] == approx
    mean_return = expected["env_runners"]["team_return_mean"]
    assert actual["env_runners"]["team_return_mean"] == pytest.approx(mean_return, rel=1e-3)


@pytest.mark.parametrize(("name", "env", "options"), CASES)
def test_cuda_graphs_match_the_cpu_for_a_seed(name, env, options):
    with emulate_gpu():
        expected, _ = train_case(name, env, options | SLOW_LEARNING | {"cuda_graphs": False})
    assert_results_close(train_case(name, env, options | SLOW_LEARNING | CUDA)[0], expected)


@pytest.mark.parametrize(
    ("name", "env", "options"),
    [("gcrl-eda", SURVIVING, {}), ("mappo", SPREAD, {"use_gru": True}), ("macddpg", SPREAD, {})],
)
def test_cuda_compiled_training_matches_uncompiled(name, env, options):
    settings = options | SLOW_LEARNING | CUDA
    results = [train_case(name, env, settings | {"torch_compile": x})[0] for x in (True, False)]
    assert_results_close(*results)


@pytest.mark.parametrize("options", [{}, {"num_gpus_per_env_runner": 1}])
def test_cuda_run_does_not_start_ray(options):
    train_case("qmix", SPREAD, options | CUDA)
    assert not ray.is_initialized()


@pytest.mark.parametrize("name", ["gcrl-eda", "qmix", "mappo"])
def test_cuda_run_repeats_for_a_seed(name):
    options = {"device": "cuda", "use_gru": True}
    assert_weights_equal(*(train_case(name, SURVIVING, options)[1] for _ in range(2)))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gcrl-eda", {}),
        ("qmix", {"precision": "bfloat16"}),
        ("qmix", {"num_gpus_per_env_runner": 1}),
    ],
)
def test_cuda_learner_learns_from_neighbors_in_a_host_environment(name, options):
    network = {"fcnet_hiddens": [32], "lr": 5e-3, "communication": "multi-head"}
    assert train_and_evaluate(name, Relay, 6000, device="cuda", **network, **options) > 3.8


@pytest.mark.parametrize("name", ["gcrl-eda", "mappo", "macddpg"])
@pytest.mark.parametrize("saves_on_gpu", [False, True])
def test_cuda_checkpoint_resumes_on_the_other_device(name, saves_on_gpu, tmp_path):
    results = []
    for is_saving in (True, False):
        options = SLOW_LEARNING | (CUDA if (on_gpu := is_saving == saves_on_gpu) else {})
        context = nullcontext() if on_gpu else emulate_gpu()
        with context, build_algorithm(name, *SURVIVING, quick=True, **options) as algo:
            assert algo.runs_on_device
            if is_saving:
                algo.train()
                algo.save_to_path(tmp_path)
            else:
                algo.restore_from_path(tmp_path)
            results.append(algo.train())
    assert_results_close(*results)


def test_cuda_out_of_memory_is_reported_and_the_state_can_be_saved(tmp_path):
    with build_algorithm("qmix", *SPREAD, quick=True, fcnet_hiddens=[2048] * 4, **CUDA) as algo:
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(0.0)
        try:
            with pytest.raises(UserError, match="GPU is out of memory"):
                algo.train()
            algo.save_to_path(tmp_path)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    with build_algorithm("qmix", *SPREAD, quick=True, fcnet_hiddens=[2048] * 4) as algo:
        algo.restore_from_path(tmp_path)
        assert all(np.isfinite(array).all() for array in get_weights(algo).values())


@pytest.mark.parametrize("options", [{}, {"num_learners": 1}, {"num_env_runners": 2}])
def test_cuda_run_evaluates_and_resumes_without_a_gpu(options, tmp_path):
    settings = make_quick_settings("gcrl-eda", "spread", device="cuda", **options)
    training = run_cli_process(
        "train", *format_overrides(settings), "--steps", 320, "--out", "run", cwd=tmp_path
    )
    assert training.returncode == 0, training.stderr
    for command in ("evaluate run", "resume run --device cpu --steps 640"):
        result = run_cli_process(*command.split(), cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
        assert result.returncode == 0, result.stderr
    assert list(read_results(tmp_path / "run"))[-1][STEPS] == 640
