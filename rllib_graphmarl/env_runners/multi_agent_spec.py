"""A config resolved against its environment: the groups, their sizes and their policies."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.env_context import EnvContext

from rllib_graphmarl.core.rl_module import TeamModule
from rllib_graphmarl.data.graph import get_required_graph
from rllib_graphmarl.data.space_options import copy_space_options
from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.env_runners.env_properties import find_episode_length, get_env_capacity
from rllib_graphmarl.env_runners.fixed_policies import load_fixed_policies
from rllib_graphmarl.env_runners.grouping import Grouping, make_grouped_env
from rllib_graphmarl.env_runners.info_tracker import has_infos
from rllib_graphmarl.env_runners.opponents import list_saved_actors, list_snapshot_sources
from rllib_graphmarl.envs.base import TeamEnv
from rllib_graphmarl.envs.factory import is_team_env_class, make_team_env
from rllib_graphmarl.envs.hooks import VectorEnvConfig
from rllib_graphmarl.models.actor import Actor
from rllib_graphmarl.utils import ray_private
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.registry import ENVIRONMENTS
from rllib_graphmarl.utils.seeds import SeedStream, make_seed_sequence
from rllib_graphmarl.utils.user_code import UserCode

if TYPE_CHECKING:
    from rllib_graphmarl.algorithms.algorithm_config import TeamConfig


class MultiAgentSpec:
    """Built on the driver, so that errors are raised before Ray starts, then sent to env runners.

    Args:
        config: The algorithm's config.
        seed: The run's seed.
        grouping: That of another spec, whose modules this one must be compatible with.
    """

    def __init__(self, config: TeamConfig, seed: int, grouping: Grouping | None = None) -> None:
        self.seed, self._space_options = seed, copy_space_options(config)
        self.env_source, self.registered_creator = (
            config.env,
            ray_private.get_registered_env(config.env),
        )
        self.env_config = dict(config.env_config)
        if not self.registered_creator and is_team_env_class(
            env_class := ENVIRONMENTS.get(config.env)
        ):
            declared = env_class.get_option_types()
            defaults = {k: v for k, v in config.default_env_options.items() if k in declared}
            options = defaults | self.env_config
            self.env_config = {k: env_class.validate_option(k, v) for k, v in options.items()}
        groups = config.groups
        env, self.grouping = make_grouped_env(self._create_env, groups, config.group_by, grouping)
        self.patterns = self.grouping.get_patterns(groups)
        with closing(env):
            self.spec, self.measure_names = env.spec, env.measure_names
            self.has_infos, self.info_keys = has_infos(env), config.info_keys
            self._may_support_device = env.supports_device
            self._state_error = getattr(env, "state_error", None)
            self.fixed_policies = load_fixed_policies(groups, env)
            self.snapshot_sources = list_snapshot_sources(self.fixed_policies)
            get_length = partial(find_episode_length, env, may_probe=bool(config.recipe))
            config.adapt_to_env(get_length, get_env_capacity(env))
            self.group_configs = {
                group: config.get_group_config(groups.get(group, {}))
                for group in self.spec.groups
                if group not in self.fixed_policies
            }
            if not self.group_configs:
                raise UserError("Every group has a fixed policy, so there is nothing to train.")
            for group, group_config in self.group_configs.items():
                group_config.check_group(self.spec, group)
            configs = self.group_configs.items()
            self.off_policy = all(c.off_policy for _, c in configs)
            self.supports_lag = all(c.supports_policy_lag() for _, c in configs)
            self.groups_with_state = [g for g, c in configs if c.objective_class.uses_state(c)]
            actor_options = [actor.options for actor in list_saved_actors(self.fixed_policies)]
            self.graph = get_required_graph([*self.group_configs.values(), *actor_options])
            env.vector_config = self._get_vector_config(1)
            self._first_step = env.reset([0])
        self.swap_sets = self._find_swap_sets() if config.swap_sides else []
        self.user_code = UserCode()

    @property
    def fixed_actors(self) -> dict[str, Actor]:
        """The fixed policies that are saved actors, by group."""
        return {g: actor for g, actor in self.fixed_policies.items() if isinstance(actor, Actor)}

    def make_env(
        self, num_envs: int, worker_index: int = 0, device: torch.device | None = None
    ) -> TeamEnv:
        """Return `num_envs` environments for an env runner, on `device` if they support it."""
        vector_config = replace(self._get_vector_config(num_envs), device=device)
        return self._create_env(vector_config, worker_index)

    def supports_device(self, device: torch.device) -> bool:
        """Return whether the environment can keep its time steps on `device`."""
        if not self._may_support_device:
            return False
        with closing(self.make_env(1, device=device)) as env:
            return env.device is not None

    def get_example_step(self, group: str, hidden_state_size: int) -> TimeStep[np.ndarray]:
        """Return a time step of one environment, in the form that `group`'s learner receives."""
        has_state = group in self.groups_with_state
        step = self.spec.select_group(self._first_step, group, include_state=has_state)
        hidden_state = np.zeros((*step.active.shape, hidden_state_size), np.float32)
        return step._replace(hidden_state=hidden_state)

    def get_warnings(self) -> list[str]:
        """Return messages about inferred groups and a missing global state."""
        warnings = [self.describe_grouping()] if self.grouping.is_inferred else []
        if self.groups_with_state and not self.spec.state_size:
            failure = self._state_error
            cause = f"'s state() raised {failure}" if failure else " has no state()"
            effect = "mixers and critics use the concatenated observations"
            warnings.append(f"The environment{cause}, so {effect}.")
        return warnings

    def describe_grouping(self) -> str:
        """Return the reason for the groups and, if they were inferred, how to override them."""
        advice = " To override it, set groups.NAME.agents or group_by=role."
        return f"Grouping: {self.grouping.reason}.{advice * self.grouping.is_inferred}"

    def get_module_spec(self, *, inference_only: bool) -> MultiRLModuleSpec:
        """Return the spec of a `MultiRLModule` with one `TeamModule` per trainable group."""
        specs = {}
        for index, (group, config) in enumerate(self.group_configs.items()):
            first_agent = self.spec.groups[group][0]
            seed_sequence = make_seed_sequence(self.seed, SeedStream.WEIGHTS, index)
            seed = int(seed_sequence.generate_state(1)[0])
            specs[group] = RLModuleSpec(
                module_class=TeamModule,
                observation_space=self.spec.observation_spaces[first_agent],
                action_space=self.spec.action_spaces[first_agent],
                inference_only=inference_only,
                model_config={"config": config, "dims": self.spec.get_dims(group), "seed": seed},
            )
        return MultiRLModuleSpec(rl_module_specs=specs, inference_only=inference_only)

    def _find_swap_sets(self) -> list[list[str]]:
        """Return each source group, with the groups of equal sizes that run its snapshots."""
        sets: dict[str, list[str]] = {}
        for group, source in dict(self.snapshot_sources).items():
            if self.spec.get_dims(group) == self.spec.get_dims(source):
                sets.setdefault(source, [source]).append(group)
        return list(sets.values())

    def _get_vector_config(self, num_envs: int) -> VectorEnvConfig:
        has_state = bool(self.groups_with_state)
        return VectorEnvConfig(num_envs, state=has_state, graph=self.graph, groups=self.patterns)

    def _create_env(self, vector_config: VectorEnvConfig, worker_index: int = 0) -> TeamEnv:
        vector_config = replace(vector_config, spaces=self._space_options)
        make_context = partial(EnvContext, self.env_config, worker_index)
        if not (creator := self.registered_creator):
            return make_team_env(self.env_source, make_context(), vector_config)

        def create_registered_env() -> object:
            return creator(make_context())

        return make_team_env(create_registered_env, {}, vector_config)
