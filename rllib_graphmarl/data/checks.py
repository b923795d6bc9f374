"""Checks for invalid time steps, which would otherwise corrupt training silently."""

import numpy as np

from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.utils.errors import EnvError


def check_step(step: TimeStep[np.ndarray], spec: TeamSpec) -> None:
    """Raise EnvError if a `[num_envs]` step is not finite, or an active agent has no action."""
    fields = {"observation": step.obs, "reward": step.reward, "position": step.position}
    for name, values in fields.items():
        if not _is_finite(values):
            index = tuple(np.argwhere(~np.isfinite(values))[0])
            raise EnvError(f"The {name} of agent {spec.agents[index[1]]!r} is {values[index]}.")
    if not _is_finite(step.state):
        raise EnvError("The environment's state contains NaN or infinity.")
    has_masked_actions = np.count_nonzero(step.action_mask) < step.action_mask.size
    if has_masked_actions and (invalid := step.active & ~step.action_mask.any(-1)).any():
        agent = spec.agents[np.argwhere(invalid)[0, 1]]
        raise EnvError(f"Agent {agent!r} must act, but its action mask allows no action.")
    if has_masked_actions and (layout := spec.action_layout).is_composite:
        is_empty = layout.reduce_any(spec.action_padding_mask) & ~layout.reduce_any(
            step.action_mask
        )
        for _, agent_index, component in np.argwhere(is_empty & step.active[..., None]):
            raise EnvError(
                f"Agent {spec.agents[agent_index]!r} must act, but its action mask allows no value "
                f"of component {component}."
            )


def _is_finite(values: np.ndarray) -> bool:
    if not values.size or values.dtype.kind != "f":
        return True
    return bool(np.count_nonzero(np.isfinite(values)) == values.size)  # Faster than `all`.
