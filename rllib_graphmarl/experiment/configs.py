"""Conversion from settings to an algorithm config, and from a built algorithm to settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rllib_graphmarl.algorithms.algorithm import TeamAlgorithm
from rllib_graphmarl.algorithms.algorithm_config import TeamConfig
from rllib_graphmarl.algorithms.run_options import RunOptions
from rllib_graphmarl.env_runners.fixed_policies import resolve_policy_reference
from rllib_graphmarl.experiment.settings import Settings, merge_settings
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.options import convert_option
from rllib_graphmarl.utils.paths import resolve_reference
from rllib_graphmarl.utils.registry import ALGORITHMS, COMMUNICATION, MIXERS
from rllib_graphmarl.utils.seeds import generate_seed

OPTION_HINTS = {
    "steps": "Did you mean 'budget_steps'?",
    "seconds": "Did you mean 'budget_seconds'?",
    "runners": "Did you mean 'num_env_runners'?",
    "callback": "Did you mean 'callbacks'?",
    "search": "A search file is for `graphmarl tune`.",
}


def build_config(settings: Mapping[str, Any]) -> TeamConfig:
    """Build the config that `settings` describe, with a default seed and budget if unset."""
    for key in settings.keys() & OPTION_HINTS.keys():
        raise UserError(f"Unknown option {key!r}. {OPTION_HINTS[key]}")
    options = {key: value for key, value in settings.items() if (key, value) != ("groups", None)}
    algorithm, env = (convert_option(key, str, options.pop(key)) for key in ("algorithm", "env"))
    env_config = convert_option("env_config", dict[str, Any], options.pop("env_config", None) or {})
    config = ALGORITHMS.get_subclass(algorithm, TeamConfig)()
    config.environment(env, env_config=env_config)
    config.set_callback_entries(options.pop("callbacks", None))
    config.set_options(options)
    if config.seed is None:
        config.repeatable = config.is_repeatable()
        config.seed = generate_seed()
    if not (config.budget_steps or config.budget_seconds):
        config.budget_steps = config.default_steps
    return config


def get_run_label(config: TeamConfig) -> str:
    """Return the prefix of a default run directory's name."""
    return f"{config.get_algorithm_name()}-{Path(config.env).name}"


def get_resolved_settings(algo: TeamAlgorithm, algorithm: str) -> Settings:
    """Return every option with its resolved value, so that the run can be reproduced."""
    config, spec = algo.config, algo.multi_agent_spec
    settings = {"algorithm": resolve_reference(algorithm), "env": config.env}
    settings |= {"env_config": spec.env_config} | _get_options(config)
    if entries := config.get_callback_entries():
        settings["callbacks"] = entries
    groups = {name: dict(group) for name, group in config.groups.items()}
    for name, group in groups.items():
        if name in spec.fixed_policies:
            group["policy"] = resolve_policy_reference(group["policy"], spec.fixed_policies[name])
        elif "algorithm" in group:
            # Store every option, or the group would inherit the top-level algorithm's values.
            options = _get_options(spec.group_configs[name])
            group |= {k: v for k, v in options.items() if k not in RunOptions.get_option_types()}
            group["algorithm"] = resolve_reference(group["algorithm"])
    if (grouping := spec.grouping).is_inferred:
        # Store the result, so that `resume` and `evaluate` do not depend on another probe.
        inferred = {name: {"agents": agents} for name, agents in grouping.merged_patterns.items()}
        groups = merge_settings(inferred, groups)
        settings["group_by"] = "role"
    return settings | {"groups": groups}


def _get_options(config: TeamConfig) -> Settings:
    options = {name: getattr(config, name) for name in config.get_option_types()}
    for name, registry in (("mixer", MIXERS), ("communication", COMMUNICATION)):
        if name in options:
            options[name] = registry.get_name(options[name])
    return options | {"train_batch_size": config.total_train_batch_size}
