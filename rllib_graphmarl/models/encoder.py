"""The interface of a custom observation encoder, and the module that applies one."""

from collections.abc import Mapping
from math import prod
from typing import TYPE_CHECKING

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from rllib_graphmarl.data.specs import Dims
from rllib_graphmarl.utils.errors import UserError

if TYPE_CHECKING:
    from rllib_graphmarl.models.options import NetworkOptions


class Encoder(nn.Module):
    """The base class of observation encoders. A subclass sets `out_width`.

    Each actor and critic has a separate instance, whose output is the input of its hidden layers.

    Args:
        shapes: The shape of each field of one agent's observation, by name.
        options: The network options.
    """

    out_width: int
    """The number of features that `forward` returns for each row."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], options: NetworkOptions) -> None:
        super().__init__()

    def forward(self, obs: Mapping[str, Tensor]) -> Float[Tensor, "rows out_width"]:
        """Encode each row independently.

        Args:
            obs: A float tensor of shape `[rows, *shapes[name]]` for each name.
        """
        raise NotImplementedError


class FieldEncoder(nn.Module):
    """Replaces the observation in a flat input by an `Encoder`'s features, and keeps the rest.

    Args:
        input_size: Size of the flat input.
        dims: The group's sizes.
        options: The network options, whose `encoder` is a custom one.
    """

    def __init__(self, input_size: int, dims: Dims, options: NetworkOptions) -> None:
        super().__init__()
        self.shapes = get_field_shapes(dims)
        self.sizes = [prod(shape) for shape in self.shapes.values()]
        self.sizes.append(input_size - sum(self.sizes))
        self.encoder = options.get_encoder_class()(dict(self.shapes), options)
        if not hasattr(self.encoder, "out_width"):
            raise UserError(f"{type(self.encoder).__name__}.__init__ must set self.out_width.")
        self.out_width = int(self.encoder.out_width) + self.sizes[-1]

    def forward(self, x: Float[Tensor, "... input_size"]) -> Float[Tensor, "... out_width"]:
        *parts, remainder = x.reshape(-1, x.shape[-1]).split(self.sizes, dim=-1)
        fields = zip(self.shapes.items(), parts, strict=True)
        features = self.encoder({name: part.reshape(-1, *shape) for (name, shape), part in fields})
        if features.shape != (expected := (remainder.shape[0], self.encoder.out_width)):
            raise UserError(
                f"{type(self.encoder).__name__}.forward returned the shape "
                f"{tuple(features.shape)}, but (rows, out_width) is {expected}."
            )
        return torch.cat([features, remainder], dim=-1).reshape(*x.shape[:-1], self.out_width)


def get_field_shapes(dims: Dims) -> dict[str, tuple[int, ...]]:
    """Return the shapes of `dims.fields` by name, or one flat field if there are none."""
    return {name: tuple(shape) for name, shape, _ in dims.fields} or {"obs": (dims.obs,)}


def build_sequence_mask(dims: Dims) -> Bool[Tensor, "obs"] | None:
    """Return True for each observation column of a `Sequence`, or None if there is none."""
    mask, start = torch.zeros(dims.obs, dtype=torch.bool), 0
    for _, shape, is_sequence in dims.fields:
        mask[start : start + prod(shape)] = is_sequence
        start += prod(shape)
    return mask if mask.any() else None
