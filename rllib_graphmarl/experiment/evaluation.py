"""Evaluates a saved policy, a random policy and the environment's baselines."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from rllib_graphmarl.data.episode_statistics import (
    EpisodeStatistics,
    average_outcomes,
    is_competitive,
    summarize_episodes,
    summarize_outcomes,
)
from rllib_graphmarl.data.graph import GraphOptions, get_required_graph
from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.env_runners.collector import DEFAULT_MAX_EPISODE_STEPS, Collector, StepCallback
from rllib_graphmarl.env_runners.env_guard import DEFAULT_ENV_TIMEOUT_S, EnvGuard
from rllib_graphmarl.env_runners.env_properties import get_env_capacity
from rllib_graphmarl.env_runners.fixed_policies import (
    FIXED_GROUP_KEYS,
    get_agent_patterns,
    load_fixed_policies,
)
from rllib_graphmarl.env_runners.opponents import (
    Opponent,
    Snapshots,
    list_saved_actors,
    list_snapshot_sources,
)
from rllib_graphmarl.env_runners.pool_policy import make_opponent_policy
from rllib_graphmarl.envs.base import TeamEnv
from rllib_graphmarl.envs.factory import make_team_env
from rllib_graphmarl.envs.hooks import VectorEnvConfig
from rllib_graphmarl.experiment.run_reader import needs_user_code, read_run
from rllib_graphmarl.experiment.settings import Settings, merge_settings
from rllib_graphmarl.experiment.statistics import compute_mean_interval
from rllib_graphmarl.inference.compatibility import check_compatibility
from rllib_graphmarl.models.actor import Actor
from rllib_graphmarl.utils.errors import UserError, make_unknown_name_error
from rllib_graphmarl.utils.filesystem import Location
from rllib_graphmarl.utils.options import PositiveFloat, PositiveInt, convert_option
from rllib_graphmarl.utils.registry import ENVIRONMENTS
from rllib_graphmarl.utils.seeds import SeedStream, make_seed_sequence, seed_global_generators
from rllib_graphmarl.utils.threads import limit_torch_threads

OVERRIDE_TYPES = {"env": str, "env_config": dict[str, Any], "groups": dict[str, dict[str, Any]]}
STEP_LIMIT_KEY = "evaluation_max_episode_steps"
type Summary = dict[str, Any]


class PolicyEvaluator:
    """Evaluates a saved policy in its environment.

    Args:
        path: A run, checkpoint or policy directory.
        overrides: Replacements for the run's `env`, `env_config` and `groups`.
        seed: The seed of environment resets and action sampling.
        deterministic: Whether to take the most likely action instead of sampling.
        max_episode_steps: The truncation limit. None: the run's `evaluation_max_episode_steps`.
    """

    def __init__(
        self,
        path: Location,
        overrides: Settings,
        seed: int,
        *,
        deterministic: bool = False,
        max_episode_steps: int | None = None,
    ) -> None:
        _check_overrides(overrides)
        self._deterministic = deterministic
        stored, trained_spec, actors = read_run(path)
        if "env" not in stored | overrides:
            raise UserError(f"{path} is not part of a run, so name the environment: env=NAME.")
        self.needs_user_code = needs_user_code(path)
        step_limit = max_episode_steps or stored.get(STEP_LIMIT_KEY) or DEFAULT_MAX_EPISODE_STEPS
        self._max_episode_steps = convert_option(STEP_LIMIT_KEY, PositiveInt, step_limit)
        self._info_keys = convert_option("info_keys", list[str] | None, stored.get("info_keys"))
        groups = stored.setdefault("groups", {})
        opponents = {name for name, group in groups.items() if group.get("policy") is not None}
        # A saved opponent is read from the policy directory, as its source run may be deleted.
        for name, group in groups.items():
            keys = ("agents",) if name in actors else FIXED_GROUP_KEYS
            groups[name] = {key: group[key] for key in keys if key in group}
        if "env" in overrides and not _is_same_factory(overrides["env"], stored.get("env", "")):
            _warn_of_dropped_options(stored.pop("env_config", None) or {}, overrides)
        settings = merge_settings(stored, overrides)
        self._env_source, self._env_config = settings["env"], settings.get("env_config", {})
        timeout_s = settings.get("env_timeout_s", DEFAULT_ENV_TIMEOUT_S)
        timeout_s = convert_option("env_timeout_s", PositiveFloat | None, timeout_s)
        self._guard = EnvGuard.from_env(self._env_source, timeout_s)

        is_single_group = len(trained_spec.groups) == 1
        vector_config = VectorEnvConfig(
            groups=get_agent_patterns(settings["groups"]), spaces=trained_spec.space_options
        )
        with self._open_env(vector_config) as probe:
            agents, patterns = trained_spec.agents, {}
            if list(map(str, probe.spec.agents)) == agents and not vector_config.groups:
                # The same agents keep their groups, however this environment would form them.
                patterns = {g: [agents[i] for i in ids] for g, ids in trained_spec.groups.items()}
            elif is_single_group and not settings["groups"] and "algorithm" not in stored:
                # A policy outside its run has no record of which roles were merged.
                patterns = {group: ["*"] for group in trained_spec.groups}
            if patterns:
                vector_config = replace(vector_config, groups=patterns)
                probe.spec = probe.spec.apply_group_patterns(patterns)
            fixed_policies = load_fixed_policies(settings["groups"], probe)
            if is_single_group and len(probe.spec.groups) == 1:  # Its name may differ.
                actors = dict(zip(probe.spec.groups, actors.values(), strict=True))
            self._policies = _assign_policies(actors, fixed_policies, probe.spec)
        saved_groups = self._policies.keys() - fixed_policies.keys()
        # If only opponents keep their saved actors, as in self-play, those are being evaluated.
        self._trained_groups = saved_groups - opponents or saved_groups
        options = [actor.options for actor in list_saved_actors(self._policies)]
        self._vector_config = replace(vector_config, graph=get_required_graph(options))
        self._probe, self._seed = probe, seed
        self.default_episodes = probe.evaluation_episodes

    def evaluate_policy(
        self, episodes: int | None, script: str | None = None, env_overrides: Mapping[str, Any] = {}
    ) -> Summary:
        """Run episodes and return their summary.

        Args:
            episodes: The number of episodes. None: `default_episodes`.
            script: A scripted policy that replaces the policies of the trained groups.
            env_overrides: Changes to `env_config`.
        """
        probe = self._probe
        count = episodes or self.default_episodes
        vector_config = replace(self._vector_config, num_envs=min(get_env_capacity(probe), count))
        with self._open_env(vector_config, env_overrides) as env, limit_torch_threads(1):
            returns = np.zeros(len(env.spec.agents))
            collector = self._make_collector(env, script, partial(_add_rewards, returns))
            statistics = collector.run_episodes(self._spawn_seeds(count), self._max_episode_steps)
        by_agent = dict(zip(map(str, env.spec.agents), (returns / count).tolist(), strict=True))
        summary = _summarize_evaluation(collector, statistics) | {"return_by_agent": by_agent}
        return summary | ({"script": script} if script else {})

    def evaluate_baselines(self, episodes: int | None) -> Summary:
        """Evaluate the random policy, and each baseline with the best of its scripts."""
        result = {"random": self.evaluate_policy(episodes, "random"), "baselines": {}}
        for name, (scripts, env_overrides) in self._probe.baselines.items():
            scores = (self.evaluate_policy(episodes, script, env_overrides) for script in scripts)
            result["baselines"][name] = max(scores, key=itemgetter("team_return_mean"))
        return result

    def record_video(self, file: Location) -> None:
        """Write a video of the first episode of `evaluate_policy` to `file`."""
        from rllib_graphmarl.experiment.video import write_video

        vector_config = self._vector_config
        if not vector_config.graph and self._probe.spec.position_size:
            # A graph without edges still records the positions.
            vector_config = replace(vector_config, graph=GraphOptions(max_neighbors=0))
        with self._open_env(vector_config, rendering=True) as env, limit_torch_threads(1):
            write_video(self._make_collector(env), self._spawn_seeds(1)[0], file)

    @contextmanager
    def _open_env(
        self, config: VectorEnvConfig, overrides: Mapping[str, Any] = {}, *, rendering: bool = False
    ) -> Iterator[TeamEnv]:
        arguments = self._env_source, {**self._env_config, **overrides}, config
        create_env = partial(make_team_env, *arguments, rendering=rendering)
        env = self._guard.run_call("constructor", create_env)
        try:
            yield env
        finally:
            self._guard.run_call("close", env.close)

    def _spawn_seeds(self, count: int) -> list[np.random.SeedSequence]:
        return make_seed_sequence(self._seed, SeedStream.EVALUATION).spawn(count)

    def _make_collector(
        self, env: TeamEnv, script: str | None = None, step_callback: StepCallback | None = None
    ) -> Collector:
        scripts = dict.fromkeys(self._trained_groups, script) if script else {}
        policies = {
            group: make_opponent_policy(policy, env, {}, deterministic=self._deterministic)
            for group, policy in (self._policies | scripts).items()
        }
        seed_global_generators(make_seed_sequence(self._seed, SeedStream.GLOBAL))
        rng = np.random.default_rng(make_seed_sequence(self._seed, SeedStream.ACTING))
        return Collector(
            env,
            policies,
            rng,
            step_callback=step_callback,
            guard=self._guard,
            info_keys=self._info_keys,
        )


def summarize_seeds(scores: Mapping[str, Summary]) -> Summary:
    """Return `scores` by run name, with their mean returns and the 95% intervals over runs."""
    summary: Summary = {"seeds": dict(scores), "episodes": next(iter(scores.values()))["episodes"]}
    for key in ("team_return", "agent_return"):
        means = [score[f"{key}_mean"] for score in scores.values()]
        summary |= {f"{key}_mean": np.mean(means), f"{key}_ci95": compute_mean_interval(means)}
    if all(score.get("is_competitive") for score in scores.values()):
        summary |= average_outcomes(list(scores.values())) | {"is_competitive": True}
    return summary


def _add_rewards(returns: np.ndarray, _: object, step: TimeStep[np.ndarray]) -> None:
    returns += step.reward.sum(0)


def _check_overrides(overrides: Settings) -> None:
    for key, value in overrides.items():
        if key not in OVERRIDE_TYPES:
            known_keys = ["env", "env.KEY", "groups.NAME.policy"]
            raise make_unknown_name_error("evaluation setting", key, known_keys)
        convert_option(key, OVERRIDE_TYPES[key], value)
    for group in overrides.get("groups", {}).values():
        for key in group.keys() - set(FIXED_GROUP_KEYS):
            raise make_unknown_name_error("group setting", key, FIXED_GROUP_KEYS)


def _is_same_factory(first: str, second: str) -> bool:
    """Compare the names of the factories and of their modules, but not the directories."""

    def get_names(env: str) -> tuple[str, str]:
        source, _, name = ENVIRONMENTS.paths.get(env.lower(), env).rpartition(":")
        return Path(source).stem if source.endswith(".py") else source.rpartition(".")[2], name

    is_file = any(".py:" in env for env in (first, second))
    paths = {ENVIRONMENTS.paths.get(env.lower(), env) for env in (first, second)}
    return get_names(first) == get_names(second) if is_file else len(paths) == 1


def _warn_of_dropped_options(env_config: Settings, overrides: Settings) -> None:
    dropped = [
        f"env.{key}={json.dumps(value, default=str)}"
        for key, value in env_config.items()
        if key not in overrides.get("env_config", {})
    ]
    if dropped:
        logging.getLogger(__name__).warning(
            f"{overrides['env']} is another environment, so these options of the run are not "
            f"carried over: {' '.join(dropped)}. Pass those that apply to it."
        )


def _assign_policies(
    actors: Mapping[str, Actor], fixed: Mapping[str, Opponent], spec: TeamSpec
) -> dict[str, Opponent]:
    """Return each group's policy. A group's saved actor replaces its snapshots."""
    groups = spec.groups
    for group in groups.keys() - fixed.keys():
        if group not in actors:
            raise UserError(
                f"No policy is assigned to group {group!r}; the saved policy has groups "
                f"{list(actors)}. Set groups.{group}.policy, for example to random."
            )
        check_compatibility(actors[group], spec.get_dims(group), group)
    policies = {group: fixed[group] if group in fixed else actors[group] for group in groups}
    for group, source in list_snapshot_sources(fixed):
        check_compatibility(actors[source], spec.get_dims(group), source)
    return policies | {
        group: [actors[m.source] if isinstance(m, Snapshots) else m for m in pool]
        for group, pool in fixed.items()
        if isinstance(pool, list)
    }


def _summarize_evaluation(collector: Collector, episodes: list[EpisodeStatistics]) -> Summary:
    """Extend the summary of `Algorithm.evaluate` by confidence intervals and actor metrics."""
    env, policies = collector.env, collector.policies
    summary = summarize_episodes(episodes, env.spec.groups, env.measure_names, collector.info_names)
    for group, policy in policies.items():
        totals, prefix = policy.pop_metrics(), f"{group}/" * (len(policies) > 1)
        agent_steps = totals.pop("agent_steps", 0)
        summary["measures"] |= {prefix + key: total / agent_steps for key, total in totals.items()}
    if len(env.spec.groups) > 1 or is_competitive(episodes):
        summary |= summarize_outcomes(episodes, env.spec.groups, env.spec.agents)
        summary["is_competitive"] = is_competitive(episodes)
    return summary | {
        "episodes": len(episodes),
        "team_return_ci95": compute_mean_interval([e.team_return for e in episodes]),
        "agent_return_ci95": compute_mean_interval([e.agent_return for e in episodes]),
        "group_return_mean": summary["module_episode_returns_mean"],
    }
