"""Evaluation returns on tasks that distinguish the algorithms."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import collect_rollout, get_weights, train_algorithm, train_and_evaluate
from tasks import ContinuousEcho, Recall, Relay, Task

pytestmark = pytest.mark.slow

SMALL_OPTIONS = {"fcnet_hiddens": [32], "lr": 5e-3, "num_envs_per_env_runner": 16}


def compute_q_values(algo, step):
    actor = algo.get_module().actor
    inputs = actor.preprocess_step(step.map_fields(torch.from_numpy))
    return actor.networks[0](inputs).values.detach().numpy()


@pytest.mark.parametrize(("name", "expected"), [("qmix", 8), ("vdn", 7), ("coma", 8)])
def test_two_step_return_matches_published_result(name, expected):
    assert train_and_evaluate(name, "two-step", 12_000) == expected


@pytest.mark.parametrize(("name", "expected"), [("qtran", 8), ("qtran-alt", 8), ("qmix", 0)])
@pytest.mark.extended
def test_matrix_game_optimum_requires_qtran(name, expected):
    assert train_and_evaluate(name, "matrix-game", 12_000) == expected


@pytest.mark.extended
def test_qplex_with_advantage_signs_finds_matrix_game_optimum():
    assert train_and_evaluate("qplex", "matrix-game", 12_000, mix_advantage_signs=True) == 8


def test_vdn_converges_to_least_squares_fit_of_matrix_game():
    with train_algorithm(
        "vdn", "matrix-game", 48_000, scale_rewards=False, lr_final_scale=0, env_steps_per_update=64
    ) as algo:
        assert algo.evaluate()["env_runners"]["team_return_mean"] == 0
        first, second = compute_q_values(algo, collect_rollout("matrix-game", 1))[0, 0]
    expected = [[-6.22, -4.89, -4.89], [-4.89, -3.56, -3.56], [-4.89, -3.56, -3.56]]
    np.testing.assert_allclose(first[:, None] + second, expected, atol=0.5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("gcrl", "gcrl-mha", "gcrl-msda", "gcrl-eda")),
        ("qmix", {"communication": "multi-head"}),
        ("mappo", {"communication": "multi-head", "train_batch_size": 128}),
        ("ddpg", {"communication": "multi-head", "train_batch_size": 64}),
    ],
)
@pytest.mark.extended
def test_communication_solves_task_that_needs_neighbor_observation(name, options):
    assert train_and_evaluate(name, Relay, 6000, **SMALL_OPTIONS | options) > 3.8


def test_relay_return_is_at_chance_without_communication():
    assert train_and_evaluate("idqn", Relay, 6000, **SMALL_OPTIONS) == pytest.approx(
        4 / 3, abs=0.35
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qmix", {"replay_mode": "episodes"}),
        ("vdn", {"replay_mode": "chunks", "max_seq_len": 4, "lambda_": 0.5}),
        (
            "pqn-vdn",
            {
                "num_epochs": 2,
                "train_batch_size": 256,
                "minibatch_size": 64,
                "advantage_learning": 0,
            },
        ),
        ("ippo", {"train_batch_size": 192, "minibatch_size": 96}),
        ("maddpg", {"max_seq_len": 4, "critic_hiddens": [32], "logit_coeff": 0.02}),
    ],
)
def test_gru_recalls_earlier_observation(name, options):
    assert (
        train_and_evaluate(name, Recall, 6000, use_gru=True, gamma=0.9, **SMALL_OPTIONS | options)
        > 1.9
    )


@pytest.mark.parametrize(("truncates", "expected"), [(True, 10), (False, 1)])
@pytest.mark.parametrize(
    ("name", "options", "metric"),
    [
        ("idqn", {"n_step": 3, "tau": 0.5, "env_steps_per_update": 8}, "mean_q"),
        ("qmix", {"replay_mode": "episodes", "tau": 0.5, "env_steps_per_update": 8}, "mean_q"),
        ("qtran", {"tau": 0.5, "env_steps_per_update": 8}, "mean_q"),
        ("maddpg", {"tau": 0.5, "env_steps_per_update": 8}, "mean_q"),
        ("pqn-vdn", {"num_epochs": 4}, "mean_q"),
        ("coma", {"num_epochs": 4, "tau": 0.5}, "mean_q"),
        ("mappo", {"num_epochs": 4}, "mean_value"),
    ],
)
@pytest.mark.extended
def test_value_bootstraps_on_truncation_but_not_termination(
    name, options, metric, truncates, expected
):
    """One agent receives reward 1 at every step, with gamma 0.9."""
    # COMA's critic reads the previous action, which a one-step episode would never train on.
    length = 3 if truncates and name == "coma" else 1
    env_config = {"possible_agents": ["a"], "truncates": truncates, "length": length}
    with train_algorithm(
        name, Task, 3200, env_config, quick=True, gamma=0.9, lr=0.02, **options
    ) as algo:
        assert algo.train()["learners"]["default_policy"][metric] == pytest.approx(
            expected, rel=0.05
        )


@pytest.mark.extended
def test_mappo_listener_reaches_goal_landmark():
    with train_algorithm("mappo", "speaker-listener", 150_000, evaluation_duration=256) as algo:
        assert algo.evaluate()["env_runners"]["measures"]["nearest_is_goal"] > 0.9


@pytest.mark.extended
def test_mappo_predators_catch_stationary_prey():
    groups = {"agent": {"policy": "still"}}
    with train_algorithm("mappo", "tag", 150_000, groups=groups, evaluation_duration=256) as algo:
        # Random predators catch it about 0.3 times an episode.
        assert algo.evaluate()["env_runners"]["measures"]["catches"] > 4


@pytest.mark.parametrize(("name", "expected"), [("happo", 1), ("mat", 1), ("mappo", 0)])
def test_xor_game_without_agent_ids_requires_sequential_agents(name, expected):
    options = {"quick": True, "lr": 0.01, "observe_agent_id": False}
    env_config = {"payoff": [[0, 1], [1, 0]]}
    assert train_and_evaluate(name, "matrix-game", 1200, env_config, **options) == expected


class TwoPeaks(Task):
    """The team's return is 5 near the initial actions, and 10 at a distant optimum."""

    act_space = Box(-1, 1, (1,))

    def reward(self, agent, actions):
        x = np.ravel(list(actions.values()))
        return max(5 - 25 * np.square(x + 0.2).sum(), 10 - 25 * np.square(x - 0.8).sum()) / 2


def test_masac_finds_distant_optimum():
    options = {"optimizer": "adam", "teammate_scale": 1, "train_batch_size": 128}
    assert train_and_evaluate("masac", TwoPeaks, 4000, **options) > 8


@pytest.mark.parametrize("name", ["mappo", "macddpg"])
def test_entropy_bonus_does_not_raise_the_standard_deviation_without_bound(name):
    options = {"quick": True, "entropy_coeff": 100, "lr": 0.05, "lr_final_scale": 1}
    with train_algorithm(name, ContinuousEcho, 1600, **options) as algo:
        log_std = get_weights(algo)["default_policy/actor.log_std"]
    assert -0.1 < log_std.min() <= log_std.max() < 1  # Otherwise 100 steps of 0.05 would reach 4.3.
