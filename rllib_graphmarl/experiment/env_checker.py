"""Describes an environment and detects its faults from a few episodes of random actions."""

import time
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple
from numpy.random import Generator

from rllib_graphmarl.algorithms.algorithm_config import TeamConfig
from rllib_graphmarl.algorithms.run_options import RunOptions
from rllib_graphmarl.buffers.replay_storage import ReplayStorage
from rllib_graphmarl.data.graph import GraphOptions
from rllib_graphmarl.data.space_options import SpaceOptions, copy_space_options
from rllib_graphmarl.data.spaces import PaddedSequence, get_subspaces
from rllib_graphmarl.data.time_step import PADDING_INDEX, TimeStep
from rllib_graphmarl.env_runners.exploration import sample_random_actions
from rllib_graphmarl.env_runners.fixed_policies import load_fixed_policies
from rllib_graphmarl.env_runners.grouping import make_grouped_env
from rllib_graphmarl.envs.base import TeamEnv
from rllib_graphmarl.envs.factory import make_team_env
from rllib_graphmarl.envs.hooks import VectorEnvConfig
from rllib_graphmarl.envs.wrappers.adapters import GymnasiumEnvAdapter
from rllib_graphmarl.envs.wrappers.pettingzoo_vector_env import PettingZooVectorEnv
from rllib_graphmarl.utils.errors import EnvError, UserError
from rllib_graphmarl.utils.options import convert_option
from rllib_graphmarl.utils.registry import ALGORITHMS

NUM_EPISODES, MAX_STEPS, TIMEOUT_S = 5, 5000, 15
"""After `TIMEOUT_S`, no episode starts other than the first two."""
SEED_CHECK_STEPS = 50
MIN_TIME_LIMIT = 3
type NumpyStep = TimeStep[np.ndarray]


def check_env(source: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the report that `graphmarl check` prints.

    Args:
        source: An environment's name, import path or factory.
        settings: May contain `env_config`, `groups`, `group_by` and `SpaceOptions`, as in a run.
    """
    env_config = convert_option("env_config", dict[str, Any], settings.get("env_config") or {})
    groups = RunOptions.validate_option("groups", settings.get("groups") or {})
    group_by = RunOptions.validate_option("group_by", settings.get("group_by", RunOptions.group_by))
    space_names = SpaceOptions.get_option_types().keys() & settings.keys()
    spaces = copy_space_options(RunOptions(), **{name: settings[name] for name in space_names})

    def create_env(config: VectorEnvConfig) -> TeamEnv:
        return make_team_env(source, env_config, replace(config, spaces=spaces))

    env, grouping = make_grouped_env(create_env, groups, group_by)
    with closing(env):
        load_fixed_policies(groups, env)  # Raises for an unknown group or policy.
        env.vector_config = replace(env.vector_config, state=True, graph=GraphOptions())
        checker = EnvChecker(env)
        deadline = time.monotonic() + TIMEOUT_S
        for episode in range(NUM_EPISODES):
            if episode < 2 or time.monotonic() < deadline:
                checker.run_episode(episode)
        checker.check_seeds()
        checker.check_time_limit()
        layout = _describe_layout(env) | {"grouping": grouping.reason}
        return layout | checker.compile_report() | {"algorithms": _list_compatible_algorithms(env)}


class EnvChecker:
    """Steps one sub-environment, and records the first occurrence of each kind of fault."""

    def __init__(self, env: TeamEnv) -> None:
        self.env, self.spec = env, env.spec
        self.wrapper = env if isinstance(env, PettingZooVectorEnv) else None
        self.faults: dict[str, str] = {}
        self.notes: list[str] = []
        self.counts: Counter[str] = Counter()
        self.rewards: list[np.ndarray] = []
        self.degrees: list[np.ndarray] = []
        self.episode_ends: list[tuple[int, bool]] = []
        """For each completed episode, its length and whether it terminated."""
        self.seconds, self.step_bytes, self.has_neighbor_infos = 0.0, 0, False

    def run_episode(self, episode: int) -> None:
        rng, previous_step = np.random.default_rng(episode), None
        for step_index in range(MAX_STEPS + 1):
            location = f"Episode {episode + 1}, step {step_index}"
            start_time = time.perf_counter()
            try:
                step = self._advance_env(previous_step, episode, rng)
            except EnvError as error:
                self.faults.setdefault(str(error), f"{location}: {error}")
                return
            if previous_step is not None and self.counts["steps"]:  # The first step may compile.
                self.seconds += time.perf_counter() - start_time
            self._check_values(step, location)
            self._update_statistics(previous_step, step)
            if step.done[0]:
                self.episode_ends.append((step_index, not step.alive_mask.any()))
                return
            previous_step = step

    def check_seeds(self) -> None:
        try:
            first, repeated, other = (self._record_trajectory(seed) for seed in (0, 0, 1))
        except EnvError:
            return  # Already reported by `run_episode`.
        for step_index, (expected, actual) in enumerate(zip(first, repeated, strict=False)):
            if (differs := (expected != actual).any(-1)).any():
                self.faults["seed"] = (
                    f"Step {step_index}: agent {self.spec.agents[differs.argmax()]!r} receives "
                    "different values for the same seed and actions. `reset` ignores its seed, "
                    "or keeps state from the previous episode."
                )
                return
        if np.array_equal(first, other):
            self.notes.append("Two seeds gave equal steps: no randomness, or the seed is ignored.")

    def check_time_limit(self) -> None:
        if self.wrapper is None or not self.episode_ends:
            return
        longest = max(length for length, _ in self.episode_ends)
        terminations = [terminated for length, terminated in self.episode_ends if length == longest]
        if isinstance(env := self.wrapper.envs[0], GymnasiumEnvAdapter) and env.time_limit:
            self.notes.append(f"An end at step {env.time_limit} is treated as a truncation.")
        elif longest >= MIN_TIME_LIMIT and sum(terminations) > 1:
            message = (
                f"Step {longest}: {sum(terminations)} episodes end here, and none later, with "
                "every agent terminated. If that is a time limit, report it as a truncation."
            )
            if sum(terminations) == len(self.episode_ends):
                self.faults["time limit"] = message
            else:
                self.notes.append(message)

    def compile_report(self) -> dict[str, Any]:
        counts, spec = self.counts, self.spec
        rewards, degrees = (np.hstack(x or [np.zeros(1)]) for x in (self.rewards, self.degrees))
        if counts["rewarded steps"] and counts["zero-sum steps"] == counts["rewarded steps"]:
            self.notes.append(
                "Rewards cancel within a group, so its agents compete. Train each on its own "
                "reward (idqn, ippo), or put them in separate groups."
            )
        if counts["steps"] and not rewards.any():
            self.notes.append("Random actions received no reward, so learning may be slow.")
        if counts["steps"] >= MAX_STEPS and not self.episode_ends:
            self.notes.append(f"No episode ended within {MAX_STEPS:,} steps.")
        if self.wrapper and self.wrapper.state_error:
            self.notes.append(f"state() raised {self.wrapper.state_error}, so it is not used.")
        if self.wrapper:
            self._add_bound_notes(self.wrapper.envs[0])
        graph = "nearest by position" if spec.position_size else "all teammates"
        has_graph_hook = not self.wrapper and type(self.env).graph is not TeamEnv.graph
        if self.has_neighbor_infos or has_graph_hook:
            graph = "listed by the environment"
        return {
            "episodes": len(self.episode_ends),
            "steps": counts["steps"],
            "episode_lengths": [length for length, _ in self.episode_ends],
            "deaths": counts["deaths"],
            "arrivals": counts["arrivals"],
            "masked_share": counts["masked"] / max(counts["actions"], 1),
            "graph": graph,
            "degree": {"mean": degrees.mean(), "min": degrees.min(), "max": degrees.max()},
            "reward": {"mean": rewards.mean(), "std": rewards.std()}
            | {"min": rewards.min(), "max": rewards.max()},
            "steps_per_second": max(counts["steps"] - 1, 0) / max(self.seconds, 1e-9),
            "replay_bytes_per_step": self.step_bytes,
            "notes": self.notes,
            "faults": list(self.faults.values()),
        }

    def _add_bound_notes(self, env: Any) -> None:
        for agent, space in zip(self.spec.agents, self.spec.action_spaces, strict=True):
            if space != env.action_space(agent):
                self.notes.append(
                    f"The unbounded actions of agent {agent!r} are limited to "
                    f"{_format_space(space)}. See the option unbounded_action_range."
                )
                return

    def _advance_env(self, step: NumpyStep | None, seed: int, rng: Generator) -> NumpyStep:
        if step is None:
            return self.env.reset([seed])
        actions = sample_random_actions(step, rng).astype(step.action.dtype)
        return self.env.step(actions, restart=False)

    def _record_trajectory(self, seed: int) -> list[np.ndarray]:
        rng, steps = np.random.default_rng(0), [self.env.reset([seed])]
        while len(steps) <= SEED_CHECK_STEPS and not steps[-1].done[0]:
            steps.append(self._advance_env(steps[-1], seed, rng))
        return [np.column_stack([step.obs[0], step.reward[0]]) for step in steps]

    def _check_values(self, step: NumpyStep, location: str) -> None:
        for i in np.flatnonzero(step.alive_mask[0]).tolist():
            agent, space = self.spec.agents[i], self.spec.observation_spaces[i]
            if self.wrapper and agent not in self.wrapper.observations[0]:
                continue
            obs = step.obs[0, i, : self.spec.space_sizes[i]]
            value = (
                self.wrapper.observations[0][agent] if self.wrapper else obs.reshape(space.shape)
            )
            if "space" not in self.faults and (reason := _find_space_violation(space, value)):
                self.faults["space"] = f"{location}: the observation of agent {agent!r} {reason}."

    def _update_statistics(self, previous_step: NumpyStep | None, step: NumpyStep) -> None:
        active, counts = step.active[0], self.counts
        self.step_bytes = ReplayStorage.get_row_bytes(step, "transitions")
        self.degrees.append((step.neighbors[0, active] != PADDING_INDEX).sum(-1))
        if self.wrapper:
            infos = map(self.wrapper.infos[0].get, self.spec.agents)
            self.has_neighbor_infos |= any("neighbors" in (info or {}) for info in infos)
            active = active & ~self.wrapper.turn_tracker.waiting[0]
        counts["actions"] += int(self.spec.action_padding_mask[active].sum())
        is_masked = self.spec.action_padding_mask & ~step.action_mask[0]
        counts["masked"] += int(is_masked[active].sum())
        if previous_step is None:
            return
        reward, was_active = step.reward[0], previous_step.active[0]
        self.rewards.append(reward[was_active])
        counts["steps"] += 1
        counts["arrivals"] += int(step.is_first.sum())
        has_died = was_active & (step.is_first | ~step.alive_mask) & ~step.done
        counts["deaths"] += int(has_died.sum())
        if reward.any():
            counts["rewarded steps"] += 1
            counts["zero-sum steps"] += np.allclose(np.bincount(self.spec.group_ids, reward), 0)


def _find_space_violation(space: Space[Any], value: Any) -> str | None:
    """Describe why `value` is not in `space`. Another dtype is accepted if it casts losslessly."""
    if isinstance(space, Dict | Tuple):
        faults = (_find_space_violation(child, value[key]) for key, child in get_subspaces(space))
        return next(filter(None, faults), None)
    if isinstance(space, PaddedSequence):
        faults = (_find_space_violation(space.feature_space, x) for x in space.list_elements(value))
        return next(filter(None, faults), None)
    if not isinstance(space, Box):
        value = np.asarray(value, space.dtype)
        return None if space.contains(value) else f"is {value}, which is not in {space}"
    values, low, high = np.ravel(value).astype(float), space.low.ravel(), space.high.ravel()
    if np.shape(value) != space.shape and space.low.ndim > 1:
        return f"has the shape {np.shape(value)}, not {space.shape}"
    is_invalid = (values.astype(np.float32) < low) | (values.astype(np.float32) > high)
    if space.low.dtype.kind != "f":
        is_invalid |= values % 1 != 0
    if not is_invalid.any():
        return None
    i = is_invalid.argmax()
    allowed = f"{space.dtype} in [{low[i]:g}, {high[i]:g}]"
    return f"holds {values[i]:g} at index {i}, outside its space: {allowed}"


def _describe_layout(env: TeamEnv) -> dict[str, Any]:
    spec, kind = env.spec, "batched"
    if isinstance(env, PettingZooVectorEnv):
        kind = getattr(env.envs[0], "kind", "PettingZoo, parallel")
    groups = {
        name: {
            "agents": [str(spec.agents[i]) for i in indices],
            "observation_spaces": _format_spaces([spec.observation_spaces[i] for i in indices]),
            "action_spaces": _format_spaces([spec.action_spaces[i] for i in indices]),
        }
        for name, indices in spec.groups.items()
    }
    state = "the environment's" if spec.state_size else "joined observations"
    size = spec.state_size or len(spec.agents) * max(spec.obs_sizes)
    layout = {"kind": kind, "agents": len(spec.agents), "groups": groups}
    return layout | {"state": state, "state_size": size}


def _format_spaces(spaces: list[Space[Any]]) -> list[str]:
    return list(dict.fromkeys(map(_format_space, {id(space): space for space in spaces}.values())))


def _format_space(space: Space[Any]) -> str:
    if isinstance(space, Dict):
        return "{" + ", ".join(f"{k}: {_format_space(v)}" for k, v in space.items()) + "}"
    if isinstance(space, Tuple):
        return f"({', '.join(map(_format_space, space))})"
    if isinstance(space, PaddedSequence):
        return f"up to {space.max_length} of {_format_space(space.feature_space)}"
    if isinstance(space, Box):
        return f"Box({space.low.min():g}, {space.high.max():g}, {space.shape}, {space.dtype})"
    return str(space)


def _list_compatible_algorithms(env: TeamEnv) -> list[str]:
    def is_compatible(config: TeamConfig) -> bool:
        try:
            for group in env.spec.groups:
                config.check_group(env.spec, group)
        except UserError:
            return False
        return True

    return [name for name in ALGORITHMS.paths if is_compatible(ALGORITHMS.get(name)())]
