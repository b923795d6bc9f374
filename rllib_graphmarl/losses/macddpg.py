"""MACDDPG: a counterfactual policy gradient with an entropy bonus, on DDPG's critic."""

from typing import Annotated

import torch
from jaxtyping import Float
from pydantic import Field
from torch import Tensor

from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.kernels.noise import RandomGenerator
from rllib_graphmarl.losses.ddpg import DDPG, DDPGOptions
from rllib_graphmarl.losses.policy_gradient import EntropyOptions, compute_counterfactual_advantages
from rllib_graphmarl.models.distributions import Categorical, Distribution


class MACDDPGOptions(DDPGOptions, EntropyOptions):
    counterfactual: bool = True
    """Subtract the expected Q-value under the agent's policy. False: use the raw Q-value."""
    action_samples: Annotated[int, Field(ge=2, le=1024)] = 4
    """Actions that each agent samples from its policy per replayed step."""


class MACDDPG(DDPG):
    """Replaces DDPG's pathwise policy gradient by a score-function estimate."""

    options: MACDDPGOptions

    def compute_policy_objective(
        self, policy: Distribution, encoding: Tensor, step: TimeStep[Tensor], rng: RandomGenerator
    ) -> Tensor:
        actions = policy.sample(rng, self.options.action_samples)
        advantage = self.compute_advantages(policy, actions, encoding, step)
        return (policy.log_prob(actions) * advantage).mean(0)

    def compute_entropy_bonus(self, entropy: Tensor) -> Tensor:
        return self.get_coefficient("entropy_coeff") * entropy

    @torch.no_grad()
    def compute_advantages(
        self, policy: Distribution, actions: Tensor, encoding: Tensor, step: TimeStep[Tensor]
    ) -> Float[Tensor, "K T B N"]:
        """Return the advantages of K sampled `actions` per agent.

        The baseline is exact for discrete actions, and the mean over the samples otherwise.
        """
        encoded_actions = self.actor.encode_action(actions)
        if self.options.counterfactual and isinstance(policy, Categorical):
            q = self.critic.compute_all_q_values(encoding)
            return (compute_counterfactual_advantages(q, policy.probs) * encoded_actions).sum(-1)
        q = self.critic.compute_q_values(encoding, encoded_actions, step)
        return q - q.mean(0) if self.options.counterfactual else q
