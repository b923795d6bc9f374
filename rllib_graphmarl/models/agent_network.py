"""The network that every agent of a group runs: encoder, GRU, communication block, head."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from rllib_graphmarl.data.specs import Dims
from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.kernels.dispatch import can_fuse
from rllib_graphmarl.models.communication.base import Attention, Communication, Messages
from rllib_graphmarl.models.encoder import FieldEncoder
from rllib_graphmarl.models.image_encoder import ImageEncoder
from rllib_graphmarl.models.layers import Dense, PerAgent, apply_modules, build_mlp
from rllib_graphmarl.models.options import NetworkOptions
from rllib_graphmarl.models.recurrent import GRU

MAX_DUELING_MATRIX_SIZE = 32
"""Up to this many actions, a matrix product is faster on the CPU than a mean over them."""


class NetworkOutput(NamedTuple):
    values: Float[Tensor, "T B N outputs"]
    hidden_state: Float[Tensor, "T B N M"]
    """Each agent's hidden state after each step."""
    attention: Attention | None
    metrics: Mapping[str, Float[Tensor, "T B N"]]


def build_agent_module(
    build: Callable[[], nn.Module], num_agents: int, options: NetworkOptions
) -> nn.Module:
    """Call `build` once if `options.share_parameters` is True, otherwise once per agent."""
    return build() if options.share_parameters else PerAgent(build, num_agents)


def build_input_encoder(
    input_size: int, dims: Dims, options: NetworkOptions
) -> FieldEncoder | ImageEncoder:
    """Build the module that the `encoder` option puts before a network's hidden layers."""
    if options.get_encoder_class():
        return FieldEncoder(input_size, dims, options)
    return ImageEncoder(input_size, options.select_images(dims))


class Trunk(nn.Module):
    """An agent network without its head.

    The hidden state is the previous input, if the communication block needs it, then the GRU's.

    Args:
        input_size: Size of an agent's input.
        dims: The group's sizes.
        options: The network options.
        block: The communication class, if any.
        state_start: This trunk's first column in `TimeStep.hidden_state`.
        allow_gru: False ignores `options.use_gru`.
    """

    def __init__(
        self,
        input_size: int,
        dims: Dims,
        options: NetworkOptions,
        block: type[Communication] | None,
        *,
        state_start: int = 0,
        allow_gru: bool = True,
    ) -> None:
        super().__init__()
        hiddens, width = options.fcnet_hiddens, options.fcnet_hiddens[-1]
        use_gru, build_gru = options.use_gru and allow_gru, partial(GRU, width, width)

        def build_encoder() -> nn.Module:
            encoder = build_input_encoder(input_size, dims, options)
            mlp = build_mlp(encoder.out_width, hiddens, **options.get_layer_options())
            is_identity = isinstance(encoder, ImageEncoder) and not encoder.images
            return mlp if is_identity else nn.Sequential(encoder, mlp)

        self.encoder = build_agent_module(build_encoder, dims.agents, options)
        self.gru = build_agent_module(build_gru, dims.agents, options) if use_gru else None
        self.communication = block(width, options) if block else None
        self.out_width = self.communication.out_width if self.communication else width
        self.stored_input_size = input_size if block and block.uses_previous_encoding else 0
        self.hidden_state_size = self.stored_input_size + width * use_gru
        self.hidden_state_columns = slice(state_start, state_start + self.hidden_state_size)

    def forward(self, step: TimeStep[Tensor]) -> NetworkOutput:
        """Unroll over a `[T, B]` step from the hidden state of its first row, or from zeros."""
        x = encoding = self.encoder(step.obs)
        hidden_state, kwargs = x[..., :0], {}
        if self.gru is not None:
            initial_state = self._get_initial_state(step)[..., self.stored_input_size :]
            x = hidden_state = self.gru(x, initial_state, step.is_first[..., None])
        if self.stored_input_size:
            kwargs = {"encoding": encoding, "previous": self._encode_previous(step, encoding)}
            hidden_state = torch.cat([step.obs, hidden_state], dim=-1)
        messages = self.communication(x, step, **kwargs) if self.communication else Messages(x)
        return NetworkOutput(messages.features, hidden_state, messages.attention, messages.metrics)

    @torch.no_grad()
    def _encode_previous(self, step: TimeStep[Tensor], encoding: Tensor) -> Tensor:
        """Encode the previous input again: a stored encoding would come from older weights."""
        initial = self.encoder(self._get_initial_state(step)[None, ..., : self.stored_input_size])
        return torch.where(step.is_first[..., None], encoding, torch.cat([initial, encoding[:-1]]))

    def _get_initial_state(self, step: TimeStep[Tensor]) -> Float[Tensor, "B N M"]:
        if step.hidden_state.shape[-1]:
            return step.hidden_state[0, ..., self.hidden_state_columns]
        return step.obs.new_zeros(*step.obs.shape[1:-1], self.hidden_state_size)


class AgentNetwork(nn.Module):
    """A trunk and a head that outputs Q-values, logits or action means.

    Args:
        trunk: Computes the head's input.
        dims: The group's sizes.
        options: The network options.
        dueling: Whether the head predicts a state value and advantages.
    """

    def __init__(self, trunk: Trunk, dims: Dims, options: NetworkOptions, *, dueling: bool) -> None:
        super().__init__()
        self.trunk, self.dueling = trunk, dueling
        block, output_size = trunk.communication, dims.actions + dueling
        build_head = block.build_head if block else partial(Dense, trunk.out_width)
        self.head = build_agent_module(partial(build_head, output_size), dims.agents, options)

    def forward(self, step: TimeStep[Tensor]) -> NetworkOutput:
        trunk = self.trunk
        if trunk.gru is None and trunk.communication is None:
            values = apply_modules([trunk.encoder, self.head], step.obs)
            output = NetworkOutput(values, step.obs[..., :0], None, {})
        else:
            output = trunk(step)
            values = self.head(output.values)
        return output._replace(values=combine_dueling_streams(values) if self.dueling else values)


def combine_dueling_streams(outputs: Float[Tensor, "... 1+A"]) -> Float[Tensor, "... A"]:
    """Return Q-values from `outputs`: the state value, followed by each action's advantage."""
    num_actions = outputs.shape[-1] - 1
    if can_fuse(outputs) and num_actions <= MAX_DUELING_MATRIX_SIZE:
        return outputs @ _build_dueling_matrix(num_actions)
    return _add_centered_advantages(outputs)


@cache
@torch.inference_mode(mode=False)
def _build_dueling_matrix(num_actions: int) -> Float[Tensor, "1+A A"]:
    return _add_centered_advantages(torch.eye(1 + num_actions, dtype=torch.float32, device="cpu"))


def _add_centered_advantages(outputs: Tensor) -> Tensor:
    value, advantage = outputs[..., :1], outputs[..., 1:]
    return advantage + (value - advantage.mean(-1, keepdim=True))
