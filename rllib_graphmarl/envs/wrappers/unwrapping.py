"""Attribute lookup through environment wrappers, not all of which forward attributes."""

from collections.abc import Iterator
from typing import Any

import gymnasium
from pettingzoo import AECEnv, ParallelEnv

INNER_ATTRIBUTES = ("par_env", "aec_env", "env", "unwrapped")
RLLIB_WRAPPER_MODULE = "ray.rllib.env.wrappers.pettingzoo_env"


def iterate_layers(env: object) -> Iterator[Any]:
    """Yield `env` and each environment that it wraps, outermost first."""
    visited: set[int] = set()
    while env is not None:
        yield env
        visited.add(id(env))
        candidates = (getattr(env, name, None) for name in INNER_ATTRIBUTES)
        inner_envs = (c for c in candidates if isinstance(c, ParallelEnv | AECEnv | gymnasium.Env))
        env = next((inner for inner in inner_envs if id(inner) not in visited), None)


def find_layer(env: object, attribute: str) -> Any:
    """Return the outermost layer of `env` that has `attribute`, or None."""
    return next((layer for layer in iterate_layers(env) if hasattr(layer, attribute)), None)


def get_pettingzoo_env(env: object) -> Any:
    """Return the PettingZoo environment that a `MultiAgentEnv` holds, or None."""
    layers = iterate_layers(env)
    return next((layer for layer in layers if isinstance(layer, ParallelEnv | AECEnv)), None)


def is_pass_through(env: object) -> bool:
    """Return True if `env` only converts an interface, and no user code overrides its methods."""
    hooks = ("step", "reset", "get_observation_space", "get_action_space", "state", "groups")
    if any(name in vars(env) for name in hooks):
        return False
    for base in type(env).__mro__:
        if base.__module__ == RLLIB_WRAPPER_MODULE or vars(base).get("is_pass_through"):
            return True
        if any(name in vars(base) for name in hooks):
            return False
    return False
