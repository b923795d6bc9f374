"""Presets: tuned option defaults for the built-in environments, in at most one YAML file each."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import cache
from importlib.resources import files
from math import inf
from typing import Any, Self

import yaml
from ray.rllib.algorithms import AlgorithmConfig

from rllib_graphmarl.algorithms.adaptive_defaults import (
    LONG_EPISODE_LENGTH,
    AdaptiveDefault,
    Workload,
)
from rllib_graphmarl.algorithms.recipes import get_recipe_options
from rllib_graphmarl.utils.options import Options
from rllib_graphmarl.utils.paths import resolve_reference
from rllib_graphmarl.utils.registry import ALGORITHMS, ENVIRONMENTS, REGISTERED_PREFIX

OPTION_ALIASES = {"lambda": "lambda_"}
"""Maps a key of RLlib's `to_dict` to the option's name."""
PRESET_SELECTORS = ("env", "recipe", "episode_length", "budget_steps", "default_steps")
"""The settings that the inherited options depend on."""
REPORTING_OPTIONS = (
    *("default_steps", "evaluation_duration"),
    *("min_sample_timesteps_per_iteration", "metrics_num_episodes_for_smoothing"),
)
"""The options of a preset that still apply with a recipe: the default budget, and the reporting."""


class PresetConfig(Options, AlgorithmConfig):
    """A config in which every option that is not set explicitly follows `recipe` or a preset.

    Without either, it has its class's default, which may be an `AdaptiveDefault`.
    """

    _env_capacity = 0
    """That of `Workload`. 0: `adapt_to_env` has not been called."""

    def __init__(self, algo_class: type | None = None) -> None:
        AlgorithmConfig.__init__(self, algo_class)
        self._inherited: dict[str, Any] = dict.fromkeys(self.get_option_types())
        """The options that are not set explicitly, with their current values."""
        self._apply_preset()

    @classmethod
    def get_algorithm_name(cls) -> str:
        """Return the registry name of this config, or of its nearest registered base class."""
        names = (ALGORITHMS.get_name(base) for base in cls.__mro__)
        return next((name for name in names if ":" not in name), cls.__name__)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Return the config that `state`, a result of `get_state`, describes."""
        config = super().from_state(state)
        del vars(config)["class"]
        vars(config)["_inherited"] = dict(config._inherited)
        return config

    def update_from_dict(self, config_dict: Mapping[str, Any]) -> Self:
        """Apply `config_dict`. Options that it only inherited keep following the preset."""
        inherited, explicit = config_dict.get("_inherited", {}), {}
        for key, value in config_dict.items():
            name = OPTION_ALIASES.get(key, key)
            if name != "_inherited" and not (name in inherited and inherited[name] == value):
                explicit[key] = value
        for name in explicit.keys() & self.get_option_types().keys():
            if name.startswith("evaluation_"):  # RLlib's `evaluation` rejects those that it lacks.
                setattr(self, name, explicit.pop(name))
        return super().update_from_dict(explicit)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "env" and isinstance(value, str):
            value = resolve_reference(value.removeprefix(REGISTERED_PREFIX))
        super().__setattr__(name, value)
        if "_inherited" in vars(self):
            self._inherited.pop(name, None)
            if name == "env":
                self.__dict__.pop("_env_capacity", None)
            if name in PRESET_SELECTORS:
                self._apply_preset()

    def adapt_to_env(self, get_length: Callable[[], int | None], env_capacity: int) -> None:
        """Resolve the defaults that depend on the environment, once, even if this is frozen.

        Args:
            get_length: Returns the value of `episode_length`, if that is None.
            env_capacity: That of `Workload`.
        """
        if not self._env_capacity:
            length = self.episode_length or get_length() or LONG_EPISODE_LENGTH
            self.__dict__.update(episode_length=length, _env_capacity=env_capacity)
            self._inherited.pop("episode_length", None)
            self._apply_preset()
            self.validate()

    def _apply_preset(self) -> None:
        preset = get_preset(algorithm := self.get_algorithm_name(), self.env)
        length = _get_positive_int(self.episode_length) or LONG_EPISODE_LENGTH
        if self.recipe == "paper":
            preset = {name: preset[name] for name in REPORTING_OPTIONS if name in preset}
            preset |= get_recipe_options(self.recipe, algorithm, length)
        defaults = {name: preset.get(name, getattr(type(self), name)) for name in self._inherited}
        budget = self.budget_steps or defaults.get("default_steps", self.default_steps)
        workload = Workload(length, self._env_capacity, _get_positive_int(budget))
        for name, value in defaults.items():
            is_adaptive = isinstance(value, AdaptiveDefault)
            self._inherited[name] = (
                value.compute_value(workload) if is_adaptive else deepcopy(value)
            )
        self.__dict__.update(deepcopy(self._inherited))


def _get_positive_int(value: object) -> int:
    """Return 0 for an invalid `value`, which `validate` will report."""
    return int(value) if isinstance(value, int | float) and 0 < value < inf else 0


def get_preset(algorithm: str, env: object) -> dict[str, Any]:
    """Merge the sections of `env`'s file that are named `all` or list `algorithm`, in order."""
    preset: dict[str, Any] = {}
    if isinstance(env, str) and env.lower() in ENVIRONMENTS.built_in:
        for names, section in load_preset_sections(env.lower()):
            if names == "all" or algorithm in names.split(", "):
                preset |= section
    return preset


@cache
def load_preset_sections(env: str) -> list[tuple[str, dict[str, Any]]]:
    """Return the sections of `env`'s file. `extends: NAME` prepends another environment's."""
    path = files("rllib_graphmarl") / "presets" / f"{env}.yaml"
    sections = yaml.safe_load(path.read_bytes()) if path.is_file() else {}
    inherited = load_preset_sections(sections.pop("extends")) if "extends" in sections else []
    return [*inherited, *sections.items()]
