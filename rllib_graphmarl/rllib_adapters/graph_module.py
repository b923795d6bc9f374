"""The agent network as RLModules for RLlib's built-in PPO, APPO, IMPALA and DQN."""

from difflib import get_close_matches
from typing import Any, ClassVar

import torch
from ray.rllib.algorithms.dqn.default_dqn_rl_module import (
    QF_NEXT_PREDS,
    QF_PREDS,
    QF_TARGET_NEXT_PREDS,
)
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.utils import make_target_network
from ray.rllib.core.rl_module import apis
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.utils.schedules.scheduler import Scheduler
from torch import Tensor, nn

from rllib_graphmarl.losses.mixing import MaskedMixer, mix_q_values
from rllib_graphmarl.models.actor import select_greedy_actions
from rllib_graphmarl.models.critics import Critic, CriticOptions
from rllib_graphmarl.models.mixers import MixerOptions
from rllib_graphmarl.models.policy_actor import PolicyNetworkOptions
from rllib_graphmarl.models.q_actors import QNetworkOptions
from rllib_graphmarl.rllib_adapters.networks import GCRLEDAEnsemble, GraphActor, TeamActor
from rllib_graphmarl.rllib_adapters.observations import TensorDict, to_batch_major, to_time_major
from rllib_graphmarl.utils.errors import UserError, make_unknown_name_error
from rllib_graphmarl.utils.options import Options
from rllib_graphmarl.utils.registry import MIXERS

type Batch = dict[str, Any]


class TeamModule(TorchRLModule, apis.TargetNetworkAPI):
    """The option parsing, state and target networks that both modules share."""

    actor: TeamActor
    model_config: dict[str, Any]
    trained_names: ClassVar[tuple[str, ...]] = ("actor",)
    """The attributes that have a target network."""

    def get_initial_state(self) -> dict[str, Tensor]:
        return self.actor.get_initial_state()

    def make_target_networks(self) -> None:
        targets = {name: make_target_network(getattr(self, name)) for name in self.trained_names}
        self.targets = nn.ModuleDict(targets)

    def get_target_network_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(getattr(self, name), target) for name, target in self.targets.items()]

    def _split_options(self, *classes: type[Options]) -> list[dict[str, Any]]:
        """Return the entries of `model_config` that are options of each of `classes`."""
        defaults = vars(DefaultModelConfig())
        config = self.model_config = {"max_seq_len": defaults["max_seq_len"]} | (
            self.model_config or {}
        )
        if "twin_q" in config:
            raise UserError(f"SAC and CQL cannot train {type(self).__name__}. Use PPO or maddpg.")
        names = [name for cls in classes for name in cls.get_option_types()]
        # RLlib and its algorithms add other keys, so only near matches of an option are rejected.
        for key in config.keys() - names - defaults.keys():
            if get_close_matches(key, names, cutoff=0.8):
                raise make_unknown_name_error(f"{type(self).__name__} option", key, names)
        return [{k: v for k, v in config.items() if k in cls.get_option_types()} for cls in classes]


class GraphModule(TeamModule, apis.ValueFunctionAPI):
    """A `GraphActor` and a critic, for RLlib's PPO, APPO and IMPALA on a `TeamAsOneAgent`.

    Pass it to RLlib as `RLModuleSpec(GraphModule, model_config=...)`.

    Args:
        observation_space: That of a `TeamAsOneAgent`.
        action_space: That of a `TeamAsOneAgent`.
        model_config: Network and critic options, such as `communication` and `use_gru`, and
            RLlib's `max_seq_len`.
    """

    def setup(self) -> None:
        actor_options, critic_options = self._split_options(PolicyNetworkOptions, CriticOptions)
        if "double_q" in self.model_config:
            raise UserError("DQN needs Q-values, which GraphModule lacks. Use GraphQModule.")
        self.actor = GraphActor(self.observation_space, self.action_space, **actor_options)
        self.critic = Critic(self.actor, CriticOptions(**critic_options))
        self.action_dist_cls = self.actor.action_dist_cls

    def compute_values(self, batch: Batch, embeddings: Tensor | None = None) -> Tensor:
        """Return `[B]` or `[B, T]` team values: the mean over agents, with 0 for inactive ones."""
        step = self.actor.read_step(batch[Columns.OBS], batch.get(Columns.STATE_IN))
        with torch.no_grad():
            trunk = self.actor.networks[0].trunk
            hidden_state = (trunk(step) if trunk.hidden_state_size else step).hidden_state
        values = (self.critic(step, hidden_state) * step.active).mean(-1)
        return to_batch_major(values, batch[Columns.OBS])

    def forward_target(self, batch: Batch) -> Batch:
        inputs, _ = self.targets["actor"](batch[Columns.OBS], batch.get(Columns.STATE_IN))
        return {apis.TARGET_NETWORK_ACTION_DIST_INPUTS: inputs}

    def _forward(self, batch: Batch, **_: object) -> Batch:
        inputs, state = self.actor(batch[Columns.OBS], batch.get(Columns.STATE_IN))
        return _add_state({Columns.ACTION_DIST_INPUTS: inputs}, state)


class GraphQModule(TeamModule):
    """Per-agent Q-networks and a mixer, for RLlib's DQN on a `TeamAsOneAgent`.

    Each agent selects its own action, so the cost is linear in the number of agents. The members
    of an ensemble train on disjoint rows of each batch, and share the mixer.

    Args:
        observation_space: That of a `TeamAsOneAgent`.
        action_space: That of a `TeamAsOneAgent` with discrete actions.
        model_config: The options of `GCRLEDAEnsemble`, RLlib's `max_seq_len`, and `mixer` with its
            options: `sum` by default, or `monotonic` for QMIX.
    """

    trained_names = ("actor", "mixer")

    def setup(self) -> None:
        actor_options, mixer_options = self._split_options(QNetworkOptions, MixerOptions)
        if "epsilon" not in self.model_config:
            raise UserError("Only DQN trains GraphQModule. For PPO or APPO, use GraphModule.")
        if (num_atoms := self.model_config.get("num_atoms", 1)) != 1:
            raise UserError(f"GraphQModule needs num_atoms=1, but num_atoms is {num_atoms}.")
        self.actor = GCRLEDAEnsemble(self.observation_space, self.action_space, **actor_options)
        options = MixerOptions(**mixer_options)
        mixer = MIXERS.get(options.mixer or "sum")(self.actor.dims, options)
        self.mixer = MaskedMixer(mixer, self.actor.dims)
        self.epsilon_schedule = Scheduler(self.model_config["epsilon"], framework="torch")

    def forward_target(self, batch: Batch) -> Batch:
        obs, state = batch[Columns.NEXT_OBS], batch.get(Columns.NEXT_STATE_IN)
        scores = q = _select_members(self.targets["actor"](obs, state).values)
        if self.model_config.get("double_q"):
            scores = _select_members(self.actor(obs, state).values)
        actions = select_greedy_actions(scores, obs["action_mask"].bool())
        return {QF_PREDS: self._mix_values(self.targets["mixer"], q, actions, obs)}

    def _forward(self, batch: Batch, epsilon: float = 0, **_: object) -> Batch:
        q, state = self.actor(batch[Columns.OBS], batch.get(Columns.STATE_IN))
        scores = q.amax(-1)
        explores = torch.rand_like(scores[..., :1]) < epsilon
        scores = torch.where(explores, torch.rand_like(scores), scores)
        actions = select_greedy_actions(scores, batch[Columns.OBS]["action_mask"].bool())
        return _add_state({Columns.ACTIONS: actions}, state)

    def _forward_exploration(self, batch: Batch, t: int = 0, **_: object) -> Batch:
        self.epsilon_schedule.update(t)
        return self._forward(batch, self.epsilon_schedule.get_current_value())

    def _forward_train(self, batch: Batch, **_: object) -> Batch:
        obs, actions = batch[Columns.OBS], batch[Columns.ACTIONS]
        # A replay buffer that samples single transitions drops the states, which become zeros.
        if any(not state.any() for state in batch.get(Columns.NEXT_STATE_IN, {}).values()):
            raise UserError(
                "With use_gru or clusters, DQN must replay sequences. Set "
                "config.rl_module(model_config={'max_seq_len': 20}) and "
                "config.training(replay_buffer_config={'type': 'EpisodeReplayBuffer'})."
            )
        q = _select_members(self.actor(obs, batch.get(Columns.STATE_IN)).values)
        with torch.no_grad():
            next_value = self.forward_target(batch)[QF_PREDS]
        # DQN's loss gathers one scalar action from a table of Q-values. The table has a single
        # column, the team value of the joint action, so the index in the batch must be 0.
        batch[Columns.ACTIONS] = torch.zeros_like(actions[..., 0])
        value = self._mix_values(self.mixer, q, actions, obs)
        return {QF_PREDS: value, QF_NEXT_PREDS: next_value, QF_TARGET_NEXT_PREDS: next_value}

    def _mix_values(self, mixer: nn.Module, q: Tensor, actions: Tensor, obs: TensorDict) -> Tensor:
        step = self.actor.read_step(obs)
        q, actions = to_time_major(q, obs), to_time_major(actions, obs)
        return to_batch_major(mix_q_values(mixer, q, actions, step.active, step), obs)


def _select_members(q: Tensor) -> Tensor:
    """Return the Q-values of ensemble member `row % members` for each row of the batch."""
    rows = torch.arange(len(q), device=q.device)
    return q[rows, ..., rows % q.shape[-1]]


def _add_state(outputs: Batch, state: TensorDict) -> Batch:
    return outputs | {Columns.STATE_OUT: state} if state else outputs
