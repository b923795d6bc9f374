"""Attention over padded neighbor lists: the aggregation that every graph layer uses.

An agent has G neighbor lists (views) of K slots, and H heads per view. All shapes are static. The
CPU runs a fused kernel that skips the padding; other devices run the same formula in torch.
"""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from rllib_graphmarl.kernels import attention_cpu
from rllib_graphmarl.kernels.attention_cpu import MIN_WEIGHT
from rllib_graphmarl.kernels.dispatch import can_fuse, to_numpy_arrays


def compute_attention(
    packed: Float[Tensor, "... N G H width"], neighbors: Int[Tensor, "... N G K"], key_size: int
) -> tuple[Float[Tensor, "... N G H value"], Float[Tensor, "... N G K H"]]:
    """Return scaled dot-product attention's output, and its weights, which are 0 at padding.

    Args:
        packed: Each head's query, key and value, concatenated.
        neighbors: The agents that each view attends to. A negative entry, in any slot, is padding.
            The output of a view without neighbors is 0.
        key_size: Size of a query and of a key. With 0, the output is the mean of the values.
    """
    if can_fuse(packed):
        return _FusedAttention.apply(packed, None, neighbors, key_size)
    return compute_attention_in_torch(packed, neighbors, key_size)


def attend_to_memory(
    queries: Float[Tensor, "... N G H width"],
    memory: Float[Tensor, "... N G H width"],
    neighbors: Int[Tensor, "... N G K"],
) -> tuple[Tensor, Tensor]:
    """Return `compute_attention` with `memory` as both keys and values. Requires `can_fuse`."""
    return _FusedAttention.apply(queries, memory, neighbors, queries.shape[-1])


def compute_attention_in_torch(
    packed: Tensor, neighbors: Tensor, key_size: int
) -> tuple[Tensor, Tensor]:
    is_padding = neighbors[..., None] < 0
    sources = gather_neighbors(packed[..., key_size:], neighbors)
    query, key = packed[..., None, :, :key_size], sources[..., :key_size]
    score = (query * key).sum(-1) * key_size**-0.5 if key_size else sources[..., 0] * 0
    weight = score.masked_fill(is_padding, torch.finfo(score.dtype).min).softmax(-2)
    weight = weight.masked_fill(is_padding, 0)
    return (weight[..., None] * sources[..., key_size:]).sum(-3), weight


def gather_neighbors(
    x: Float[Tensor, "... N G *features"], neighbors: Int[Tensor, "... N G K"]
) -> Float[Tensor, "... N G K *features"]:
    """Return the entry of `x` for each neighbor, in the same view. Padding reads agent 0."""
    rows = x.flatten(0, neighbors.dim() - 2)
    row_index = torch.arange(rows.shape[0], device=x.device).view(*neighbors.shape[:-1], 1)
    index = row_index[..., :1, :, :] + neighbors.long().clamp(min=0) * neighbors.shape[-2]
    return rows.index_select(0, index.flatten()).view(*neighbors.shape, *rows.shape[1:])


def sum_relative_entropy(weight: Tensor, reference: Tensor | None = None) -> Float[Tensor, ""]:
    """Return the sum of `weight * log(weight / reference)`. A `weight` of 0 adds 0.

    Args:
        weight: Attention weights.
        reference: Constant weights of the same shape. None means 1: the negative entropy.
    """
    if can_fuse(weight):
        return _FusedRelativeEntropy.apply(weight, reference)
    ratio = weight.clamp(min=MIN_WEIGHT)
    if reference is not None:
        ratio = ratio / reference.detach().clamp(min=MIN_WEIGHT)
    return (weight * ratio.log()).sum()


class _FusedAttention(torch.autograd.Function):
    """If `memory` is None, `queries` also contains the keys and values."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, memory: Tensor | None, neighbors: Tensor, key_size: int
    ) -> tuple[Tensor, Tensor]:
        *shape, heads, width = queries.shape
        ctx.is_packed = memory is None
        memory, value_size = (queries, width - 2 * key_size) if memory is None else (memory, width)
        output = queries.new_empty(*shape, heads, value_size)
        weight = queries.new_empty(*neighbors.shape, heads)
        ctx.kernels = attention_cpu.compile_attention_kernels(heads, key_size, value_size, width)
        _run_cpu_kernel(ctx.kernels.forward, neighbors, queries, memory, weight, output)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(neighbors, queries, memory, weight)
        ctx.output_shape = output.shape
        return output, weight

    @staticmethod
    def backward(
        ctx: Any, grad_output: Tensor | None, grad_weight: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        _, queries, *_ = saved = ctx.saved_tensors
        grad_queries = queries.new_empty(queries.shape)
        grads = (
            grad_queries,
            grad_queries if ctx.is_packed else torch.empty_like(grad_queries),
            queries.new_empty(0) if grad_weight is None else grad_weight,
            queries.new_zeros(ctx.output_shape) if grad_output is None else grad_output,
        )
        _run_cpu_kernel(ctx.kernels.backward, *saved, *grads)
        return grad_queries, None if ctx.is_packed else grads[1], None, None


class _FusedRelativeEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, reference: Tensor | None) -> Tensor:
        grad = weight.new_empty(weight.shape) if ctx.needs_input_grad[0] else None
        ctx.save_for_backward(grad)
        arrays = (
            None if x is None else to_numpy_arrays(x)[0].ravel() for x in (weight, reference, grad)
        )
        return weight.new_full((), attention_cpu.sum_relative_entropy(*arrays))

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor) -> tuple[Tensor, None]:
        return grad_total * ctx.saved_tensors[0], None


def _run_cpu_kernel(kernel: Callable[..., None], neighbors: Tensor, *tensors: Tensor) -> None:
    if num_graphs := neighbors.shape[:-3].numel():
        graphs, *arrays = (x.reshape(num_graphs, -1) for x in to_numpy_arrays(neighbors, *tensors))
        kernel(graphs, *neighbors.shape[-2:], tuple(arrays))
