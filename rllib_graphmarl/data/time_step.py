"""The record that environments, env runners, buffers and learners exchange."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from rllib_graphmarl.kernels.arrays import concatenate_arrays

PADDING_INDEX = -1
"""Pads a neighbor list."""


class TimeStep[ArrayT: Any](NamedTuple):
    """One time step of a team of N agents, as NumPy arrays or torch tensors.

    The leading axes are `[num_envs]` from an environment and `[T, B]` in a rollout or batch. An
    episode of L actions has L + 1 time steps: the final observation is a separate time step, in
    which no agent acts, and the following time step starts the next episode.
    """

    obs: ArrayT
    """`[..., N, D]` flat observations, zero-padded."""
    alive_mask: ArrayT
    """`[..., N]` the agent has an observation. False for a terminated agent."""
    active: ArrayT
    """`[..., N]` the agent must act. A truncated agent is alive but not active."""
    is_first: ArrayT
    """`[..., N]` the agent was reset or spawned in this time step."""
    action_mask: ArrayT
    """`[..., N, A]` the legal discrete actions, then the unpadded continuous dimensions."""
    neighbors: ArrayT
    """`[..., N, K]` indices of other agents, nearest first, padded with `PADDING_INDEX`."""
    position: ArrayT
    """`[..., N, P]` coordinates; P is 0 if there are none."""
    state: ArrayT
    """`[..., S]` the global state; S is 0 if there is none."""
    action: ArrayT
    """`[..., N]` or `[..., N, A]` the action that led to this time step. See `ActionLayout`."""
    reward: ArrayT
    """`[..., N]` the reward for `action`."""
    done: ArrayT
    """`[...]` the episode is terminated or truncated."""
    hidden_state: ArrayT
    """`[..., N, M]` the actor's input state for this time step; M is 0 for a stateless actor."""

    def map_fields[ResultT: Any](self, function: Callable[[ArrayT], ResultT]) -> TimeStep[ResultT]:
        """Apply `function` to every field."""
        return TimeStep(*(function(field) for field in self))

    def slice_fields(self, index: int | slice | tuple[Any, ...] | ArrayT) -> TimeStep[ArrayT]:
        """Index the leading axes of every field."""
        return TimeStep(*(field[index] for field in self))

    def get_shapes(self, start_axis: int = 0) -> list[tuple[int, ...]]:
        """Return the shape of every field, from `start_axis` on."""
        return [tuple(field.shape[start_axis:]) for field in self]

    @property
    def senders(self) -> ArrayT:
        """`[..., N]` the agents that send messages: active, or alive in the final time step."""
        return self.active | (self.alive_mask & self.done[..., None])

    @property
    def terminated(self) -> ArrayT:
        """`[...]` the episode ended with no agent alive, so its return is not bootstrapped."""
        return self.done & ~self.alive_mask.any(-1)

    @property
    def truncated(self) -> ArrayT:
        """`[...]` the episode ended with an agent alive, so its return is bootstrapped."""
        return self.done & self.alive_mask.any(-1)

    @property
    def truncated_mask(self) -> ArrayT:
        """`[..., N]` the agents that were truncated in this time step."""
        return self.alive_mask & ~self.active


def build_time_step[ArrayT: Any](obs: ArrayT, active: ArrayT, **fields: ArrayT) -> TimeStep[ArrayT]:
    """Build a time step from the fields that the caller has.

    Args:
        obs: `[..., N, D]` observations.
        active: `[..., N]` the agents that must act. Also the default of `alive_mask`.
        **fields: Other fields of `TimeStep`. An omitted one has a last axis of length 0.
    """
    if isinstance(active, np.ndarray):
        empty: Any = np.empty((*active.shape, 0), np.float32)
        neighbors = empty.astype(get_index_dtype(active.shape[-1]))
    else:
        empty = obs[..., :0]
        neighbors = empty.short()
    values = dict.fromkeys(TimeStep._fields, empty)
    values["obs"], values["alive_mask"], values["active"] = obs, active, active
    values["neighbors"], values["state"] = neighbors, empty[..., 0, :]
    values |= fields
    return TimeStep._make(values.values())


def stack_time_steps(steps: Sequence[TimeStep[np.ndarray]]) -> TimeStep[np.ndarray]:
    """Stack time steps along a new leading axis."""
    return TimeStep(*(np.array(fields) for fields in zip(*steps, strict=True)))


def concatenate_fragments(fragments: Sequence[TimeStep[Any]]) -> TimeStep[Any]:
    """Concatenate `[T + 1, B]` time steps, each of which starts with the previous one's last."""
    parts = [fragments[0], *(steps.slice_fields(slice(1, None)) for steps in fragments[1:])]
    return TimeStep(*map(concatenate_arrays, zip(*parts, strict=True)))


def concatenate_observations[ArrayT: Any](obs: ArrayT) -> ArrayT:
    """Return `[..., N, D]` observations as `[..., N * D]`: the default global state."""
    return obs.reshape(*obs.shape[:-2], -1)


@cache
def get_index_dtype(count: int) -> np.dtype:
    """Return the smallest dtype that holds `PADDING_INDEX` and every index below `count`."""
    return np.min_scalar_type(-count)
