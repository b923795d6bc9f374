"""Local cooperation: an agent with an individual reward also values its neighbors' returns."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from rllib_graphmarl.data.time_step import PADDING_INDEX
from rllib_graphmarl.kernels.attention import compute_attention
from rllib_graphmarl.models.mixers import MixerOptions
from rllib_graphmarl.utils.options import NonNegativeFloat, PositiveInt


class NeighborhoodOptions(MixerOptions):
    neighbor_weight: NonNegativeFloat = 0.0
    """With individual rewards, add this times its neighbors' TD errors or advantages to an agent's.

    In a large team, an agent then learns its effect on the others, with far less noise than from
    the team reward.
    """
    num_weighted_neighbors: PositiveInt = 4
    """The number of nearest neighbors that `neighbor_weight` applies to."""

    def uses_neighbor_errors(self) -> bool:
        """Return whether `neighbor_weight` applies. A team's error already includes every agent."""
        return self.neighbor_weight > 0 and self.individual_rewards and self.mixer is None


def add_neighbor_errors(
    errors: Float[Tensor, "... N"],
    mask: Bool[Tensor, "... N"],
    neighbors: Int[Tensor, "... N K"],
    options: NeighborhoodOptions,
) -> Float[Tensor, "... N"]:
    """Add the weighted `errors` of each agent's nearest `neighbors` for which `mask` is True."""
    if not options.uses_neighbor_errors():
        return errors
    neighbors = neighbors[..., : options.num_weighted_neighbors]
    # Attention without keys is the mean. On a GPU, the gradient of `gather` would not repeat.
    values = torch.where(mask, errors, 0)[..., None, None, None]
    neighbor_mean = compute_attention(values, neighbors[..., None, :], key_size=0)[0]
    neighbor_sum = neighbor_mean.view_as(errors) * (neighbors != PADDING_INDEX).sum(-1)
    return errors + options.neighbor_weight * neighbor_sum
