"""Value-decomposition actor-critics."""

from rllib_graphmarl.algorithms.algorithm import TeamAlgorithm
from rllib_graphmarl.algorithms.ppo import IPPOConfig


class VDACConfig(IPPOConfig):
    """VDAC (Su et al., 2021): actor-critic with a team value mixed from per-agent values."""

    mixer = "monotonic"
    mixer_residual = True
    clip_param = None
    minibatch_size = 128
    num_epochs = 1
    normalize_values = False  # Short returns are mostly bootstrapped, so their variance diverges.


class VDAC(TeamAlgorithm):
    config_class = VDACConfig
