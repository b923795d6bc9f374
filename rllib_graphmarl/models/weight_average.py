"""Polyak averaging of parameters, for evaluation weights and for target networks."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from rllib_graphmarl.kernels.dispatch import can_use_cpu_kernel


class PolyakAverage(nn.Module):
    """A frozen copy of a module, whose parameters are interpolated towards the original's.

    Args:
        source: The trained module.
        name: The copy's attribute name, which prefixes its `state_dict` keys.
    """

    updates: Tensor

    def __init__(self, source: nn.Module, name: str) -> None:
        super().__init__()
        self.add_module(name, deepcopy(source).requires_grad_(False))
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))
        self._averages: list[Tensor] = list(self.parameters())
        self._sources: list[Tensor] = list(source.parameters())

    @torch.no_grad()
    def interpolate_parameters(self, tau: float | Tensor) -> None:
        """Set each parameter to `(1 - tau) * parameter + tau * source_parameter`."""
        if not self._averages:
            return
        if isinstance(tau, Tensor) and not can_use_cpu_kernel(tau):
            # `_foreach_lerp_` would launch a kernel per parameter for a weight on the device.
            changes = torch._foreach_sub(self._sources, self._averages)
            torch._foreach_add_(self._averages, torch._foreach_mul(changes, tau))
        elif weight := float(tau):
            torch._foreach_lerp_(self._averages, self._sources, weight)


class WeightAverage(PolyakAverage):
    """A polynomial-decay average (Shamir and Zhang, 2013), which reduces gradient noise.

    Its window grows with the number of updates, so it needs no warm-up and no tuning to the length
    of a run.

    Args:
        networks: The trained networks.
        share: The approximate fraction of all updates so far that the average covers.
    """

    def __init__(self, networks: nn.Module, share: float) -> None:
        super().__init__(networks, "networks")
        self._fraction = share

    def update_average(self) -> None:
        """Add the current weights to the average. Call this after each gradient step."""
        self.interpolate_parameters(1 / (1 + self._fraction * self.updates))
        self.updates += 1

    def reset_average(self) -> None:
        """Restart the average from the current weights."""
        self.updates.zero_()
        self.update_average()
