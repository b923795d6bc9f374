"""The Triton kernels as differentiable torch operators, which are opaque to `torch.compile`.

They can be captured in a CUDA graph after one warm-up call. Triton is imported by the first call.
"""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

MAX_GRU_WIDTH = 128
"""A gate's weight matrix must fit in shared memory."""


@custom_op("graphmarl::attention", mutates_args=())
def compute_attention(packed: Tensor, neighbors: Tensor, key_size: int) -> tuple[Tensor, Tensor]:
    """See `attention.compute_attention`."""
    from rllib_graphmarl.kernels.attention_cuda import attention_forward, launch

    outputs = _allocate_attention(packed, neighbors, key_size)
    tensors = _make_contiguous(packed, neighbors, *outputs)
    with torch.cuda.device_of(packed):
        launch(attention_forward, *tensors, num_slots=neighbors.shape[-1], key_size=key_size)
    return outputs


@compute_attention.register_fake
def _allocate_attention(packed: Tensor, neighbors: Tensor, key_size: int) -> tuple[Tensor, Tensor]:
    output = packed.new_empty(*packed.shape[:-1], packed.shape[-1] - 2 * key_size)
    return output, packed.new_empty(*neighbors.shape, packed.shape[-2])


@custom_op("graphmarl::sort_slots", mutates_args=())
def sort_slots(neighbors: Tensor) -> tuple[Tensor, Tensor]:
    """Transpose `[..., N, G, K]` neighbor lists, for a backward pass without atomic operations.

    Returns:
        `order` and `offsets`, with one row per graph. `order[offsets[j] : offsets[j + 1]]` are the
        flat indices of the slots that contain agent j, in ascending order.
    """
    agents, order = neighbors.flatten(-3).contiguous().sort(dim=-1, stable=True)
    bounds = torch.arange(-1, neighbors.shape[-3], dtype=agents.dtype, device=agents.device)
    bounds = bounds.expand(*agents.shape[:-1], -1).contiguous()
    return order, torch.searchsorted(agents, bounds, right=True, out_int32=True)


@sort_slots.register_fake
def _allocate_sorted_slots(neighbors: Tensor) -> tuple[Tensor, Tensor]:
    *shape, num_agents, num_views, num_slots = neighbors.shape
    order = neighbors.new_empty(*shape, num_agents * num_views * num_slots, dtype=torch.int64)
    return order, neighbors.new_empty(*shape, num_agents + 1, dtype=torch.int32)


@custom_op("graphmarl::attention_backward", mutates_args=())
def compute_attention_gradient(
    packed: Tensor,
    neighbors: Tensor,
    weight: Tensor,
    order: Tensor,
    offsets: Tensor,
    grad_output: Tensor,
    grad_weight: Tensor,
    key_size: int,
) -> Tensor:
    """Return the gradient of `packed`."""
    from rllib_graphmarl.kernels.attention_cuda import (
        compute_source_gradients,
        compute_target_gradients,
        launch,
    )

    packed, neighbors, weight, order, offsets, grad_output, grad_weight = _make_contiguous(
        packed, neighbors, weight, order, offsets, grad_output, grad_weight
    )
    grads = weight.new_empty(weight.shape), packed.new_empty(packed.shape)
    sizes = {"num_slots": neighbors.shape[-1], "key_size": key_size}
    with torch.cuda.device_of(packed):
        if key_size:
            tensors = neighbors, weight, grad_output, grad_weight, *grads
            launch(compute_target_gradients, packed, *tensors, **sizes)
        launch(
            compute_source_gradients, packed, order, offsets, weight, grad_output, *grads, **sizes
        )
    return grads[1]


@compute_attention_gradient.register_fake
def _allocate_attention_gradient(packed: Tensor, *_: Any) -> Tensor:
    return packed.new_empty(packed.shape)


def _save_attention_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    packed, neighbors, ctx.key_size = inputs
    ctx.save_for_backward(packed, neighbors, output[1])


def _backpropagate_attention(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
    packed, neighbors, weight = ctx.saved_tensors
    tensors = packed, neighbors, weight, *sort_slots(neighbors), *grads
    return compute_attention_gradient(*tensors, ctx.key_size), None, None


compute_attention.register_autograd(_backpropagate_attention, setup_context=_save_attention_context)


@custom_op("graphmarl::gru", mutates_args=())
def unroll_gru(
    x_proj: Tensor,
    initial: Tensor,
    weight: Tensor,
    bias: Tensor,
    is_first: Tensor | None,
    update_mask: Tensor | None,
    save_gates: bool,
) -> tuple[Tensor, Tensor]:
    """Return the `[T, R, W]` output of `recurrent.unroll_gru`, and the values saved for backward.

    Args:
        x_proj: `[T, R, 3 * W]` projected inputs, including their bias.
        initial: `[R, W]` hidden state.
        weight: `[3 * W, W]` hidden weights.
        bias: `[3 * W]` hidden bias.
        is_first: `[T, R]`, True where the hidden state is zeroed before the step.
        update_mask: `[T, R]`, True where the output replaces the hidden state.
        save_gates: Must be True if a gradient will be computed. Each step then saves its previous
            hidden state, its three gates, and the new gate's hidden projection.
    """
    from rllib_graphmarl.kernels.gru_cuda import gru_forward, launch

    inputs = _make_contiguous(x_proj, initial, weight, bias, is_first, update_mask)
    output, saved = _allocate_gru(*inputs, save_gates)
    with torch.cuda.device_of(x_proj):
        launch(gru_forward, *inputs, output, saved if save_gates else None, shape=output.shape)
    return output, saved


@unroll_gru.register_fake
def _allocate_gru(x_proj: Tensor, initial: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    shape, width, save_gates = x_proj.shape[:2], initial.shape[1], arguments[-1]
    return x_proj.new_empty(*shape, width), x_proj.new_empty(*shape, 5 * width if save_gates else 0)


@custom_op("graphmarl::gru_backward", mutates_args=())
def compute_gru_gradients(
    grad_output: Tensor,
    saved: Tensor,
    weight: Tensor,
    is_first: Tensor | None,
    update_mask: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the input projection, the hidden projection and the initial state."""
    from rllib_graphmarl.kernels.gru_cuda import gru_backward, launch

    inputs = _make_contiguous(grad_output, saved, weight, is_first, update_mask)
    grads = _allocate_gru_gradients(grad_output)
    with torch.cuda.device_of(grad_output):
        launch(gru_backward, *inputs, *grads, shape=grad_output.shape)
    return grads


@compute_gru_gradients.register_fake
def _allocate_gru_gradients(grad_output: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    num_steps, num_rows, width = grad_output.shape
    grad_x_proj = grad_output.new_empty(num_steps, num_rows, 3 * width)
    return grad_x_proj, torch.empty_like(grad_x_proj), grad_output.new_empty(num_rows, width)


def _save_gru_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, _, weight, _, is_first, update_mask, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], weight, is_first, update_mask)


def _backpropagate_gru(ctx: Any, grad_output: Tensor, _: None) -> tuple[Tensor | None, ...]:
    saved, *others = ctx.saved_tensors
    grad_x_proj, grad_h_proj, grad_initial = compute_gru_gradients(grad_output, saved, *others)
    grad_h_proj, h_prev = grad_h_proj.flatten(0, 1), saved.flatten(0, 1)[:, : grad_output.shape[2]]
    return grad_x_proj, grad_initial, grad_h_proj.T @ h_prev, grad_h_proj.sum(0), None, None, None


unroll_gru.register_autograd(_backpropagate_gru, setup_context=_save_gru_context)


def _make_contiguous(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]
