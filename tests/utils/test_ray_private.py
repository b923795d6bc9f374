"""Each assumption about Ray's private names that the tests on real clusters do not cover."""

import inspect
import json
import os
import textwrap

import pytest
import ray
import torch
from helpers import build_algorithm, run_python
from ray._private import ray_constants, services
from ray.rllib.algorithms import Algorithm, AlgorithmConfig
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.env.env_runner_group import EnvRunnerGroup

from rllib_graphmarl.utils import ray_private


def test_overridden_private_names_exist():
    assert hasattr(Algorithm, "_get_env_id_and_creator")
    assert hasattr(TorchLearner, "_make_modules_ddp_if_necessary")
    assert hasattr(EnvRunnerGroup, "_make_worker")
    assert hasattr(ray_constants, "ENABLE_RAY_CLUSTER")
    assert "session_dir" in inspect.signature(services.start_api_server).parameters


def test_env_runner_group_does_not_call_or_replace_ray_put(monkeypatch):
    monkeypatch.delattr(ray, "put")
    with build_algorithm("vdn", "two-step", quick=True):
        assert not hasattr(ray, "put")


def test_gpu_is_selected_without_starting_ray():
    config = AlgorithmConfig().learners(local_gpu_idx=1)
    assert ray_private.get_worker_device(config, num_gpus=1) == torch.device("cuda:1")
    assert ray_private.get_worker_device(config, num_gpus=0) == torch.device("cpu")
    assert not ray.is_initialized()


def test_learner_does_not_call_the_get_device_of_rllib(monkeypatch):
    monkeypatch.delattr(inspect.getmodule(TorchLearner), "get_device")
    with build_algorithm("vdn", "two-step", quick=True) as algo:
        assert algo.learner_group._learner.device == torch.device("cpu")


def test_private_attributes_have_expected_values():
    assert ray_private.get_system_memory() > 10**8
    assert ray_private.get_registered_env("nothing") is None
    with build_algorithm("vdn", "two-step", quick=True) as algo:
        algo.set_iteration(7, 9.0)
        assert (algo.iteration, algo.total_seconds, algo.runs_under_tune) == (7, 9.0, False)
        assert algo.learner_group._learner.learner_index == 0
        assert list(algo.get_state("training_metrics")) == ["training_metrics"]


@pytest.mark.usefixtures("cluster")
@pytest.mark.cluster
def test_private_instance_does_not_grow():
    assert ray_private.is_private_instance()
    assert not ray_private.is_cluster_growing()


@pytest.mark.cluster
def test_start_ray_starts_loopback_only_instance(tmp_path):
    script = """
        import json, os, pathlib, psutil
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
        os.environ["RAY_USAGE_STATS_ENABLED"] = "1"
        import ray
        from ray._private.authentication.authentication_utils import is_token_auth_enabled
        from rllib_graphmarl.utils.ray_startup import start_ray

        start_ray("test_job")
        children = psutil.Process().children(recursive=True)
        server = next(p for p in children if "dashboard.py" in " ".join(p.cmdline()))
        home = pathlib.Path(server.environ()["HOME"])
        print(json.dumps({
            "address": ray.nodes()[0]["NodeManagerAddress"],
            "job": dict(ray._private.worker.global_worker.core_worker.get_job_config().metadata),
            "auth": is_token_auth_enabled(),
            "reporting": server.environ()["RAY_USAGE_STATS_ENABLED"],
            "temporary_home": home != home.home() and (home / "ray_bootstrap_config.yaml").exists(),
        }))
    """
    process = run_python("-c", textwrap.dedent(script), cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    expected = {"address": "127.0.0.1", "auth": True, "reporting": "0", "temporary_home": True}
    expected["job"] = {"job_name": "test_job"}
    assert json.loads(process.stdout.splitlines()[-1]) == expected


def test_cpu_quota_is_within_cpu_count():
    assert 1 <= ray_private.get_cpu_quota() <= os.cpu_count()
