from contextlib import nullcontext

import pytest
import yaml
from graph_emulation import emulate_gpu
from helpers import (
    assert_weights_equal,
    build_algorithm,
    format_overrides,
    get_weights,
    make_quick_settings,
)

from rllib_graphmarl import UserError
from rllib_graphmarl.experiment.result_logger import read_results

CALLBACKS = """
from pathlib import Path

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.tune.logger import LoggerCallback

class Lengthen(RLlibCallback):
    def __init__(self, length):
        self.length = length

    def on_train_result(self, *, algorithm, **_):
        if algorithm.iteration == 1:
            algorithm.set_env_options(max_cycles=self.length)

class Recorder(LoggerCallback):
    def log_trial_result(self, iteration, trial, result):
        Path("result").write_text(f"{trial} {result['env_runners/episode_len_mean']}")

    def log_trial_end(self, trial, failed=False):
        Path("end").write_text(f"{trial.config['env']} {failed}")
"""
OPTIONS = {"num_envs_per_env_runner": 2, "metrics_num_episodes_for_smoothing": 1}
OPTIONS |= {"min_sample_timesteps_per_iteration": 64}
SCHEDULE = {"max_cycles": [[0, 3], [0.5, 5]]}


def get_length(summary):
    return summary["env_runners"]["episode_len_mean"]


@pytest.mark.parametrize("use_device", [nullcontext, emulate_gpu])
def test_env_schedule_changes_training_but_not_evaluation_and_resumes_exactly(use_device):
    options = OPTIONS | {"env_schedule": SCHEDULE, "budget_steps": 256, "evaluation_duration": 1}
    with use_device(), build_algorithm("idqn", "spread", quick=True, **options) as algo:
        assert algo.runs_on_device == (use_device is emulate_gpu)
        results = [algo.train() for _ in range(3)]
        state = algo.get_state()
        algo.train()
        expected = get_weights(algo)
        assert get_length(algo.evaluate()) == 25
    assert list(map(get_length, results)) == [3, 3, 5]
    assert results[0]["env_options"] == {"max_cycles": 3}
    with use_device(), build_algorithm("idqn", "spread", quick=True, **options) as algo:
        algo.set_state(state)
        algo.train()
        assert_weights_equal(get_weights(algo), expected)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({"N": [[0.5, 4]]}, "number of agents"),
        ({"max_cycle": [[0.5, 4]]}, "Did you mean 'max_cycles'"),
        ({"max_cycles": [[0.5, 4], [0.2, 5]]}, "must increase"),
        ({"max_cycles": [[0.5]]}, "points"),
    ],
)
def test_invalid_env_schedule_is_rejected_before_training(schedule, message):
    with pytest.raises(UserError, match=message):
        build_algorithm("idqn", "spread", quick=True, env_schedule=schedule).__enter__()


def test_named_callback_sets_env_options_that_persist_on_resume(run, tmp_path):
    (tmp_path / "hooks.py").write_text(CALLBACKS)
    settings = make_quick_settings("idqn", "spread", **OPTIONS)
    settings["callbacks"] = [{"class": "hooks.py:Lengthen", "length": 4}, "hooks.py:Recorder"]
    (tmp_path / "config.yaml").write_text(yaml.dump(settings))
    assert run("train --config config.yaml --steps 128 --out a")[0] == 0
    assert (tmp_path / "result").read_text() == "a 4.0"
    assert (tmp_path / "end").read_text() == "spread False"
    (tmp_path / "hooks.py").unlink()
    assert run("evaluate a --episodes 1")[0] == 0
    assert run("resume a callbacks=[] --steps 192")[0] == 0
    assert list(map(get_length, read_results(tmp_path / "a"))) == [25, 4, 4]


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        ("tensorboard", "expected wandb, mlflow"),
        ("pathlib:Path", "not a subclass of RLlibCallback"),
        ({"class": "wandb", "api_key": "x"}, "WANDB_API_KEY"),
        ({"class": "ray.rllib.callbacks.callbacks:RLlibCallback", "size": 1}, "Cannot create"),
    ],
)
def test_invalid_callback_is_rejected_before_training(run, tmp_path, callbacks, message):
    (argument,) = format_overrides({"callbacks": callbacks})
    code, _, errors = run(f"train idqn spread {argument} --out a")
    assert (code, message in errors, (tmp_path / "a").exists()) == (2, True, False)
