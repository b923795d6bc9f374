"""Action distributions. Noise comes from the caller's generator, which checkpoints store."""

from collections.abc import Callable
from math import log, pi
from typing import Protocol

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from rllib_graphmarl.data.action_layout import ActionLayout, concatenate_columns
from rllib_graphmarl.kernels.dispatch import can_use_cpu_kernel

MASKED_LOGIT = -1e9
"""The logit of a masked action. It is finite, so that an all-False mask gives no NaN."""
SIMD_WIDTH, MIN_TRANSPOSED_SIZE = 8, 2000
QUADRATURE_POINTS, QUADRATURE_BOUND = 17, 4
"""The grid of an expectation over a standard normal variable."""
type Noise = np.ndarray | Tensor


class NoiseSource(Protocol):
    """The methods of `numpy.random.Generator` that sampling uses. They may return tensors."""

    def standard_exponential(self, size: tuple[int, ...], dtype: type[np.float32], /) -> Noise: ...

    def standard_normal(self, size: tuple[int, ...], dtype: type[np.float32], /) -> Noise: ...


class Categorical:
    """A masked softmax distribution.

    Args:
        logits: Unnormalized log-probabilities.
        mask: True for the valid actions.
        epsilon: Weight of a uniform distribution over the valid actions that is mixed in.
    """

    def __init__(
        self,
        logits: Float[Tensor, "... A"],
        mask: Bool[Tensor, "... A"],
        epsilon: float | Tensor = 0,
    ) -> None:
        self.log_probs = _compute_log_softmax(logits.masked_fill(~mask, MASKED_LOGIT))
        if isinstance(epsilon, Tensor) or epsilon:
            uniform = mask / mask.sum(-1, keepdim=True).clamp(min=1)
            mixed = (1 - epsilon) * self.log_probs.exp() + epsilon * uniform
            self.log_probs = mixed.clamp(min=1e-30).log().masked_fill(~mask, MASKED_LOGIT)

    @property
    def probs(self) -> Tensor:
        return self.log_probs.exp()

    def get_parameters(self) -> dict[str, Tensor]:
        return {"action_probs": self.probs}

    def mode(self) -> Tensor:
        return self.log_probs.max(-1).indices

    def sample(self, rng: NoiseSource, *shape: int) -> Tensor:
        """Sample an action per agent; `shape` adds leading axes of independent samples."""
        return self._add_gumbel_noise(rng, *shape).max(-1).indices

    def rsample(self, rng: NoiseSource) -> Float[Tensor, "... A"]:
        """Return a one-hot sample with the gradient of its Gumbel-softmax (Jang et al., 2017)."""
        soft = self._add_gumbel_noise(rng).softmax(-1)
        actions = torch.arange(soft.shape[-1], device=soft.device)
        return (actions == soft.max(-1, keepdim=True).indices) + (soft - soft.detach())

    def log_prob(self, action: Tensor) -> Tensor:
        return self.log_probs.expand(*action.shape, -1).gather(-1, action.long()[..., None])[..., 0]

    def entropy(self) -> Tensor:
        return -(self.probs * self.log_probs).sum(-1)

    def _add_gumbel_noise(self, rng: NoiseSource, *shape: int) -> Tensor:
        noise = rng.standard_exponential((*shape, *self.log_probs.shape), np.float32)
        return self.log_probs - torch.as_tensor(noise).to(self.log_probs).clamp_(min=1e-20).log_()


def compute_regrets(
    q_values: Float[Tensor, "... A"], mask: Bool[Tensor, "... A"]
) -> Float[Tensor, "... A"]:
    """Return each legal action's distance from the highest legal Q-value, and 0 for the others."""
    return (q_values.masked_fill(~mask, MASKED_LOGIT).amax(-1, keepdim=True) - q_values) * mask


def compute_near_greedy_probs(
    q_values: Float[Tensor, "... A"], mask: Bool[Tensor, "... A"], epsilon: float
) -> Float[Tensor, "... A"]:
    """Return action probabilities that break the cycles and deadlocks of a greedy policy.

    Epsilon-greedy has an expected regret of `epsilon` times the mean regret. This distribution has
    at most the same, and includes only actions with less than half the mean regret.
    """
    best_action = q_values.masked_fill(~mask, MASKED_LOGIT).max(-1, keepdim=True).indices
    regret = compute_regrets(q_values, mask)
    mean_regret = regret.sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)
    weights = (1 - 2 * regret / mean_regret.clamp(min=1e-30)).relu() * mask
    near_greedy = weights / weights.sum(-1, keepdim=True).clamp(min=1)
    expected_regret = (near_greedy * regret).sum(-1, keepdim=True)
    max_regret = epsilon * mean_regret
    fraction = torch.where(expected_regret > max_regret, max_regret / expected_regret, 1)
    is_greedy = torch.arange(mask.shape[-1], device=mask.device) == best_action
    return fraction * near_greedy + (1 - fraction) * is_greedy


class Gaussian:
    """A diagonal Gaussian. Samples are not clipped: the environment clips them.

    Args:
        raw_mean: The mean before tanh, which bounds it to [-1, 1].
        log_std: Logarithm of the standard deviation.
        mask: False for padded dimensions, which stay 0.
    """

    def __init__(
        self, raw_mean: Float[Tensor, "... A"], log_std: Tensor, mask: Bool[Tensor, "... A"]
    ) -> None:
        self.mean, self.log_std, self.mask = raw_mean.tanh() * mask, log_std, mask

    def get_parameters(self) -> dict[str, Tensor]:
        std = self.log_std.exp() * self.mask
        return {"action_mean": self.mean, "action_std": std.expand_as(self.mean)}

    def mode(self) -> Tensor:
        return self.mean

    def sample(self, rng: NoiseSource, *shape: int) -> Tensor:
        noise = torch.as_tensor(rng.standard_normal((*shape, *self.mean.shape), np.float32))
        return (self.mean + noise.to(self.mean) * self.log_std.exp() * self.mask).detach()

    def rsample(self, rng: NoiseSource) -> Float[Tensor, "... A"]:
        """Return the differentiable mean, without noise: DDPG's deterministic policy."""
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        return (self._compute_log_density(action - self.mean) * self.mask).sum(-1)

    def entropy(self) -> Tensor:
        """Count a standard deviation above 1 as 1.

        Clipped actions then only move to the bounds, so an entropy bonus would raise it forever.
        """
        return self._compute_entropy(self.log_std.clamp(max=0))

    def _compute_entropy(self, log_std: Tensor) -> Tensor:
        return ((log_std + (1 + log(2 * pi)) / 2) * self.mask).sum(-1)

    def _compute_log_density(self, deviation: Tensor) -> Tensor:
        squared_error = (deviation / self.log_std.exp()).square() / 2
        return -(squared_error + self.log_std + log(2 * pi) / 2)


class SquashedGaussian(Gaussian):
    """The tanh of a diagonal Gaussian (Haarnoja et al., 2018), with the arguments of `Gaussian`."""

    def __init__(self, raw_mean: Tensor, log_std: Tensor, mask: Tensor) -> None:
        super().__init__(raw_mean, log_std, mask)
        self.raw_mean = raw_mean

    def get_parameters(self) -> dict[str, Tensor]:
        """Return the median, and the standard deviation to first order."""
        std = self.log_std.exp() * (1 - self.mean.square()) * self.mask
        return {"action_mean": self.mean, "action_std": std}

    def sample(self, rng: NoiseSource, *shape: int) -> Tensor:
        return self.rsample(rng, *shape).detach()

    def rsample(self, rng: NoiseSource, *shape: int) -> Float[Tensor, "... A"]:
        noise = torch.as_tensor(rng.standard_normal((*shape, *self.mean.shape), np.float32))
        return (self.raw_mean + noise.to(self.mean) * self.log_std.exp()).tanh() * self.mask

    def log_prob(self, action: Tensor) -> Tensor:
        raw_action = action.clamp(-1 + 1e-6, 1 - 1e-6).atanh()
        raw_log_prob = self._compute_log_density(raw_action - self.raw_mean)
        return ((raw_log_prob - _compute_log_tanh_slope(raw_action)) * self.mask).sum(-1)

    def entropy(self) -> Tensor:
        """Integrate the change of variables numerically, which avoids a sample's variance."""
        bounds = -QUADRATURE_BOUND, QUADRATURE_BOUND
        grid = torch.linspace(*bounds, QUADRATURE_POINTS, device=self.mean.device)
        raw_actions = self.raw_mean[..., None] + self.log_std.exp()[..., None] * grid
        terms = _compute_log_tanh_slope(raw_actions) * (-grid.square() / 2).softmax(0)
        return self._compute_entropy(self.log_std) + (terms.sum(-1) * self.mask).sum(-1)


def _compute_log_tanh_slope(x: Tensor) -> Tensor:
    """Return `log(1 - tanh(x)^2)`, without underflow."""
    return 2 * (log(2) - x - nn.functional.softplus(-2 * x))


class Composite:
    """Independent categorical components and a Gaussian, over actions in the columns of `layout`.

    A component whose mask is all False is padding: its columns stay 0, and it adds no entropy.

    Args:
        layout: The components.
        values: The logits, then the Gaussian's mean before tanh.
        mask: True for the valid columns.
        log_std: That of the Gaussian, if `layout` has continuous dimensions.
        epsilon: That of each `Categorical`.
        gaussian: The class of the continuous part.
    """

    def __init__(
        self,
        layout: ActionLayout,
        values: Float[Tensor, "... A"],
        mask: Bool[Tensor, "... A"],
        log_std: Tensor | None = None,
        epsilon: float | Tensor = 0,
        gaussian: type[Gaussian] = Gaussian,
    ) -> None:
        self.layout, start = layout, layout.num_logits
        blocks = zip(layout.split_blocks(values), layout.split_blocks(mask), strict=True)
        self.blocks, self.mask = (
            [Categorical(*block, epsilon) for block in blocks],
            mask[..., :start],
        )
        self.log_probs = concatenate_columns([b.log_probs.flatten(-2) for b in self.blocks])
        self.gaussians = []
        if log_std is not None:
            self.gaussians = [gaussian(values[..., start:], log_std, mask[..., start:])]

    @property
    def probs(self) -> Float[Tensor, "... L"]:
        return self.log_probs.exp() * self.mask

    def get_parameters(self) -> dict[str, Tensor]:
        parameters = {k: v for g in self.gaussians for k, v in g.get_parameters().items()}
        return {"action_probs": self.probs} | parameters

    def mode(self) -> Tensor:
        return self._encode_parts(lambda part: part.mode())

    def sample(self, rng: NoiseSource, *shape: int) -> Tensor:
        return self._encode_parts(lambda part: part.sample(rng, *shape))

    def rsample(self, rng: NoiseSource) -> Tensor:
        one_hot = concatenate_columns([block.rsample(rng).flatten(-2) for block in self.blocks])
        return concatenate_columns([one_hot * self.mask, *(g.rsample(rng) for g in self.gaussians)])

    def log_prob(self, action: Tensor) -> Tensor:
        start = self.layout.num_logits
        total = (self.log_probs * (action[..., :start] * self.mask)).sum(-1)
        return sum((gaussian.log_prob(action[..., start:]) for gaussian in self.gaussians), total)

    def entropy(self) -> Tensor:
        total = -(self.probs * self.log_probs).sum(-1)
        return sum((gaussian.entropy() for gaussian in self.gaussians), total)

    def _encode_parts(self, select: Callable[[Categorical | Gaussian], Tensor]) -> Tensor:
        one_hot = self.layout.encode_indices(concatenate_columns(list(map(select, self.blocks))))
        return concatenate_columns([(one_hot & self.mask).float(), *map(select, self.gaussians)])


Distribution = Categorical | Gaussian | Composite


def build_discrete_distribution(
    layout: ActionLayout, logits: Tensor, mask: Tensor, epsilon: float | Tensor = 0
) -> Categorical | Composite:
    """Return the distribution of a `layout` without continuous dimensions. See `Categorical`."""
    if layout.is_index:
        return Categorical(logits, mask, epsilon)
    return Composite(layout, logits, mask, epsilon=epsilon)


def _compute_log_softmax(logits: Float[Tensor, "... A"]) -> Float[Tensor, "... A"]:
    """Torch's CPU kernel is three times slower on a last axis that is shorter than a vector."""
    is_narrow = logits.shape[-1] < SIMD_WIDTH and logits.numel() > MIN_TRANSPOSED_SIZE
    if is_narrow and can_use_cpu_kernel(logits):
        return logits.movedim(-1, 0).contiguous().log_softmax(0).movedim(0, -1)
    return logits.log_softmax(-1)
