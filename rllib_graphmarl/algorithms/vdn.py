"""Value decomposition networks."""

from rllib_graphmarl.algorithms.algorithm import TeamAlgorithm
from rllib_graphmarl.algorithms.idqn import IDQNConfig


class VDNConfig(IDQNConfig):
    """VDN (Sunehag et al., 2018): the team's Q-value is the sum of the agents' Q-values."""

    mixer = "sum"


class VDN(TeamAlgorithm):
    config_class = VDNConfig
