"""Runs that released versions stored open whole, before and after `graphmarl migrate`."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from ray.rllib.algorithms.algorithm import Algorithm

from rllib_graphmarl import QMIX, UserError
from rllib_graphmarl.algorithms.algorithm import TeamAlgorithm
from rllib_graphmarl.checkpoints import checkpoint_files
from rllib_graphmarl.checkpoints.migrations import read_checkpoint_state

RELEASED = Path(__file__).parents[1] / "released"
RUNS = {
    "1/qmix": (256, -185.885),
    "1/mappo": (192, -3.186),
    "2/gcrl-eda": (256, -152.957),
    "2/macddpg": (200, -197.355),
    "3/qmix": (200, -184.501),
    "3/mappo": (192, -67.068),
}
"""The step count, and the argmax team return that the run's own release evaluated."""
OLD_RUNS = [name for name in RUNS if name < "3"]


def copy_run(name, target):
    """Copy a released run, and return the path of its checkpoint."""
    shutil.copytree(RELEASED / name, target)
    (checkpoint,) = target.glob("checkpoints/*")
    return checkpoint


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(directory): path.read_bytes() for path in files}


@pytest.mark.parametrize("name", RUNS)
def test_released_run_evaluates_restores_and_resumes(run, tmp_path, name):
    checkpoint, (num_steps, team_return) = copy_run(name, tmp_path / "a"), RUNS[name]
    result = json.loads(run("evaluate a --episodes 20 --deterministic --json")[1])
    assert result["team_return_mean"] == pytest.approx(team_return, abs=0.01)

    algo = TeamAlgorithm.from_checkpoint(checkpoint)
    stored, restored = checkpoint_files.read_checkpoint_state(checkpoint), algo.get_state()
    algo.stop()
    assert algo.training_progress.steps == num_steps
    for key in ("buffers", "training_metrics", "env_runners", "training_iteration"):
        np.testing.assert_equal(restored[key], stored[key], err_msg=key)
    for key in ("rl_module", "optimizer", "rng"):
        learners = (state["learner_group"]["learner"][key] for state in (restored, stored))
        np.testing.assert_equal(*learners, err_msg=key)
    code, output, _ = run("resume a --steps 500")
    assert (code, f"from step {num_steps}" in output) == (0, True)


@pytest.mark.parametrize("name", OLD_RUNS)
def test_migrated_run_resumes_like_the_original(run, tmp_path, name):
    checkpoint = copy_run(name, tmp_path / "migrated")
    copy_run(name, tmp_path / "original")
    assert f"Migrated {checkpoint}" in run("migrate migrated")[1]
    assert [path.name for path in checkpoint.rglob("*.pkl")] == ["class_and_ctor_args.pkl"]
    files = read_files(tmp_path / "migrated")
    assert "Migrated" not in run("migrate migrated")[1]
    assert read_files(tmp_path / "migrated") == files

    algo = Algorithm.from_checkpoint(str(checkpoint))
    assert algo.training_progress.steps == RUNS[name][0]
    assert (algo.config.group_by, algo.config.individual_rewards) == ("role", True)
    algo.stop()
    for directory in ("migrated", "original"):
        assert run(f"resume {directory} --steps 500 repeatable=true")[0] == 0
    assert read_files(tmp_path / "migrated/policy") == read_files(tmp_path / "original/policy")


def test_failed_migration_changes_nothing(run, tmp_path, monkeypatch):
    def write_half(directory, *_):
        (directory / "state.json").write_text("{")
        raise OSError(28, "full")

    copy_run("2/macddpg", tmp_path / "a")
    monkeypatch.setattr(checkpoint_files, "write_checkpoint", write_half)
    code, _, error = run("migrate a")
    assert (code, "No space left" in error) == (2, True)
    assert read_files(tmp_path / "a") == read_files(RELEASED / "2/macddpg")


def test_old_pickle_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    file = copy_run("1/qmix", tmp_path / "a") / "algorithm_state.pkl"
    file.write_bytes(pickle.dumps(pickle.loads(file.read_bytes()) | {"evaluation": Payload()}))
    read_checkpoint_state(file.parent)
    assert not (tmp_path / "marker").exists()
    file.write_bytes(file.read_bytes()[:99])
    with pytest.raises(UserError, match="damaged"):
        read_checkpoint_state(file.parent)


def test_run_of_format_1_keeps_its_unbounded_mixer_without_a_preset(run, tmp_path):
    algo = QMIX.from_checkpoint(copy_run("1/qmix", tmp_path / "a"))
    assert algo.config.bound_mixer_state is False
    algo.stop()
    config = tmp_path / "a/config.yaml"
    reference = "rllib_graphmarl.envs.mpe.spread:Spread"
    config.write_text(config.read_text().replace("spread", reference))
    assert run("resume a --steps 500")[0] == 0
    assert "bound_mixer_state: false" in config.read_text()
