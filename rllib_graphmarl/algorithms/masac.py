"""Multi-agent soft actor-critic."""

from rllib_graphmarl.algorithms.algorithm import TeamAlgorithm
from rllib_graphmarl.algorithms.off_policy import ReplayConfig
from rllib_graphmarl.losses.sac import SAC, SACOptions
from rllib_graphmarl.models.policy_actor import PolicyNetworkOptions, SquashedPolicyActor


class MASACConfig(SACOptions, PolicyNetworkOptions, ReplayConfig):
    """MASAC: soft actor-critic (Haarnoja et al., 2018) with MADDPG's centralized critics."""

    actor_class = SquashedPolicyActor
    objective_class = SAC
    action_kinds = ("discrete", "continuous")

    individual_rewards = False
    action_std = 0.8
    evaluation_noise = False


class MASAC(TeamAlgorithm):
    config_class = MASACConfig
