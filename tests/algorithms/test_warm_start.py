import shutil

import numpy as np
import pytest
import yaml
from helpers import build_algorithm, format_overrides, get_weights, make_quick_settings
from tasks import Task

from rllib_graphmarl import UserError
from rllib_graphmarl.algorithms.algorithm import TeamAlgorithm


class Fleet(Task):
    """Only the size of the state depends on `size`."""

    length = 4

    def __init__(self, size=2):
        self.possible_agents = [f"drone_{index}" for index in range(size)]

    def state(self):
        return np.full(len(self.possible_agents), self.time, np.float32)


def save_source(path, name, env=Fleet, env_config=None, **options):
    with build_algorithm(name, env, env_config, quick=True, **options) as algo:
        algo.train()
        algo.save_checkpoint(path)
        return get_weights(algo)


def initialize_weights(path, name, env=Fleet, env_config=None, **options):
    with build_algorithm(name, env, env_config, quick=True, init_from=path, **options) as algo:
        assert algo.training_progress.steps == 0
        return get_weights(algo)


def select_weights(weights, part):
    return [array for name, array in weights.items() if part in str(name) and array.ndim]


def test_warm_start_copies_actor_and_mixer_and_resets_targets(tmp_path, caplog):
    source = save_source(tmp_path, "qmix")
    weights = initialize_weights(tmp_path, "qmix")
    for part in ("actor.n", "objective.mixer"):
        assert select_weights(source, part)
        np.testing.assert_equal(select_weights(weights, part), select_weights(source, part))
    trained = select_weights(weights, "actor.networks") + select_weights(weights, "objective.mixer")
    assert (targets := select_weights(weights, "target"))
    assert all(any(np.array_equal(target, array) for array in trained) for target in targets)
    assert "took the actor, " in caplog.text
    assert "newly" not in caplog.text


@pytest.mark.parametrize("observe_agent_id", [True, False])
def test_warm_start_adapts_agent_ids_to_a_larger_team(tmp_path, caplog, observe_agent_id):
    source = save_source(tmp_path, "qmix")
    weights = initialize_weights(
        tmp_path, "qmix", Fleet, {"size": 3}, observe_agent_id=observe_agent_id
    )
    (old, old_bias, *_), (new, bias, *_) = (
        select_weights(w, "actor.networks") for w in (source, weights)
    )
    mean = old[:, -2:].mean(1, keepdims=True)
    np.testing.assert_allclose(new, np.hstack([old, mean]) if observe_agent_id else old[:, :-2])
    np.testing.assert_allclose(bias, old_bias + mean[:, 0] * (not observe_agent_id))
    assert "took the actor (agents 2 -> 3)" in caplog.text
    assert "mixer" in caplog.text.partition("newly initialized")[2]


def test_warm_start_repeats_unshared_networks(tmp_path):
    source = save_source(tmp_path, "idqn", share_parameters=False)
    weights = initialize_weights(tmp_path, "idqn", Fleet, {"size": 3}, share_parameters=False)
    expected = select_weights(source, "actor.networks.0.head.0")
    assert expected
    np.testing.assert_equal(select_weights(weights, "actor.networks.0.head.2"), expected)


def test_warm_start_rejects_a_source_without_a_fitting_layer(tmp_path):
    save_source(tmp_path, "idqn")
    with pytest.raises(UserError, match="No actor layer"):
        initialize_weights(tmp_path, "idqn", fcnet_hiddens=[5])


def test_resume_does_not_need_the_source_and_accepts_another_team_size(run, tmp_path):
    settings = make_quick_settings("idqn", f"{__name__}:Fleet", observe_agent_id=False)
    command = f"train {' '.join(format_overrides(settings))} --steps 200"
    assert run(f"{command} --out a")[0] == run(f"{command} --init-from a --out b")[0] == 0
    shutil.rmtree(tmp_path / "a")
    assert run("resume b env.size=5 --steps 400")[0] == 0
    config = yaml.safe_load((tmp_path / "b" / "config.yaml").read_text())
    assert (config["init_from"], config["env_config"]) == (str(tmp_path / "a"), {"size": 5})
    TeamAlgorithm.from_checkpoint(min(tmp_path.glob("b/checkpoints/*"))).stop()
    assert "no policy in" in run(f"{command} --init-from a --out c")[2]
    assert not (tmp_path / "c").exists()
    assert "applies to a new run" in run("resume b init_from=b --steps 600")[2]


def test_warm_start_copies_the_standard_deviation_of_continuous_actions(tmp_path):
    arguments = tmp_path, "ippo", "spread", {"continuous_actions": True}
    source, weights = save_source(*arguments), initialize_weights(*arguments)
    np.testing.assert_equal(*(w["default_policy/actor.log_std"] for w in (source, weights)))
