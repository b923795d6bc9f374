"""The Newton-Schulz iteration of `core.muon`, whose small products torch computes slowly."""

from math import inf

from rllib_graphmarl.kernels.matmul_cpu import (
    allocate_block,
    fill_zeros,
    multiply_panels,
    pack_panels,
    pack_transpose,
)
from rllib_graphmarl.kernels.vector_cpu import (
    LANES,
    compile_vector_kernel,
    load,
    store,
    view_matrix,
)


@compile_vector_kernel
def iterate_polynomial(
    address: int, shape: tuple[int, ...], coefficients: tuple[float, ...], num_steps: int
) -> None:
    """Replace each `x` by `(a + b * gram + c * gram @ gram) @ x`, where `gram` is `x @ x.T`.

    Args:
        address: That of the contiguous float32 matrices.
        shape: The number of matrices, rows and columns.
        coefficients: `a`, `b` and `c`.
        num_steps: The number of repetitions.
    """
    (count, size, width), (a, b, c) = shape, coefficients
    gram, factor = allocate_block(size, size), allocate_block(size, size)
    zeros = allocate_block(1, max(size, width))
    fill_zeros(zeros)
    for index in range(count):
        x = view_matrix(address + 4 * index * size * width, size, width)
        for _ in range(num_steps):
            multiply_panels(x, pack_transpose(x), zeros, gram, -inf)
            for row in range(size):
                for i in range(0, size, LANES):
                    store(factor, (row, i), c * load(gram, (row, i)))
                factor[row, row] += b
            multiply_panels(factor, pack_panels(gram), zeros, gram, -inf)
            for row in range(size):
                gram[row, row] += a
            multiply_panels(gram, pack_panels(x), zeros, x, -inf)
