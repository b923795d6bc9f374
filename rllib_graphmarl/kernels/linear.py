"""Dense layers: one fused operator for a sequence of them on the CPU, and torch's elsewhere.

A layer has a type, which `mlp_cpu` defines, a weight and a bias.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rllib_graphmarl.kernels import mlp_cpu
from rllib_graphmarl.kernels.dispatch import can_fuse, is_faster_in_parallel
from rllib_graphmarl.kernels.layer_norm_cpu import EPSILON
from rllib_graphmarl.kernels.matmul_cpu import BLOCK_ROWS
from rllib_graphmarl.kernels.mlp_cpu import BRANCH, LAYER_NORM, LINEAR, RELU

MIN_FUSED_ROWS = 32
"""With fewer rows, packing the weights takes longer than the kernel saves."""
MIN_FUSED_PRODUCTS = 2**16
"""For a single layer with fewer products, torch's lower overhead per call is what matters."""


class Layout(NamedTuple):
    """The arguments of `mlp_cpu`'s kernels that depend only on the layers' types and shapes."""

    types: tuple[int, ...]
    layers: np.ndarray
    hidden_size: int
    outputs: list[tuple[int, int]]
    """The size of each output, and the type of the layer that computes it."""
    max_weight_size: int


def apply_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, relu: bool = False
) -> Tensor:
    """Return `x @ weight.T + bias`, followed by a ReLU if `relu` is True."""
    if can_fuse(x) and x.numel() * weight.shape[0] >= MIN_FUSED_PRODUCTS:
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        return apply_layers([RELU if relu else LINEAR], x, [weight, bias])[0]
    y = nn.functional.linear(x, weight, bias)
    return _apply_relu(y) if relu else y


def _apply_relu(y: Tensor) -> Tensor:
    # Autograd copies a view that is changed in place, and a layer's output may be one.
    return y.relu() if y.requires_grad else y.relu_()


def apply_layers(types: Sequence[int], x: Tensor, parameters: Sequence[Any]) -> Sequence[Tensor]:
    """Apply layers of `types` in order, and return the output of each branch.

    `parameters` has the weight, then the bias, of each layer.
    """
    layout = _select_layout(types, x, parameters) if types and can_fuse(x) else None
    if layout is None:
        return _apply_torch_layers(types, x, *parameters)
    inputs = [tensor.contiguous() for tensor in (x, *parameters)]
    if torch.is_grad_enabled():
        return _FusedLayers.apply(layout, *inputs)
    return _run_forward(layout, inputs, keeps_hidden=False)[:-1]


def _apply_torch_layers(types: Sequence[int], x: Tensor, *parameters: Any) -> list[Tensor]:
    outputs, y = [], x
    for index, layer_type in enumerate(types):
        weight, bias = parameters[2 * index], parameters[2 * index + 1]
        if layer_type & BRANCH:
            outputs.append(y)
            y = x
        if layer_type & LAYER_NORM:
            y = nn.functional.layer_norm(y, weight.shape, weight, bias, EPSILON)
        else:
            y = nn.functional.linear(y, weight, bias)
        if layer_type & RELU:
            y = _apply_relu(y)
    return [*outputs, y]


def _select_layout(types: Sequence[int], x: Tensor, parameters: Sequence[Tensor]) -> Layout | None:
    """Return None if torch is faster, or has to reject the arguments: the kernel checks nothing."""
    width = x.shape[-1]
    if not width or (num_rows := x.numel() // width) < MIN_FUSED_ROWS:
        return None
    shapes = [p.shape if p.is_cpu and p.dtype is torch.float32 else () for p in parameters]
    layout = _build_layout(tuple(types), width, *shapes)
    if layout is None or (x.requires_grad and len(layout.outputs) > 1):
        return None
    return None if is_faster_in_parallel(num_rows * layout.max_weight_size) else layout


@lru_cache(maxsize=1024)
def _build_layout(types: tuple[int, ...], input_size: int, *shapes: Any) -> Layout | None:
    """Return None unless `shapes` are those of the parameters of such layers, and not empty."""
    outputs: list[tuple[int, int]] = []
    rows, hidden_size, max_weight_size = [], 0, 0
    width, source, source_offset = input_size, 0, -1
    for index, layer_type in enumerate(types):
        weight_shape, bias_shape = shapes[2 * index : 2 * index + 2]
        expected = (width,) if layer_type & LAYER_NORM else (*bias_shape[:1], width)
        if weight_shape != expected or bias_shape != expected[:1] or 0 in expected:
            return None
        size, max_weight_size = expected[0], max(max_weight_size, weight_shape.numel())
        if index + 1 < len(types) and not types[index + 1] & BRANCH:
            rows.append((layer_type, width, size, source, -1, source_offset, hidden_size))
            width, source, source_offset = size, -1, hidden_size
            hidden_size += size
        else:
            target = 1 + len(shapes) + len(outputs)
            rows.append((layer_type, width, size, source, target, source_offset, -1))
            width, source, source_offset = input_size, 0, -1
            outputs.append((size, layer_type))
    return Layout(types, np.array(rows, np.int64), hidden_size, outputs, max_weight_size)


def _get_addresses(*tensors: Tensor | None) -> np.ndarray:
    return np.array([0 if x is None else x.data_ptr() for x in tensors], np.int64)


def _run_forward(layout: Layout, inputs: Sequence[Tensor], *, keeps_hidden: bool) -> list[Tensor]:
    """Return the outputs and the hidden buffer, given the input and parameters in `inputs`."""
    x = inputs[0]
    *batch_shape, width = x.shape
    num_rows = x.numel() // width
    num_blocks = -(-num_rows // BLOCK_ROWS) if keeps_hidden else 1
    results = [x.new_empty((*batch_shape, size)) for size, _ in layout.outputs]
    results.append(x.new_empty(num_blocks * BLOCK_ROWS * layout.hidden_size))
    addresses = _get_addresses(*inputs, *results)
    mlp_cpu.forward(layout.layers, addresses, layout.hidden_size * keeps_hidden, num_rows)
    return results


def build_gradient_graph(
    function: Callable[..., Any], inputs: Sequence[Tensor], grad_output: Any
) -> list[Tensor | None]:
    """Return differentiable gradients of `function(*inputs)`, for `create_graph=True`."""
    # Views give each input its own gradient, even if one input depends on another.
    inputs = [x.view_as(x) for x in inputs]
    variables = [x for x in inputs if x.requires_grad]
    grads = iter(torch.autograd.grad(function(*inputs), variables, grad_output, create_graph=True))
    return [next(grads) if x.requires_grad else None for x in inputs]


class _FusedLayers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: Layout, *inputs: Tensor) -> tuple[Tensor, ...]:
        *outputs, hidden = _run_forward(layout, inputs, keeps_hidden=True)
        # Only a ReLU needs its output, so the caller may change the others in place.
        saved = [y if t & RELU else None for y, (_, t) in zip(outputs, layout.outputs, strict=True)]
        ctx.layout = layout
        ctx.save_for_backward(*inputs, *saved, hidden)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        layout, saved, needs_grad = ctx.layout, ctx.saved_tensors, ctx.needs_input_grad[1:]
        x, inputs = saved[0], saved[: len(needs_grad)]
        if torch.is_grad_enabled():
            function = partial(_apply_torch_layers, layout.types)
            return None, *build_gradient_graph(function, inputs, grad_outputs)
        grads = [
            torch.empty_like(tensor) if is_needed or tensor.dim() == 1 else None
            for tensor, is_needed in zip(inputs, needs_grad, strict=True)
        ]
        buffers = [grad.contiguous() for grad in grad_outputs]
        buffers.append(x.new_empty(BLOCK_ROWS * layout.hidden_size))
        addresses = _get_addresses(*saved), _get_addresses(*grads, *buffers)
        mlp_cpu.backward(layout.layers, *addresses, layout.hidden_size, x.numel() // x.shape[-1])
        return None, *grads
