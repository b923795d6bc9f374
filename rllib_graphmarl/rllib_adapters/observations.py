"""Converts between RLlib's batches of `TeamAsOneAgent` observations and time-major time steps."""

from collections.abc import Mapping

import torch
from gymnasium.spaces import Box, Dict, MultiDiscrete, Space
from torch import Tensor

from rllib_graphmarl.data.specs import Dims
from rllib_graphmarl.data.time_step import TimeStep, build_time_step, concatenate_observations
from rllib_graphmarl.utils.errors import UserError

REQUIRED_FIELDS = ("obs", "active", "action_mask")
OBSERVATION_FIELDS = (*REQUIRED_FIELDS, "is_first", "neighbors", "position", "state", "action")
HIDDEN_STATE = "hidden_state"
type TensorDict = Mapping[str, Tensor]


def get_dims(observation_space: Space, action_space: Space) -> Dims:
    """Return the network sizes for the spaces of a `TeamAsOneAgent`."""
    fields = observation_space.spaces if isinstance(observation_space, Dict) else {}
    if set(REQUIRED_FIELDS) - fields.keys() or not isinstance(action_space, Box | MultiDiscrete):
        raise UserError(
            f"Expected a Dict observation with the keys {', '.join(REQUIRED_FIELDS)} and a "
            f"MultiDiscrete or Box action, but got {observation_space} and {action_space}. "
            "Use config.environment(TeamAsOneAgent, env_config={'env': ...})."
        )
    shapes = {name: space.shape or () for name, space in fields.items()}
    num_agents, num_actions = shapes["action_mask"]
    state_size = shapes["state"][0] if "state" in shapes else 0
    return Dims(
        num_agents, shapes["obs"][1], num_actions, isinstance(action_space, Box), state_size
    )


def to_time_major(values: Tensor, obs: TensorDict) -> Tensor:
    """Return `values`, whose leading axes are `[B]` or `[B, T]` as in `obs`, as `[T, B]`."""
    return values.transpose(0, 1).contiguous() if _has_time_axis(obs) else values[None]


def to_batch_major(values: Tensor, obs: TensorDict) -> Tensor:
    """Invert `to_time_major`."""
    return values.transpose(0, 1) if _has_time_axis(obs) else values[0]


def read_time_step(obs: TensorDict, state: TensorDict | None = None) -> TimeStep[Tensor]:
    """Return the `[T, B]` time step of `obs`, with the hidden state of `state` in its first row."""
    fields = {name: to_time_major(obs[name], obs) for name in OBSERVATION_FIELDS if name in obs}
    features, active = fields.pop("obs").float(), fields.pop("active").bool()
    fields.setdefault("is_first", torch.zeros_like(active))
    fields.setdefault("state", concatenate_observations(features))
    if state:
        fields[HIDDEN_STATE] = state[HIDDEN_STATE].expand(len(features), -1, -1, -1)
    reward, done = features.new_zeros(active.shape), torch.zeros_like(active[..., 0])
    step = build_time_step(features, active, reward=reward, done=done, **fields)
    return step._replace(
        is_first=step.is_first.bool(),
        action_mask=step.action_mask.bool(),
        neighbors=step.neighbors.short(),
    )


def _has_time_axis(obs: TensorDict) -> bool:
    return obs["obs"].ndim == 4
