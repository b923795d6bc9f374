"""Runs that name the user's own files: moved, copied, or from someone else."""

import json
import shutil
import sys
import time
from pathlib import Path

import pytest
import yaml
from helpers import format_overrides, make_quick_settings

from rllib_graphmarl import load_policy
from rllib_graphmarl.experiment import scores
from rllib_graphmarl.experiment.settings import read_settings, write_settings
from rllib_graphmarl.utils.imports import get_file_modules

RELEASED_RUN = Path(__file__).parents[1] / "released" / "2" / "gcrl-eda"
PROJECT_CODE = """
import time
from pathlib import Path

from tasks import Task

from rllib_graphmarl import Communication, Messages, VDNConfig
from rllib_graphmarl.models.mixers import SumMixer

class Env(Task):
    delay_s = 0

    def reward(self, agent, actions):
        time.sleep(self.delay_s)
        return float(Path(self.reward_file).read_text())

class Block(Communication):
    def __init__(self, width, options):
        super().__init__(width, options)
        self.out_width = width

    @classmethod
    def uses_graph(cls, options):
        return False

    def forward(self, x, step):
        return Messages(x)

class Mixer(SumMixer): ...
class Config(VDNConfig): ...

def script(step, rng):
    return step.action * 0
"""


def remove_user_modules():
    for module in get_file_modules():
        del sys.modules[module.__name__]


@pytest.fixture(autouse=True)
def _isolated_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    remove_user_modules()


@pytest.fixture
def train_project(run, tmp_path):
    """Train into `project/runs/a`, on an environment whose team return is 2."""

    def train(algorithm="vdn", **options):
        (project := tmp_path / "project").mkdir()
        (project / "code.py").write_text(PROJECT_CODE)
        (project / "reward.txt").write_text("1")
        options |= {"env.reward_file": str(project / "reward.txt"), "algorithm": algorithm}
        settings = make_quick_settings("vdn", "project/code.py:Env", budget_steps=64) | options
        code, _, error = run(f"train {' '.join(format_overrides(settings))} --out project/runs/a")
        assert code == 0, error
        remove_user_modules()
        return project

    return train


def evaluate_team_return(run, arguments):
    code, output, error = run(f"evaluate {arguments} --episodes 2 --json")
    assert code == 0, error
    return json.loads(output)["team_return_mean"]


def write_report(run, arguments):
    assert run(f"report {arguments} --out report.html")[0] == 0
    return Path("report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("config_format", [2, 3])
def test_moved_or_copied_project_uses_its_own_files(run, train_project, tmp_path, config_format):
    classes = {"mixer": "project/code.py:Mixer", "communication": "project/code.py:Block"}
    groups = {"fixed": {"agents": ["b"], "policy": "project/code.py:script"}}
    project = train_project("project/code.py:Config", groups=groups, **classes)
    if config_format == 2:
        config = yaml.safe_load((project / "runs/a/config.yaml").read_text())
        del config["original_directory"]
        (project / "runs/a/config.yaml").write_text(yaml.safe_dump(config | {"format": 2}))
    shutil.copytree(project, tmp_path / "copy")
    (tmp_path / "copy/reward.txt").write_text("5")
    assert evaluate_team_return(run, "copy/runs/a") == 10
    assert evaluate_team_return(run, "project/runs/a") == 2

    project.rename(tmp_path / "moved")
    remove_user_modules()
    assert evaluate_team_return(run, "moved/runs/a/policy") == 2
    assert load_policy("moved/runs/a").actors
    assert run("resume moved/runs/a --steps 128")[0] == 0
    assert str(project) not in (tmp_path / "moved/runs/a/config.yaml").read_text()
    (tmp_path / "moved/runs/a/evaluation.json").unlink()
    assert "<td>random</td>" in write_report(run, "moved --trust-code")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["new/envs/env.py"], "new/envs/env.py"),
        (["new/envs/env.py", "new/env.py"], "old/envs/env.py"),  # Ambiguous.
        (["new/envs/env.py", "old/envs/env.py"], "old/envs/env.py"),  # Not a copy of the run.
        ([], "old/envs/env.py"),
    ],
)
def test_old_config_is_relocated_only_if_unambiguous(tmp_path, files, expected):
    for name in [*files, "new/runs/a/result.json"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    config_file = tmp_path / "new/runs/a/config.yaml"
    config_file.write_text(f"format: 2\nalgorithm: vdn\nenv: {tmp_path}/old/envs/env.py:make")
    assert read_settings(config_file)["env"] == f"{tmp_path / expected}:make"


def test_evaluate_keeps_env_config_or_names_what_it_drops(run, train_project, tmp_path, caplog):
    project = train_project(**{"env.length": 3})
    (tmp_path / "other").mkdir()
    shutil.copy(project / "code.py", tmp_path / "other")
    assert evaluate_team_return(run, "project/runs/a env=other/code.py:Env") == 6
    assert "carried over" not in caplog.text
    assert evaluate_team_return(run, "project/runs/a env=tasks:Task") == 2
    assert "not carried over: env.length=3 env.reward_file=" in caplog.text


def test_evaluate_truncates_at_max_episode_steps(run, train_project):
    train_project(evaluation_max_episode_steps=4)
    assert evaluate_team_return(run, "project/runs/a env.length=1000") == 8
    assert evaluate_team_return(run, "project/runs/a env.length=1000 --max-episode-steps 3") == 6


def test_report_shows_stored_scores_without_user_code(run, train_project):
    project = train_project()
    for flag in ("", "--no-evaluate"):
        page = write_report(run, f"project {flag}")
        assert "<td>random</td>" in page
        assert "<th>team return</th>" in page
    (project / "runs/a/evaluation.json").unlink()
    page = write_report(run, "project")
    assert "<th>last training return</th>" in page
    assert "--trust-code" in page
    assert not get_file_modules()
    evaluate_team_return(run, "project/runs/a")
    assert "<td>random</td>" in write_report(run, "project")


@pytest.mark.slow
def test_final_evaluation_times_out_without_an_error(train_project, monkeypatch, capsys):
    directory = train_project() / "runs/a"
    (directory / "evaluation.json").unlink()
    settings = read_settings(directory / "config.yaml")
    settings["env_config"]["delay_s"] = 1000
    write_settings(directory, "config.yaml", settings)
    monkeypatch.setattr(scores, "MIN_TIMEOUT_S", 0.5)
    start_time = time.monotonic()
    scores.store_final_evaluation(directory, 64, training_s=0)
    assert time.monotonic() - start_time < 5
    assert "No final score was stored" in capsys.readouterr().err


@pytest.mark.parametrize(
    "changes",
    [
        {"env": "os:system", "env_config": {"command": "touch marker"}},
        {"env": "untrusted.py:X"},
        {"algorithm": "untrusted.py:X"},
        {"communication": "untrusted.py:X"},
        {"groups": {"default_policy": {"policy": "untrusted.py:X"}}},
        {"groups": {"default_policy": {"algorithm": "untrusted.py:X"}}},
        {"env": "signals", "env_config": {"reward_fn": "untrusted.py:X"}},
    ],
    ids=json.dumps,
)
def test_export_and_report_run_nothing_that_a_config_names(run, tmp_path, monkeypatch, changes):
    monkeypatch.setattr("rllib_graphmarl.inference.onnx.export_onnx_model", lambda *_, **__: b"")
    (tmp_path / "untrusted.py").write_text("open('marker', 'w').close()")
    shutil.copytree(RELEASED_RUN, "a", ignore=shutil.ignore_patterns("checkpoints"))
    write_settings(Path("a"), "config.yaml", read_settings(Path("a/config.yaml")) | changes)
    assert run("export a --onnx a.onnx")[0] == 0
    assert "could not be evaluated" not in write_report(run, "a")
    assert not (tmp_path / "marker").exists()


def test_export_of_a_custom_block_needs_trust_code(run, train_project, tmp_path, monkeypatch):
    monkeypatch.setattr("rllib_graphmarl.inference.onnx.export_onnx_model", lambda *_, **__: b"")
    train_project(communication="project/code.py:Block").rename(tmp_path / "moved")
    code, _, error = run("export moved/runs/a --onnx a.onnx")
    assert (code, "--trust-code" in error, get_file_modules()) == (2, True, [])
    assert run("export moved/runs/a --onnx a.onnx --trust-code")[0] == 0
