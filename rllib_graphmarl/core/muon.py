"""Muon (Jordan et al., 2024): an orthogonalized momentum step for weight matrices."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor

from rllib_graphmarl.kernels.dispatch import can_fuse, is_faster_in_parallel
from rllib_graphmarl.kernels.newton_schulz_cpu import iterate_polynomial

NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
NEWTON_SCHULZ_STEPS = 5
STEP_RMS = 0.2
"""The root mean square of a step at learning rate 1. Adam's is similar, so they can share `lr`."""
MIN_SIDE = 16
"""Narrower matrices, such as output layers, keep Adam's step."""


def orthogonalize_matrices(matrices: Float[Tensor, "K R C"]) -> Float[Tensor, "K R C"]:
    """Move every singular value that is not tiny to about 1. Fastest if R <= C."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    if can_fuse(x) and not is_faster_in_parallel(x.numel() * x.shape[1]):
        x = x.contiguous()
        iterate_polynomial(x.data_ptr(), tuple(x.shape), (a, b, c), NEWTON_SCHULZ_STEPS)
        return x
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def stack_matrix_indices(indices: Iterable[Tensor]) -> list[Tensor]:
    """Select the matrices that Muon updates, and stack those of equal shape, with R <= C.

    Args:
        indices: For each parameter, its elements' indices in the flat vector, in its own shape.
    """
    by_shape = defaultdict(list)
    for index in indices:
        if index.ndim == 2 and min(index.shape) >= MIN_SIDE:
            wide = index.T if len(index) > index.shape[1] else index
            by_shape[wide.shape].append(wide)
    return list(map(torch.stack, by_shape.values()))


def compute_muon_step(momentum: Float[Tensor, "K R C"]) -> Float[Tensor, "K R C"]:
    """Return the step to subtract, at learning rate 1."""
    return orthogonalize_matrices(momentum) * (STEP_RMS * momentum.shape[-1] ** 0.5)
