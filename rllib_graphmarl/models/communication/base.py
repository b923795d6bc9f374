"""The interface of a communication block."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.models.layers import Dense
from rllib_graphmarl.models.options import NetworkOptions


class Attention(NamedTuple):
    """One layer's attention weight for each view, neighbor and head; 0 at padding."""

    neighbors: Int[Tensor, "T B N views K"]
    weight: Float[Tensor, "T B N views K heads"]


class Messages(NamedTuple):
    """The output of a communication block.

    Args:
        features: Each agent's features after communication.
        attention: The last layer's attention, if the block attends over the environment's graph.
        metrics: Per-agent values of the metrics that `Communication.metrics` describes.
        cluster_mask: True for each pair of agents in the same cluster, if the block forms clusters.
    """

    features: Float[Tensor, "T B N out_width"]
    attention: Attention | None = None
    metrics: Mapping[str, Float[Tensor, "T B N"]] = {}
    cluster_mask: Bool[Tensor, "T B N N"] | None = None


class Communication(nn.Module):
    """The base class of communication blocks. A subclass sets `out_width` if it is not `width`.

    Args:
        width: Size of each agent's input features.
        options: The network options.
    """

    metrics: ClassVar[Mapping[str, str]] = {}
    """The description of each key of `Messages.metrics`."""
    uses_previous_encoding: ClassVar[bool] = False
    """Whether `forward` also takes the encoder's current `encoding` and its `previous` one."""

    def __init__(self, width: int, options: NetworkOptions) -> None:
        super().__init__()
        self.out_width = width

    @classmethod
    def uses_graph(cls, options: NetworkOptions) -> bool:
        """Return True if the environment must supply neighbor lists and positions."""
        return True

    @classmethod
    def check_support(cls, options: NetworkOptions, spec: TeamSpec, group: str) -> None:
        """Raise a `UserError` if the block does not support a group.

        Args:
            options: The group's network options.
            spec: The environment's spec.
            group: The group's name in `spec.groups`.
        """

    def build_head(self, output_size: int) -> nn.Module:
        """Build the module that maps `Messages.features` to `output_size` Q-values or logits."""
        return Dense(self.out_width, output_size)

    def forward(self, x: Float[Tensor, "T B N width"], step: TimeStep[Tensor]) -> Messages:
        """Exchange features between agents.

        Args:
            x: Each agent's features from the encoder and GRU.
            step: The time steps. Only agents in `step.senders` may influence other agents;
                `step.neighbors` contains no others.
        """
        raise NotImplementedError
