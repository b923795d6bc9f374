import json
import pickle
import tracemalloc
from pathlib import Path

import pytest
from helpers import assert_weights_equal, build_algorithm, get_weights, train_algorithm
from ray.rllib.algorithms.algorithm import Algorithm
from safetensors.numpy import load_file
from tasks import Task

from rllib_graphmarl import QMIX, QMIXConfig, UserError


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gcrl-eda", {"dither": 0.1}),
        ("qmix", {"use_gru": True, "replay_mode": "episodes"}),
        ("mappo", {"use_gru": True, "train_batch_size": 80}),
        ("macddpg", {}),
    ],
)
def test_restored_run_continues_exactly(name, options, tmp_path):
    with build_algorithm(name, "spread", quick=True, budget_steps=1000, **options) as algo:
        algo.train(), algo.train()
        algo.save_to_path(tmp_path)
        expected = [algo.train() for _ in range(2)][-1], get_weights(algo)
    restored = Algorithm.from_checkpoint(str(tmp_path))
    result = [restored.train() for _ in range(2)][-1]
    assert_weights_equal(get_weights(restored), expected[1])
    for key in ("training_iteration", "num_env_steps_sampled_lifetime"):
        assert result[key] == expected[0][key]
    assert (
        result["env_runners"]["team_return_mean"] == expected[0]["env_runners"]["team_return_mean"]
    )
    restored.stop()


def test_restore_from_a_relative_path_keeps_a_changed_option(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with build_algorithm("qmix", "spread", quick=True) as algo:
        algo.train()
        algo.save_to_path("here")
        saved = get_weights(algo)
    with build_algorithm("qmix", "spread", quick=True, lr=0.123, lr_final_scale=1) as algo:
        algo.train(), algo.train()
        algo.restore_from_path("here")
        assert_weights_equal(get_weights(algo), saved)
        assert algo.train()["learners"]["default_policy"]["learning_rate"] == pytest.approx(0.123)


def test_newer_format_is_refused(tmp_path):
    with build_algorithm("vdn", "two-step") as algo:
        metadata = Path(algo.save_to_path(tmp_path), "rllib_checkpoint.json")
        content = json.loads(metadata.read_text())
        assert content["graphmarl_format"] == 3
        metadata.write_text(json.dumps(content | {"graphmarl_format": 4}))
        with pytest.raises(UserError, match="newer"):
            algo.restore_from_path(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fcnet_hiddens": [8, 8]}, "do not fit"),
        ({"share_parameters": False}, "do not fit"),
        ({"groups": {"team": {"agents": "*"}}}, "learning groups are default_policy"),
    ],
)
def test_checkpoint_of_other_networks_is_refused(options, message, tmp_path):
    with build_algorithm("vdn", "two-step") as algo:
        algo.save_to_path(tmp_path)
    with (
        build_algorithm("vdn", "two-step", **options) as algo,
        pytest.raises(UserError, match=message),
    ):
        algo.restore_from_path(tmp_path)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("state.4.npy", "has changed"),
        ("state.learner_group.safetensors", "has changed"),
        ("state.json", "is missing"),
        ("manifest.json", "is missing"),
        ("rllib_checkpoint.json", "cannot be read"),
    ],
)
def test_damaged_checkpoint_is_named(name, fault, tmp_path):
    with build_algorithm("vdn", "two-step", quick=True) as algo:
        algo.train()
        algo.save_to_path(tmp_path)
        if "missing" in fault:
            (tmp_path / name).unlink()
        else:
            (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-1] + b"!")
        with pytest.raises(UserError, match=f"damaged: .*{fault}"):
            algo.restore_from_path(tmp_path)


def test_own_loaders_unpickle_nothing(tmp_path, monkeypatch):
    with build_algorithm("qmix", "spread", {"N": 2}, quick=True, mixer_dim=5) as algo:
        algo.train()
        algo.save_to_path(tmp_path)
        for name in ("load", "loads", "Unpickler"):
            monkeypatch.setattr(pickle, name, None)
        algo.restore_from_path(tmp_path)
        restored = QMIX.from_checkpoint(tmp_path)
        assert_weights_equal(get_weights(restored), get_weights(algo))
        assert restored.config.to_dict() == algo.config.to_dict()
        restored.stop()
    tensors = load_file(tmp_path / "state.learner_group.safetensors")
    assert "learner/optimizer/default_policy/actor.networks.0.head.bias/exp_avg" in tensors
    assert json.loads((tmp_path / "config.json").read_text())["algorithm"] == "qmix"


def test_checkpoint_with_a_lambda_and_a_callback_opens(tmp_path):
    config = QMIXConfig().environment(lambda: Task(length=3))
    config.callbacks(on_train_result=lambda result, **_: result.update(marker=1))
    algo = config.build_algo()
    restored = QMIX.from_checkpoint(algo.save_to_path(tmp_path))
    result = restored.train()
    assert (result["env_runners"]["episode_len_mean"], result["marker"]) == (3, 1)
    algo.stop(), restored.stop()


@pytest.mark.parametrize(
    "path",
    [
        ["training_metrics"],
        ["training_metrics", "lifetime"],
        ["buffers", "default_policy", "pending_env_steps"],
        ["buffers", "default_policy", "storage", "tails"],
        ["sampler", "num_partial_steps"],
        ["env_runners", 0, "collector"],
        ["env_runners", 0, "collector", "num_rows"],
    ],
    ids=str,
)
def test_set_state_rejects_a_renamed_key(path):
    with build_algorithm("vdn", "two-step", quick=True) as algo:
        algo.train()
        parent = state = algo.get_state()
        for key in path[:-1]:
            parent = parent[key]
        parent["renamed"] = parent.pop(path[-1])
        with pytest.raises(UserError, match=r"unknown keys \['renamed'\]"):
            algo.set_state(state)


def test_set_state_takes_weights_alone_but_no_other_partial_state():
    with build_algorithm("vdn", "two-step", quick=True) as algo:
        state, weights = algo.get_state("learner_group"), get_weights(algo)
        algo.train()
        algo.set_state(state)
        assert_weights_equal(get_weights(algo), weights)
        with pytest.raises(UserError, match=r"missing keys .*training_metrics"):
            algo.set_state(algo.get_state(not_components="training_metrics"))


def test_saving_and_loading_make_no_copy_of_replay(tmp_path):
    options = {"replay_capacity": 8000, "num_steps_sampled_before_learning_starts": 10**6}
    options |= {"quick": True, "rollout_fragment_length": 500}
    with train_algorithm("idqn", "surviving", 8000, **options) as algo:
        size = algo.buffers["default_policy"].full_bytes
        tracemalloc.start()
        algo.save_to_path(tmp_path)
        saving = tracemalloc.get_traced_memory()[1]
        algo.restore_from_path(tmp_path)
        loading = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert saving < 0.2 * size
    assert loading < 1.3 * size  # The new replay itself counts.
