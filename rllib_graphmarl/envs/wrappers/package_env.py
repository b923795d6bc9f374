"""The base of the adapters for packages that step a batch of environments themselves."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self, override

import numpy as np
from gymnasium import Space

from rllib_graphmarl.data.space_options import copy_space_options
from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.envs.base import TeamEnv
from rllib_graphmarl.envs.hooks import VectorEnvConfig
from rllib_graphmarl.kernels.arrays import Array
from rllib_graphmarl.utils.errors import UserError, make_unknown_name_error

if TYPE_CHECKING:
    import torch


class PackageEnv(TeamEnv):
    """A task of another package. The options that the class does not declare go to the package.

    Hooks take and return tensors if there is a `device`, and NumPy arrays otherwise. `start` only
    adds to `pending_resets`, so that `observe` can reset those environments in one call.
    """

    package: ClassVar[str]
    """The prefix in `PACKAGE:TASK`."""
    task: ClassVar[Any]
    supports_device = True

    def __init__(self, vector_config: VectorEnvConfig, **options: Any) -> None:
        declared = {name: options.pop(name) for name in self.get_option_types() if name in options}
        self.package_options = options
        self.pending_resets: list[int] = []
        super().__init__(vector_config, **declared)

    @classmethod
    @cache
    def _create_subclass(cls, task: str) -> Any:
        return type(task, (cls,), {"task": task, "__module__": cls.package, "__doc__": cls.__doc__})

    @classmethod
    def bind_task(cls, task: str, choices: Collection[str]) -> type[Self]:
        """Return the subclass whose import path reads `PACKAGE:TASK`, for one of `choices`."""
        if task not in choices:
            raise make_unknown_name_error(f"{cls.package} environment", task, choices)
        return cls._create_subclass(task)

    @classmethod
    @override
    def validate_option(cls, name: str, value: Any) -> Any:
        return super().validate_option(name, value) if name in cls.get_option_types() else value

    def start(self, env_index: int, rng: np.random.Generator) -> None:
        self.pending_resets.append(env_index)

    def _select_hook_device(self) -> torch.device | None:
        return self.device

    @contextmanager
    def _report_invalid_options(self) -> Iterator[None]:
        """Convert an exception from the package's constructor to a `UserError`."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            name = f"{self.package}:{type(self).__name__}"
            options = f" with the options {self.package_options}" * bool(self.package_options)
            raise UserError(f"Cannot create {name}{options}: {error!r}") from error

    def _build_spec(
        self,
        agents: Sequence[str],
        observation_spaces: Sequence[Space[Any]],
        action_spaces: Sequence[Space[Any]],
        **sizes: Any,
    ) -> TeamSpec:
        """Return a spec in which each element of a `MultiDiscrete` action is a component."""
        options = copy_space_options(self.vector_config.spaces, max_joint_actions=0)
        return TeamSpec(agents, observation_spaces, action_spaces, space_options=options, **sizes)

    @cached_property
    def _action_scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """`[N, C + D]` the offsets and factors from the actions of `advance` to their spaces."""
        scalings = [codec.get_scaling(self.spec.action_layout) for codec in self.spec.action_codecs]
        offsets, factors, _ = np.stack(scalings, 1)
        return offsets, factors

    def _split_actions(self, actions: Array, offsets: Array, factors: Array) -> list[Array]:
        """Return each agent's `[num_envs, size]` float actions, scaled to its space."""
        values = offsets + factors * actions.reshape(len(actions), *offsets.shape)
        start = len(self.spec.action_layout.discrete)
        layouts = (codec.layout for codec in self.spec.action_codecs)
        return [
            values[:, i, : len(layout.discrete)]
            if layout.discrete
            else values[:, i, start : start + layout.continuous]
            for i, layout in enumerate(layouts)
        ]
