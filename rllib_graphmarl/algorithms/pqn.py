"""Parallel Q-learning with value decomposition."""

from rllib_graphmarl.algorithms import adaptive_defaults
from rllib_graphmarl.algorithms.algorithm import TeamAlgorithm
from rllib_graphmarl.algorithms.on_policy import OnPolicyConfig
from rllib_graphmarl.algorithms.q_defaults import QNetworkDefaults
from rllib_graphmarl.losses.pqn import PQN, PQNOptions
from rllib_graphmarl.models.q_actors import QActor


class PQNVDNConfig(PQNOptions, QNetworkDefaults, OnPolicyConfig):
    """PQN-VDN (Gallici et al., 2025): VDN on parallel environments, without a replay buffer."""

    actor_class = QActor
    objective_class = PQN

    mixer = "sum"
    mixer_residual = True
    fcnet_hiddens = [128, 128]
    layer_norm = True
    dueling = True
    advantage_learning = adaptive_defaults.get_pqn_advantage_learning
    train_batch_size = 2048
    minibatch_size = 256
    num_epochs = adaptive_defaults.get_pqn_epochs
    lambda_ = adaptive_defaults.get_lambda
    optimizer = "muon"
    lr = 1e-2
    lr_final_scale = 0.02


class PQNVDN(TeamAlgorithm):
    config_class = PQNVDNConfig
