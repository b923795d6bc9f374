"""Multi-agent deep deterministic policy gradients."""

from rllib_graphmarl.algorithms.algorithm import TeamAlgorithm
from rllib_graphmarl.algorithms.off_policy import ReplayConfig
from rllib_graphmarl.env_runners.exploration import ExplorationOptions
from rllib_graphmarl.losses import ddpg
from rllib_graphmarl.models.policy_actor import PolicyActor, PolicyNetworkOptions
from rllib_graphmarl.utils.errors import UserError


class DDPGConfig(ddpg.DDPGOptions, ExplorationOptions, PolicyNetworkOptions, ReplayConfig):
    """Independent DDPG (Lillicrap et al., 2016): each critic takes only its agent's action."""

    actor_class = PolicyActor
    objective_class = ddpg.DDPG
    action_kinds = ("discrete", "continuous")

    action_std = 0.3
    evaluation_noise = False
    epsilon = [[0, 0.5], [0.3, 0.02]]


class MADDPGConfig(DDPGConfig):
    """MADDPG (Lowe et al., 2017): critics take the state and the teammates' actions."""

    central_critic = True
    individual_rewards = False


class BiCNetConfig(DDPGConfig):
    """BiCNet (Peng et al., 2017): actor and critic are bidirectional RNNs across the agents."""

    objective_class = ddpg.BiCNet

    communication = "bidirectional"
    critic_hiddens = [64, 64]
    individual_rewards = False

    def validate(self) -> None:
        super().validate()
        if self.central_critic:
            raise UserError("bicnet does not support central_critic=true. Use maddpg instead.")


class DDPG(TeamAlgorithm):
    config_class = DDPGConfig


class MADDPG(TeamAlgorithm):
    config_class = MADDPGConfig


class BiCNet(TeamAlgorithm):
    config_class = BiCNetConfig
