"""Mixers, which combine the agents' values into the team's value.

To add one, subclass `Mixer` and implement `forward`. Select it with `training(mixer=MyMixer)` or
`mixer=file.py:MyMixer`. For a short name, add a built-in mixer to `MIXERS` in `utils/registry.py`
(`tests/models/test_mixers.py` then checks its monotonicity), or declare an entry point in
`rllib_graphmarl.mixers`. `losses/mixing.py` builds and calls it. A built-in mixer's options go in
`MixerOptions`; your own are annotated attributes of a config subclass.

Shapes use T for time steps, B for the batch, N for agents and S for the state's size.
"""

from typing import Annotated, ClassVar, NamedTuple

import torch
from jaxtyping import Bool, Float
from pydantic import AfterValidator
from torch import Tensor, nn

from rllib_graphmarl.data.specs import Dims
from rllib_graphmarl.kernels.mixer import mix_monotonically
from rllib_graphmarl.models.layers import Dense, apply_branches, build_mlp
from rllib_graphmarl.models.options import SmallInt
from rllib_graphmarl.utils.options import Options, Width
from rllib_graphmarl.utils.paths import resolve_reference
from rllib_graphmarl.utils.registry import MIXERS

RESIDUAL_SCALE = 0.1


def _validate_mixer(value: str | type) -> str | type:
    MIXERS.get_subclass(value, Mixer)
    return resolve_reference(value)


MixerChoice = Annotated[str | type, AfterValidator(_validate_mixer)]


class MixerOptions(Options):
    mixer: MixerChoice | None = None
    """Combines the agents' values into the team's. None: each agent has a separate value."""
    individual_rewards: bool = True
    """Without a mixer, each agent maximizes its individual return. False: its group's return."""
    mixer_dim: Width = 32
    """Size of the monotonic mixer's hidden layer."""
    hypernet_dim: Width = 64
    """Hidden size of the hypernetworks that generate a mixer's weights."""
    mixer_residual: bool = False
    """A monotonic or duplex mixer returns the sum of the values plus a tenth of its own output.

    It then starts near VDN, whose Q-values have the same scale in every state.
    """
    mixer_heads: SmallInt = 4
    """Attention heads of the duplex mixer's advantage weights."""
    mix_advantage_signs: bool = False
    """The duplex mixer weights each advantage's sign instead of its value, which is not in QPLEX.

    This escapes a wrong greedy action in `matrix-game`, but learns `spread` more slowly.
    """
    bound_mixer_state: bool = True
    """Rescale a monotonic or duplex mixer's state input to a root mean square below 1.

    Otherwise its output can grow without bound for outlying states, and the greedy policy
    exploits the overestimated values.
    """


class AgentInputs(NamedTuple):
    """What a `Mixer` receives if its `forward` has a third parameter, named `agents`.

    Args:
        features: Each agent's normalized observation, of size `dims.obs`; 0 for an absent agent.
        actions: The actions that the values belong to: one-hot if discrete, otherwise in [-1, 1];
            0 for an absent agent. None if the values are state values.
        alive_mask: False for an absent agent.
    """

    features: Float[Tensor, "T B N D"]
    actions: Float[Tensor, "T B N A"] | None
    alive_mask: Bool[Tensor, "T B N"]


class Mixer(nn.Module):
    """The base class of mixers.

    The output must be non-decreasing in each agent's value, so that the agents' greedy actions
    form the greedy joint action. A `forward(values, state, agents)` also receives `AgentInputs`.
    In Q-learning, a fourth parameter `advantages` receives each value minus the agent's highest.

    Args:
        dims: The group's sizes: `dims.agents` values and a state of size `dims.central`.
        options: The algorithm's config.
    """

    uses_state: ClassVar[bool] = True
    """Whether `forward` reads `state`. If False, the state is not collected for the mixer."""

    def __init__(self, dims: Dims, options: MixerOptions) -> None:
        super().__init__()

    def forward(
        self, values: Float[Tensor, "T B N"], state: Float[Tensor, "T B S"]
    ) -> Float[Tensor, "T B 1"]:
        """Return the team's value.

        Args:
            values: Each agent's value; 0 for an absent agent.
            state: The global state, or the concatenated observations if the environment has none.
        """
        raise NotImplementedError


class SumMixer(Mixer):
    """VDN (Sunehag et al., 2018)."""

    uses_state = False

    def forward(self, values: Tensor, state: Tensor) -> Tensor:
        return values.sum(-1, keepdim=True)


class MonotonicMixer(Mixer):
    """QMIX (Rashid et al., 2018): two layers with non-negative, state-dependent weights."""

    def __init__(self, dims: Dims, options: MixerOptions) -> None:
        super().__init__(dims, options)
        width, hypernet = options.mixer_dim, [options.hypernet_dim]
        self.bounds_state, self.is_residual = options.bound_mixer_state, options.mixer_residual
        self.first_weight = build_mlp(dims.central, hypernet, dims.agents * width)
        self.first_bias = Dense(dims.central, width)
        self.second_weight = build_mlp(dims.central, hypernet, width)
        self.second_bias = build_mlp(dims.central, [width], 1)

    def forward(self, values: Tensor, state: Tensor) -> Tensor:
        state = _rescale_state(state) if self.bounds_state else state
        hypernetworks = self.first_weight, self.first_bias, self.second_weight, self.second_bias
        mixed = mix_monotonically(values, *apply_branches(hypernetworks, state))
        return _add_residual(values, mixed) if self.is_residual else mixed


class DuplexMixer(Mixer):
    """QPLEX (Wang et al., 2021): a weighted sum of state values, and one of advantages.

    The advantages are at most 0 and their weights are positive, so the agents' greedy actions form
    the greedy joint action. Without `advantages`, as for a critic, only the first sum remains.
    """

    def __init__(self, dims: Dims, options: MixerOptions) -> None:
        super().__init__(dims, options)
        num_heads, hypernet = options.mixer_heads, [options.hypernet_dim]
        self.bounds_state, self.is_residual = options.bound_mixer_state, options.mixer_residual
        self.uses_signs = options.mix_advantage_signs
        self.sizes = [1, dims.agents, num_heads, dims.agents * num_heads]
        self.state_terms = build_mlp(dims.central, hypernet, sum(self.sizes))
        joint_size = dims.central + dims.agents * dims.actions
        self.action_gates = build_mlp(joint_size, hypernet * 2, dims.agents * num_heads)

    def forward(
        self,
        values: Tensor,
        state: Tensor,
        agents: AgentInputs | None = None,
        advantages: Float[Tensor, "T B N"] | None = None,
    ) -> Tensor:
        state = _rescale_state(state) if self.bounds_state else state
        bias, weight, head_weight, state_gate = self.state_terms(state).split(self.sizes, -1)
        weight = weight.abs()
        if agents and advantages is not None:
            assert agents.actions is not None
            action_gate = self.action_gates(torch.cat([state, agents.actions.flatten(-2)], -1))
            gates = (state_gate.sigmoid() * action_gate.sigmoid()).view(*values.shape, -1)
            advantage_weight = (gates * head_weight.abs()[..., None, :]).sum(-1)
            # As in the paper, the agents' networks get the gradient of an advantage weight of 1.
            scaled = (weight * advantages).detach()
            weighted = advantage_weight * (scaled.sign() if self.uses_signs else scaled)
            bias = bias + (weighted - scaled).sum(-1, keepdim=True)
        mixed = bias + (weight * values).sum(-1, keepdim=True)
        return _add_residual(values, mixed) if self.is_residual else mixed


def _add_residual(values: Tensor, mixed: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True).add(mixed, alpha=RESIDUAL_SCALE)


def _rescale_state(state: Tensor) -> Tensor:
    return nn.functional.rms_norm(state, state.shape[-1:], eps=1.0)
