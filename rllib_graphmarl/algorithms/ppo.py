"""Multi-agent proximal policy optimization."""

from rllib_graphmarl.algorithms import adaptive_defaults
from rllib_graphmarl.algorithms.algorithm import TeamAlgorithm
from rllib_graphmarl.algorithms.on_policy import OnPolicyConfig
from rllib_graphmarl.losses.actor_critic import ActorCritic, ActorCriticOptions
from rllib_graphmarl.models.policy_actor import PolicyActor, PolicyNetworkOptions


class IPPOConfig(ActorCriticOptions, PolicyNetworkOptions, OnPolicyConfig):
    """Independent PPO (de Witt et al., 2020): each critic takes its agent's observation."""

    actor_class = PolicyActor
    objective_class = ActorCritic
    action_kinds = ("discrete", "continuous")

    fcnet_hiddens = [128, 64]
    critic_hiddens = [64, 64]
    layer_norm = True
    train_batch_size = 1024
    minibatch_size = 256
    num_epochs = 2
    lambda_ = adaptive_defaults.get_gae_lambda
    entropy_coeff = adaptive_defaults.get_entropy_coeff
    advantage_floor = 5.0
    optimizer = "muon"
    lr = 8e-3
    lr_final_scale = 0.02


class MAPPOConfig(IPPOConfig):
    """MAPPO (Yu et al., 2022): PPO on the team reward, with a centralized critic."""

    central_critic = True
    individual_rewards = False


class IPPO(TeamAlgorithm):
    config_class = IPPOConfig


class MAPPO(TeamAlgorithm):
    config_class = MAPPOConfig
