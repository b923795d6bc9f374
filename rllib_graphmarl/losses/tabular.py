"""Tabular Q-learning (Watkins, 1989)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rllib_graphmarl.data.batch import Batch
from rllib_graphmarl.kernels.table_cpu import DEFAULT_ROW, update_q_values
from rllib_graphmarl.losses.objective import Context, Loss, Objective
from rllib_graphmarl.models.trigger import compute_decision_mask


class TabularQ(Objective):
    """Updates the Q-table in place, one transition at a time. Its loss has no gradient."""

    metrics = {
        "td_loss": "Mean squared TD error.",
        "table_rows": "Number of (agent, observation) pairs in the table.",
    }

    def losses(self, batch: Batch[Tensor], context: Context) -> Iterator[Loss]:
        (table,), next_steps = self.actor.networks, batch.bootstrap_steps
        reward, loss_mask, not_terminated = self.get_transitions(batch)
        rows = table.find_rows(batch.steps.obs, add=batch.steps.alive_mask)
        q_table, next_mask = table.values.detach(), next_steps.action_mask
        if self.options.trigger:
            # An agent that will repeat its action bootstraps from that action, not the greedy one.
            q = q_table[rows]
            decides = compute_decision_mask(next_steps, q[1:], q[:-1], batch.now.obs, self.options)
            is_repeat = self.actor.encode_action(batch.action).bool()
            next_mask = next_mask & (decides[..., None] | is_repeat)
        discount = self.get_coefficient("gamma") * not_terminated
        columns = (rows[:-1], batch.action, reward, discount, rows[1:], next_mask)
        arrays = tuple(column[loss_mask].numpy() for column in columns)
        td_errors = update_q_values(q_table.numpy(), arrays, context.lr)
        td_loss = torch.from_numpy(td_errors).square().mean()
        yield Loss(td_loss, {"td_loss": td_loss, "table_rows": table.keys[DEFAULT_ROW]})
