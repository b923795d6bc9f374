"""The allowlist of RLlib's `AlgorithmConfig` settings. All others must keep their defaults."""

from collections.abc import Collection
from functools import cache

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core import DEFAULT_MODULE_ID

from rllib_graphmarl.utils.errors import UserError

CALLBACK_EVENTS = (
    *("algorithm_init", "checkpoint_loaded", "train_result", "evaluate_start", "evaluate_end"),
    *("env_runners_recreated", "environment_created", "sample_end"),
    *("episode_created", "episode_start", "episode_step", "episode_end"),
)
SUPPORTED_SETTINGS = {
    *("algo_class", "env", "env_config", "explore", "log_level", "log_sys_usage"),
    *("env_runner_cls", "_learner_class", "learner_config_dict", "_train_batch_size_per_learner"),
    *("callbacks_class", *(f"callbacks_on_{event}" for event in CALLBACK_EVENTS)),
    *("evaluation_config", "custom_evaluation_function", "in_evaluation", "stats_cls_lookup"),
    *("placement_strategy", "local_gpu_idx", "custom_resources_for_main_process"),
    *("custom_resources_per_env_runner", "custom_resources_per_learner"),
    *("restart_failed_env_runners", "ignore_env_runner_failures", "max_num_env_runner_restarts"),
    *("validate_env_runners_after_construction", "_use_msgpack_checkpoints"),
    *("_is_frozen", "_validate_config", "_per_module_overrides", "_is_atari"),
}
"""In addition to the settings that are declared as options."""

NETWORK_HINT = "pass network options to training(), as in training(fcnet_hiddens=[64, 64])"
CONNECTOR_HINT = "wrap the environment instead"
HINTS = {
    "clip_rewards": "rewards are scaled instead; see scale_rewards",
    "observation_filter": "see normalize_observations",
    **dict.fromkeys(("policy_mapping_fn", "policies", "policies_to_train"), "see groups"),
    "algorithm_config_overrides_per_module": "see groups",
    "batch_mode": "see replay_mode",
    **dict.fromkeys(("model", "_rl_module_spec", "_model_config"), NETWORK_HINT),
    "_env_to_module_connector": CONNECTOR_HINT,
    "_module_to_env_connector": CONNECTOR_HINT,
    "_learner_connector": CONNECTOR_HINT,
    "grad_clip_by": "gradients are clipped by their global norm",
    "count_steps_by": "budgets and batches count environment steps",
    "evaluation_duration_unit": "evaluations count episodes",
    "evaluation_parallel_to_training": "evaluation runs between iterations",
    "framework_str": "only torch is supported",
    "enable_rl_module_and_learner": "only the new API stack is supported",
    "input_": "offline data is not supported",
    "output": "episodes are not recorded; use an episode callback",
    **dict.fromkeys(("sample_timeout_s", "evaluation_sample_timeout_s"), "see env_timeout_s"),
    "restart_failed_sub_environments": "see max_env_crashes",
    "action_mask_key": "masks are read from the key 'action_mask'",
    **dict.fromkeys(("normalize_actions", "clip_actions"), "actions are scaled to their space"),
    **dict.fromkeys(("observation_space", "action_space"), "spaces come from the environment"),
    "num_gpus": "see num_gpus_per_learner",
    "min_train_timesteps_per_iteration": "see min_sample_timesteps_per_iteration",
}


@cache
def get_default_rllib_config() -> AlgorithmConfig:
    """Return a shared `AlgorithmConfig` with default settings. Do not modify it."""
    return AlgorithmConfig()


def reject_unsupported_settings(config: AlgorithmConfig, options: Collection[str]) -> None:
    """Raise a `UserError` for a changed RLlib setting that is not supported or in `options`."""
    for name, default in vars(get_default_rllib_config()).items():
        if name in SUPPORTED_SETTINGS or name in options:
            continue
        if _normalize_setting(vars(config).get(name, default)) != _normalize_setting(default):
            hint = HINTS.get(name, "leave it at its default")
            raise UserError(f"RLlib's {name.strip('_')} has no effect here: {hint}.")


def _normalize_setting(value: object) -> object:
    """Reduce `policies` to its keys: it is a set or a dict whose values change type on copying."""
    return set(value) if isinstance(value, dict | set) and DEFAULT_MODULE_ID in value else value
