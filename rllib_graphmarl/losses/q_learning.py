"""Q-learning from replay: independent, mixed (VDN, QMIX), on a graph, or as an ensemble."""

from collections.abc import Iterator
from itertools import count

import torch
from torch import Tensor, nn

from rllib_graphmarl.data.batch import Batch
from rllib_graphmarl.losses.advantage_learning import AdvantageLearningOptions, estimate_returns
from rllib_graphmarl.losses.mixing import MixingObjective, mix_q_values
from rllib_graphmarl.losses.neighborhood import NeighborhoodOptions, add_neighbor_errors
from rllib_graphmarl.losses.objective import Context, Loss
from rllib_graphmarl.losses.regularizers import (
    compute_attention_entropy,
    compute_attention_kl,
    compute_l2_penalty,
)
from rllib_graphmarl.losses.td_loss import compute_td_metrics
from rllib_graphmarl.losses.td_targets import TDTargetOptions, compute_td_targets
from rllib_graphmarl.models.actor import Actor, select_greedy_actions
from rllib_graphmarl.models.agent_network import AgentNetwork, NetworkOutput
from rllib_graphmarl.utils.schedules import Schedule


class QLearningOptions(TDTargetOptions, NeighborhoodOptions, AdvantageLearningOptions):
    double_q: bool = True
    """The trained network selects the next action, and the target network evaluates it."""
    attention_kl_coeff: Schedule = 0.0
    """Weight (lambda1) of the KL divergence between successive steps' last-layer attention."""
    l2_coeff: Schedule = 0.0
    """Weight (lambda2) of half the squared norm of the agent network's parameters."""


class QLearning(MixingObjective):
    """The TD loss of IDQN, VDN, QMIX and the graph variants.

    Each ensemble member trains on a separate part of the batch, with separate target networks.
    """

    metrics = {
        "td_loss": "Mean squared TD error, in scaled rewards.",
        "mean_q": "Mean estimated return of the replayed actions, in the reward's units.",
        "attention_kl": "KL between successive steps' attention; if `attention_kl_coeff` > 0.",
        "attention_entropy": "Entropy of the last layer's attention, in nats; only with attention.",
    }
    options: QLearningOptions

    def __init__(self, actor: Actor, options: QLearningOptions) -> None:
        super().__init__(actor, options)
        self.mixers = nn.ModuleList(self.build_mixer() for _ in actor.networks)
        self.targets = nn.ModuleList(map(self.build_target_network, actor.networks, count()))
        self.target_mixers = nn.ModuleList(map(self.build_target_network, self.mixers, count()))

    def losses(self, batch: Batch[Tensor], context: Context) -> Iterator[Loss]:
        for member, member_batch in enumerate(batch.split_windows(len(self.mixers))):
            yield self.compute_loss(member, member_batch)
            self.update_target_networks(member)

    def compute_loss(self, member: int, batch: Batch[Tensor]) -> Loss:
        """Return the TD loss and the regularizers of ensemble `member` on its `batch`."""
        options, now = self.options, batch.now
        network, mixer = self.actor.networks[member], self.mixers[member]
        # For sequences, one forward pass also gives the next Q-values that double Q-learning needs.
        steps = batch.steps if batch.is_sequence and options.double_q else now
        output = network(steps)
        q = output.values[batch.loss_slice]
        value = estimate_returns(self, mixer, q, batch.action, now)
        target = self.compute_targets(member, batch, output.values)
        mask = self.get_transitions(batch).loss_mask[batch.loss_slice]
        error = add_neighbor_errors(value - target, mask, now.neighbors, options)
        metrics = compute_td_metrics(self, batch, error, mask)
        total, metrics["mean_q"] = metrics["td_loss"], self.compute_mean_value(value, mask)
        if attention := output.attention:
            metrics["attention_entropy"] = compute_attention_entropy(attention, steps.alive_mask)
            if options.attention_kl_coeff:
                metrics["attention_kl"] = self._compute_attention_kl(network, batch, output)
                total = total + self.get_coefficient("attention_kl_coeff") * metrics["attention_kl"]
        if options.l2_coeff:
            total = total + self.get_coefficient("l2_coeff") * compute_l2_penalty(network)
        return Loss(total, metrics)

    @torch.no_grad()
    def compute_targets(self, member: int, batch: Batch[Tensor], online_q: Tensor) -> Tensor:
        """Return TD targets that bootstrap from the target network and target mixer.

        Args:
            member: The index of the ensemble member.
            batch: Its part of the batch.
            online_q: The trained network's Q-values at `batch.steps`. They are read only for
                double Q-learning on sequences.
        """
        network, next_steps = self.actor.networks[member], batch.bootstrap_steps
        scores = next_q = batch.run_on_bootstrap_steps(lambda x: self.targets[member](x).values)
        if self.options.double_q:
            scores = online_q[1:] if batch.is_sequence else network(next_steps).values
        greedy = select_greedy_actions(scores, next_steps.action_mask, self.actor.layout)
        mixer = self.target_mixers[member]
        next_value = mix_q_values(mixer, next_q, greedy, next_steps.alive_mask, next_steps)
        return compute_td_targets(self, batch, next_value)

    def _compute_attention_kl(
        self, network: AgentNetwork, batch: Batch[Tensor], output: NetworkOutput
    ) -> Tensor:
        """Compute the next step's attention on this step's graph, so both have the same support."""
        assert output.attention
        next_steps = batch.steps.slice_fields(slice(1, None)).slice_fields(batch.loss_slice)
        next_steps = next_steps._replace(neighbors=batch.now.neighbors, position=batch.now.position)
        with torch.no_grad():
            if network.trunk.hidden_state_size:
                shape = (1, *output.hidden_state.shape[1:-1], self.actor.hidden_state_size)
                hidden_state = output.hidden_state.new_zeros(shape)
                hidden_state[..., network.trunk.hidden_state_columns] = output.hidden_state[:1]
                next_steps = next_steps._replace(hidden_state=hidden_state)
            next_weight = network(next_steps).attention.weight
        transitions = batch.get_agent_transitions()
        mask = (transitions.loss_mask & transitions.not_terminated)[batch.loss_slice]
        return compute_attention_kl(output.attention, next_weight, mask)
