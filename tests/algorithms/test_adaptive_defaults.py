import pytest
from helpers import build_algorithm, make_collector
from ray.rllib.algorithms import Algorithm
from tasks import OneRewardedAction

from rllib_graphmarl import MADDPGConfig, MAPPOConfig, PQNVDNConfig, QMIXConfig
from rllib_graphmarl.data.specs import DEFAULT_GROUP
from rllib_graphmarl.experiment.configs import build_config
from rllib_graphmarl.experiment.settings import read_settings


@pytest.mark.parametrize(
    ("env", "env_config", "options", "expected"),
    [
        ("spread", {"max_cycles": 4}, {}, (0.9, 0.4, 64)),
        ("spread", {"max_cycles": 100, "N": 50}, {}, (0.975, 0.9, 32)),
        ("warehouse", {}, {}, (0.99, 0.9, 64)),
        ("warehouse", {}, {"episode_length": 50, "lambda_": 1}, (0.95, 1, 64)),
        ("mpe2.simple_spread_v4:parallel_env", {"max_cycles": 50}, {}, (0.95, 0.8, 16)),
        ("lbforaging:Foraging-8x8-2p-1f-v3", {}, {}, (0.95, 0.8, 16)),
        (OneRewardedAction, {"length": 3}, {}, (0.99, 0.9, 16)),  # It declares no time limit.
    ],
)
def test_defaults_follow_the_environment(env, env_config, options, expected):
    with build_algorithm("mappo", env, env_config, **options) as algo:
        for config in (algo.config, *algo.multi_agent_spec.group_configs.values()):
            assert (config.gamma, config.lambda_, config.num_envs_per_env_runner) == expected


@pytest.mark.parametrize(
    ("config_class", "budget", "expected"),
    [
        (QMIXConfig, 1000, (16, 0.0125, 0.003, 100_000)),
        (QMIXConfig, 400_000, (50, 0.0391, 0.003, 100_000)),
        (QMIXConfig, 1_500_000, (187, 0.1, 0.0065, 60_000)),
        (QMIXConfig, 10**7, (256, 0.1, 0.01, 20_000)),
        (MADDPGConfig, 10**7, (128, 0.1, 0.003, 100_000)),
    ],
)
def test_replay_defaults_follow_the_budget(config_class, budget, expected):
    config = config_class().environment("foraging").training(budget_steps=budget)
    config.training(episode_length=50)
    names = "env_steps_per_update", "tau", "lr", "default_replay_capacity"
    assert tuple(getattr(config, name) for name in names) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 20_000),
        ({"replay_capacity": 5000}, 5000),
        ({"episode_length": 100}, 40_000),
        ({"episode_length": 500}, 100_000),
        ({"num_env_runners": 64}, 3 * 64 * 512),
        ({"replay_mode": "episodes", "num_envs_per_env_runner": 512}, 3 * 512 * 25),
    ],
)
def test_replay_capacity_follows_the_episodes_and_the_runners(options, expected):
    step = make_collector("spread").collect(1, [DEFAULT_GROUP]).steps[DEFAULT_GROUP].slice_fields(0)
    settings = {"algorithm": "qmix", "env": "spread", "episode_length": 25} | options
    assert build_config(settings).build_buffer("agent", step, None).storage.capacity == expected


@pytest.mark.parametrize(
    ("length", "small_budget", "large_budget"), [(10, 3, 3), (40, 5, 3), (50, 6, 3), (500, 6, 6)]
)
def test_n_step_follows_the_episode_length(length, small_budget, large_budget):
    config = QMIXConfig().training(episode_length=length)
    assert (config.n_step, config.advantage_learning) == (small_budget, 0.8)
    config.training(budget_steps=2_000_000)
    assert (config.n_step, config.advantage_learning) == (large_budget, 0.95)


@pytest.mark.parametrize(
    ("budget", "expected"),
    [(1000, (3, 0.85)), (400_000, (3, 0.875)), (600_000, (2, 0.9)), (10**6, (1, 0.95))],
)
def test_pqn_defaults_follow_the_budget(budget, expected):
    config = PQNVDNConfig().training(budget_steps=budget)
    assert (config.num_epochs, config.advantage_learning) == expected


def test_subclass_default_replaces_an_adaptive_one():
    config = type("Config", (MAPPOConfig,), {"gamma": 0.5})().environment("foraging")
    assert config.training(episode_length=50).gamma == 0.5


def test_resolved_defaults_are_stored_and_survive_a_longer_budget(run, tmp_path):
    assert run("train qmix foraging lambda_=0.3 --steps 64 --out a")[0] == 0
    assert run("resume a env.max_cycles=100 --steps 128")[0] == 0
    stored = read_settings(tmp_path / "a/config.yaml")
    assert (stored["gamma"], stored["episode_length"], stored["n_step"]) == (0.95, 50, 1)
    restored = Algorithm.from_checkpoint(str(max((tmp_path / "a/checkpoints").iterdir())))
    restored.stop()
    assert restored.config.gamma == 0.95
