"""Numba loops that apply a sequence of layers. `linear` has their autograd wrapper.

Each block of `BLOCK_ROWS` rows passes through all layers while it is in the cache. Tensors are
passed by address, because converting them to arrays takes longer than a small layer does.

- `layers` has one row per layer, with the columns from `TYPE` to `TARGET_OFFSET`.
- `addresses` has those of the input, each layer's weight and bias, the outputs, and a buffer for
  the hidden layers' activations. All are contiguous float32.
- `hidden_size` is the number of activations per row in that buffer. With 0, it holds one block.
"""

from math import inf

from numba import int64
from numpy import ndarray

from rllib_graphmarl.kernels import layer_norm_cpu
from rllib_graphmarl.kernels.matmul_cpu import (
    BLOCK_ROWS,
    allocate_block,
    fill_zeros,
    multiply_panels,
    pack_panels,
    pack_transpose,
)
from rllib_graphmarl.kernels.vector_cpu import (
    LANES,
    accumulate,
    broadcast,
    compile_subroutine,
    compile_vector_kernel,
    load,
    select_less,
    store,
    view_matrix,
)

LINEAR, LAYER_NORM, RELU, BRANCH = 0, 1, 2, 4
"""A layer's type is one of the first two, plus flags. With `BRANCH`, the layer reads the input
again, and the previous layer's result is an output."""
TYPE, INPUT_SIZE, OUTPUT_SIZE, SOURCE, TARGET, SOURCE_OFFSET, TARGET_OFFSET = range(7)
"""`SOURCE` and `TARGET` index `addresses`. An offset is a column of the hidden buffer, or -1."""


@compile_subroutine
def get_activations(
    layer: ndarray, addresses: ndarray, hidden_size: int, start: int, num_rows: int
) -> tuple[ndarray, ndarray]:
    """Return the block from row `start` of the layer's input, and of its output."""

    def get_block(index: int, offset: int, width: int) -> ndarray:
        first = start * width if offset < 0 else start * hidden_size + BLOCK_ROWS * offset
        return view_matrix(addresses[index] + 4 * first, num_rows, width)

    return (
        get_block(layer[SOURCE], layer[SOURCE_OFFSET], layer[INPUT_SIZE]),
        get_block(layer[TARGET], layer[TARGET_OFFSET], layer[OUTPUT_SIZE]),
    )


@compile_subroutine
def get_parameters(layers: ndarray, addresses: ndarray, index: int) -> tuple[ndarray, ndarray]:
    """Return the weight and bias of layer `index`. A weight at address 0 has no rows."""
    weight, bias = addresses[2 * index + 1], addresses[2 * index + 2]
    width = layers[index, OUTPUT_SIZE]
    num_rows = 1 if layers[index, TYPE] & LAYER_NORM else width if weight else 0
    return view_matrix(weight, num_rows, layers[index, INPUT_SIZE]), view_matrix(bias, 1, width)


@compile_vector_kernel
def forward(layers: ndarray, addresses: ndarray, hidden_size: int, num_rows: int) -> None:
    """Write the outputs and the hidden activations."""
    panels = [pack_transpose(get_parameters(layers, addresses, i)[0]) for i in range(len(layers))]
    for start in range(0, num_rows, BLOCK_ROWS):
        count = min(BLOCK_ROWS, num_rows - start)
        for index in range(len(layers)):
            x, y = get_activations(layers[index], addresses, hidden_size, start, count)
            weight, bias = get_parameters(layers, addresses, index)
            minimum = 0.0 if layers[index, TYPE] & RELU else -inf
            if layers[index, TYPE] & LAYER_NORM:
                layer_norm_cpu.forward(x, weight, bias, y, minimum)
            else:
                multiply_panels(x, panels[index], bias, y, minimum)


@compile_vector_kernel
def backward(
    layers: ndarray, addresses: ndarray, grads: ndarray, hidden_size: int, num_rows: int
) -> None:
    """Write the gradients of the input and the parameters, given those of the outputs.

    `grads` is ordered like `addresses`, and its hidden buffer holds one block. The gradient of
    the input or of a linear layer's weight is omitted if its address is 0.
    """
    panels = [pack_panels(get_parameters(layers, addresses, i)[0]) for i in range(len(layers))]
    max_width = 0
    for index in range(len(layers)):
        max_width = max(max_width, layers[index, INPUT_SIZE], layers[index, OUTPUT_SIZE])
        grad_weight, grad_bias = get_parameters(layers, grads, index)
        fill_zeros(grad_weight)
        fill_zeros(grad_bias)
    block, zeros = allocate_block(BLOCK_ROWS, max_width), allocate_block(1, max_width)
    fill_zeros(zeros)
    for start in range(0, num_rows, BLOCK_ROWS):
        count = min(BLOCK_ROWS, num_rows - start)
        for index in range(len(layers) - 1, -1, -1):
            layer = layers[index]
            x, y = get_activations(layer, addresses, hidden_size, start, count)
            grad_x, grad_y = get_activations(layer, grads, int64(0), start, count)
            grad_weight, grad_bias = get_parameters(layers, grads, index)
            has_relu, grad = layer[TYPE] & RELU, block[:count, : y.shape[1]]
            for i in range(0, y.shape[1], LANES):
                total = broadcast(0)
                for row in range(count):
                    vector = load(grad_y, (row, i))
                    if has_relu:
                        vector = select_less(0, load(y, (row, i)), vector, 0)
                    store(block, (row, i), vector)
                    total += vector
                accumulate(grad_bias, (0, i), total)
            needs_x = grads[layer[SOURCE]] != 0
            if layer[TYPE] & LAYER_NORM:
                weight = get_parameters(layers, addresses, index)[0]
                layer_norm_cpu.backward(x, weight, grad, grad_x if needs_x else grad, grad_weight)
                continue
            if needs_x:
                multiply_panels(grad, panels[index], zeros, grad_x, -inf)
            if len(grad_weight):
                multiply_panels(grad.T, pack_panels(x), grad_weight, grad_weight, -inf)
