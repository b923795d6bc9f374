"""The hooks that define an environment, and the types of their arguments and results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, cast

import numpy as np

from rllib_graphmarl.data.graph import GraphOptions, fill_nearest_neighbors, make_empty_neighbors
from rllib_graphmarl.data.space_options import SpaceOptions
from rllib_graphmarl.data.specs import DefaultGroups, TeamSpec
from rllib_graphmarl.data.time_step import TimeStep, get_index_dtype
from rllib_graphmarl.kernels.arrays import (
    Array,
    allocate_array,
    allocate_full,
    to_device,
    to_numpy,
)
from rllib_graphmarl.kernels.parallel import can_run_cuda_kernels
from rllib_graphmarl.utils.options import Options

if TYPE_CHECKING:
    import torch

    from rllib_graphmarl.envs.canvas import Canvas

ScriptedPolicy = Callable[[TimeStep[np.ndarray], np.random.Generator], np.ndarray]
"""Maps a group's `[num_envs]` time step and a random generator to the group's actions."""


def make_constant_policy(action: float) -> ScriptedPolicy:
    """Return a scripted policy that always selects `action`."""
    return lambda step, rng: np.full_like(step.action, action)


@dataclass(frozen=True)
class VectorEnvConfig:
    """The number of parallel environments, and the optional `TimeStep` fields to compute.

    Args:
        num_envs: The number of parallel environments.
        state: Whether to compute the global state.
        graph: Options of the communication graph. None: no neighbor lists and no positions.
        groups: Agent ids or glob patterns by group name. They override the environment's groups.
        device: The device of the time steps, if the environment supports it. None: NumPy arrays.
        spaces: How to encode the spaces of an adapted environment. A `TeamEnv` sets its own.
    """

    num_envs: int = 1
    state: bool = False
    graph: GraphOptions | None = None
    groups: Mapping[str, Sequence[Hashable]] = field(default_factory=dict)
    device: torch.device | None = None
    spaces: SpaceOptions = field(default_factory=SpaceOptions, compare=False)


class Outcome(NamedTuple):
    """The result of `TeamEnv.advance`. Each field broadcasts to `[num_envs, N]`.

    Args:
        reward: Each agent's reward.
        terminated: The agent is done, and its return is not bootstrapped.
        truncated: The agent is done, and its return is bootstrapped from its final observation.
        joined: The agent spawns with a reset hidden state, possibly in the step that terminates it.
    """

    reward: np.ndarray
    terminated: np.ndarray | np.bool_ = np.False_
    truncated: np.ndarray | np.bool_ = np.False_
    joined: np.ndarray | np.bool_ = np.False_


class Baseline(NamedTuple):
    """A scripted reference result for `graphmarl evaluate`.

    Args:
        scripts: Keys of `TeamEnv.scripts`. The one with the highest mean return is reported.
        options: Overrides of the environment's options.
    """

    scripts: Sequence[str]
    options: Mapping[str, Any] = {}


class _Constants(NamedTuple):
    """Arrays that are not part of an environment's state. The last three are empty fields."""

    group_ids: Array
    no_neighbors: Array
    no_features: Array
    no_state: Array


class EnvHooks(Options, ABC):
    """The hooks and attributes of `TeamEnv`, whose docstring explains the shapes and attributes."""

    baselines: ClassVar[Mapping[str, Baseline]] = {}
    """The baselines that `graphmarl evaluate` reports with a trained policy, by name."""
    communication_radius: ClassVar[float] = inf
    """The maximum distance to a neighbor, unless the option `neighbor_radius` is set."""
    evaluation_episodes: ClassVar[int] = 100
    """The default number of episodes in `graphmarl evaluate`."""
    copies_at_once: ClassVar[int | None] = None
    """`num_envs` in `graphmarl evaluate`. None: enough for about 1,600 agents in total."""
    measure_names: ClassVar[Sequence[str]] = ()
    """The names of the task's episode metrics, in the order in which `measures` returns them."""
    restorable: ClassVar[bool] = True
    """False if some episode state is outside NumPy attributes, as in an external simulator."""
    supports_device: ClassVar[bool] = False
    """True if the environment can keep its state in tensors on `self.device`."""

    # An annotation would make these options.
    device = cast("torch.device | None", None)
    is_capturable = False

    def __init__(self, vector_config: VectorEnvConfig, **options: Any) -> None:
        super().__init__(**options)
        self.vector_config = vector_config
        self.copies = num_envs = vector_config.num_envs
        self._step_device: torch.device | None = None
        self._hook_device: torch.device | None = None
        if self.supports_device:
            self.device = self._step_device = _select_device(vector_config.device)
            self._hook_device = self._select_hook_device()
        spec = self.setup()
        self.declares_groups = not isinstance(spec.groups, DefaultGroups)
        self.spec = spec.apply_group_patterns(vector_config.groups)
        self.rngs = [np.random.default_rng() for _ in range(num_envs)]
        shape = (num_envs, len(self.spec.agents))
        self.active = allocate_full(shape, False, bool, self._step_device)
        self.ended = allocate_full((num_envs,), True, bool, self._step_device)
        self.clock = allocate_full((num_envs,), 0, np.int64, self._step_device)
        all_actions = np.tile(self.spec.action_padding_mask, (num_envs, 1, 1))
        self._all_actions = to_device(all_actions, self._hook_device)
        self._constants = _Constants(
            group_ids=to_device(self.spec.group_ids, self._hook_device),
            no_neighbors=self._allocate_array((*shape, 0), get_index_dtype(shape[1])),
            no_features=self._allocate_array((*shape, 0), np.float32),
            no_state=self._allocate_array((num_envs, 0), np.float32),
        )

    @abstractmethod
    def setup(self) -> TeamSpec:
        """Allocate arrays for `self.copies` environments, and return the agents and spaces.

        Called once, when only the options, `copies` and `vector_config` are set.
        """

    @abstractmethod
    def start(self, env_index: int, rng: np.random.Generator) -> None:
        """Reset one environment. To start without some agents, clear `active[env_index, i]`.

        Args:
            env_index: The environment to reset.
            rng: Its random generator, `self.rngs[env_index]`.
        """

    @abstractmethod
    def advance(self, actions: np.ndarray, running: np.ndarray) -> Outcome:
        """Simulate one step of all environments, and return the rewards and agents' done flags.

        Args:
            actions: `[num_envs, N]` action indices, or `[num_envs, N, A]` continuous actions in
                [-1, 1]. If actions have several parts, the last axis holds each discrete
                component's index, then the continuous values.
                Only the entries of `self.active` agents are meaningful.
            running: `[num_envs]` the episode is in progress. Other results are ignored.
        """

    @abstractmethod
    def observe(self, alive_mask: np.ndarray) -> np.ndarray:
        """Return a newly allocated `[num_envs, N, D]` array of flat, zero-padded observations.

        Args:
            alive_mask: `[num_envs, N]` the agents that need an observation: those that are active
                or were just truncated. The caller sets the other rows to zero.
        """

    def time_limit(self) -> float:
        """Return the number of steps after which an episode is truncated. Default: infinity."""
        return inf

    def is_over(self) -> np.ndarray:
        """Return `[num_envs]`: the episode ends now. Default: no agent is active.

        Called after `advance`. Agents that are not terminated by then are truncated.
        """
        return ~self.active.any(1)

    def action_mask(self) -> np.ndarray:
        """Return `[num_envs, N, A]`: the legal actions. Called after `observe`. Default: all."""
        return self._all_actions

    def state(self, obs: np.ndarray) -> np.ndarray:
        """Return the `[num_envs, spec.state_size]` global state. Called only if that size is set.

        Args:
            obs: `[num_envs, N, D]` the observations of this step.
        """
        raise NotImplementedError

    def positions(self) -> np.ndarray:
        """Return a newly allocated `[num_envs, N, spec.position_size]` array of coordinates."""
        return self._constants.no_features

    def graph(
        self, alive_mask: np.ndarray, senders: np.ndarray, options: GraphOptions
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `[num_envs, N, K]` neighbor lists and the `positions`.

        A list holds agent indices, nearest first, padded with -1 to K = `min(max_neighbors,
        N - 1)`. Default: the nearest agents of the same group within the communication radius.

        Args:
            alive_mask: `[num_envs, N]` the agents that get a neighbor list.
            senders: `[num_envs, N]` the agents that may appear in a neighbor list.
            options: `max_neighbors` and `neighbor_radius`.
        """
        neighbors = make_empty_neighbors(alive_mask, options.max_neighbors)
        position, group_ids = self.positions(), self._constants.group_ids
        radius = options.neighbor_radius or self.communication_radius
        fill_nearest_neighbors(neighbors, position, alive_mask, senders, group_ids, radius)
        return neighbors, position

    def measures(self, env_index: int) -> Sequence[float]:
        """Return the task's episode metrics, in the order of `measure_names`.

        Args:
            env_index: The environment whose episode has just ended.
        """
        return ()

    def get_all_measures(self) -> Array:
        """Return newly allocated float64 `[num_envs, len(measure_names)]` results of `measures`.

        Only the rows of environments whose episode has just ended are meaningful.
        """
        values = np.full((self.copies, len(self.measure_names)), np.nan)
        if self.measure_names:
            for env_index in np.flatnonzero(to_numpy(self.ended & (self.clock > 0))).tolist():
                row = [float(value) for value in self.measures(env_index)][: values.shape[1]]
                values[env_index, : len(row)] = row
        return to_device(values, self._step_device)

    def get_agent_infos(self, env_index: int) -> Mapping[Any, Mapping[str, Any]]:
        """Return the latest infos by agent id, for callbacks. Default: the final `measures`.

        Args:
            env_index: The environment whose infos to return.
        """
        if not (self.measure_names and self.ended[env_index]):
            return {}
        measures = dict(zip(self.measure_names, self.measures(env_index), strict=False))
        return dict.fromkeys(self.spec.agents, measures)

    def scripts(self) -> Mapping[str, ScriptedPolicy]:
        """Return scripted policies by name, for `groups.NAME.policy` and for `baselines`.

        Each maps a group's `[num_envs]` `TimeStep` and a random generator to the group's actions.
        """
        return {}

    def draw(self, env_index: int) -> Canvas:
        """Render one environment, in the coordinates of `positions`.

        Args:
            env_index: The environment to render.
        """
        raise NotImplementedError(f"{type(self).__name__} does not implement `draw`.")

    def close(self) -> None:
        """Release simulators and files."""

    def _select_hook_device(self) -> torch.device | None:
        """Return the device of the tensors that hooks take and return, or None for NumPy."""
        import torch

        return self._step_device or torch.device("cpu")

    def _allocate_array(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return allocate_array(shape, dtype, self._hook_device)


def _select_device(requested: torch.device | None) -> torch.device | None:
    """Return `requested` if kernels run there, and otherwise None."""
    if requested is None or requested.type == "cpu":
        return requested
    return requested if requested.type == "cuda" and can_run_cuda_kernels() else None
