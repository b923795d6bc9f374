import json
import re
from contextlib import closing
from pathlib import Path

import pytest
from helpers import SMALL_ENV_CONFIGS, make_config, subsample_cases
from ray import tune
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.tune.registry import get_trainable_cls
from tasks import ContinuousEcho, Echo, Recall, Relay

import rllib_graphmarl
from rllib_graphmarl import GraphModule, GraphQModule, TeamAsOneAgent, UserError, load_policy
from rllib_graphmarl.utils.registry import ALGORITHMS, ENVIRONMENTS

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture(autouse=True)
def _register_names(cluster):
    rllib_graphmarl.register()


def make_ppo_config(**options):
    return PPOConfig().env_runners(num_env_runners=0).debugging(seed=0).training(**options)


@pytest.mark.extended
def test_tune_resolves_every_algorithm_and_stops_at_the_budget(run, tmp_path):
    for name in ALGORITHMS.paths:
        assert type(get_trainable_cls(name.upper()).get_default_config()) is ALGORITHMS.get(name)
    config = make_config("qmix", "graphmarl/two-step", quick=True, budget_steps=256)
    results = tune.Tuner(
        "QMIX",
        param_space=config.training(mixer_dim=tune.grid_search([4, 8])),
        run_config=tune.RunConfig(storage_path=tmp_path, verbose=0),
    ).fit()
    assert sorted(result.config["mixer_dim"] for result in results) == [4, 8]
    for result in results:
        assert result.error is None
        assert result.metrics["num_env_steps_sampled_lifetime"] == 256
        assert load_policy(result.checkpoint.path).actors

    assert run(f"report {results.experiment_path} --out r.html")[0] == 0
    page = (tmp_path / "r.html").read_text()
    assert ("qmix mixer_dim=4" in page, "qmix mixer_dim=8" in page) == (True, True)
    assert "no final score" not in page
    scores = [run(f"evaluate {path} --json")[1] for path in (result.path, result.checkpoint.path)]
    assert json.loads(scores[0])["episode_len_mean"] == 2
    assert scores[0] == scores[1]
    assert "is a Tune experiment" in run(f"evaluate {results.experiment_path}")[2]


@pytest.mark.parametrize("name", ENVIRONMENTS.built_in)
@pytest.mark.extended
def test_rllib_ppo_trains_on_every_environment(name):
    options = SMALL_ENV_CONFIGS.get(name, {})
    with closing(rllib_graphmarl.make_env(name, **options)) as env:
        module_by_agent = {
            a: f"{env.observation_space(a).shape[0]}-{env.action_space(a).n}"
            for a in env.possible_agents
        }
    module_ids = set(module_by_agent.values())
    config = make_ppo_config(train_batch_size_per_learner=48, minibatch_size=48, num_epochs=1)
    config.environment(f"graphmarl/{name}", env_config=options)
    config.multi_agent(
        policies=module_ids, policy_mapping_fn=lambda a, *_, **__: module_by_agent[a]
    )
    algo = config.build_algo()
    result = algo.train()
    algo.stop()
    assert result["env_runners"]["num_episodes"] > 0
    assert all(result["learners"][module_id]["total_loss"] != 0 for module_id in module_ids)


@pytest.mark.parametrize(
    ("task", "random_return", "iterations"),
    subsample_cases([(ContinuousEcho, -0.8, 6), (Relay, 1 / 3, 12)], 2),
)
def test_rllib_ppo_trains_graph_module(task, random_return, iterations):
    config = make_ppo_config(
        train_batch_size_per_learner=256, minibatch_size=128, num_epochs=4, lr=0.01
    )
    config.environment(TeamAsOneAgent, env_config={"env": task})
    config.env_runners(num_envs_per_env_runner=16)
    model_config = {"fcnet_hiddens": [32], "comm_layers": 1, "layer_norm": True}
    config.rl_module(rl_module_spec=RLModuleSpec(GraphModule, model_config=model_config))
    algo = config.build_algo()
    result = [algo.train() for _ in range(iterations)][-1]
    algo.stop()
    assert result["env_runners"]["episode_return_mean"] > random_return + 0.35


def test_graph_module_rejects_a_misspelled_option():
    env = TeamAsOneAgent({"env": "spread"})
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    with pytest.raises(ValueError, match="Did you mean 'num_heads'"):
        GraphModule(model_config={"num_head": 2}, **spaces)


def make_dqn_config(**options):
    config = DQNConfig().training(
        lr=0.01,
        train_batch_size_per_learner=64,
        num_steps_sampled_before_learning_starts=64,
        target_network_update_freq=64,
        epsilon=[[0, 1.0], [600, 0.02]],
        replay_buffer_config={"type": "EpisodeReplayBuffer"},
    )
    config.env_runners(rollout_fragment_length=3).reporting(min_sample_timesteps_per_iteration=480)
    return config.training(**options)


def build_team_algorithm(config, module, env, **model_config):
    config.environment(TeamAsOneAgent, env_config={"env": env}).debugging(seed=0)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=16).learners(num_learners=0)
    model_config = {"fcnet_hiddens": [32], "comm_layers": 1, "layer_norm": True} | model_config
    config.rl_module(rl_module_spec=RLModuleSpec(module, model_config=model_config))
    return config.reporting(min_time_s_per_iteration=0).build_algo()


def train_until_return(algo, threshold, max_iterations):
    results = (algo.train().get("env_runners", {}) for _ in range(max_iterations))
    try:
        return any(result.get("episode_return_mean", 0) > threshold for result in results)
    finally:
        algo.stop()


RECURRENT = {"use_gru": True, "communication": None, "max_seq_len": 3}


@pytest.mark.extended
def test_rllib_appo_trains_recurrent_graph_module():
    config = APPOConfig().training(train_batch_size_per_learner=192, lr=0.01)
    config.env_runners(rollout_fragment_length=12)
    algo = build_team_algorithm(config, GraphModule, Recall, **RECURRENT)
    assert train_until_return(algo, 0.55, 200)  # Without memory, the expected return is 1 / 3.


def test_rllib_dqn_trains_the_ensemble():
    assert train_until_return(build_team_algorithm(make_dqn_config(), GraphQModule, Echo), 0.7, 6)


def test_rllib_dqn_trains_recurrent_qmix():
    config = make_dqn_config().rl_module(model_config={"max_seq_len": 3})
    algo = build_team_algorithm(config, GraphQModule, Recall, mixer="monotonic", **RECURRENT)
    assert train_until_return(algo, 0.55, 20)


def test_rllib_ppo_trains_the_documented_custom_module():
    page, namespace = (Path(__file__).parents[2] / "docs/ray.md").read_text(), {}
    exec(re.findall("(?s)```python(.*?)```", page)[-1], namespace)
    config = make_ppo_config(train_batch_size_per_learner=256, num_epochs=4, lr=0.003)
    algo = build_team_algorithm(config, namespace["MyModule"], Echo, max_seq_len=2)
    assert train_until_return(algo, 0.55, 15)


@pytest.mark.parametrize(
    ("make_rllib_config", "module", "env", "message"),
    [
        (make_dqn_config, GraphModule, Echo, "Use GraphQModule"),
        (make_ppo_config, GraphQModule, Echo, "use GraphModule"),
        (SACConfig, GraphModule, ContinuousEcho, "SAC and CQL cannot"),
        (make_dqn_config, GraphQModule, ContinuousEcho, "need discrete actions"),
        (lambda: make_dqn_config(num_atoms=5), GraphQModule, Echo, "num_atoms is 5"),
        (make_dqn_config, GraphQModule, Recall, "must replay sequences"),
    ],
)
def test_unsupported_combination_names_its_cause(make_rllib_config, module, env, message):
    with pytest.raises(UserError, match=message):
        train_until_return(
            build_team_algorithm(make_rllib_config(), module, env, **RECURRENT), 1, 1
        )
