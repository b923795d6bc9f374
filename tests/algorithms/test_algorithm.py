import math

import pytest
import ray
from helpers import assert_weights_equal, build_algorithm, get_weights, make_config, train_algorithm
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.callbacks import RLlibCallback
from tasks import Faulty, OneRewardedAction, Task, VariableTeam

from rllib_graphmarl import UserError


def test_results_have_rllib_keys_and_team_and_agent_returns():
    options = {"evaluation_interval": 1, "evaluation_duration": 7}
    with build_algorithm("qmix", Task, {"length": 4}, quick=True, **options) as algo:
        result = algo.train()
        assert isinstance(algo, Algorithm)
        assert not ray.is_initialized()
    for runner_results in (result["env_runners"], result["evaluation"]["env_runners"]):
        assert runner_results["episode_return_mean"] == runner_results["team_return_mean"] == 8
        assert runner_results["agent_return_mean"] == runner_results["episode_len_mean"] == 4
    assert result["evaluation"]["env_runners"]["num_episodes"] == 7
    assert result["num_env_steps_sampled_lifetime"] == 64
    assert result["env_runners"]["num_agent_steps_sampled_lifetime"] == {"all": 128}
    assert result["learners"]["default_policy"]["num_updates_lifetime"] == 64 / 16


def get_key_paths(result, prefix=""):
    paths = set()
    for name, value in result.items():
        is_nested = isinstance(value, dict) and name != "config"
        paths |= get_key_paths(value, f"{prefix}{name}/") if is_nested else {prefix + name}
    return paths


def test_first_result_has_every_key():
    options = {"evaluation_interval": 3, "num_steps_sampled_before_learning_starts": 100}
    with build_algorithm("gcrl-eda", Task, {"length": 30}, quick=True, **options) as algo:
        first, *_, last = (algo.train() for _ in range(3))
    assert math.isnan(first["env_runners"]["episode_return_mean"])
    assert last["env_runners"]["episode_return_mean"] == 60
    assert get_key_paths(first) == get_key_paths(last)


def test_seed_is_reproducible_and_independent_of_next_seed():
    runs = []
    for seed in (1, 1, 2):
        with train_algorithm("qmix", "spread", 128, quick=True, seed=seed) as algo:
            initial_positions = algo.buffers["default_policy"].storage.get_state()["arrays"]["obs"][
                :4, 0, 2
            ]
            runs.append((get_weights(algo), set(initial_positions.tolist())))
    assert_weights_equal(runs[0][0], runs[1][0])
    assert len(runs[0][1] | runs[2][1]) == 8


def test_schedules_scale_to_budget():
    options = {"epsilon": [[0, 1], [1, 0]], "lr": 0.1, "lr_final_scale": 0.5}
    with build_algorithm("vdn", OneRewardedAction, quick=True, budget_steps=256, **options) as algo:
        results = [algo.train() for _ in range(4)]
        lr = algo.learner_group._learner.get_optimizer().param_groups[0]["lr"]
    assert lr == pytest.approx(0.05, abs=0.01)
    epsilons = [result["env_runners"]["default_policy"]["epsilon"] for result in results]
    assert epsilons == pytest.approx([0.75, 0.5, 0.25, 0], abs=0.04)
    assert [result["done"] for result in results] == [False, False, False, True]


@pytest.mark.parametrize("name", ["gcrl-eda", "qmix", "qtran-alt", "coma", "vdac", "macddpg"])
def test_training_supports_agents_that_spawn_and_terminate(name):
    with train_algorithm(
        name, VariableTeam, 128, {"vanish": True}, quick=True, use_gru=True
    ) as algo:
        # The agents' returns are 21, 14 and 9.
        assert algo.evaluate()["env_runners"]["team_return_mean"] == 44


def test_mixer_uses_state_or_warns_about_concatenated_observations(caplog):
    key = "default_policy/objective.mixers.0.mixer.first_bias.weight"
    with build_algorithm("qmix", "two-step") as algo:
        assert get_weights(algo)[key].shape[1] == 3
        assert "state()" not in caplog.text
    with build_algorithm("qmix", Task) as algo:
        assert get_weights(algo)[key].shape[1] == 2
        assert "no state()" in caplog.text


def test_nan_reward_raises_and_names_agent():
    with build_algorithm("idqn", Faulty, {"healthy": 30}, quick=True) as algo:
        algo.train()
        with pytest.raises(UserError, match="reward of agent 'b' is nan"):
            algo.train()


def test_callbacks_receive_episodes_and_log_metrics():
    events = []

    class RecordingCallback(RLlibCallback):
        def on_algorithm_init(self, **_):
            events.append("init")

        def on_episode_end(self, *, episode, metrics_logger, **_):
            metrics_logger.log_value("logged_return", episode.get_return(), reduce="mean")
            assert len(episode) == 4

        def on_train_result(self, **_):
            events.append("result")

    config = make_config("vdn", Task, {"length": 4}, quick=True).callbacks(RecordingCallback)
    algo = config.callbacks(on_evaluate_end=lambda **_: events.append("evaluated")).build_algo()
    assert algo.train()["env_runners"]["logged_return"] == 8
    assert algo.evaluate()["env_runners"]["logged_return"] == 8
    assert events == ["init", "result", "evaluated"]
    algo.stop()


def test_episode_callbacks_support_respawned_agents():
    episodes = set()
    config = make_config("vdn", VariableTeam, quick=True)
    algo = config.callbacks(
        on_episode_end=lambda episode, **_: episodes.add((len(episode), episode.get_return()))
    ).build_algo()
    algo.train()
    algo.stop()
    assert episodes == {(6, 44)}


def test_crashed_simulator_is_rebuilt_and_counted():
    with train_algorithm("vdn", "tasks:Flaky", 2500, quick=True, num_envs_per_env_runner=1) as algo:
        result = algo.train()
    assert result["fault_tolerance"]["num_simulator_crashes"] == 2
    assert result["env_runners"]["episode_len_min"] == 2


def test_repeated_crashes_raise_original_error():
    with (
        build_algorithm("vdn", "tasks:Flaky", {"lifetime": 20}, quick=True) as algo,
        # Each instance finishes 36 episodes, so four instances raise the crash limit from 3 to 4.
        pytest.raises(ConnectionError, match=r"(?s)hung up.*Crash 5"),
    ):
        [algo.train() for _ in range(10)]


def test_evaluations_are_evenly_spaced_over_budget():
    options = {"budget_steps": 1200, "min_sample_timesteps_per_iteration": 10_000}
    with build_algorithm("vdn", "tasks:Task", quick=True, num_evaluations=3, **options) as algo:
        evaluations = [algo.train()["evaluation"] for _ in range(3)]
    assert [e["num_env_steps_sampled_lifetime"] for e in evaluations] == [416, 800, 1200]
    assert [e["env_runners"]["team_return_mean"] for e in evaluations] == [2, 2, 2]
