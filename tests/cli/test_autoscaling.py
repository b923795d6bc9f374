"""Runs on a head without CPUs, whose workers Ray's own autoscaler launches on this machine.

Ray's `AutoscalingCluster` is not used: it calls `ray stop`, which ends every instance on the host.
"""

import os
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
import ray
import yaml
from helpers import (
    BIN,
    build_algorithm,
    find_free_port,
    kill_tree,
    make_config,
    make_quick_settings,
    wait_until,
)
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FakeMultiNodeProvider,
)

from rllib_graphmarl import UserError
from rllib_graphmarl.env_runners import env_runner_group
from rllib_graphmarl.experiment import auto_runners
from rllib_graphmarl.experiment.result_logger import read_results
from rllib_graphmarl.experiment.step_costs import StepCosts
from rllib_graphmarl.experiment.training_run import TrainingRun
from rllib_graphmarl.utils import ray_private, resources

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("head")]
STORE_BYTES = 80_000_000


def make_autoscaling_config(address):
    def make_node_type(max_workers, **node_resources):
        counts = {"min_workers": 0, "max_workers": max_workers}
        node_resources |= {"object_store_memory": STORE_BYTES}
        return {"resources": node_resources, "node_config": {}, **counts}

    provider = {
        "type": "external",  # `fake_multinode` reads a file that Ray's wheel lacks.
        "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider",
        "gcs_address": address,
        **dict.fromkeys(("use_node_id_as_ip", "launch_multiple"), True),
        **dict.fromkeys(("disable_node_updaters", "disable_launch_config_check"), True),
    }
    commands = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray")
    return {
        "cluster_name": "test",
        "provider": provider,
        "max_workers": 2,
        "upscaling_speed": 1,
        "idle_timeout_minutes": 60,
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": make_node_type(0, CPU=0),
            "worker": make_node_type(2, CPU=1),
        },
        **{key: {} for key in ("auth", "docker", "file_mounts")},
        **{f"{name}_commands": [] for name in (*commands, "worker_start_ray")},
        "cluster_synced_files": [],
    }


@pytest.fixture(scope="module")
def head():
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,
        pytest.MonkeyPatch.context() as patch,
    ):
        port, config_path = find_free_port(), Path(directory, "cluster.yaml")
        config_path.write_text(yaml.safe_dump(make_autoscaling_config(f"127.0.0.1:{port}")))
        patch.setenv("RAY_ADDRESS", f"127.0.0.1:{port}")
        environment = {
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        }
        subprocess.run(
            [BIN / "ray", "get-auth-token", "--generate"], check=True, capture_output=True
        )
        command = [BIN / "ray", "start", "--head", "--block", "--num-cpus=0", f"--port={port}"]
        command += [f"--autoscaling-config={config_path}", f"--temp-dir={directory}"]
        command += [f"--object-store-memory={STORE_BYTES}", "--include-dashboard=false"]
        command += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        command += [f"--ray-client-server-port={find_free_port()}"]
        with (log_path := Path(directory, "log")).open("w") as log:
            head = psutil.Popen(command, env=environment | os.environ, stdout=log, stderr=log)
        try:
            wait_until(lambda: "runtime started" in log_path.read_text() or head.poll() is not None)
            assert head.poll() is None, log_path.read_text()
            ray.init()
            yield head
        finally:
            ray.shutdown()
            kill_tree(head)


def remove_workers(head):
    """Preempt the worker nodes. Their raylets are children of the autoscaler's process."""
    for process in head.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.name() == "raylet" and process.ppid() != head.pid:
                process.terminate()
    wait_until(lambda: len(resources.get_node_resources()) == 1)


def test_request_that_no_node_type_satisfies_is_refused():
    config = make_config("vdn", "two-step", num_learners=1, num_gpus_per_learner=1, node_wait_s=2)
    with pytest.raises(UserError, match="needs 1 GPU for 1 process, which cannot be placed"):
        config.build_algo()
    assert not ray_private.is_cluster_growing()


@pytest.mark.extended
def test_learner_gets_a_node_and_another_after_preemption(head, tmp_path):
    settings = make_quick_settings("vdn", "two-step", num_learners=1, budget_steps=300)
    with closing(TrainingRun.start(settings, tmp_path)) as training:
        training.train(lambda: training.steps > 100)
        training.save_checkpoint()
        remove_workers(head)
        training.train(lambda: False)
        assert training.algo.is_budget_exhausted
        assert training.algo.training_metrics.lifetime["num_learner_restarts"] == 1


@pytest.mark.extended
def test_search_gets_a_node(head, run, tmp_path):
    remove_workers(head)
    search = {
        "method": "grid",
        "space": {"lr": [0.01]},
        "seeds": 1,
        "confirm_seeds": 2,
        "final_episodes": 2,
        "stages": 1,
        "max_concurrent": 1,
    }
    settings = make_quick_settings("vdn", "two-step", budget_steps=64, search=search)
    (tmp_path / "search.yaml").write_text(yaml.safe_dump(settings))
    code, _, errors = run("tune search.yaml --out search")
    assert code == 0, errors
    assert (tmp_path / "search" / "best.yaml").exists()


@pytest.mark.extended
@pytest.mark.parametrize(("step_s", "is_long"), [(0.05, False), (10, True)])
def test_auto_runners_request_nodes_only_for_a_long_run(
    head, run, monkeypatch, tmp_path, step_s, is_long
):
    remove_workers(head)
    monkeypatch.setattr(auto_runners, "measure_step_costs", lambda *_: StepCosts(0, step_s))
    monkeypatch.setattr(env_runner_group, "START_TIMEOUT_S", 0)
    code, output, errors = run("train ippo mpe2.simple_v3:parallel_env --steps 2048 --out a")
    assert code == 0, errors
    assert ("Runners: num_env_runners=0 " not in output) == is_long
    assert (len(resources.get_node_resources()) > 1) == is_long
    *_, result = read_results(tmp_path / "a")
    assert result["num_env_steps_sampled_lifetime"] >= 2048


def test_run_starts_with_one_runner_and_adds_those_that_arrive(monkeypatch, caplog):
    monkeypatch.setattr(env_runner_group, "START_TIMEOUT_S", 0)
    other_job = ray.util.placement_group([{"CPU": 1}])
    assert other_job.wait(240)
    options = {"num_env_runners": 3, "repeatable": False}
    with build_algorithm("ippo", "two-step", quick=True, **options) as algo:
        assert "Starting with 1 of 3 env runners" in caplog.text
        assert algo.train()["learners"]["default_policy"]["num_updates_lifetime"] > 0
        ray.util.remove_placement_group(other_job)
        wait_until(lambda: algo.train()["fault_tolerance"]["num_healthy_workers"] == 2)
        assert algo.train()["fault_tolerance"]["num_remote_worker_restarts"] == 0
