"""The base class of every algorithm's config."""

from collections.abc import Mapping, Sequence
from inspect import signature
from typing import Any, ClassVar, Self

import numpy as np
from ray.rllib.algorithms import Algorithm, AlgorithmConfig

from rllib_graphmarl.algorithms import adaptive_defaults
from rllib_graphmarl.algorithms.config_validation import BATCH_SIZE_PER_LEARNER, ValidatedConfig
from rllib_graphmarl.algorithms.presets import OPTION_ALIASES
from rllib_graphmarl.algorithms.run_options import RunOptions
from rllib_graphmarl.buffers.buffer import Buffer
from rllib_graphmarl.core.callback_entries import CallbackEntry, parse_callback_entries
from rllib_graphmarl.core.learner import TeamLearner
from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.losses.objective import Objective
from rllib_graphmarl.models.actor import Actor
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.options import PositiveInt, convert_option
from rllib_graphmarl.utils.registry import ALGORITHMS

ALGORITHM_CLASSES: dict[type, type[Algorithm]] = {}
"""By config class. Ray cannot serialize classes that refer to each other as attributes."""


class TeamConfig(ValidatedConfig):
    """A subclass selects an actor and an objective, inherits their options and sets defaults.

    An option that is not set explicitly follows `recipe` if that is set, and otherwise the preset
    of the environment.

    Args:
        algo_class: The `Algorithm` to build. None: the result of `get_algorithm_class`.
    """

    actor_class: ClassVar[type[Actor]]
    objective_class: ClassVar[type[Objective]]
    off_policy: ClassVar[bool] = False
    """Whether the algorithm can train on steps that were sampled with older weights."""
    default_env_options: ClassVar[Mapping[str, Any]] = {}
    """Defaults of `env_config`, for the options that the environment declares."""

    gamma = adaptive_defaults.get_gamma
    num_envs_per_env_runner = adaptive_defaults.get_num_envs

    _has_explicit_explore = True
    _callback_entries: Sequence[CallbackEntry] = ()

    def __init__(self, algo_class: type[Algorithm] | None = None) -> None:
        super().__init__(algo_class or self.get_algorithm_class())
        self.log_sys_usage = False

    @classmethod
    def get_algorithm_class(cls) -> type[Algorithm]:
        """Return the `Algorithm` whose `config_class` is this class. Create it if none exists."""
        if cls not in ALGORITHM_CLASSES:
            parent = next(filter(None, map(ALGORITHM_CLASSES.get, cls.__mro__)))
            type(cls.__name__.removesuffix("Config"), (parent,), {"config_class": cls})
        return ALGORITHM_CLASSES[cls]

    def build_buffer(
        self, group: str, example_step: TimeStep[np.ndarray], rng: np.random.Generator
    ) -> Buffer:
        """Return the buffer that turns a group's rollouts into train batches.

        Args:
            group: The group's name.
            example_step: A time step with the shapes and dtypes of the group's rollouts.
            rng: The generator for sampling from the buffer.
        """
        raise NotImplementedError

    def get_steps_per_sample(self) -> int:
        """Return the environment steps that each env runner samples per training step."""
        if self.rollout_fragment_length == "auto":
            return self.get_default_steps_per_sample()
        return self.rollout_fragment_length * self.num_envs_per_env_runner

    def get_default_steps_per_sample(self) -> int:
        """Return `get_steps_per_sample` for `rollout_fragment_length="auto"`."""
        raise NotImplementedError

    def get_steps_per_gradient_step(self) -> float:
        """Return the ratio of sampled environment steps to gradient steps."""
        batch_size = getattr(self, "minibatch_size", None) or self.total_train_batch_size
        return min(batch_size, self.total_train_batch_size) / getattr(self, "num_epochs", 1)

    def supports_policy_lag(self) -> bool:
        """Return whether the algorithm can train on steps that were sampled before an update."""
        return self.off_policy or vars(self.objective_class).get("supports_policy_lag", False)

    def has_evaluation(self) -> bool:
        """Return whether `train` runs evaluations."""
        return bool(self.evaluation_interval or self.num_evaluations)

    def is_deterministic(self) -> bool:
        """Return whether the user set `explore=False`, which selects the mode as in RLlib."""
        return not self.explore and self._has_explicit_explore

    def is_repeatable(self) -> bool:
        """Return the option `repeatable`, with None resolved."""
        if self.repeatable is None:
            return self.seed is not None and not self.budget_seconds
        return self.repeatable

    def training(self, **options: Any) -> Self:
        """Set training options.

        Args:
            **options: Any of this algorithm's options, or of RLlib's training options.
        """
        rllib_names = signature(AlgorithmConfig.training).parameters.keys()
        rllib_only = rllib_names - {"num_epochs", "minibatch_size", *self.get_option_types()}
        for name, value in options.items():
            if name in rllib_only:
                super().training(**{name: value})
            else:
                self._require_option(name)
                setattr(self, name, value)
        return self

    def set_options(self, options: Mapping[str, Any]) -> Self:
        """Validate and set options from a file or the command line.

        Args:
            options: Values by option name. Only documented options are accepted.
        """
        for key, value in options.items():
            if (name := OPTION_ALIASES.get(key, key)) == BATCH_SIZE_PER_LEARNER:
                self.training(**{name: convert_option(name, PositiveInt | None, value)})
            else:
                self._require_option(name)
                setattr(self, name, self.validate_option(name, value))
        return self

    def set_callback_entries(self, entries: object) -> Self:
        """Name callbacks by reference. They are imported when the algorithm is built.

        Args:
            entries: The value of `callbacks` in a config file.
        """
        if (parsed := parse_callback_entries(entries)) or self._callback_entries:
            self._callback_entries = parsed
        return self

    def get_callback_entries(self) -> list[CallbackEntry]:
        """Return what `set_callback_entries` has set, each as a dict with a `class`."""
        return list(self._callback_entries)

    def get_group_config(self, settings: Mapping[str, Any]) -> TeamConfig:
        """Return the validated config of one group.

        Args:
            settings: The group's entry in `groups`.
        """
        options = {k: v for k, v in settings.items() if k not in ("agents", "algorithm", "policy")}
        run_names = RunOptions.get_option_types().keys()
        for name in options.keys() & run_names:
            raise UserError(f"{name} applies to the whole run, so a group cannot set it.")
        if "algorithm" in settings:
            config = ALGORITHMS.get_subclass(settings["algorithm"], TeamConfig)()
            explicit_names = self.get_option_types().keys() - self._inherited.keys()
            shared_names = (explicit_names | run_names) & config.get_option_types().keys()
            config.environment(self.env).set_options({n: getattr(self, n) for n in shared_names})
        else:
            config = self.copy(copy_frozen=False)
        config.set_options(options).validate()
        return config

    def get_evaluation_config_object(self) -> Self:
        """Return RLlib's evaluation config. It explores only if `evaluation_config` says so."""
        if (evaluation := super().get_evaluation_config_object()) is not None:
            evaluation.batch_mode = self.batch_mode  # RLlib's change would fail `validate`.
            overrides = self.evaluation_config or {}
            evaluation.explore = bool(overrides.get("explore", False))
            evaluation._has_explicit_explore = "explore" in overrides
        return evaluation

    def build_learner_connector(self, *_: object, **__: object) -> None:
        """Build none: the learner takes whole batches, and each connector inspects the stack."""

    def get_default_learner_class(self) -> type[TeamLearner]:
        return TeamLearner
