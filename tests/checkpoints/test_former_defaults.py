"""Runs that were stored before an option existed keep the behavior that they had."""

from pathlib import Path

import pytest
import yaml
from helpers import format_overrides, make_quick_settings

from rllib_graphmarl.checkpoints.checkpoint_files import CheckpointLoader
from rllib_graphmarl.checkpoints.serialization import read_state
from rllib_graphmarl.experiment.configs import build_config
from rllib_graphmarl.experiment.settings import read_settings


@pytest.mark.parametrize(
    ("name", "env", "expected"),
    [
        ("gcrl", "surviving", {"neighbor_weight": 0, "optimizer": "adam"}),
        ("ippo", "surviving", {"neighbor_weight": 0, "advantage_floor": 0}),
        ("pqn-vdn", "spread", {"boltzmann": False, "advantage_learning": 0}),
        ("qmix", "spread", {"sample_with_replacement": True, "mixer_residual": False}),
        ("coma", "spread", {"all_action_gradient": False, "advantage_learning": 0}),
    ],
)
def test_missing_option_gets_its_former_value(name, env, expected, run):
    overrides = " ".join(format_overrides(make_quick_settings(name, env)))
    assert run(f"train {overrides} --steps 64 --out a")[0] == 0
    path = Path("a/config.yaml")
    settings = yaml.safe_load(path.read_text())
    stored = read_state(next(Path("a/checkpoints").glob("*/config.json")))
    for option, value in expected.items():
        assert settings.pop(option) == stored["options"].pop(option) != value
    stored["inherited"] = [option for option in stored["inherited"] if option not in expected]
    path.write_text(yaml.safe_dump(settings))
    algo = CheckpointLoader(stored)
    algo.stop()
    for config in (algo.config, build_config(read_settings(path))):
        assert {option: getattr(config, option) for option in expected} == expected


def test_run_with_a_large_budget_keeps_its_replay_capacity(run):
    assert run("train qmix spread --steps 64 --out a")[0] == 0
    path = Path("a/config.yaml")
    settings = yaml.safe_load(path.read_text()) | {"budget_steps": 10**7}
    del settings["default_replay_capacity"]
    path.write_text(yaml.safe_dump(settings))
    assert build_config(read_settings(path)).default_replay_capacity == 100_000
