"""The state that a policy carries from one time step of an episode to the next."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.models.actor import Actor


class EpisodeState(NamedTuple):
    """It can be pickled, and no policy modifies it. Arrays have the leading axes `[B, N]`."""

    extra_agents: tuple[str, ...]
    """The agents that have appeared, and were not in the training environment."""
    arrays: Mapping[str, np.ndarray]
    """`was_active`, `actions`, a `TurnTracker`'s arrays, and `hidden_state/GROUP`."""


def make_initial_arrays(spec: TeamSpec, actors: Mapping[str, Actor]) -> dict[str, np.ndarray]:
    """Return the `EpisodeState.arrays` of one episode before its first step."""
    shape = (1, len(spec.agents))
    arrays = {"was_active": np.zeros(shape, bool), "actions": spec.make_zero_actions(1)}
    if spec.is_turn_based:
        arrays["waiting"] = np.zeros(shape, bool)
        arrays["last_obs"] = np.zeros((*shape, max(spec.obs_sizes)), spec.obs_dtype)
    for group, actor in actors.items():
        hidden_shape = (1, len(spec.groups[group]), actor.hidden_state_size)
        arrays[f"hidden_state/{group}"] = np.zeros(hidden_shape, np.float32)
    return arrays


def stack_states(
    states: Sequence[EpisodeState | None], initial: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return new arrays for a batch. None, and agents that a state lacks, get `initial` values."""
    arrays = {name: array.repeat(len(states), 0) for name, array in initial.items()}
    for row, state in enumerate(states):
        for name, array in state.arrays.items() if state else ():
            arrays[name][row, : array.shape[1]] = array[0]
    return arrays
