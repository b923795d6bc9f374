"""Registers algorithm and environment names with Tune."""

from functools import partial
from typing import Any

from ray import tune

from rllib_graphmarl.envs.factory import make_env
from rllib_graphmarl.rllib_adapters.envs import MultiAgentEnvView
from rllib_graphmarl.utils.registry import ALGORITHMS, ENVIRONMENTS, REGISTERED_PREFIX


def register() -> None:
    """Register every algorithm and environment with Tune.

    An algorithm is then a trainable such as `"QMIX"` or `"gcrl-eda"`, and an environment is a
    `MultiAgentEnv` such as `"graphmarl/tag"`, which RLlib's built-in algorithms accept too.
    """
    for name in ALGORITHMS.paths:
        algorithm = ALGORITHMS.get(name).get_algorithm_class()
        for alias in {name, name.upper(), algorithm.__name__}:
            tune.register_trainable(alias, algorithm)
    for name in ENVIRONMENTS.paths:
        tune.register_env(REGISTERED_PREFIX + name, partial(_make_multi_agent_env, name))


def _make_multi_agent_env(name: str, options: dict[str, Any]) -> MultiAgentEnvView:
    return MultiAgentEnvView(make_env(name, **options))
