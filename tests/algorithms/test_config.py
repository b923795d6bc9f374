import pytest
import torch
from helpers import make_config
from ray import tune
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
from tasks import OneRewardedAction

from rllib_graphmarl import QMIXConfig, UserError
from rllib_graphmarl.algorithms.presets import get_preset, load_preset_sections
from rllib_graphmarl.algorithms.rllib_settings import (
    HINTS,
    SUPPORTED_SETTINGS,
    get_default_rllib_config,
)
from rllib_graphmarl.utils.registry import ALGORITHMS, ENVIRONMENTS


def test_preset_follows_env_and_keeps_explicit_options():
    assert QMIXConfig().gamma == 0.99
    assert QMIXConfig().environment("routing").gamma == 0.98
    assert QMIXConfig().environment("routing").environment(OneRewardedAction).gamma == 0.99
    assert QMIXConfig().training(gamma=0.99).environment("routing").gamma == 0.99


def test_update_from_dict_accepts_our_evaluation_options():
    config = QMIXConfig().update_from_dict({"evaluation_epsilon": 0.5, "evaluation_duration": 3})
    assert (config.evaluation_epsilon, config.evaluation_duration) == (0.5, 3)


def test_config_round_trips_through_dict():
    config_dict = QMIXConfig().training(lambda_=0.3).to_dict() | {"env": "routing", "mixer_dim": 5}
    config = QMIXConfig().update_from_dict(config_dict)
    assert (config.lambda_, config.mixer_dim, config.gamma) == (0.3, 5, 0.98)


@pytest.mark.parametrize("env", ENVIRONMENTS.built_in)
def test_presets_are_valid_and_have_no_unused_option(env):
    for name in ALGORITHMS.built_in:
        make_config(name, env).validate()
    for names, section in load_preset_sections(env):
        algorithms = ALGORITHMS.built_in if names == "all" else names.split(", ")
        assert section.keys() <= {
            key for name in algorithms for key in ALGORITHMS.get(name).get_option_types()
        }


@pytest.mark.parametrize("env", ENVIRONMENTS.built_in)
def test_presets_repeat_no_default(env):
    classes = {name: ALGORITHMS.get(name) for name in ALGORITHMS.built_in}
    for names, section in load_preset_sections(env):
        for option in section:
            # A later section may restore the default that an earlier one overrides.
            others = [s for _, s in load_preset_sections(env) if s is not section and option in s]
            assert others or any(
                get_preset(name, env)[option] != getattr(config_class, option)
                for name, config_class in classes.items()
                if names == "all" or name in names.split(", ")
                if option in config_class.get_option_types()
            ), option


@pytest.mark.parametrize(
    ("modify_config", "message"),
    [
        (lambda c: c.training(gama=0.5), "Did you mean 'gamma'"),
        (lambda c: c.update_from_dict({"mixer_dims": 4}), "Did you mean 'mixer_dim'"),
        (lambda c: setattr(c, "doble_q", False), "Did you mean 'double_q'"),
        (lambda c: c.training(gamma=1.5), "Bad value 1.5 for gamma"),
        (lambda c: c.training(lr="fast"), "Bad value 'fast' for lr"),
        (lambda c: c.training(epsilon=[[1, 0], [0, 1]]), "times of a schedule must increase"),
        (lambda c: c.training(epsilon=2), "at most 1"),
        (lambda c: c.training(mixer="monotone"), "Did you mean 'monotonic'"),
        (lambda c: c.training(n_step=2, lambda_=0.5), "not both"),
        (lambda c: c.training(use_gru=True, replay_mode="transitions"), "chunks or episodes"),
        (lambda c: c.training(replay_capacity=10**12), "GB are free"),
        (lambda c: c.training(communication="dilated", dilation_sampler="window"), "on a grid"),
        (lambda c: c.environment(clip_rewards=True), "clip_rewards has no effect"),
        (lambda c: c.multi_agent(policies={"a", "b"}), "policies has no effect"),
        (lambda c: c.env_runners(env_to_module_connector=list), "connector has no effect"),
        (lambda c: c.offline_data(input_="data"), "input has no effect"),
        (lambda c: c.env_runners(sample_timeout_s=5), "see env_timeout_s"),
        (lambda c: c.environment(action_mask_key="legal"), "action_mask_key has no effect"),
        (lambda c: c.environment(normalize_actions=False), "normalize_actions has no effect"),
        (lambda c: c.framework(torch_compile_learner=True), "torch_compile_learner has no"),
        (lambda c: c.rl_module(model_config={"use_lstm": True}), "model_config has no effect"),
        (lambda c: c.resources(num_gpus=1), "see num_gpus_per_learner"),
        (lambda c: c.evaluation(evaluation_config={"render_env": True}), "render_env has no"),
        (lambda c: c.training(epsilon=[[0, 1], [0.3, 0.1], [500, 0]]), "or all steps"),
        (lambda c: c.environment("nothing"), "Unknown environment 'nothing'"),
    ],
)
def test_invalid_config_raises_before_training(modify_config, message):
    config = QMIXConfig().environment("spread")
    with pytest.raises(UserError, match=message):
        (modify_config(config) or config).build_algo()


def test_allowlist_names_only_existing_rllib_settings():
    assert vars(get_default_rllib_config()).keys() >= SUPPORTED_SETTINGS | HINTS.keys()


def test_unknown_option_without_near_match_has_no_suggestion():
    with pytest.raises(UserError, match=r"^Unknown qmix option 'callbacks'\.$"):
        QMIXConfig().set_options({"callbacks": None})


def test_config_from_state_keeps_following_preset():
    original = QMIXConfig().training(lr=0.5)
    config = QMIXConfig.from_state(original.get_state()).environment("routing")
    config.validate()
    assert (config.lr, config.gamma, original.gamma) == (0.5, 0.98, 0.99)
    assert original._inherited["gamma"] == 0.99


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_gpu_request_raises_without_gpu():
    with pytest.raises(UserError, match="GPU"):
        QMIXConfig().environment("spread").learners(num_gpus_per_learner=1).build_algo()


@pytest.mark.parametrize(
    "env",
    [
        OneRewardedAction,
        "tasks:OneRewardedAction",
        lambda length: OneRewardedAction(length=length),
        lambda config: OneRewardedAction(**config),
        "registered",
        "wrapped",
    ],
)
def test_env_accepts_class_reference_factory_or_registered_name(env):
    tune.register_env("registered", lambda config: OneRewardedAction(**config))
    tune.register_env("wrapped", lambda config: ParallelPettingZooEnv(OneRewardedAction(**config)))
    algo = make_config("vdn", env, {"length": 3}, quick=True).build_algo()
    assert algo.train()["env_runners"]["episode_len_mean"] == 3
    algo.stop()
