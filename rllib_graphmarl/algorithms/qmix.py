"""Monotonic value factorization."""

from rllib_graphmarl.algorithms.algorithm import TeamAlgorithm
from rllib_graphmarl.algorithms.vdn import VDNConfig


class QMIXConfig(VDNConfig):
    """QMIX (Rashid et al., 2018): VDN with a monotonic mixer conditioned on the state."""

    mixer = "monotonic"


class QMIX(TeamAlgorithm):
    config_class = QMIXConfig
