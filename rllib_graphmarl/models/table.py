"""A Q-table, for environments with few distinct observations."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.kernels.table_cpu import DEFAULT_ROW, find_rows
from rllib_graphmarl.models.agent_network import NetworkOutput
from rllib_graphmarl.utils.errors import UserError


class Table(nn.Module):
    """A hash table from (agent, observation) pairs to Q-values. It supports only the CPU.

    Args:
        rows: Maximum number of pairs.
        actions: Number of discrete actions.
    """

    keys: Tensor

    def __init__(self, rows: int, actions: int) -> None:
        super().__init__()
        self.capacity = rows
        num_slots = 1 + rows + rows // 3  # A load factor of at most 0.75 keeps probing short.
        self.register_buffer("keys", torch.zeros(num_slots, dtype=torch.int64))
        self.values = nn.Parameter(torch.zeros(num_slots, actions))

    def forward(self, step: TimeStep[Tensor]) -> NetworkOutput:
        values = self.values.detach()[self.find_rows(step.obs, add=torch.zeros_like(step.active))]
        return NetworkOutput(values, step.obs[..., :0], None, {})

    def find_rows(self, obs: Float[Tensor, "... N D"], add: Tensor) -> Int[Tensor, "... N"]:
        """Return each agent's row for `obs`, and insert missing ones where `add` is True."""
        bits = (obs + 0.0).contiguous().view(torch.int32).flatten(0, -3)  # The sum turns -0 into 0.
        arrays = (tensor.numpy() for tensor in (self.keys, bits, add.flatten(0, -2)))
        rows = torch.from_numpy(find_rows(*arrays, self.capacity)).view_as(add)
        if (rows == DEFAULT_ROW)[add].any():
            raise UserError(
                f"The Q-table is full: the agents have more than {self.capacity:,} different "
                "observations. Raise table_size, or use idqn, whose network generalizes."
            )
        return rows
