"""The agents, spaces and groups of an environment, and the array sizes derived from them."""

import fnmatch
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete, Space

from rllib_graphmarl.data import spaces
from rllib_graphmarl.data.action_codec import ActionCodec
from rllib_graphmarl.data.action_layout import ActionLayout, merge_layouts
from rllib_graphmarl.data.space_options import SpaceOptions, limit_action_spaces
from rllib_graphmarl.data.time_step import (
    PADDING_INDEX,
    TimeStep,
    concatenate_observations,
    get_index_dtype,
)
from rllib_graphmarl.kernels.arrays import get_device, to_device
from rllib_graphmarl.utils.errors import UserError

if TYPE_CHECKING:
    import torch

DEFAULT_GROUP = "default_policy"
"""The group name if there is only one group: RLlib's default module id."""
MAX_AGENTS = 30_000


@dataclass(frozen=True)
class Dims:
    """The sizes that one group's networks are built from."""

    agents: int
    """The number of agents."""
    obs: int
    """The size of the largest flat observation."""
    actions: int
    """The number of discrete actions, summed over the components, plus continuous dimensions."""
    continuous: bool = False
    """Whether actions have continuous dimensions."""
    state: int = 0
    """The size of the global state. 0: the group's concatenated observations replace it."""
    images: Sequence[Sequence[Any]] = ()
    """The fields of each `spaces.Image`, if all agents of the group have the same."""
    components: Sequence[int] = ()
    """The size of each discrete component, if an action has several parts."""
    state_images: Sequence[Sequence[Any]] = ()
    """The fields of each `spaces.Image` in the global state."""
    fields: Sequence[Sequence[Any]] = field(default=(), compare=False, repr=False)
    """The observation's `spaces.list_fields`, if all agents of the group have the same."""

    @cached_property
    def action_layout(self) -> ActionLayout:
        """The meaning of the `actions` columns."""
        if self.components or self.continuous:
            return ActionLayout(tuple(self.components), self.actions - sum(self.components))
        return ActionLayout((self.actions,))

    @property
    def central(self) -> int:
        """The size of the state that a mixer or centralized critic receives."""
        return self.state or self.agents * self.obs


class _GroupIndices(NamedTuple):
    """The indices that select a group from the team's arrays."""

    members: Any
    dims: Dims
    index_map: Any
    """Maps team indices to group-local ones."""
    action_columns: Any


class DefaultGroups(dict[str, list[int]]):
    """Groups derived from the agent ids, because the environment declared none."""


@dataclass(frozen=True)
class TeamSpec:
    """Describes the N agents of an environment. `TeamEnv.setup` returns it.

    Args:
        agents: The id of every agent that can appear, in the order of the arrays' agent axis.
        observation_spaces: The observation space of each agent.
        action_spaces: The action space of each agent.
        state_size: The size S of `TeamEnv.state`; 0 if there is no global state.
        position_size: The number P of coordinates in `TeamEnv.positions`; 0 if there are none.
        on_grid: Whether positions are integer cell coordinates.
        groups: The indices of the agents that cooperate, by group name. By default, ids such as
            `role_0` are grouped by role.
        is_turn_based: Whether an agent may wait for its turn. See `data.turns`.
        space_options: How the spaces are encoded.
        state_space: The space whose flat form is `TeamEnv.state`, to locate images in it.
    """

    agents: Sequence[Hashable]
    observation_spaces: Sequence[Space[Any]]
    action_spaces: Sequence[Space[Any]]
    state_size: int = 0
    position_size: int = 0
    on_grid: bool = False
    groups: Mapping[str, Sequence[int]] = field(default_factory=dict)
    is_turn_based: bool = False
    space_options: SpaceOptions = field(default_factory=SpaceOptions, compare=False)
    state_space: Space[Any] | None = None

    def __post_init__(self) -> None:
        if not 0 < len(self.agents) <= MAX_AGENTS:
            raise UserError(f"A team needs 1 to {MAX_AGENTS:,} agents, not {len(self.agents):,}.")
        if len({str(agent) for agent in self.agents}) < len(self.agents):
            raise UserError("Agent ids must be unique, also after conversion to str.")
        action_spaces = limit_action_spaces(self.action_spaces, self.space_options)
        object.__setattr__(self, "action_spaces", action_spaces)
        if not self.groups:
            object.__setattr__(self, "groups", _group_by_role(self.agents))

    @cached_property
    def space_sizes(self) -> list[int]:
        """The flat size of each agent's observation space."""
        return [spaces.get_observation_size(space) for space in self.observation_spaces]

    @cached_property
    def obs_sizes(self) -> list[int]:
        """`space_sizes`, plus the waiting flag and last action of a turn-based environment."""
        sizes = zip(self.space_sizes, self.action_sizes, strict=True)
        return [obs + (1 + actions) * self.is_turn_based for obs, actions in sizes]

    @cached_property
    def obs_dtype(self) -> np.dtype:
        """The dtype in which observations are stored."""
        if self.is_turn_based and self.continuous:
            return np.dtype(np.float32)
        return spaces.get_storage_dtype(self.observation_spaces)

    @cached_property
    def action_codecs(self) -> list[ActionCodec]:
        """The components of each agent's action space."""
        limit, distinct = (
            self.space_options.max_joint_actions,
            {id(s): s for s in self.action_spaces},
        )
        codecs = {key: ActionCodec(space, limit) for key, space in distinct.items()}
        return [codecs[id(space)] for space in self.action_spaces]

    @cached_property
    def action_layout(self) -> ActionLayout:
        """The A columns of the team's action masks, which do not depend on the groups."""
        return merge_layouts(codec.layout for codec in self.action_codecs)

    @cached_property
    def action_columns(self) -> list[Any]:
        """An index of each agent's own columns in `action_layout`."""
        return [self._index_columns(codec.layout, None) for codec in self.action_codecs]

    @cached_property
    def action_sizes(self) -> list[int]:
        """Each agent's number of columns in `action_layout`."""
        return [codec.layout.size for codec in self.action_codecs]

    @cached_property
    def continuous(self) -> bool:
        """Whether any action has continuous dimensions."""
        return self.action_layout.continuous > 0

    @cached_property
    def action_padding_mask(self) -> np.ndarray:
        """`[N, A]` True for each agent's actions, False for padding."""
        mask = np.zeros((len(self.agents), self.action_layout.size), bool)
        for row, columns in zip(mask, self.action_columns, strict=True):
            row[columns] = True
        return mask

    @cached_property
    def group_ids(self) -> np.ndarray:
        """`[N]` the index of each agent's group."""
        ids = np.zeros(len(self.agents), np.int64)
        for group_index, members in enumerate(self.groups.values()):
            ids[list(members)] = group_index
        return ids

    def get_dims(self, group: str) -> Dims:
        """Return the network sizes of `group`."""
        members = self.groups[group]
        # The default state includes all groups' observations, so that a critic observes opponents.
        all_obs_size = len(self.agents) * max(self.obs_sizes) if len(self.groups) > 1 else 0
        distinct = {id(self.observation_spaces[i]): self.observation_spaces[i] for i in members}
        layouts = {spaces.find_images(space) for space in distinct.values()}
        fields = {spaces.list_fields(space) for space in distinct.values()}
        actions = merge_layouts(self.action_codecs[i].layout for i in members)
        return Dims(
            agents=len(members),
            obs=max(self.obs_sizes[i] for i in members),
            actions=actions.size,
            continuous=actions.continuous > 0,
            state=self.state_size or all_obs_size,
            images=layouts.pop() if len(layouts) == 1 else (),
            components=actions.discrete if actions.is_composite else (),
            state_images=() if self.state_space is None else spaces.find_images(self.state_space),
            fields=fields.pop() if len(fields) == 1 else (),
        )

    def apply_group_patterns(self, patterns: Mapping[str, Sequence[Hashable]]) -> TeamSpec:
        """Return a spec in which the agents that match `patterns` have moved to those groups.

        Args:
            patterns: Agent ids or glob patterns, by group name.
        """
        group_names = {i: name for name, members in self.groups.items() for i in members}
        indices = {str(agent): i for i, agent in enumerate(self.agents)}
        for name, globs in patterns.items():
            for glob in map(str, globs):
                matches = [glob] if glob in indices else fnmatch.filter(indices, glob)
                if not matches:
                    raise UserError(f"No agent matches {glob!r} in group {name!r}.")
                group_names |= {indices[agent]: name for agent in matches}
        return replace(self, groups=_collect_groups(sorted(group_names.items())))

    def make_zero_actions(self, num_envs: int) -> np.ndarray:
        """Return zero actions: `[num_envs, N]` indices, or `[num_envs, N, A]` vectors."""
        num_agents, num_actions = self.action_padding_mask.shape
        if not self.action_layout.is_index:
            return np.zeros((num_envs, num_agents, num_actions), np.float32)
        return np.zeros((num_envs, num_agents), get_index_dtype(num_actions))

    def to_env_action(self, agent_index: int, action: Any) -> Any:
        """Convert one agent's result of `action_layout.decode_actions` to its action space."""
        space = self.action_spaces[agent_index]
        if self.action_layout.is_index and isinstance(space, Discrete):  # Avoids NumPy's overhead.
            return spaces.to_env_action(space, action)
        return self.to_env_actions(agent_index, np.asarray(action)[None])[0]

    def to_env_actions(self, agent_index: int, actions: np.ndarray) -> list[Any]:
        """Return `to_env_action` for each row of `actions`."""
        layout = self.action_layout
        actions = actions[:, None] if layout.is_index else actions
        values = actions[:, len(layout.discrete) :]
        return self.action_codecs[agent_index].build_actions(actions, values)

    def select_group(
        self, step: TimeStep[Any], group: str, *, include_state: bool
    ) -> TimeStep[Any]:
        """Return one group's slice of a time step, with group-local neighbor indices.

        Args:
            step: A `[num_envs]` time step of all agents. With one group it is returned unchanged.
            group: The group's name.
            include_state: Whether to include the global state, or the concatenated observations
                of all agents if the environment has no state.
        """
        if len(self.groups) == 1:
            return step
        device = get_device(step.obs)
        members, dims, index_map, columns = self._get_group_indices(group, device)
        state = step.state if include_state else step.state[:, :0]
        if include_state and not self.state_size:
            state = concatenate_observations(step.obs)
        action, neighbors = step.action[:, members], step.neighbors[:, members, : dims.agents - 1]
        if not self.action_layout.is_index:
            action = action[..., columns]
            action = action.argmax(-1) if dims.action_layout.is_index else action
        return TimeStep(
            obs=step.obs[:, members, : dims.obs],
            alive_mask=step.alive_mask[:, members],
            active=step.active[:, members],
            is_first=step.is_first[:, members],
            action_mask=step.action_mask[..., columns][:, members],
            neighbors=index_map[neighbors.long() if device else neighbors],
            position=step.position[:, members],
            state=state,
            action=action,
            reward=step.reward[:, members],
            done=step.done,
            hidden_state=step.hidden_state[:, members],
        )

    def merge_group_actions(self, group_actions: Mapping[str, Any]) -> Any:
        """Merge `group_actions` into one array for all agents. It may omit groups.

        A tensor must have the dtype of its group's `TimeStep.action`.
        """
        first = next(iter(group_actions.values()))
        if not (device := get_device(first)):
            actions = self.make_zero_actions(len(first))
        elif len(self.groups) == 1:
            return first
        else:
            actions = first.new_zeros(len(first), *self.make_zero_actions(0).shape[1:])
            actions = actions if self.action_layout.is_index else actions.float()
        if self.action_layout.is_composite:
            actions[:] = -1  # Padding must not be the highest column of a component.
        for group, action in group_actions.items():
            members, dims, _, columns = self._get_group_indices(group, device)
            if self.action_layout.is_index:
                actions[:, members] = action
                continue
            if dims.action_layout.is_index:
                action = dims.action_layout.encode_indices(action[..., None])
                action = action.float() if device else action
            actions[:, members if isinstance(columns, slice) else members[:, None], columns] = (
                action
            )
        return actions

    def _index_columns(self, subset: ActionLayout, device: torch.device | None) -> Any:
        """Return the columns of `subset` in `action_layout`: a slice if they are contiguous."""
        columns = self.action_layout.get_columns(subset)
        start, stop = int(columns[0]), int(columns[-1]) + 1
        return slice(start, stop) if stop - start == subset.size else to_device(columns, device)

    @cached_property
    def _group_indices(self) -> dict[Hashable, _GroupIndices]:
        return {}

    def _get_group_indices(self, group: str, device: torch.device | None) -> _GroupIndices:
        if (group, device) not in self._group_indices:
            members, dims = np.array(self.groups[group]), self.get_dims(group)
            # The extra last entry maps PADDING_INDEX, which is -1, to itself.
            index_map = np.full(len(self.agents) + 1, PADDING_INDEX, get_index_dtype(len(members)))
            index_map[members] = np.arange(len(members))
            self._group_indices[group, device] = _GroupIndices(
                to_device(members, device),
                dims,
                to_device(index_map, device),
                self._index_columns(dims.action_layout, device),
            )
        return self._group_indices[group, device]


def get_role(agent: Hashable) -> str | None:
    """Return the id without its numeric suffixes (`light` for `light_0_2`); None without any."""
    match = re.fullmatch(r"([\w-]+?)(_\d+)+", str(agent))
    return match[1] if match else None


def make_padding_mask(sizes: Sequence[int], width: int) -> np.ndarray:
    """Return a `[len(sizes), width]` mask whose row i starts with `sizes[i]` True values."""
    return np.arange(width) < np.array(sizes)[:, None]


def _group_by_role(agents: Sequence[Hashable]) -> DefaultGroups:
    roles = [get_role(agent) for agent in agents]
    if None in roles or len(set(roles)) == 1:
        return DefaultGroups({DEFAULT_GROUP: list(range(len(agents)))})
    return DefaultGroups(_collect_groups(enumerate(map(str, roles))))


def _collect_groups(assignments: Iterable[tuple[int, str]]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for agent_index, name in assignments:
        groups.setdefault(name, []).append(agent_index)
    return groups
