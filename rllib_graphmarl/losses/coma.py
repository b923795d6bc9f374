"""Counterfactual multi-agent policy gradients (Foerster et al., 2018)."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from rllib_graphmarl.data.batch import Batch
from rllib_graphmarl.losses.advantage_learning import AdvantageLearningOptions
from rllib_graphmarl.losses.minibatches import Minibatch, MinibatchOptions, iterate_minibatches
from rllib_graphmarl.losses.objective import (
    Context,
    JointObjective,
    Loss,
    ObjectiveOptions,
)
from rllib_graphmarl.losses.policy_gradient import EntropyOptions, compute_counterfactual_advantages
from rllib_graphmarl.losses.policy_lag import LaggedBatch, correct_advantages
from rllib_graphmarl.losses.returns import (
    average_over_agents,
    compute_masked_mean,
    compute_masked_mse,
)
from rllib_graphmarl.losses.target_network import TargetOptions
from rllib_graphmarl.models.actor import gather_action_values
from rllib_graphmarl.models.critics import ActionCritic, ActionCriticOptions
from rllib_graphmarl.models.distributions import build_discrete_distribution
from rllib_graphmarl.models.policy_actor import PolicyActor
from rllib_graphmarl.utils.schedules import FractionSchedule


class COMAOptions(
    ObjectiveOptions,
    TargetOptions,
    MinibatchOptions,
    ActionCriticOptions,
    EntropyOptions,
    AdvantageLearningOptions,
):
    lambda_: FractionSchedule = 0.8
    """TD(lambda) parameter of the critic's targets: 0 is one-step, 1 is Monte Carlo."""
    all_action_gradient: bool = False
    """Average the policy gradient over all of an agent's actions, on standardized advantages.

    This keeps the expected direction and has less variance. False: only the sampled action.
    """


class COMA(JointObjective):
    """A policy gradient whose baseline marginalizes out each agent's own action."""

    metrics = {
        "policy_loss": "The negative log-probability of the action times its advantage.",
        "td_loss": "Mean squared error of the critic, in scaled rewards.",
        "entropy": "Entropy of an agent's policy, in nats.",
        "mean_q": "Mean value of the joint action, in the environment's reward units.",
    }
    supports_policy_lag = True
    actor: PolicyActor
    options: COMAOptions

    def __init__(self, actor: PolicyActor, options: COMAOptions) -> None:
        super().__init__(actor, options)
        joint_action_size = self.dims.agents * self.dims.actions
        self.critic = ActionCritic(actor, options, self.dims.central + joint_action_size)
        self.target = self.build_target_network(self.critic)

    def preprocess_batch(self, batch: Batch[Tensor]) -> Batch[Tensor]:
        """Also append the previous joint action to the state."""
        steps = super().preprocess_batch(batch).steps
        has_action = (steps.alive_mask & ~steps.is_first)[..., None]
        last_actions = self.actor.encode_action(steps.action) * has_action
        state = torch.cat([steps.state, last_actions.flatten(-2)], dim=-1)
        return replace(batch, steps=steps._replace(state=state))

    def losses(self, batch: Batch[Tensor], context: Context) -> Iterator[Loss]:
        columns = [batch.action, self.compute_targets(batch, context)]
        if isinstance(batch, LaggedBatch):
            columns.append(batch.behavior_log_prob)
        for minibatch in iterate_minibatches(batch, columns, self.options, context.rng):
            yield self.compute_loss(minibatch, context.epsilon)
            self.update_target_networks()

    def compute_loss(self, minibatch: Minibatch, epsilon: float | Tensor) -> Loss:
        """Return the losses of one minibatch, which was sampled with exploration rate `epsilon`."""
        steps, valid_mask, (action, target, *behavior_log_prob) = minibatch
        output, one_hot = self.actor.networks[0](steps), self.actor.encode_action(action)
        policy = build_discrete_distribution(
            self.actor.layout, output.values, steps.action_mask, epsilon
        )
        encoding = self.critic.encode_context(steps, output.hidden_state, one_hot)
        q = self.critic.compute_all_q_values(encoding)
        advantages = compute_counterfactual_advantages(q, policy.probs).detach()
        if self.options.advantage_learning:  # Remove the part that the critic exaggerates.
            excess = self.get_coefficient("advantage_learning") * advantages
            q, advantages = q - excess, advantages - excess
        value = gather_action_values(q, action)
        advantage, mask = gather_action_values(advantages, action), steps.active & valid_mask
        if self.options.all_action_gradient:
            scale = compute_masked_mse(advantage, mask).sqrt() + 1e-6
            surrogate = (policy.probs * advantages).sum(-1) / scale
        else:
            log_prob = policy.log_prob(action)
            if behavior_log_prob:
                advantage = correct_advantages(advantage, log_prob.detach(), *behavior_log_prob)
            surrogate = log_prob * advantage
        metrics = {
            "policy_loss": -compute_masked_mean(surrogate, mask),
            "td_loss": compute_masked_mse(value - target, mask),
            "entropy": compute_masked_mean(policy.entropy(), mask),
            "mean_q": self.compute_mean_value(value, mask),
        }
        total = metrics["policy_loss"] + metrics["td_loss"]
        return Loss(total - self.get_coefficient("entropy_coeff") * metrics["entropy"], metrics)

    @torch.no_grad()
    def compute_targets(self, batch: Batch[Tensor], context: Context) -> Float[Tensor, "T B 1"]:
        """Return lambda returns that bootstrap from the agents' mean estimate of the team value."""
        next_steps, critic = batch.bootstrap_steps, self.target.network
        output, transitions = self.actor.networks[0](batch.steps), self.get_transitions(batch)
        policy = build_discrete_distribution(
            self.actor.layout, output.values[1:], next_steps.action_mask, context.epsilon
        )
        one_hot = self.actor.encode_action(policy.sample(context.rng))
        encoding = critic.encode_context(next_steps, output.hidden_state[1:], one_hot)
        values = (policy.probs * critic.compute_all_q_values(encoding)).sum(-1)
        next_value = average_over_agents(values, next_steps.alive_mask)
        return self.compute_returns(transitions, next_value)
