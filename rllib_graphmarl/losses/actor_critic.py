"""On-policy learning from state values: IPPO, MAPPO and VDAC."""

from collections.abc import Iterator, Sequence
from typing import Annotated

import torch
from jaxtyping import Bool
from torch import Tensor, nn

from rllib_graphmarl.data.batch import Batch, Transitions
from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.kernels.noise import RandomGenerator
from rllib_graphmarl.losses.minibatches import Minibatch, MinibatchOptions, iterate_minibatches
from rllib_graphmarl.losses.mixing import MixingObjective
from rllib_graphmarl.losses.neighborhood import NeighborhoodOptions, add_neighbor_errors
from rllib_graphmarl.losses.objective import Context, Loss, ObjectiveOptions
from rllib_graphmarl.losses.policy_gradient import EntropyOptions, compute_clipped_surrogate
from rllib_graphmarl.losses.policy_lag import LaggedBatch, correct_advantages
from rllib_graphmarl.losses.returns import (
    compute_masked_mean,
    compute_masked_mse,
)
from rllib_graphmarl.models.critics import Critic, CriticOptions
from rllib_graphmarl.models.distributions import Distribution
from rllib_graphmarl.models.policy_actor import PolicyActor
from rllib_graphmarl.models.running_mean_std import RunningMeanStd
from rllib_graphmarl.utils.options import NonNegativeFloat
from rllib_graphmarl.utils.schedules import FractionSchedule, Schedule, limit_values

VALUE_HORIZON = 50
"""Number of batches over which the returns' mean and standard deviation are averaged."""


class ActorCriticOptions(
    ObjectiveOptions, NeighborhoodOptions, MinibatchOptions, CriticOptions, EntropyOptions
):
    central_critic: bool = False
    """Add the global state to the critic's input."""
    lambda_: FractionSchedule = 0.9
    """TD(lambda) parameter of the advantages (GAE) and targets: 0 is one-step, 1 is Monte Carlo."""
    clip_param: Annotated[Schedule, limit_values(gt=0)] | None = 0.2
    """PPO's clipping range for the probability ratio. None: no clipping."""
    vf_loss_coeff: Schedule = 0.5
    """Weight of the critic's loss."""
    normalize_values: bool = True
    """The critic predicts returns standardized by their running mean and standard deviation."""
    advantage_floor: NonNegativeFloat = 0.0
    """In a batch without rewards, the least divisor of the advantages, as a multiple of the
    rewards' running root mean square. Until the first reward, they are 0. 0 disables both.

    Standardizing such a batch would amplify the critic's errors, and end exploration.
    """


class ActorCritic(MixingObjective):
    """The policy and value losses of IPPO, MAPPO and VDAC.

    With a mixer, all agents share one advantage; otherwise each has its own.
    """

    metrics = {
        "policy_loss": "The surrogate loss, on standardized advantages.",
        "vf_loss": "Mean squared error of the critic, in standardized returns.",
        "entropy": "Entropy of an agent's policy, in nats.",
        "mean_kl": "Estimated KL divergence from the policy that sampled the batch.",
        "mean_value": "Mean value target, in the environment's reward units.",
    }
    supports_policy_lag = True
    actor: PolicyActor
    options: ActorCriticOptions

    def __init__(self, actor: PolicyActor, options: ActorCriticOptions) -> None:
        super().__init__(actor, options)
        self.critic = self.build_critic()
        self.mixer = self.build_mixer()
        self.value_normalizer = RunningMeanStd(1, horizon=VALUE_HORIZON)

    @classmethod
    def uses_state(cls, options: ActorCriticOptions) -> bool:
        return options.central_critic or super().uses_state(options)

    def build_critic(self) -> nn.Module:
        """Build the module that maps steps and the input from `run_actor` to `[T, B, N]` values."""
        return Critic(self.actor, self.options, self.dims.central * self.options.central_critic)

    def losses(self, batch: Batch[Tensor], context: Context) -> Iterator[Loss]:
        options, normalizer = self.options, self.value_normalizer
        loss_mask = self.get_transitions(batch).loss_mask
        with torch.no_grad():
            outputs, critic_input = self.run_actor(batch.steps, batch.steps.action.roll(-1, 0))
            old_policy = self.actor.get_distribution(outputs[:-1], batch.now.action_mask)
            old_log_prob = old_policy.log_prob(batch.action)
            returns, advantage = self.compute_targets(batch, critic_input)
            mean_value = self.compute_mean_value(returns, loss_mask)
            if options.normalize_values:
                normalizer.update(returns[..., None], loss_mask)
            target = (returns - normalizer.shift) / normalizer.scale
            if isinstance(batch, LaggedBatch):
                advantage = correct_advantages(advantage, old_log_prob, batch.behavior_log_prob)
        columns = batch.action, old_log_prob, advantage, target, loss_mask
        for loss in self.iterate_losses(batch, columns, context.rng):
            yield loss._replace(metrics={**loss.metrics, "mean_value": mean_value})

    def iterate_losses(
        self, batch: Batch[Tensor], columns: Sequence[Tensor], rng: RandomGenerator
    ) -> Iterator[Loss]:
        """Yield the loss of each minibatch of `batch` and its `columns`."""
        return map(self.compute_loss, iterate_minibatches(batch, columns, self.options, rng))

    def run_actor(self, steps: TimeStep[Tensor], action: Tensor) -> tuple[Tensor, Tensor]:
        """Return the policy's outputs and the critic's input. `action` is taken at `steps`."""
        output = self.actor.networks[0](steps)
        return output.values, output.hidden_state

    def compute_loss(self, minibatch: Minibatch) -> Loss:
        """Return the policy, value and entropy losses of one minibatch."""
        steps, valid_mask, (*columns, target, loss_mask) = minibatch
        outputs, critic_input = self.run_actor(steps, columns[0])
        policy = self.actor.get_distribution(outputs, steps.action_mask)
        value_mask = loss_mask & valid_mask
        actor = self.compute_policy_loss(policy, columns, steps.active & value_mask)
        critic = self.compute_value_loss(steps, critic_input, target, value_mask)
        return Loss(actor.value + critic.value, {**actor.metrics, **critic.metrics})

    def compute_policy_loss(
        self, policy: Distribution, columns: Sequence[Tensor], mask: Tensor
    ) -> Loss:
        """Return the surrogate loss and the entropy bonus of the agents in `mask`."""
        action, old_log_prob, advantage = columns
        log_ratio = (policy.log_prob(action) - old_log_prob) * mask
        ratio, log_ratio = log_ratio.exp(), log_ratio.detach()
        surrogate = compute_clipped_surrogate(ratio, advantage, self.get_coefficient("clip_param"))
        metrics = {
            "policy_loss": -compute_masked_mean(surrogate, mask),
            "entropy": compute_masked_mean(policy.entropy(), mask),
            "mean_kl": compute_masked_mean(log_ratio.expm1() - log_ratio, mask),
        }
        bonus = self.get_coefficient("entropy_coeff") * metrics["entropy"]
        return Loss(metrics["policy_loss"] - bonus, metrics)

    def compute_value_loss(
        self, steps: TimeStep[Tensor], critic_input: Tensor, target: Tensor, mask: Tensor
    ) -> Loss:
        """Return the critic's weighted loss where `mask` is True."""
        vf_loss = compute_masked_mse(self._compute_values(steps, critic_input) - target, mask)
        return Loss(self.get_coefficient("vf_loss_coeff") * vf_loss, {"vf_loss": vf_loss})

    def compute_targets(self, batch: Batch[Tensor], hidden_state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the lambda returns and standardized advantages (GAE) of `batch`, `[T, B, U]`."""
        transitions = self.get_transitions(batch)
        values = self._compute_values(batch.steps, hidden_state)
        values = values * self.value_normalizer.scale + self.value_normalizer.shift
        returns = self.compute_returns(transitions, values[1:])
        mask, neighbors = transitions.loss_mask, batch.now.neighbors
        advantage = add_neighbor_errors(returns - values[:-1], mask, neighbors, self.options)
        min_scale = self._get_min_advantage_scale(transitions)
        return returns, standardize_values(advantage, mask, min_scale)

    def _get_min_advantage_scale(self, transitions: Transitions) -> Tensor | float:
        if not (floor := self.options.advantage_floor):
            return 0.0
        rewards = self.reward_normalizer
        scale = floor * (1.0 if self.options.scale_rewards else rewards.get_root_mean_square())
        scale = torch.where(rewards.square > 0, scale, torch.inf)
        return scale.where(~(transitions.reward * transitions.loss_mask).any(), 0)

    def _compute_values(self, steps: TimeStep[Tensor], hidden_state: Tensor) -> Tensor:
        return self.mixer(
            self.critic(steps, hidden_state), steps.alive_mask, steps.state, steps.obs
        )


def standardize_values(
    values: Tensor, mask: Bool[Tensor, "..."], min_scale: Tensor | float = 0.0
) -> Tensor:
    """Center `values` over `mask`, and divide by the larger of their deviation and `min_scale`."""
    centered = values - compute_masked_mean(values, mask)
    return centered / (compute_masked_mse(centered, mask).sqrt().clamp(min=min_scale) + 1e-6)
