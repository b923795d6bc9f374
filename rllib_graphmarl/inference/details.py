"""Reads one agent's probabilities, Q-values and attention weights from an actor's output."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from rllib_graphmarl.data.action_codec import ActionCodec
from rllib_graphmarl.data.action_layout import ActionLayout
from rllib_graphmarl.models.actor import ActorOutput


def read_agent_details(
    output: ActorOutput,
    index: tuple[int, int, int],
    codec: ActionCodec,
    layout: ActionLayout,
    member_ids: Sequence[Hashable],
) -> dict[str, Any]:
    """Return the entries of `PolicyOutput.details` for one agent, without padding.

    Args:
        output: The output of the agent's group.
        index: The agent's index in the `[1, B, N]` axes of `output`.
        codec: The agent's action space.
        layout: The group's action layout.
        member_ids: The id of each agent of the group.
    """
    own_layout, details = codec.layout, dict[str, Any]()
    arrays = {name: values[index].numpy() for name, values in output.distribution.items()}
    if output.q_values is not None:
        arrays["q_values"] = output.q_values[index].numpy()
    columns = layout.get_columns(own_layout)[: own_layout.num_logits]
    if len(columns):
        details |= {n: arrays[n][columns] for n in ("action_probs", "q_values") if n in arrays}
    if count := own_layout.continuous:
        offset, factor, _ = codec.get_scaling(own_layout)[:, -count:]
        details["action_mean"] = offset + factor * arrays["action_mean"][:count]
        details["action_std"] = factor * arrays["action_std"][:count]
    if attention := flatten_attention(output, index):
        weights = defaultdict[Hashable, float](float)
        for source, weight in zip(*(column.tolist() for column in attention), strict=True):
            if source >= 0:
                weights[member_ids[source]] += weight
        details["attention"] = dict(weights)
    return details


def flatten_attention(output: ActorOutput, index: tuple[int, ...]) -> tuple[Tensor, Tensor] | None:
    """Return the `[..., E]` source agents and weights at `index`, or None without attention.

    The weights sum to 1. A source appears once for each view of each ensemble member.
    """
    if not (attentions := list(filter(None, output.attention))):
        return None
    sources = [a.neighbors[index].flatten(-2).long() for a in attentions]
    weights = [a.weight[index].mean(-1).flatten(-2) / a.weight.shape[-3] for a in attentions]
    return torch.cat(sources, -1), torch.cat(weights, -1) / len(attentions)
