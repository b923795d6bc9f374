"""BiCNet's communication channel (Peng et al., 2017)."""

from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.models.communication.base import Communication, Messages
from rllib_graphmarl.models.options import NetworkOptions
from rllib_graphmarl.models.recurrent import unroll_gru


class BidirectionalRNN(Communication):
    """A bidirectional GRU over the agent axis, which connects every pair of agents."""

    def __init__(self, width: int, options: NetworkOptions) -> None:
        super().__init__(width, options)
        hidden_size = (width + 1) // 2
        self.cells: Any = nn.ModuleList(nn.GRUCell(width, hidden_size) for _ in range(2))
        self.out_width = width + 2 * hidden_size

    @classmethod
    def uses_graph(cls, options: NetworkOptions) -> bool:
        return False

    def forward(self, x: Tensor, step: TimeStep[Tensor]) -> Messages:
        inputs, senders = x.flatten(0, -3).transpose(0, 1), step.senders.flatten(0, -2).T
        left = _scan_agents(self.cells[0], inputs.contiguous(), senders)
        right = _scan_agents(self.cells[1], inputs.flip(0).contiguous(), senders.flip(0)).flip(0)
        outputs = (y.transpose(0, 1).reshape(*x.shape[:-1], -1) for y in (left, right))
        return Messages(torch.cat([x, *outputs], dim=-1))


def _scan_agents(
    cell: nn.GRUCell, inputs: Float[Tensor, "N R I"], senders: Bool[Tensor, "N R"]
) -> Float[Tensor, "N R W"]:
    """Unroll `cell` over the agents. A non-sender reads the hidden state without updating it."""
    state = inputs.new_zeros(inputs.shape[1], cell.hidden_size)
    return unroll_gru(cell, inputs, state, update_mask=senders)
