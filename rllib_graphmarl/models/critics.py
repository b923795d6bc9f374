"""Critics, which estimate a value for each agent.

A critic has no GRU: it takes the actor's hidden state as input. It runs in two stages, encoder and
head, so that evaluating another action of one agent repeats only the head.
"""

from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor, nn

from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.models.actor import Actor
from rllib_graphmarl.models.agent_network import Trunk, build_agent_module, combine_dueling_streams
from rllib_graphmarl.models.communication.bidirectional import BidirectionalRNN
from rllib_graphmarl.models.image_encoder import ImageEncoder
from rllib_graphmarl.models.layers import MLP, Dense, LayerNorm, apply_modules, build_mlp
from rllib_graphmarl.models.options import Widths
from rllib_graphmarl.utils.options import Options, PositiveFloat


class CriticOptions(Options):
    critic_hiddens: Widths = [128, 128]
    """Sizes of the critic's hidden layers."""


class ActionCriticOptions(CriticOptions):
    teammate_scale: PositiveFloat = 1.0
    """Scale of teammates' actions in a centralized critic's input. Lower it to reduce noise."""


class Critic(nn.Module):
    """A state-value critic.

    Args:
        actor: Provides the sizes and network options.
        options: The critic's options.
        state_size: Size of the global state, for a centralized critic. With 0, the critic uses
            the actor's communication class instead.
        output_size: Outputs per agent.
    """

    def __init__(
        self, actor: Actor, options: CriticOptions, state_size: int = 0, output_size: int = 1
    ) -> None:
        super().__init__()
        actor_options, num_agents = actor.options, actor.dims.agents
        (width, *hiddens), layer_norm = options.critic_hiddens, actor_options.layer_norm
        block = None if state_size else actor_options.get_communication_classes()[0]
        self.trunk = block and Trunk(
            actor.input_size, num_agents, actor_options, block, actor.images, allow_gru=False
        )
        self.image_encoder = ImageEncoder(actor.input_size, () if block else actor.images)
        input_size = (self.trunk or self.image_encoder).out_width + _get_hidden_state_size(actor)
        build_encoder = partial(Dense, input_size, width)
        self.agent_encoder = build_agent_module(build_encoder, num_agents, actor_options)
        self.state_encoder = ImageEncoder(state_size, actor.state_images if state_size else ())
        state_size = self.state_encoder.out_width
        self.state = Dense(state_size, width) if state_size else None
        # Under Adam, a layer's output changes in proportion to its input size, so an unscaled
        # large state would dominate the agent's features.
        self.state_scale = min(1, input_size / (state_size or 1))

        def build_head() -> nn.Module:
            norm = [LayerNorm(width)] if layer_norm else []
            mlp = build_mlp(width, hiddens, output_size, layer_norm=layer_norm)
            return MLP(*norm, nn.ReLU(), *mlp)

        self.head = build_agent_module(build_head, num_agents, actor_options)

    def encode_state(self, step: TimeStep[Tensor], hidden_state: Tensor) -> Tensor:
        """Return the `[T, B, N, H]` first-layer pre-activation, without any action's term."""
        x = self.agent_encoder(self._build_input(step, hidden_state))
        if self.state is None:
            return x
        return x + self.state(self.state_encoder(step.state) * self.state_scale)[..., None, :]

    def forward(self, step: TimeStep[Tensor], hidden_state: Tensor) -> Float[Tensor, "T B N"]:
        if self.state:
            return self.head(self.encode_state(step, hidden_state))[..., 0]
        x = self._build_input(step, hidden_state)
        return apply_modules([self.agent_encoder, self.head], x)[..., 0]

    def _build_input(self, step: TimeStep[Tensor], hidden_state: Tensor) -> Tensor:
        x = self.trunk(step).values if self.trunk else self.image_encoder(step.obs)
        return torch.cat([x, hidden_state.detach()], dim=-1) if hidden_state.shape[-1] else x


class ActionValues(nn.Module):
    """The interface of an action-value critic."""

    head: nn.Module

    def encode_context(self, step: TimeStep[Tensor], hidden: Tensor, actions: Tensor) -> Tensor:
        """Encode everything but each agent's own action.

        Args:
            step: A preprocessed `[T, B]` step.
            hidden: The actor's hidden state after `step`.
            actions: All agents' encoded actions, `[T, B, N, A]`.
        """
        raise NotImplementedError

    def compute_q_values(
        self, context: Tensor, action: Float[Tensor, "... T B N A"], step: TimeStep[Tensor]
    ) -> Float[Tensor, "... T B N"]:
        """Return the Q-value of each agent's encoded `action`, given `encode_context`'s result."""
        raise NotImplementedError

    def compute_all_q_values(self, context: Tensor) -> Float[Tensor, "T B N A"]:
        """Return the Q-value of every discrete action, given `encode_context`'s result."""
        return combine_dueling_streams(self.head(context))


class ActionCritic(Critic, ActionValues):
    """An action-value critic. If centralized, its input includes the teammates' actions.

    Args:
        actor: Provides the sizes and network options.
        options: The critic's options.
        state_size: Size of the global state, or 0 for a decentralized critic.
    """

    def __init__(self, actor: Actor, options: ActionCriticOptions, state_size: int = 0) -> None:
        dims, width = actor.dims, options.critic_hiddens[0]
        super().__init__(actor, options, state_size, _get_output_size(actor))
        self.teammates = PerTeammate(dims.agents, dims.actions, width) if state_size else None
        self.teammate_scale = options.teammate_scale
        self.own_action = Dense(dims.actions, width) if dims.continuous else None

    def add_teammate_actions(
        self, encoding: Tensor, actions: Float[Tensor, "T B N A"], step: TimeStep[Tensor]
    ) -> Float[Tensor, "T B N H"]:
        """Add the term of the teammates' `actions` to `encoding`, the result of `encode_state`."""
        if self.teammates is None:
            return encoding
        return encoding + self.teammates(actions * (self.teammate_scale * step.senders[..., None]))

    def encode_context(self, step: TimeStep[Tensor], hidden: Tensor, actions: Tensor) -> Tensor:
        return self.add_teammate_actions(self.encode_state(step, hidden), actions, step)

    def compute_q_values(self, context: Tensor, action: Tensor, step: TimeStep[Tensor]) -> Tensor:
        if self.own_action is None:
            return (self.compute_all_q_values(context) * action).sum(-1)
        return self.head(context + self.own_action(action))[..., 0]


class PerTeammate(nn.Module):
    """A linear map of the joint action that excludes each agent's own action."""

    def __init__(self, num_agents: int, num_actions: int, width: int) -> None:
        super().__init__()
        shape, bound = (num_agents, num_actions, width), (num_agents * num_actions) ** -0.5
        self.weight = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))

    def forward(self, actions: Float[Tensor, "T B N A"]) -> Float[Tensor, "T B N H"]:
        terms = torch.einsum("...na,nah->...nh", actions, self.weight)
        return terms.sum(-2, keepdim=True) - terms


class BidirectionalCritic(ActionValues):
    """BiCNet's critic: a bidirectional GRU over the agents' observations and actions.

    It takes the arguments of `ActionCritic`, and ignores `state_size`.
    """

    def __init__(self, actor: Actor, options: CriticOptions, state_size: int = 0) -> None:
        super().__init__()
        layer_norm, width = actor.options.layer_norm, options.critic_hiddens[-1]
        self.image_encoder = ImageEncoder(actor.input_size, actor.images)
        input_size = (
            self.image_encoder.out_width + _get_hidden_state_size(actor) + actor.dims.actions
        )
        self.continuous = actor.dims.continuous
        self.encoder = build_mlp(input_size, options.critic_hiddens, layer_norm=layer_norm)
        self.channel = BidirectionalRNN(width, actor.options)
        output_size = _get_output_size(actor)
        self.head = build_mlp(self.channel.out_width, [width], output_size, layer_norm=layer_norm)

    def encode_context(self, step: TimeStep[Tensor], hidden: Tensor, actions: Tensor) -> Tensor:
        return torch.cat([self.image_encoder(step.obs), hidden.detach()], dim=-1)

    def compute_q_values(self, context: Tensor, action: Tensor, step: TimeStep[Tensor]) -> Tensor:
        encoded = self.encoder(torch.cat([context, action * step.senders[..., None]], dim=-1))
        features = self.channel(encoded, step).features
        if self.continuous:
            return self.head(features)[..., 0]
        return (self.compute_all_q_values(features) * action).sum(-1)


def _get_hidden_state_size(actor: Actor) -> int:
    return actor.networks[0].trunk.hidden_state_size


def _get_output_size(actor: Actor) -> int:
    return 1 if actor.dims.continuous else 1 + actor.dims.actions
