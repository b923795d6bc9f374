"""The encoding of `MultiDiscrete` spaces in new runs, and in runs that predate its options."""

import json
import re

import numpy as np
import pytest
from gymnasium.spaces import MultiDiscrete
from helpers import build_algorithm
from tasks import Task

from rllib_graphmarl import load_policy
from rllib_graphmarl.checkpoints.checkpoint_files import CheckpointLoader
from rllib_graphmarl.checkpoints.migrations import RELEASED_SPACE_OPTIONS
from rllib_graphmarl.checkpoints.serialization import read_state


class Counts(Task):
    obs_space, act_space = MultiDiscrete([300, 2]), MultiDiscrete([5, 5, 5])
    mask = None

    def observe(self, agent):
        return np.array([299, 1])

    def get_info(self, agent):
        return {"action_mask": self.mask}


@pytest.mark.parametrize(
    ("name", "mask", "expected"),
    [("idqn", None, 15), ("idqn", [1] * 125, 125), ("tabular-q", None, 125)],
)
def test_new_run_has_a_joint_head_only_if_it_needs_one(name, mask, expected):
    with build_algorithm(name, Counts, {"mask": mask}, quick=True) as algo:
        dims = algo.get_module().actor.dims
    assert (dims.obs, dims.actions) == (2, expected)


def test_run_without_space_options_keeps_its_joint_head_and_one_hot_input(run, tmp_path):
    options = "max_joint_actions=125 max_one_hot_size=null evaluation_duration=1"
    assert run(f"train ippo {__file__}:Counts --steps 16 --out a {options}")[0] == 0
    config, policy = tmp_path / "a/config.yaml", tmp_path / "a/policy/policy.json"
    config.write_text(re.sub(r"max_(joint_actions|one_hot_size):.*\n", "", config.read_text()))
    description = json.loads(policy.read_text())
    del description["space_options"]
    policy.write_text(json.dumps(description))
    stored = read_state(next(tmp_path.glob("a/checkpoints/*/config.json")))
    stored["options"] = {
        k: v for k, v in stored["options"].items() if k not in RELEASED_SPACE_OPTIONS
    }
    algo = CheckpointLoader(stored)
    algo.stop()
    for actor in (algo.get_module().actor, *load_policy("a").actors.values()):
        assert (actor.dims.obs, actor.dims.actions) == (302, 125)
    assert run("evaluate a --episodes 1")[0] == run("resume a --steps 32")[0] == 0
