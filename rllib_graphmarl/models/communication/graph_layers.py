"""Graph convolution, multi-head attention and dilated attention.

All three stack `GraphLayer`. They differ in the neighbor lists (views) that they pass to it, and in
whether it has keys.
"""

from math import ceil
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.data.time_step import PADDING_INDEX, TimeStep
from rllib_graphmarl.kernels.attention import attend_to_memory, compute_attention
from rllib_graphmarl.kernels.dispatch import can_fuse
from rllib_graphmarl.kernels.linear import apply_linear
from rllib_graphmarl.models.communication.base import Attention, Communication, Messages
from rllib_graphmarl.models.layers import Dense, build_mlp
from rllib_graphmarl.models.options import NetworkOptions
from rllib_graphmarl.utils.errors import UserError

WINDOW_SIZE = 8
"""Neighbors per dilation: a 3x3 window without its center."""
MIN_FOLDED_ROWS = 8
"""Input rows per unit of width above which multiplying the weights first is faster."""


class GraphLayer(nn.Module):
    """One message-passing layer.

    Args:
        width: Size of each agent's input and output.
        options: Provides `num_heads` and `layer_norm`.
        num_views: Number of neighbor lists per agent. The heads are divided among them.
        use_keys: True for attention; False for the mean over the neighbors.
        is_linear: True omits the output's activation and LayerNorm.
    """

    def __init__(
        self,
        width: int,
        options: NetworkOptions,
        num_views: int = 1,
        *,
        use_keys: bool = True,
        is_linear: bool = False,
    ) -> None:
        super().__init__()
        heads_per_view = max(1, round(options.num_heads / num_views)) if use_keys else 1
        num_heads = num_views * heads_per_view
        head_size = ceil(width / num_heads / 8) * 8 if use_keys else width
        self.key_size = head_size if use_keys else 0
        self.packed_shape = (num_views, heads_per_view, 2 * self.key_size + head_size)
        self.can_fold = num_heads == 1 and self.key_size == width
        self.project: Any = Dense(width, num_heads * 3 * head_size) if use_keys else nn.Identity()
        sizes: Any = ([], width) if is_linear else ([width], None)
        self.merge: Any = build_mlp(num_heads * head_size, *sizes, **options.get_layer_options())

    def forward(
        self, x: Float[Tensor, "... N width"], neighbors: Int[Tensor, "... N views K"]
    ) -> tuple[Float[Tensor, "... N width"], Float[Tensor, "... N views K heads"]]:
        """Return each agent's new features, and its attention weights.

        The features of an agent whose `neighbors` are all padding are unspecified.
        """
        if self.can_fold and can_fuse(x) and x.numel() > MIN_FOLDED_ROWS * self.key_size**2:
            return self._compute_folded_attention(x, neighbors)
        packed = self.project(x).reshape(*x.shape[:-1], *self.packed_shape)
        messages, weight = compute_attention(packed, neighbors, self.key_size)
        return self.merge(messages.flatten(-3)), weight

    def _compute_folded_attention(self, x: Tensor, neighbors: Tensor) -> tuple[Tensor, Tensor]:
        """Compute a one-head layer with two matrix products per agent instead of four.

        The key projection is folded into the query's; its bias cancels in the softmax. The value
        projection is folded into the merging layer, since the attention weights sum to 1.
        """
        query_weight, key_weight, value_weight = self.project.weight.chunk(3)
        query_bias, _, value_bias = self.project.bias.chunk(3)
        dense, *other_layers = self.merge
        memory = x[..., None, None, :]
        queries = apply_linear(memory, key_weight.T @ query_weight, query_bias @ key_weight)
        mean, weight = attend_to_memory(queries, memory, neighbors)
        bias = dense.bias.addmv(dense.weight, value_bias)
        output = apply_linear(mean.view_as(x), dense.weight @ value_weight, bias, relu=dense.relu)
        for layer in other_layers:
            output = layer(output)
        return output, weight


class MultiHeadAttention(Communication):
    """Attention over an agent and its neighbors (DGN); concatenates all layers' outputs."""

    use_keys = True

    def __init__(
        self, width: int, options: NetworkOptions, num_views: int = 1, *, is_linear: bool = False
    ) -> None:
        super().__init__(width, options)
        self.layers = nn.ModuleList(
            GraphLayer(width, options, num_views, use_keys=self.use_keys, is_linear=is_linear)
            for _ in range(options.comm_layers)
        )
        self.out_width = width * (1 + options.comm_layers)

    def select_neighbors(self, step: TimeStep[Tensor]) -> Int[Tensor, "T B N views K"]:
        """Return the neighbor list of each view."""
        return step.neighbors.unsqueeze(-2)

    def forward(self, x: Float[Tensor, "T B N width"], step: TimeStep[Tensor]) -> Messages:
        neighbors = self.select_neighbors(step)
        index = torch.arange(x.shape[-2], dtype=neighbors.dtype, device=neighbors.device)
        self_loops = index[:, None, None].expand(*neighbors.shape[:-1], 1)
        neighbors = torch.cat([self_loops, neighbors], dim=-1)
        outputs = [x]
        for layer in self.layers:
            x, weight = layer(x, neighbors)
            outputs.append(x)
        attention = Attention(neighbors, weight) if self.use_keys else None
        return Messages(torch.cat(outputs, dim=-1), attention)


class MeanConvolution(MultiHeadAttention):
    """The mean over an agent and its neighbors, followed by a dense layer."""

    use_keys = False


class DilatedAttention(MultiHeadAttention):
    """Multi-scale dilated attention: each group of heads attends to a different neighbor subset."""

    def __init__(self, width: int, options: NetworkOptions) -> None:
        super().__init__(
            width, options, len(options.dilations), is_linear=not options.dilated_activation
        )
        self.dilations = list(options.dilations)
        self.sampler = sample_by_rank if options.dilation_sampler == "rank" else sample_by_window

    @classmethod
    def check_support(cls, options: NetworkOptions, spec: TeamSpec, group: str) -> None:
        if options.dilation_sampler == "window" and not spec.on_grid:
            raise UserError(
                "dilation_sampler=window needs agents with integer positions on a grid. "
                "dilation_sampler=rank works on any graph."
            )

    def select_neighbors(self, step: TimeStep[Tensor]) -> Int[Tensor, "T B N views K"]:
        return self.sampler(step, self.dilations)


def sample_by_rank(step: TimeStep[Tensor], dilations: list[int]) -> Int[Tensor, "... N views 8"]:
    """Return, for each d in `dilations`, the neighbors ranked d, 2d, ..., 8d by distance."""
    shape = (*step.neighbors.shape[:-1], len(dilations), WINDOW_SIZE)
    neighbors = step.neighbors.new_full(shape, PADDING_INDEX)
    for view, dilation in enumerate(dilations):
        ranked = step.neighbors[..., dilation - 1 : WINDOW_SIZE * dilation : dilation]
        neighbors[..., view, : ranked.shape[-1]] = ranked
    return neighbors


def sample_by_window(step: TimeStep[Tensor], dilations: list[int]) -> Int[Tensor, "... N views K"]:
    """Return, for each d in `dilations`, the neighbors at offset -d, 0 or d along every axis."""
    index = step.neighbors.clamp(min=0).long()
    views = [step.neighbors] * len(dilations)
    for coordinate in step.position.unbind(-1):
        offset = (
            coordinate.gather(-1, index.flatten(-2)).view_as(index) - coordinate[..., None]
        ).abs()
        views = [
            neighbors.masked_fill((offset != 0) & (offset != dilation), PADDING_INDEX)
            for neighbors, dilation in zip(views, dilations, strict=True)
        ]
    return torch.stack(views, dim=-2)
