"""Counterfactual multi-agent policy gradients."""

from rllib_graphmarl.algorithms import adaptive_defaults
from rllib_graphmarl.algorithms.algorithm import TeamAlgorithm
from rllib_graphmarl.algorithms.on_policy import OnPolicyConfig
from rllib_graphmarl.env_runners.exploration import EpsilonOptions
from rllib_graphmarl.losses import coma
from rllib_graphmarl.models.policy_actor import PolicyActor, PolicyNetworkOptions


class COMAConfig(coma.COMAOptions, EpsilonOptions, PolicyNetworkOptions, OnPolicyConfig):
    """COMA (Foerster et al., 2018): a centralized critic with a counterfactual baseline."""

    actor_class = PolicyActor
    objective_class = coma.COMA

    fcnet_hiddens = [128, 64]
    critic_hiddens = [128, 128]
    layer_norm = True
    advantage_learning = 0.9
    all_action_gradient = True
    entropy_coeff = [[0, 0.7], [0.7, 0.45], [1, 0.05]]
    epsilon = 0.02
    lambda_ = adaptive_defaults.get_lambda
    tau = 1.0
    train_batch_size = 1024
    minibatch_size = 128
    optimizer = "muon"
    lr = 8e-3
    lr_final_scale = 0.02


class COMA(TeamAlgorithm):
    config_class = COMAConfig
