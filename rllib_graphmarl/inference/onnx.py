"""Exports a policy as one ONNX model, which computes one time step of one environment."""

import json
import logging
import warnings
from collections.abc import Mapping
from contextlib import redirect_stderr
from io import StringIO
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor, nn

from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.data.time_step import build_time_step
from rllib_graphmarl.inference.details import flatten_attention
from rllib_graphmarl.models.actor import Actor
from rllib_graphmarl.models.communication.graph_layers import MultiHeadAttention
from rllib_graphmarl.models.q_actors import TableActor
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.imports import import_reference

FORMAT = 1


def export_onnx_model(
    spec: TeamSpec,
    actors: Mapping[str, Actor],
    *,
    deterministic: bool = False,
    details: bool = False,
) -> bytes:
    """Return the serialized ONNX model of a policy.

    With several groups, the name of each input and output begins with `GROUP/`.

    Args:
        spec: The agents and spaces of the training environment.
        actors: The trained actor of each group.
        deterministic: Whether a stochastic policy selects its mode instead of sampling.
        details: Whether to add outputs for the Q-values and attention weights that a policy has.
    """
    import_reference("onnxscript:opset18")  # If it is missing, the error names the extra.
    groups = {
        name: GroupModel(spec, name, actor, deterministic, details)
        for name, actor in actors.items()
    }
    examples: dict[str, Tensor] = {}
    dynamic_shapes, output_names = [], []
    for index, (name, group) in enumerate(groups.items()):
        prefix = f"{name}/" * (len(groups) > 1)
        dynamic_axes = {0: f"agents_{index}"} if group.supports_any_team_size else {}
        examples |= {prefix + key: value for key, value in group.examples.items()}
        dynamic_shapes += [dynamic_axes] * len(group.examples)
        with torch.random.fork_rng(devices=[]):
            output_names += [prefix + key for key in group(group.examples)]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
        program = torch.onnx.export(
            TeamModel(groups).eval(),
            (list(examples.values()),),
            input_names=list(examples),
            output_names=output_names,
            dynamic_shapes=(dynamic_shapes,),
            custom_translation_table={torch.ops.aten._cdist_forward.default: _translate_cdist},
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with local file paths.
    members = {name: [spec.agents[i] for i in spec.groups[name]] for name in groups}
    program.model.metadata_props.update(graphmarl_format=str(FORMAT), agents=json.dumps(members))
    return program.model_proto.SerializeToString()


def _translate_cdist(first: Any, second: Any, p: float, compute_mode: int | None = None) -> Any:
    """Build `torch.cdist` from ONNX operators; the exporter has no translation for it."""
    op = import_reference("onnxscript:opset18")
    differences = op.Sub(op.Unsqueeze(first, [-2]), op.Unsqueeze(second, [-3]))
    return op.ReduceL2(differences, [-1], keepdims=0)


class TorchNoise:
    """A `NoiseSource` that exports to ONNX's random operators."""

    def standard_exponential(self, size: tuple[int, ...], dtype: DTypeLike, /) -> Tensor:
        return -(1 - torch.rand(size)).clamp(min=1e-20).log()

    def standard_normal(self, size: tuple[int, ...], dtype: DTypeLike, /) -> Tensor:
        return torch.randn(size)


class TeamModel(nn.Module):
    """Runs the model of each group on its part of a flat list of inputs."""

    def __init__(self, groups: Mapping[str, GroupModel]) -> None:
        super().__init__()
        self.groups: Any = nn.ModuleList(groups.values())

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        iterator = iter(inputs)
        outputs = [g({name: next(iterator) for name in g.examples}) for g in self.groups]
        return [tensor for group_outputs in outputs for tensor in group_outputs.values()]


class GroupModel(nn.Module):
    """One group's actor, with named inputs and outputs.

    The `memory` input concatenates the hidden state, the last action, and a flag that is 1 if the
    agent was active in the previous step.
    """

    def __init__(
        self, spec: TeamSpec, group: str, actor: Actor, deterministic: bool, details: bool
    ) -> None:
        super().__init__()
        options, dims, members = actor.options, actor.dims, spec.groups[group]
        self.actor, self.has_details, layout = actor, details, actor.layout
        self.noise = TorchNoise() if actor.is_stochastic and not deterministic else None
        self.is_stateful = bool(actor.hidden_state_size or options.observe_last_action)
        blocks = list(filter(None, options.get_communication_classes()))
        if isinstance(actor, TableActor):
            raise UserError("A tabular policy has no ONNX form. Use load_policy.")
        if spec.is_turn_based and (self.is_stateful or blocks or actor.is_centralized):
            raise UserError(
                "A turn-based policy that is stateful or communicates has no ONNX form. "
                "Use load_policy."
            )
        scaling = np.stack([spec.action_codecs[i].get_scaling(layout) for i in members], 1)
        is_uniform = bool((scaling == scaling[:, :1]).all())
        self.scaling = nn.Buffer(torch.from_numpy(scaling[:, :1] if is_uniform else scaling))
        self.has_rounding = bool(scaling[2].any())
        is_sparse = all(issubclass(block, MultiHeadAttention) for block in blocks)
        is_sparse &= not actor.is_centralized
        self.supports_any_team_size = (
            actor.supports_any_team_size and is_uniform and is_sparse and dims.agents > 1
        )

        def make_zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(dims.agents, *shape, dtype=dtype)

        self.examples = {"obs": make_zeros(max(spec.space_sizes[i] for i in members))}
        if layout.discrete:
            self.examples["action_mask"] = ~make_zeros(layout.num_logits, dtype=torch.bool)
        if self.is_stateful or not is_sparse:
            self.examples["active"] = ~make_zeros(dtype=torch.bool)
        if self.is_stateful:
            action_size = 1 if layout.is_index else dims.actions
            self.examples["memory"] = make_zeros(actor.hidden_state_size + action_size + 1)
        if options.uses_graph():
            self.examples["neighbors"] = make_zeros(options.max_neighbors, dtype=torch.int64)
            if options.dilation_sampler == "window" or options.cluster_by == "position":
                self.examples["position"] = make_zeros(spec.position_size)
        if getattr(options, "trigger", None):
            self.examples["reward"] = make_zeros()

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        actor, dims, obs = self.actor, self.actor.dims, inputs["obs"]
        layout, (offset, factor, is_integer) = actor.layout, self.scaling
        count = len(layout.discrete)
        masks = [inputs["action_mask"]] if count else []
        masks += [(factor[:, count:] != 0).expand(obs.shape[0], -1)] if dims.continuous else []
        active = inputs.get("active", torch.ones_like(obs[:, 0], dtype=torch.bool))
        memory = inputs.get("memory", obs[:, :1])
        last_action = memory[:, actor.hidden_state_size : -1]
        if self.is_stateful and layout.is_index:
            last_action = last_action[:, 0].long()
        step = build_time_step(
            nn.functional.pad(obs, (0, dims.obs - obs.shape[1])),
            active,
            is_first=active & (memory[:, -1] == 0),
            action_mask=torch.cat(masks, dim=1),
            action=last_action,
            done=torch.tensor(False),
            hidden_state=memory[:, : actor.hidden_state_size],
            **{key: inputs[key] for key in ("neighbors", "position", "reward") if key in inputs},
        ).map_fields(lambda field: field[None, None])
        output = actor.select_actions(actor.preprocess_step(step), self.noise)
        action = output.action[0, 0]
        parameters = {name: values[0, 0] for name, values in output.distribution.items()}
        decoded = layout.decode_actions(action)
        if dims.continuous:
            scaled = offset + factor * decoded
            outputs = {
                "action": scaled.round().where(is_integer != 0, scaled)
                if self.has_rounding
                else scaled
            }
            offset, factor = offset[:, count:], factor[:, count:]
            parameters["action_mean"] = offset + factor * parameters["action_mean"]
            parameters["action_std"] = factor * parameters["action_std"]
        else:
            outputs = {"action": (offset[:, 0] if layout.is_index else offset).long() + decoded}
        if self.is_stateful:
            last_action = action[:, None].float() if layout.is_index else action
            parts = [output.hidden_state[0, 0], last_action, active[:, None].float()]
            outputs["next_memory"] = torch.cat(parts, dim=1)
        if self.has_details and output.q_values is not None:
            parameters["q_values"] = output.q_values[0, 0]
        if self.has_details and (attention := flatten_attention(output, (0, 0))):
            parameters["attention_sources"], parameters["attention"] = attention
        return outputs | parameters
