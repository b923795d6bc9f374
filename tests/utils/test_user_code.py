"""A subprocess simulates a worker on a node whose files are missing or older."""

import copy
import importlib
import shutil
import sys
from argparse import Namespace

import pytest
from helpers import build_algorithm, run_python
from ray import cloudpickle

from rllib_graphmarl.utils.imports import import_reference
from rllib_graphmarl.utils.user_code import UserCode

WORKER = """
import pickle, sys
from rllib_graphmarl.utils.imports import import_reference

sys.path.append("project")
namespace = pickle.load(open("message.pkl", "rb"))
print(namespace.env_class.VERSION, *import_reference(namespace.reference)())
"""
ENV_FILE = """
def get_versions():
    import late_sibling
    from user_package import late_submodule

    return {version}, late_sibling.VERSION, late_submodule.VERSION
"""


def write_project(directory, version):
    sources = {
        "env.py": ENV_FILE.format(version=version),
        "late_sibling.py": f"VERSION = {version}",
        "user_package/__init__.py": "",
        "user_package/late_submodule.py": f"VERSION = {version}",
        "user_namespace/classes.py": f"class Env: VERSION = {version}",
    }
    for name, source in sources.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(source)


@pytest.mark.parametrize("worker_version", [None, 1])
def test_worker_runs_the_drivers_version(tmp_path, monkeypatch, worker_version):
    write_project(project := tmp_path / "project", version=2)
    monkeypatch.syspath_prepend(project)
    reference = f"{project}/env.py:get_versions"
    file_module = import_reference(reference).__module__
    module_names = [file_module, "user_namespace", "user_namespace.classes"]
    env_class = importlib.import_module("user_namespace.classes").Env
    namespace = Namespace(env_class=env_class, reference=reference)
    with UserCode().attach_to(Namespace):
        (tmp_path / "message.pkl").write_bytes(cloudpickle.dumps(namespace))
        assert copy.deepcopy(namespace) == namespace
    assert b"UserCode" not in cloudpickle.dumps(namespace)
    for name in module_names:
        del sys.modules[name]

    shutil.rmtree(project)
    if worker_version:
        write_project(project, worker_version)
    process = run_python("-c", WORKER, cwd=tmp_path)
    assert process.stdout == "2 2 2 2\n", process.stderr


@pytest.mark.slow
@pytest.mark.cluster
@pytest.mark.usefixtures("cluster")
def test_env_class_reaches_runners_and_learners_without_its_file(tmp_path, monkeypatch):
    (file := tmp_path / "driver_only.py").write_text("import tasks\nclass Env(tasks.Task): ...")
    monkeypatch.syspath_prepend(tmp_path)
    env_class = importlib.import_module("driver_only").Env
    monkeypatch.setattr("rllib_graphmarl.utils.ray_startup.start_ray", lambda _: file.unlink())
    with build_algorithm("vdn", env_class, quick=True, num_env_runners=1, num_learners=1) as algo:
        assert algo.train()["fault_tolerance"]["num_healthy_workers"] == 1
    assert not file.exists()
    del sys.modules["driver_only"]
