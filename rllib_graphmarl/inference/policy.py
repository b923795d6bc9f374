"""A trained policy that takes and returns PettingZoo's per-agent dicts."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch

from rllib_graphmarl.data.checks import check_step
from rllib_graphmarl.data.dict_reader import (
    AgentDict,
    DictReader,
    split_info_by_agent,
    split_keyed_info,
)
from rllib_graphmarl.data.graph import get_required_graph
from rllib_graphmarl.data.specs import TeamSpec, get_role
from rllib_graphmarl.data.time_step import TimeStep, build_time_step
from rllib_graphmarl.data.turns import TurnTracker
from rllib_graphmarl.inference.compatibility import check_compatibility
from rllib_graphmarl.inference.details import read_agent_details
from rllib_graphmarl.inference.episode_state import EpisodeState, make_initial_arrays, stack_states
from rllib_graphmarl.inference.policy_files import read_policy
from rllib_graphmarl.models.actor import Actor, ActorOutput
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.threads import limit_torch_threads

MAX_CACHED_TEAMS = 16


class PolicyOutput(NamedTuple):
    """One episode's result of `Policy.act_batch`.

    Args:
        actions: What `Policy.act` returns.
        state: The episode's hidden state, to pass with its next observations.
        details: If requested, a dict for each acting agent with those of `action_probs`,
            `action_mean`, `action_std`, `q_values` and `attention` that its policy has.
    """

    actions: Any
    state: EpisodeState
    details: dict[Hashable, dict[str, Any]]


class _EpisodeInput(NamedTuple):
    """One time step of one episode, keyed by str ids. `ids` maps them to the caller's."""

    ids: dict[str, Hashable]
    observations: AgentDict
    infos: AgentDict
    lists_alive: bool
    """`ids` holds exactly the alive agents."""
    tuple_length: int | None
    """The number of actions to return as a tuple. None: return a dict."""
    state: EpisodeState | None


def load_policy(path: str | PathLike[str], *, seed: int | None = None) -> Policy:
    """Load a saved policy. This needs neither Ray nor a GPU.

    Args:
        path: A run, checkpoint or policy directory, or its URI.
        seed: Seed of action sampling. None: a random seed.
    """
    return Policy(*read_policy(path), seed=seed)


class Policy:
    """Computes actions as in evaluation. See `load_policy`.

    Args:
        spec: The agents and spaces of the training environment, with ids as strings.
        actors: The trained actor of each group.
        seed: Seed of action sampling. None: a random seed.
    """

    def __init__(
        self, spec: TeamSpec, actors: Mapping[str, Actor], *, seed: int | None = None
    ) -> None:
        self.actors, self._training_spec = actors, spec
        self._teams: dict[tuple[str, ...], tuple[DictReader, dict[str, np.ndarray]]] = {}
        self._rng = np.random.default_rng(seed)
        self._graph_options = get_required_graph(actor.options for actor in actors.values())
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        """Clear the hidden state. Call it whenever the environment is reset.

        Args:
            seed: Reseeds action sampling. None: continue the current random stream.
        """
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self._state: EpisodeState | None = None

    def act(
        self,
        observations: AgentDict | Sequence[Any],
        infos: AgentDict | None = None,
        agents: Iterable[Hashable] | None = None,
        *,
        deterministic: bool = False,
    ) -> Any:
        """Compute the actions of one time step, and update the hidden state.

        Args:
            observations: Observations by agent id, or a Gymnasium environment's tuple.
            infos: Infos by agent id, or a Gymnasium environment's info. They provide action masks
                and the communication graph, and are required if the policy uses a graph.
            agents: The ids of the agents that are alive. None: all in `observations`. PettingZoo
                returns a final observation for an agent that is done, so pass `env.agents` where
                agents can die. Other agents neither act nor send messages.
            deterministic: Whether a stochastic policy selects its mode instead of sampling.

        Returns:
            Actions by agent id, or a tuple of actions for a tuple of observations. Agents whose
            group had a fixed policy in training get no action.
        """
        inputs = [observations], [infos], [agents], [self._state]
        ((actions, self._state, _),) = self.act_batch(*inputs, deterministic=deterministic)
        return actions

    def act_batch(
        self,
        observations: Sequence[AgentDict | Sequence[Any]],
        infos: Sequence[AgentDict | None] | None = None,
        agents: Sequence[Iterable[Hashable] | None] | None = None,
        states: Sequence[EpisodeState | None] | None = None,
        *,
        deterministic: bool = False,
        details: bool = False,
    ) -> list[PolicyOutput]:
        """Compute one time step of several episodes at once. The state of `act` is not used.

        Args:
            observations: The argument of `act` for each episode.
            infos: The same.
            agents: The same.
            states: Each episode's previous `PolicyOutput.state`. None starts an episode.
            deterministic: Whether a stochastic policy selects its mode instead of sampling.
            details: Whether to fill `PolicyOutput.details`.
        """
        if isinstance(observations, Mapping):
            raise UserError("`act_batch` takes a list with the observations of each episode.")
        columns: list[Any] = [observations]
        for name, values in {"infos": infos, "agents": agents, "states": states}.items():
            if isinstance(values, Mapping | EpisodeState) or len(values or observations) != len(
                observations
            ):
                raise UserError(f"`{name}` must be a list with one entry for each episode.")
            columns.append(values or [None] * len(observations))
        episodes = list(map(self._read_episode, *columns, strict=True))
        # Episodes with the same agents form one batch.
        batches: dict[tuple[str, ...], list[int]] = {}
        for index, episode in enumerate(episodes):
            extra_agents = episode.state.extra_agents if episode.state else ()
            known = self._get_team(extra_agents)[0].agent_indices
            extra_agents += tuple(name for name in episode.ids if name not in known)
            batches.setdefault(extra_agents, []).append(index)
        outputs: dict[int, PolicyOutput] = {}
        for extra_agents, indices in batches.items():
            batch = [episodes[index] for index in indices]
            results = self._run_batch(extra_agents, batch, deterministic, details)
            outputs.update(zip(indices, results, strict=True))
        return [outputs[index] for index in range(len(episodes))]

    def _read_episode(
        self, observations: Any, infos: Any, agents: Any, state: Any
    ) -> _EpisodeInput:
        tuple_length = None
        if not isinstance(observations, Mapping):
            observations = dict(enumerate(self._broadcast_observations(observations)))
            infos = split_info_by_agent(infos or {}, tuple_length := len(observations))
        if infos is None and self._graph_options:
            raise UserError("This policy reads its graph from `infos`. Pass `infos` to `act`.")
        if not isinstance(state, EpisodeState | None):
            raise UserError(f"A state must be None or a `PolicyOutput.state`, not {state!r:.60}.")
        ids = {str(agent): agent for agent in (observations if agents is None else agents)}
        observations = {name: observations[a] for name, a in ids.items() if a in observations}
        infos = dict(zip(ids, split_keyed_info(infos or {}, ids.values()).values(), strict=True))
        return _EpisodeInput(ids, observations, infos, agents is not None, tuple_length, state)

    def _run_batch(
        self,
        extra_agents: tuple[str, ...],
        episodes: list[_EpisodeInput],
        deterministic: bool,
        details: bool,
    ) -> Iterator[PolicyOutput]:
        reader, initial_arrays = self._get_team(extra_agents)
        spec, arrays = reader.spec, stack_states([e.state for e in episodes], initial_arrays)
        step, outputs = self._read_step(reader, episodes, arrays), dict[str, ActorOutput]()
        with limit_torch_threads(1), torch.inference_mode():
            for group, actor in self.actors.items():
                key, inputs = (
                    f"hidden_state/{group}",
                    spec.select_group(step, group, include_state=False),
                )
                tensors = actor.convert_step(inputs._replace(hidden_state=arrays[key]))
                rng = self._rng if actor.is_stochastic and not deterministic else None
                outputs[group] = actor.select_actions(actor.preprocess_step(tensors), rng)
                arrays[key] = outputs[group].hidden_state.cpu().numpy()[0]
        arrays["actions"] = spec.merge_group_actions(
            {g: o.action.cpu().numpy()[0] for g, o in outputs.items()}
        )
        arrays["was_active"] = step.active
        decoded = spec.action_layout.decode_actions(arrays["actions"])
        is_acting = (
            step.active & ~arrays["waiting"] if spec.is_turn_based else step.active
        ).tolist()
        for row, episode in enumerate(episodes):
            actions, agent_details = dict[Hashable, Any](), {}
            for group, actor in self.actors.items():
                members = spec.groups[group]
                member_ids = [episode.ids.get(str(spec.agents[i])) for i in members]
                for position, (i, agent) in enumerate(zip(members, member_ids, strict=True)):
                    if not is_acting[row][i]:
                        continue
                    actions[agent] = spec.to_env_action(i, decoded[row, i])
                    if details:
                        arguments = (0, row, position), spec.action_codecs[i], actor.layout
                        agent_details[agent] = read_agent_details(
                            outputs[group], *arguments, member_ids
                        )
            state = EpisodeState(
                extra_agents, {n: a[row : row + 1].copy() for n, a in arrays.items()}
            )
            length = episode.tuple_length
            result = actions if length is None else tuple(map(actions.get, range(length)))
            yield PolicyOutput(result, state, agent_details)

    def _broadcast_observations(self, observations: Any) -> Sequence[Any]:
        """Repeat an array for all agents if it has the shape of one agent's observation space."""
        spec = self._training_spec
        shape = spec.observation_spaces[0].shape
        is_shared = not isinstance(observations, tuple | list) and np.shape(observations) == shape
        return [observations] * len(spec.agents) if is_shared else observations

    def _read_step(
        self, reader: DictReader, episodes: list[_EpisodeInput], arrays: dict[str, np.ndarray]
    ) -> TimeStep[np.ndarray]:
        """Return the `[len(episodes)]` time step, and update the turn state in `arrays`."""
        spec, was_active, last_actions = reader.spec, arrays["was_active"], arrays["actions"]
        observations, infos = [e.observations for e in episodes], [e.infos for e in episodes]
        lists_alive = np.array([[episode.lists_alive] for episode in episodes])
        active, waiting, spawned = np.zeros((3, *was_active.shape), bool)
        reward = np.zeros(active.shape, np.float32)
        for row, episode in enumerate(episodes):
            for name, info in episode.infos.items():
                index = row, reader.agent_indices[name]
                active[index] = True
                spawned[index], reward[index] = info.get("new_life", False), info.get("reward", 0)
                if self._graph_options and "neighbors" in info:
                    info["neighbors"] = filter(
                        episode.ids.__contains__, map(str, info["neighbors"])
                    )
        if spec.is_turn_based:
            observed_mask = np.array([[a in obs for a in spec.agents] for obs in observations])
            waiting = was_active & ~observed_mask & (active | ~lists_alive)
            active &= observed_mask
        obs, mask = reader.read_observations(observations, infos, active)
        active &= lists_alive | mask.any(-1)  # A final observation often has no legal action.
        if spec.is_turn_based:
            turns = TurnTracker(spec, len(episodes))
            turns.waiting, turns.last_obs = arrays["waiting"], arrays["last_obs"]
            turns.fill_waiting_agents(obs, mask, waiting, last_actions)
            arrays["waiting"], arrays["last_obs"] = turns.waiting, turns.last_obs
            active |= waiting
        fields = {"action_mask": mask, "action": last_actions, "reward": reward}
        if options := self._graph_options:
            graph = reader.read_graph(infos, active, active, active & ~waiting, options)
            fields["neighbors"], fields["position"] = graph
        is_first, done = active & (spawned | ~was_active), np.zeros(len(episodes), bool)
        step = build_time_step(obs, active, is_first=is_first, done=done, **fields)
        check_step(step, spec)
        return step

    def _get_team(self, extra_agents: tuple[str, ...]) -> tuple[DictReader, dict[str, np.ndarray]]:
        """Return the reader and the initial state of the trained team plus `extra_agents`."""
        if (team := self._teams.get(extra_agents)) is None:
            spec = self._add_agents(extra_agents) if extra_agents else self._training_spec
            if len(self._teams) >= MAX_CACHED_TEAMS:
                self._teams.clear()
            team = self._teams[extra_agents] = (
                DictReader(spec),
                make_initial_arrays(spec, self.actors),
            )
        return team

    def _add_agents(self, new_agents: Sequence[str]) -> TeamSpec:
        """Add unknown agents, with the spaces and group of a trained agent of the same role."""
        old_spec = self._training_spec
        role_indices = {get_role(agent): i for i, agent in enumerate(old_spec.agents)}
        groups = {name: list(members) for name, members in old_spec.groups.items()}
        group_names, templates = list(groups), list(range(len(old_spec.agents)))
        for index, name in enumerate(new_agents, len(old_spec.agents)):
            if get_role(name) not in role_indices and len(role_indices) > 1:
                raise UserError(f"The policy was trained on no agent with the role of {name!r}.")
            templates.append(role_indices.get(get_role(name), 0))
            groups[group_names[old_spec.group_ids[templates[-1]]]].append(index)
        spec = replace(
            old_spec,
            agents=[*old_spec.agents, *new_agents],
            observation_spaces=[old_spec.observation_spaces[i] for i in templates],
            action_spaces=[old_spec.action_spaces[i] for i in templates],
            groups=groups,
        )
        for group, actor in self.actors.items():
            check_compatibility(actor, spec.get_dims(group), group)
        return spec
