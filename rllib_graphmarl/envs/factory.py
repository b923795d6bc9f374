"""Creates an environment from a name, a class or a factory."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from typing import Any

from pettingzoo import ParallelEnv

from rllib_graphmarl.data.graph import GraphOptions
from rllib_graphmarl.envs.base import TeamEnv
from rllib_graphmarl.envs.hooks import VectorEnvConfig
from rllib_graphmarl.envs.wrappers.adapters import to_parallel_env
from rllib_graphmarl.envs.wrappers.parallel_env_view import ParallelEnvView
from rllib_graphmarl.envs.wrappers.pettingzoo_vector_env import PettingZooVectorEnv
from rllib_graphmarl.utils.errors import UserError, make_unknown_name_error
from rllib_graphmarl.utils.registry import ENVIRONMENTS

type EnvLike = str | Callable[..., Any]
"""A registered name, an import reference, an environment class or a factory."""
CONFIG_PARAMETERS = {"config", "env_config", "cfg", "context", "ctx", "_"}
"""A factory whose first parameter has such a name gets all options in one dict, as in RLlib."""


class LocalEnvContext(dict[str, Any]):
    """Replaces RLlib's `EnvContext` outside training, without importing Ray."""

    worker_index = vector_index = num_workers = 0
    remote = recreated_worker = False


def make_env(name: EnvLike, /, **options: Any) -> ParallelEnv:
    """Create a single environment.

    Args:
        name: A built-in name, `package.module:factory`, `file.py:factory`, a class or a factory.
        **options: The environment's options. A `TeamEnv`, such as a built-in environment, also
            takes `render_mode`, and `max_neighbors` and `neighbor_radius` for the neighbors in
            each agent's info.

    Returns:
        A PettingZoo `ParallelEnv` for a `TeamEnv`; otherwise the factory's result, unchanged.
    """
    source = ENVIRONMENTS.get(name)
    if not is_team_env_class(source):
        return _bind_options(source, options)()
    render_mode = options.pop("render_mode", None)
    config = VectorEnvConfig(state=True, graph=pop_graph_options(options))
    return ParallelEnvView(source(config, **options), render_mode)


def pop_graph_options(options: dict[str, Any]) -> GraphOptions:
    """Remove the graph options from an environment's `options`, and return them."""
    names = options.keys() & GraphOptions.get_option_types().keys()
    return GraphOptions(**{name: options.pop(name) for name in sorted(names)})


def make_team_env(
    source: EnvLike,
    options: Mapping[str, Any],
    config: VectorEnvConfig,
    *,
    rendering: bool = False,
) -> TeamEnv:
    """Create a batched environment.

    Args:
        source: A name, a `TeamEnv` class, or a class or factory of single environments.
        options: The environment's options.
        config: The number of parallel environments, and the fields to compute.
        rendering: Whether to pass `render_mode="rgb_array"` to a factory that accepts it.
    """
    factory = ENVIRONMENTS.get(source)
    if is_team_env_class(factory):
        return factory(config, **options)
    if rendering and "render_mode" not in options:
        # The factory may not accept this option.
        with suppress(AssertionError, KeyError, TypeError, ValueError):
            return make_team_env(factory, {**options, "render_mode": "rgb_array"}, config)
    create_env = _bind_options(factory, options)
    return PettingZooVectorEnv(config, lambda: to_parallel_env(create_env()))


def is_team_env_class(source: object) -> bool:
    """Return True if `source` is a `TeamEnv` class."""
    return isinstance(source, type) and issubclass(source, TeamEnv)


def _bind_options(factory: object, options: Mapping[str, Any]) -> Callable[[], Any]:
    """Check `options` against the signature of `factory`, and return a call without arguments."""
    if not callable(factory):
        raise UserError(
            f"An environment must be a name, a class or a factory, not a {type(factory).__name__} "
            "object: each env runner creates separate instances."
        )
    parameters = inspect.signature(factory).parameters
    named = {n: p for n, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    takes_dict = next(iter(named), None) in CONFIG_PARAMETERS
    takes_kwargs = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    unknown_keys = [] if takes_kwargs else [key for key in options if key not in named]
    if takes_dict and (len(named) == 1 or unknown_keys):
        context = options if hasattr(options, "worker_index") else LocalEnvContext(options)
        return lambda: factory(_copy_containers(context))
    if unknown_keys:
        raise make_unknown_name_error("environment option", unknown_keys[0], named)
    for key, parameter in named.items():
        if parameter.default is parameter.empty and key not in options:
            raise UserError(f"The environment needs the option {key!r}.")

    def create_env() -> Any:
        try:
            return factory(**_copy_containers(options))
        except (AssertionError, TypeError, ValueError) as error:
            if not options:
                raise
            raise UserError(f"The environment rejected {dict(options)}: {error}") from error

    return create_env


def _copy_containers(value: Any) -> Any:
    """Copy nested dicts and lists, because environments may modify their options in place."""
    if isinstance(value, dict):
        result = copy(value)
        result.update({key: _copy_containers(item) for key, item in value.items()})
        return result
    return list(map(_copy_containers, value)) if type(value) is list else value
