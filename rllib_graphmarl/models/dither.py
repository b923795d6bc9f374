"""Repeatable noise that breaks the symmetry between agents that share a policy."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

NUM_SAMPLES = 1021
"""A prime, so that up to this many agents start at distinct samples."""
STRIDE = 389


class Dither(nn.Module):
    """Gumbel noise per action: a fixed function of an agent's index and its age in steps.

    Greedy agents that share a network act identically once their observations are equal, which
    reduces a search to a few fixed cycles. Noise that is constant for several steps separates them.

    Args:
        num_actions: Number of discrete actions.
        scale: Scale of the Gumbel distribution.
        hold_steps: Steps for which an agent's noise is constant.
    """

    noise: Tensor

    def __init__(self, num_actions: int, scale: float, hold_steps: int) -> None:
        super().__init__()
        self.hold_steps = hold_steps
        samples = torch.empty(NUM_SAMPLES, num_actions).exponential_().clamp(min=1e-9)
        self.register_buffer("noise", -scale * samples.log())

    def forward(self, age: Float[Tensor, "... N"]) -> Float[Tensor, "... N A"]:
        agent = torch.arange(age.shape[-1], device=age.device)
        return self.noise[((age.long() + agent) // self.hold_steps + STRIDE * agent) % NUM_SAMPLES]
