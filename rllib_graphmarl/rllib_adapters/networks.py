"""This package's networks as torch modules for a user's own `RLModule`.

They take batches of `TeamAsOneAgent` observations, with RLlib's leading axes: `[B]`, or `[B, T]` in
a stateful module. N is the number of agents, and A the number of actions.
"""

from typing import Any, NamedTuple

import torch
from gymnasium.spaces import Space
from ray.rllib.core.distribution.torch.torch_distribution import (
    TorchDiagGaussian,
    TorchMultiCategorical,
)
from torch import Tensor

from rllib_graphmarl.data.specs import Dims
from rllib_graphmarl.data.time_step import TimeStep, build_time_step
from rllib_graphmarl.losses.policy_gradient import compute_counterfactual_advantages
from rllib_graphmarl.models.actor import Actor, gather_action_values
from rllib_graphmarl.models.communication.graph_layers import DilatedAttention
from rllib_graphmarl.models.critics import ActionCritic, ActionCriticOptions
from rllib_graphmarl.models.distributions import Categorical, Gaussian
from rllib_graphmarl.models.mixers import MixerOptions, MonotonicMixer
from rllib_graphmarl.models.options import NetworkOptions
from rllib_graphmarl.models.policy_actor import PolicyActor, PolicyNetworkOptions
from rllib_graphmarl.models.q_actors import QActor, QNetworkOptions
from rllib_graphmarl.rllib_adapters.observations import (
    HIDDEN_STATE,
    TensorDict,
    get_dims,
    read_time_step,
    to_batch_major,
    to_time_major,
)
from rllib_graphmarl.utils.errors import UserError

DEFAULTS = {"communication": "multi-head", "normalize_observations": False}
"""RLlib's learners do not update the running statistics of `normalize_observations`."""


class TeamOutput(NamedTuple):
    """The result of `GraphActor`, `ClusterActor` and `GCRLEDAEnsemble`.

    Args:
        values: Action distribution inputs or Q-values.
        state: The state after the last time step, for `Columns.STATE_OUT`. Empty if stateless.
    """

    values: Tensor
    state: dict[str, Tensor]


class TeamActor(Actor):
    """Runs an actor's networks on RLlib's batches."""

    def get_initial_state(self) -> dict[str, Tensor]:
        """Return the result of `RLModule.get_initial_state`. Empty if the module is stateless."""
        size = self.hidden_state_size
        return {HIDDEN_STATE: torch.zeros(self.dims.agents, size)} if size else {}

    def read_step(self, obs: TensorDict, state: TensorDict | None = None) -> TimeStep[Tensor]:
        """Return the preprocessed `[T, B]` time step of `obs`."""
        return self.preprocess_step(read_time_step(obs, state))

    def run_networks(self, step: TimeStep[Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the `[T, B, N, A, members]` outputs, and the state after the last time step."""
        outputs = [network(step) for network in self.networks]
        hidden_state = torch.cat([output.hidden_state[-1] for output in outputs], dim=-1)
        state = {HIDDEN_STATE: hidden_state} if self.hidden_state_size else {}
        return torch.stack([output.values for output in outputs], dim=-1), state


class GraphActor(TeamActor, PolicyActor):
    """A categorical or Gaussian policy whose agents exchange messages.

    Args:
        observation_space: That of a `TeamAsOneAgent`.
        action_space: That of a `TeamAsOneAgent`.
        **options: Network options of `ippo`. `communication` defaults to `multi-head`.

    Attributes:
        action_dist_cls: The RLlib distribution class that takes the result of `forward`.
    """

    def __init__(self, observation_space: Space, action_space: Space, **options: Any) -> None:
        dims = get_dims(observation_space, action_space)
        super().__init__(dims, PolicyNetworkOptions(**DEFAULTS | options))
        if len(self.networks) > 1:
            raise UserError("A policy takes one communication block. Only Q-values form ensembles.")
        input_lens = [dims.actions] * dims.agents
        categorical = TorchMultiCategorical.get_partial_dist_cls(input_lens=input_lens)
        self.action_dist_cls = TorchDiagGaussian if dims.continuous else categorical

    def forward(self, obs: TensorDict, state: TensorDict | None = None) -> TeamOutput:
        """Return `Columns.ACTION_DIST_INPUTS` and the next state.

        Discrete actions give `[..., N * A]` masked log-probabilities. Continuous actions give the
        `N * A` means, followed by as many logarithms of the standard deviation.

        Args:
            obs: `batch[Columns.OBS]`.
            state: `batch[Columns.STATE_IN]`. None: the initial state.
        """
        step = self.read_step(obs, state)
        outputs, state = self.run_networks(step)
        policy = self.get_distribution(outputs[..., 0], step.action_mask)
        if isinstance(policy, Categorical):
            parts = [policy.log_probs]
        else:
            assert isinstance(policy, Gaussian)
            parts = [policy.mean, policy.log_std.expand_as(policy.mean)]
        inputs = torch.cat([part.flatten(-2) for part in parts], dim=-1)
        return TeamOutput(to_batch_major(inputs, obs), state)


class ClusterActor(GraphActor):
    """MACDDPG's actor: a `GraphActor` whose agents exchange messages within dynamic clusters.

    It is stateful, because an agent's range depends on its previous observation.

    Args:
        observation_space: That of a `TeamAsOneAgent`.
        action_space: That of a `TeamAsOneAgent`.
        **options: Network options, such as `cluster_range` and `cluster_k`.
    """

    def __init__(self, observation_space: Space, action_space: Space, **options: Any) -> None:
        super().__init__(observation_space, action_space, communication="cluster", **options)


class GCRLEDAEnsemble(TeamActor, QActor):
    """GCRL-EDA's dueling Q-networks: one with multi-head attention, and one with MSDA.

    Args:
        observation_space: That of a `TeamAsOneAgent`.
        action_space: That of a `TeamAsOneAgent` with discrete actions.
        **options: Network options of `gcrl-eda`. `communication` lists the members.
    """

    def __init__(self, observation_space: Space, action_space: Space, **options: Any) -> None:
        defaults = DEFAULTS | {"communication": ["multi-head", "dilated"], "dueling": True}
        dims = _get_discrete_dims(observation_space, action_space, "Q-values")
        super().__init__(dims, QNetworkOptions(**defaults | {"fcnet_hiddens": [64]} | options))
        for name in ("trigger", "dither"):
            if options.get(name):
                raise UserError(f"{name} needs this package's algorithms, such as gcrl-eda.")

    def forward(self, obs: TensorDict, state: TensorDict | None = None) -> TeamOutput:
        """Return the `[..., N, A, members]` unmasked Q-values and the next state.

        GCRL-EDA trains each member separately, and acts on `values.amax(-1)`.

        Args:
            obs: `batch[Columns.OBS]`.
            state: `batch[Columns.STATE_IN]`. None: the initial state.
        """
        values, state = self.run_networks(self.read_step(obs, state))
        return TeamOutput(to_batch_major(values, obs), state)


class MSDA(torch.nn.Module):
    """Multi-scale dilated attention over any per-agent features.

    Args:
        width: Size of each agent's input features.
        **options: `comm_layers`, `num_heads`, `dilations`, `dilation_sampler` and `layer_norm`.

    Attributes:
        out_width: Size of each agent's output: its input, followed by each layer's output.
    """

    def __init__(self, width: int, **options: Any) -> None:
        super().__init__()
        self.block = DilatedAttention(width, NetworkOptions(**options))
        self.out_width = self.block.out_width

    def forward(self, x: Tensor, neighbors: Tensor, position: Tensor | None = None) -> Tensor:
        """Return the `[..., N, out_width]` features after communication.

        Args:
            x: `[..., N, width]` features.
            neighbors: `[..., N, K]` indices of other agents, nearest first, padded with -1.
            position: `[..., N, P]` grid coordinates, which `dilation_sampler="window"` needs.
        """
        fields = {"neighbors": neighbors.short(), "position": position, "obs": x}
        rows = {k: v.reshape(1, -1, *v.shape[-2:]) for k, v in fields.items() if v is not None}
        features = rows.pop("obs")
        step = build_time_step(features, torch.ones_like(features[..., 0]).bool(), **rows)
        return self.block(features, step).features.view(*x.shape[:-1], -1)


class QMIXMixer(MonotonicMixer):
    """QMIX's monotonic mixer, which maps `[..., N]` values and a `[..., S]` state to `[..., 1]`.

    Args:
        num_agents: N.
        state_size: S.
        **options: `mixer_dim`, `hypernet_dim`, `mixer_residual` and `bound_mixer_state`.
    """

    def __init__(self, num_agents: int, state_size: int, **options: Any) -> None:
        super().__init__(Dims(num_agents, 0, 0, state=state_size), MixerOptions(**options))


class COMACritic(torch.nn.Module):
    """COMA's centralized critic: each agent's Q-values, given the other agents' actions.

    It reads the environment's global state, or else the concatenated observations.

    Args:
        observation_space: That of a `TeamAsOneAgent`.
        action_space: That of a `TeamAsOneAgent` with discrete actions.
        **options: `critic_hiddens` and `teammate_scale`.
    """

    def __init__(self, observation_space: Space, action_space: Space, **options: Any) -> None:
        super().__init__()
        dims = _get_discrete_dims(observation_space, action_space, "COMA's counterfactuals")
        # The actor only describes and preprocesses the inputs, so its network is removed.
        self.inputs = GraphActor(observation_space, action_space, communication=None)
        self.critic = ActionCritic(self.inputs, ActionCriticOptions(**options), dims.central)
        del self.inputs.networks[0]

    def forward(self, obs: TensorDict, actions: Tensor) -> Tensor:
        """Return `[..., N, A]` Q-values. An agent's row does not depend on its own action.

        Args:
            obs: `batch[Columns.OBS]`.
            actions: `[..., N]` action indices.
        """
        step = self.inputs.read_step(obs)
        one_hot = self.inputs.encode_action(to_time_major(actions, obs))
        context = self.critic.encode_context(step, step.hidden_state, one_hot)
        return to_batch_major(self.critic.compute_all_q_values(context), obs)

    def compute_advantages(self, obs: TensorDict, actions: Tensor, probs: Tensor) -> Tensor:
        """Return the `[..., N]` counterfactual advantages of `actions`.

        Args:
            obs: `batch[Columns.OBS]`.
            actions: `[..., N]` action indices.
            probs: The policy's `[..., N, A]` action probabilities.
        """
        advantages = compute_counterfactual_advantages(self(obs, actions), probs)
        return gather_action_values(advantages, actions)


def _get_discrete_dims(observation_space: Space, action_space: Space, subject: str) -> Dims:
    if (dims := get_dims(observation_space, action_space)).continuous:
        raise UserError(f"{subject} need discrete actions, but the action space is {action_space}.")
    return dims
