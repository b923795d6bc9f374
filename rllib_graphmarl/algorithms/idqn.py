"""Independent deep Q-learning."""

from rllib_graphmarl.algorithms import adaptive_defaults
from rllib_graphmarl.algorithms.algorithm import TeamAlgorithm
from rllib_graphmarl.algorithms.off_policy import ReplayConfig
from rllib_graphmarl.algorithms.q_defaults import QNetworkDefaults
from rllib_graphmarl.losses.q_learning import QLearning, QLearningOptions
from rllib_graphmarl.models.q_actors import QActor


class IDQNConfig(QLearningOptions, QNetworkDefaults, ReplayConfig):
    """Independent DQN: each agent learns from its individual reward."""

    actor_class = QActor
    objective_class = QLearning
    supports_ensemble = True

    dueling = True
    mixer_residual = True
    advantage_learning = adaptive_defaults.get_advantage_learning
    n_step = adaptive_defaults.get_n_step
    env_steps_per_update = adaptive_defaults.get_q_steps_per_update
    lr = adaptive_defaults.get_q_lr
    default_replay_capacity = adaptive_defaults.get_q_replay_capacity


class IDQN(TeamAlgorithm):
    config_class = IDQNConfig
