"""Secondary resource allocation: one policy admits requests, and another adjusts allocations."""

from rllib_graphmarl.algorithms.algorithm import TeamAlgorithm
from rllib_graphmarl.algorithms.ddpg import MADDPGConfig
from rllib_graphmarl.algorithms.qmix import QMIXConfig

TWO_TIMESCALES = {"timescales": 2}
"""Each timescale is a group, with a separate policy, mixer or critic, and replay buffer."""


class SRAQMIXConfig(QMIXConfig):
    """SRA-QMix: a QMIX for each timescale, if the environment has the option `timescales`."""

    default_env_options = TWO_TIMESCALES


class SRAMADDPGConfig(MADDPGConfig):
    """SRA-MADDPG: a MADDPG for each timescale, if the environment has the option `timescales`."""

    default_env_options = TWO_TIMESCALES


class SRAQMIX(TeamAlgorithm):
    config_class = SRAQMIXConfig


class SRAMADDPG(TeamAlgorithm):
    config_class = SRAMADDPGConfig
