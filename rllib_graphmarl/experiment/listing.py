"""The registered components and their compatibility, read from the classes' declarations."""

from importlib.resources import files
from inspect import getdoc
from typing import Any

import yaml

from rllib_graphmarl.envs.factory import is_team_env_class
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.registry import ALGORITHMS, COMMUNICATION, ENVIRONMENTS, MIXERS


def list_components() -> dict[str, Any]:
    environments = {name: _describe_environment(name) for name in ENVIRONMENTS.paths}
    return {
        "algorithms": {name: _describe_algorithm(name, environments) for name in ALGORITHMS.paths},
        "environments": environments,
        "studies": {name: study["summary"] for name, study in load_studies().items()},
        "communication": {n: _get_summary(COMMUNICATION.get(n)) for n in COMMUNICATION.paths},
        "mixers": {name: _get_summary(MIXERS.get(name)) for name in MIXERS.paths},
    }


def load_studies() -> dict[str, Any]:
    """Return the content of each built-in study file, by name."""
    paths = sorted((files("rllib_graphmarl") / "studies").iterdir(), key=str)
    return {path.name.removesuffix(".yaml"): yaml.safe_load(path.read_bytes()) for path in paths}


def _describe_algorithm(name: str, environments: dict[str, Any]) -> dict[str, Any]:
    config = ALGORITHMS.get(name)
    action_kinds = set(config.action_kinds)
    return {
        "summary": _get_summary(config),
        "actions": list(config.action_kinds),
        "mixer": "mixer" in config.get_option_types(),
        "bagging": config.supports_ensemble,
        "communication": config.has_network,
        "environments": [n for n, env in environments.items() if action_kinds & {*env["actions"]}],
    }


def _describe_environment(name: str) -> dict[str, Any]:
    try:
        env = ENVIRONMENTS.get(name)
    except UserError as error:
        summary = f"Not installed. {str(error).rpartition('. ')[2]}"
        return {"summary": summary, "installed": False, "actions": [], "options": {}}
    options = (
        {key: getattr(env, key) for key in env.get_option_types()} if is_team_env_class(env) else {}
    )
    actions = ["discrete"] + ["continuous"] * ("continuous_actions" in options)
    return {"summary": _get_summary(env), "installed": True, "actions": actions, "options": options}


def _get_summary(component: object) -> str:
    return (getdoc(component) or "").partition("\n")[0]
