"""Keeps Ray on loopback. This runs before anything imports Ray, and subprocesses inherit it."""

import atexit
import gc
import os
import shutil
import site
import sys
import tempfile
from pathlib import Path

import pytest

HOME = Path(tempfile.mkdtemp(prefix="graphmarl-home-"))
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
# Without this file, Ray queries cloud metadata addresses to detect its provider.
(HOME / "ray_bootstrap_config.yaml").write_text("{}")
os.environ.update(
    PYTHONUSERBASE=site.getuserbase(),
    PYTHONPATH=os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])),
    HOME=str(HOME),
    OMP_NUM_THREADS="1",
    RAY_ADDRESS="local",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_worker_niceness="0",  # Otherwise the other test process starves Ray's workers.
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
)
gc.set_threshold(50_000)  # With the default, collections repeatedly scan torch and Ray.


def pytest_collection_modifyitems(items):
    """Mark the users of `cluster`, and run their files first, because they take the longest."""
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker("cluster")
    cluster_files = {item.path for item in items if item.get_closest_marker("cluster")}
    items.sort(key=lambda item: item.path not in cluster_files)


@pytest.fixture(autouse=True)
def _seed_torch():
    import torch

    torch.manual_seed(0)


@pytest.fixture(scope="module")
def cluster():
    """A real Ray instance, whose logical CPUs may exceed the physical ones."""
    import ray

    ray.init(num_cpus=4, include_dashboard=False)
    yield
    ray.shutdown()


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command line in this process, and returns its exit code, output and errors."""
    from rllib_graphmarl.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run_command(line):
        monkeypatch.setattr(sys, "argv", ["graphmarl", *line.split()])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, *capsys.readouterr()

    return run_command
