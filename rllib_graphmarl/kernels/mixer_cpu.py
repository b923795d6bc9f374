"""Numba loops of QMIX's mixing network. `mixer.mix_monotonically` documents their arguments."""

from typing import Any

from numpy import ndarray

from rllib_graphmarl.kernels.vector_cpu import (
    LANES,
    broadcast,
    clip,
    compile_subroutine,
    compile_vector_kernel,
    compute_tanh,
    load,
    select_less,
    store,
    sum_lanes,
)


@compile_subroutine
def apply_sign(x: Any, sign: Any) -> Any:
    """`x * np.sign(sign)`, but a NaN `sign` gives NaN."""
    return select_less(sign, 0, 0 - x, select_less(0, sign, x, sign))


@compile_vector_kernel
def forward(
    values: ndarray,
    first_weight: ndarray,
    first_bias: ndarray,
    second_weight: ndarray,
    second_bias: ndarray,
    hidden: ndarray,
    output: ndarray,
) -> None:
    """Write the hidden layer's activations and the output."""
    (num_rows, num_agents), width = values.shape, hidden.shape[1]
    weights = first_weight.reshape(num_rows, num_agents, width)
    for row in range(num_rows):
        total = broadcast(0)
        for i in range(0, width, LANES):
            x = load(first_bias, (row, i))
            for agent in range(num_agents):
                weight = load(weights, (row, agent, i))
                x += values[row, agent] * apply_sign(weight, weight)
            # exp(x) - 1 = 2 t / (1 - t), where t = tanh(x / 2).
            t = clip(compute_tanh(0.5 * x), -1, 0)
            x = select_less(0, x, x, 2 * t / (1 - t))
            store(hidden, (row, i), x)
            weight = load(second_weight, (row, i))
            total += x * apply_sign(weight, weight)
        output[row, 0] = sum_lanes(total) + second_bias[row, 0]


@compile_vector_kernel
def backward(
    values: ndarray,
    first_weight: ndarray,
    second_weight: ndarray,
    hidden: ndarray,
    grad_output: ndarray,
    grad_values: ndarray,
    grad_first_weight: ndarray,
    grad_first_bias: ndarray,
    grad_second_weight: ndarray,
) -> None:
    (num_rows, num_agents), width = values.shape, hidden.shape[1]
    weights = first_weight.reshape(num_rows, num_agents, width)
    grad_weights = grad_first_weight.reshape(num_rows, num_agents, width)
    for row in range(num_rows):
        for i in range(0, width, LANES):
            x, weight = load(hidden, (row, i)), load(second_weight, (row, i))
            store(grad_second_weight, (row, i), apply_sign(grad_output[row, 0] * x, weight))
            grad = grad_output[row, 0] * apply_sign(weight, weight)
            store(grad_first_bias, (row, i), select_less(0, x, grad, grad * (x + 1)))
        for agent in range(num_agents):
            total = broadcast(0)
            for i in range(0, width, LANES):
                grad, weight = load(grad_first_bias, (row, i)), load(weights, (row, agent, i))
                total += grad * apply_sign(weight, weight)
                grad = apply_sign(grad * values[row, agent], weight)
                store(grad_weights, (row, agent, i), grad)
            grad_values[row, agent] = sum_lanes(total)
