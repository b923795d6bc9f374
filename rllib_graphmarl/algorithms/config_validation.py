"""Validates a config's option names, values and combinations."""

from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from typing import Any, ClassVar, Self

from ray.rllib.algorithms import AlgorithmConfig

from rllib_graphmarl.algorithms import rllib_settings
from rllib_graphmarl.algorithms.presets import OPTION_ALIASES, PresetConfig
from rllib_graphmarl.algorithms.recipes import get_recipe_entry
from rllib_graphmarl.algorithms.run_options import OptimizerOptions, RunOptions
from rllib_graphmarl.core.optimizer import UpdateRuleOptions
from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.env_runners.exploration import ExplorationOptions
from rllib_graphmarl.losses.neighborhood import NeighborhoodOptions
from rllib_graphmarl.losses.objective import ObjectiveOptions
from rllib_graphmarl.models.options import NetworkOptions
from rllib_graphmarl.utils.errors import UserError, make_unknown_name_error
from rllib_graphmarl.utils.ray_private import suppress_notice
from rllib_graphmarl.utils.registry import ALGORITHMS

BATCH_SIZE_PER_LEARNER = "train_batch_size_per_learner"
MAX_WEIGHTS = 500_000_000


class ValidatedConfig(
    RunOptions, OptimizerOptions, UpdateRuleOptions, ObjectiveOptions, NetworkOptions, PresetConfig
):
    """The options that all algorithms have, checked against the features that one supports."""

    action_kinds: ClassVar[tuple[str, ...]] = ("discrete",)
    supports_ensemble: ClassVar[bool] = False
    has_network: ClassVar[bool] = True

    def update_from_dict(self, config_dict: Mapping[str, Any]) -> Self:
        self._check_names(OPTION_ALIASES.get(key, key) for key in config_dict)
        return super().update_from_dict(config_dict)

    def validate(self) -> None:
        """Convert each option to its type. Raise a `UserError` for an invalid setting."""
        self._check_names(vars(self))
        for name in self.get_option_types():
            self.__dict__[name] = self.validate_option(name, getattr(self, name))
        rllib_settings.reject_unsupported_settings(self, self.get_option_types())
        if self.env is None:
            raise UserError("No environment is set. Call config.environment(...).")
        if self.recipe and not get_recipe_entry(self.recipe, ALGORITHMS.get_name(type(self))):
            raise UserError(
                f"{type(self).__name__} has no entry in recipe={self.recipe}, which covers only "
                "the built-in algorithms. Set its options explicitly."
            )
        if len(self.get_communication_classes()) > 1:
            self._require_support("a list of communication blocks", lambda c: c.supports_ensemble)
        if self.communication or self.use_gru:
            self._require_support("communication or a GRU", lambda c: c.has_network)
        if self.get_encoder_class():
            self._require_support("a custom encoder", lambda c: c.has_network)
        if self.score_actions:
            self._require_support("score_actions", lambda c: c.has_network)
        for name in ("weight_averaging", "activation", *UpdateRuleOptions.get_option_types()):
            if getattr(self, name) != getattr(ValidatedConfig, name):
                self._require_support(name, lambda c: c.has_network)
        if isinstance(self, ExplorationOptions) and self.exploration and self.explore_duration != 1:
            raise UserError("exploration replaces epsilon-greedy, so set explore_duration=1.")
        if self.total_train_batch_size < self.num_learners:
            raise UserError("train_batch_size must be at least num_learners.")
        suppress_notice(f"{self.algo_class.__name__}_on_new_api_stack")
        # RLlib would check `lr` against its schedule format, which has no budget fractions.
        rllib_config = self.copy(copy_frozen=False)
        rllib_config.lr = 0.0
        AlgorithmConfig.validate(rllib_config)

    def uses_graph(self) -> bool:
        has_neighbor_loss = isinstance(self, NeighborhoodOptions) and self.uses_neighbor_errors()
        return has_neighbor_loss or super().uses_graph()

    def check_group(self, spec: TeamSpec, group: str) -> None:
        """Raise a `UserError` if this config cannot train `group` of the team `spec`."""
        layout = spec.get_dims(group).action_layout
        kinds = {"discrete": layout.discrete, "continuous": layout.continuous}
        required = [kind for kind, is_present in kinds.items() if is_present]
        feature = f"{' and '.join(required)} actions"
        self._require_support(feature, lambda c: set(required) <= set(c.action_kinds))
        if layout.is_composite:
            self._require_support("actions with several components", lambda c: c.has_network)
        networks = (self.fcnet_hiddens, getattr(self, "critic_hiddens", []))
        size = sum(fan_in * fan_out for widths in networks for fan_in, fan_out in pairwise(widths))
        size *= 1 if self.share_parameters else len(spec.groups[group])
        if size > MAX_WEIGHTS:
            raise UserError(f"The hidden layers have {size:,} weights (maximum {MAX_WEIGHTS:,}).")
        for block in filter(None, self.get_communication_classes()):
            block.check_support(self, spec, group)

    def _require_support(self, feature: str, supports: Callable[[ValidatedConfig], bool]) -> None:
        """Unless `supports(self)`, raise a `UserError` that lists the algorithms that do."""
        if not supports(self):
            names = [name for name in ALGORITHMS.paths if supports(ALGORITHMS.get(name))]
            hint = f"Supported by: {', '.join(names) or 'no installed algorithm'}."
            raise UserError(f"{self.get_algorithm_name()} does not support {feature}. {hint}")

    def _check_names(self, names: Iterable[str]) -> None:
        for name in names:
            if not (name.startswith("_") or name in rllib_settings.get_default_rllib_config()):
                self._require_option(name)

    def _require_option(self, name: str) -> None:
        if name in self.get_option_types():
            return
        if any(name in ALGORITHMS.get(other).get_option_types() for other in ALGORITHMS.paths):
            self._require_support(f"the option {name!r}", lambda c: name in c.get_option_types())
        choices = [*self.get_option_types(), BATCH_SIZE_PER_LEARNER]
        raise make_unknown_name_error(f"{self.get_algorithm_name()} option", name, choices)
