"""Running moments."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

MIN_RELATIVE_VARIANCE = 1e-14
"""Relative to the mean square. A smaller variance is float32 rounding error of a constant."""
CLIP = 10.0


class RunningMeanStd(nn.Module):
    """Standardizes each feature by its running moments; the identity until the first update.

    Every buffer is an average, so that several learners synchronize by averaging their buffers.

    Args:
        size: Number of features.
        horizon: Number of updates after which the average becomes exponential.
        pools: An index per feature. Features with the same index share their moments.
    """

    mean: Tensor
    square: Tensor
    count: Tensor
    shift: Tensor
    scale: Tensor
    pools: Tensor | None

    def __init__(
        self, size: int, *, horizon: float = torch.inf, pools: Tensor | None = None
    ) -> None:
        super().__init__()
        self.horizon = horizon
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("square", torch.ones(size, dtype=torch.float64))
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("shift", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))
        self.register_buffer("pools", pools, persistent=False)

    @torch.no_grad()
    def update(self, samples: Float[Tensor, "... size"], mask: Tensor | None = None) -> None:
        """Add the `samples` where the `[...]` `mask` is True, as one batch. None: all of them."""
        if mask is None:
            mask = samples.new_ones(samples.shape[:-1], dtype=torch.bool)
        samples = samples.where(mask[..., None], 0).flatten(0, -2).double()
        sample_count = mask.sum()
        has_samples, divisor = sample_count > 0, sample_count.clamp(min=1)
        self.count += has_samples
        weight = has_samples / self.count.clamp(1, self.horizon)
        self.mean.lerp_(self._average_pools(samples.sum(0) / divisor), weight)
        self.square.lerp_(self._average_pools(samples.square_().sum(0) / divisor), weight)
        variance = self.square - self.mean.square()
        self.shift.copy_(self.mean)
        std = variance.sqrt().float()
        has_variance = (variance > MIN_RELATIVE_VARIANCE * self.square) & (std > 0)
        self.scale.copy_(torch.where(has_variance, std, 1))

    def forward(self, x: Tensor) -> Tensor:
        """Standardize `x`, and clip it because a nearly constant feature has a tiny `scale`."""
        return (x - self.shift).div_(self.scale).clamp_(-CLIP, CLIP)

    def get_root_mean_square(self) -> Tensor:
        """Return each feature's root mean square, or 1 where that is 0."""
        return torch.where(self.square > 0, self.square, 1).sqrt().float()

    def _average_pools(self, moments: Tensor) -> Tensor:
        if self.pools is None:
            return moments
        means = moments.scatter_reduce(0, self.pools, moments, "mean", include_self=False)
        return means[self.pools]
