"""Formulas that the policy-gradient objectives share."""

import torch
from jaxtyping import Float
from torch import Tensor

from rllib_graphmarl.utils.options import Options
from rllib_graphmarl.utils.schedules import Schedule


class EntropyOptions(Options):
    entropy_coeff: Schedule = 0.01
    """Weight of the entropy bonus."""


def compute_clipped_surrogate(
    ratio: Tensor, advantage: Tensor, clip: float | Tensor | None
) -> Tensor:
    """Return PPO's surrogate objective (Schulman et al., 2017).

    Args:
        ratio: Each action's new probability divided by its old one.
        advantage: Each action's advantage.
        clip: Clips `ratio` to `1 +/- clip`. None: no clipping.
    """
    if clip is None:
        return ratio * advantage
    clipped = ratio.clamp(1 - clip, 1 + clip)  # type: ignore[arg-type]
    return torch.minimum(ratio * advantage, clipped * advantage)


def compute_counterfactual_advantages(
    q: Float[Tensor, "... A"], probs: Float[Tensor, "... A"]
) -> Float[Tensor, "... A"]:
    """Return `q` minus its expectation under the agent's `probs`, with teammates' actions fixed."""
    return q - (probs * q).sum(-1, keepdim=True)
