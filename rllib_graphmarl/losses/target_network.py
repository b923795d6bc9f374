"""Target networks."""

from typing import Annotated, Any

from torch import Tensor, nn

from rllib_graphmarl.models.weight_average import PolyakAverage
from rllib_graphmarl.utils.options import Options, PositiveInt
from rllib_graphmarl.utils.schedules import Schedule, limit_values


class TargetOptions(Options):
    tau: Annotated[Schedule, limit_values(gt=0, le=1)] = 0.01
    """Polyak coefficient of a target network update; 1 copies the trained network."""
    target_update_interval: PositiveInt = 1
    """Gradient steps between target network updates."""


class TargetNetwork(PolyakAverage):
    """A frozen, delayed copy of a module. Build one with `Objective.build_target_network`.

    Args:
        source: The trained module.
        options: Provides the interval of the updates.
    """

    network: Any

    def __init__(self, source: nn.Module, options: TargetOptions) -> None:
        super().__init__(source, "network")
        self._interval = options.target_update_interval

    def forward(self, *inputs: object) -> Any:
        return self.network(*inputs)

    def update_target(self, tau: float | Tensor) -> None:
        """Count a gradient step, and interpolate by `tau` if the interval has elapsed."""
        self.updates += 1
        is_due = self._interval == 1 or self.updates % self._interval == 0
        self.interpolate_parameters(tau * is_due)
