"""MACDDPG's communication: similar agents form clusters, and exchange messages within them."""

from math import ceil, log2

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.data.time_step import PADDING_INDEX, TimeStep
from rllib_graphmarl.models.communication.base import Communication, Messages
from rllib_graphmarl.models.communication.graph_layers import GraphLayer
from rllib_graphmarl.models.layers import Dense
from rllib_graphmarl.models.options import NetworkOptions
from rllib_graphmarl.utils.errors import UserError

MAX_AGENTS = 256
"""Every pair of agents is compared, so the cost is at least quadratic in their number."""


class ClusterAttention(Communication):
    """Attention within clusters of similar agents, which also share their head's parameters."""

    metrics = {
        "clusters": "Number of clusters in the group.",
        "cluster_size": "Number of agents in an agent's cluster, including itself.",
        "messages": "Number of messages in the group per step.",
        "cluster_range": "The distance within which an agent links to others.",
    }
    uses_previous_encoding = True

    def __init__(self, width: int, options: NetworkOptions) -> None:
        super().__init__(width, options)
        self.options = options
        self.layer = GraphLayer(width, options)
        self.gain = nn.Parameter(torch.full((width,), 0.1))  # Initial messages are small.
        self.out_width = 2 * width

    @classmethod
    def uses_graph(cls, options: NetworkOptions) -> bool:
        return options.cluster_by == "position"

    @classmethod
    def check_support(cls, options: NetworkOptions, spec: TeamSpec, group: str) -> None:
        if options.cluster_by == "position" and not spec.position_size:
            raise UserError("cluster_by=position needs an environment that provides positions.")
        if (num_agents := len(spec.groups[group])) > MAX_AGENTS:
            raise UserError(
                f"Clusters compare every pair of agents, so they take up to {MAX_AGENTS}, not "
                f"{num_agents:,}. Use communication=multi-head, which is linear in the edges."
            )

    def build_head(self, output_size: int) -> nn.Module:
        return GeneratedHead(self.out_width // 2, output_size)

    def forward(  # type: ignore[override]
        self, x: Tensor, step: TimeStep[Tensor], *, encoding: Tensor, previous: Tensor
    ) -> Messages:
        """Return `x` plus each agent's message, concatenated with its cluster's mean encoding."""
        with torch.no_grad():
            ranges = self.compute_range(encoding, previous)
            same_cluster = find_connected_components(self.compute_links(encoding, ranges, step))
            size = same_cluster.sum(-1)
            index = torch.arange(x.shape[-2], dtype=torch.int32, device=x.device)
            neighbors = torch.where(same_cluster & (index != index[:, None]), index, PADDING_INDEX)
        message, _ = self.layer(x, neighbors.unsqueeze(-2))
        mean = (same_cluster / size[..., None]) @ encoding
        features = torch.cat([x + self.gain * message * (size > 1)[..., None], mean], dim=-1)
        metrics = {
            "clusters": (step.senders / size).sum(-1, keepdim=True).expand_as(size),
            "cluster_size": size,
            "messages": (size - 1).sum(-1, keepdim=True).expand_as(size),
            "cluster_range": ranges,
        }
        return Messages(features, metrics=metrics, cluster_mask=same_cluster)

    def compute_range(self, encoding: Tensor, previous: Tensor) -> Float[Tensor, "T B N"]:
        """Return each agent's range, which grows with the change from `previous` to `encoding`."""
        options = self.options
        change = (encoding.norm(dim=-1) - previous.norm(dim=-1)).abs() / options.cluster_k
        is_sensitive = options.cluster_response == "sensitive"
        fraction = change.sqrt().tanh() if is_sensitive else change / (1 + change)
        return options.cluster_range + options.cluster_extra_range * fraction

    def compute_links(
        self, encoding: Tensor, ranges: Tensor, step: TimeStep[Tensor]
    ) -> Bool[Tensor, "... N N"]:
        """Return the adjacency matrix: two senders link if their distance is in either's range."""
        linked = step.senders[..., None] & step.senders[..., None, :]
        if self.options.cluster_by == "all":
            return linked
        if self.options.cluster_by == "position":
            distance = torch.cdist(step.position.float(), step.position.float())
        else:
            # Relative to the norms, so that one range suits encodings of any scale.
            norm = encoding.norm(dim=-1, keepdim=True).clamp(min=1e-12)
            distance = torch.cdist(encoding, encoding) / (norm + norm.mT)
        return linked & (distance <= torch.maximum(ranges[..., None], ranges[..., None, :]))


def find_connected_components(linked: Bool[Tensor, "... N N"]) -> Bool[Tensor, "... N N"]:
    """Return True for each pair of agents that a path in `linked` connects, and on the diagonal."""
    num_agents = linked.shape[-1]
    connected = linked.float() + torch.eye(num_agents, device=linked.device)
    for _ in range(ceil(log2(max(num_agents - 1, 1)))):  # Squaring doubles the path length.
        connected = (connected @ connected).clamp_(max=1)
    return connected > 0


class GeneratedHead(nn.Module):
    """A linear head on the first half of its input, with weights generated from the second half.

    The weights are a common matrix plus a small generated one, so that a change of cluster does not
    change the policy abruptly.
    """

    def __init__(self, width: int, output_size: int) -> None:
        super().__init__()
        self.common = Dense(width, output_size)
        self.generate = Dense(width, output_size * width)

    def forward(self, features: Tensor) -> Tensor:
        x, cluster_mean = features.chunk(2, dim=-1)
        weight = self.generate(cluster_mean).unflatten(-1, (-1, x.shape[-1]))
        return self.common(x) + (weight * x[..., None, :]).mean(-1)
