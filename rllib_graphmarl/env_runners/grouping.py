"""Resolves which agents share a group, and records the reason."""

import fnmatch
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations, product

from rllib_graphmarl.data.specs import DEFAULT_GROUP, TeamSpec, get_role
from rllib_graphmarl.env_runners.cooperation import CooperationProbe
from rllib_graphmarl.env_runners.fixed_policies import GroupSettings, get_agent_patterns
from rllib_graphmarl.envs.base import TeamEnv
from rllib_graphmarl.envs.hooks import VectorEnvConfig
from rllib_graphmarl.envs.wrappers.pettingzoo_vector_env import PettingZooVectorEnv
from rllib_graphmarl.utils.imports import is_built_in


@dataclass(frozen=True)
class Grouping:
    """How the agents were assigned to groups."""

    reason: str
    """A clause that explains the groups."""
    is_inferred: bool = False
    """Roles were merged or kept separate by a `CooperationProbe`, or agents were separated."""
    merged_patterns: dict[str, list[str]] = field(default_factory=dict)
    """The glob patterns of each group of merged roles. They also match a larger team."""

    def get_patterns(self, settings: GroupSettings) -> dict[str, list[str]]:
        """Return `VectorEnvConfig.groups`. The user's patterns come last and take precedence."""
        return self.merged_patterns | get_agent_patterns(settings)


def make_grouped_env(
    create_env: Callable[[VectorEnvConfig], TeamEnv],
    settings: GroupSettings,
    group_by: str,
    grouping: Grouping | None = None,
) -> tuple[TeamEnv, Grouping]:
    """Return one environment with its final groups, and the grouping.

    Args:
        create_env: Builds the environment. It is called twice if the groups are inferred.
        settings: The option `groups`.
        group_by: The option `group_by`.
        grouping: An earlier result to reuse. None: resolve the groups.
    """
    if grouping is None:
        env = create_env(VectorEnvConfig(groups=get_agent_patterns(settings)))
        roles = [name for name in env.spec.groups if name not in settings]
        is_static = group_by == "role" or len(roles) < 2 or _has_fixed_groups(env)
        named = [a for a in map(str, env.spec.agents) if a in settings and a not in env.spec.groups]
        grouping = Grouping(_describe_static_groups(env, settings, group_by))
        if is_static and not named:
            return env, grouping
        try:
            if not is_static:
                grouping = _infer_grouping(env.spec, CooperationProbe(env), roles)
            if named:
                grouping = _separate_agents(env.spec, grouping, named, settings)
        finally:
            with suppress(Exception):  # Its simulator may have crashed during the probe.
                env.close()
    return create_env(VectorEnvConfig(groups=grouping.get_patterns(settings))), grouping


def _has_fixed_groups(env: TeamEnv) -> bool:
    """Return True if `env` declares its groups or is built in."""
    is_adapted = isinstance(env, PettingZooVectorEnv)
    return env.declares_groups or (is_built_in(type(env)) and not is_adapted)


def _separate_agents(
    spec: TeamSpec, grouping: Grouping, named: list[str], settings: GroupSettings
) -> Grouping:
    """Make each of the `named` agents a group, and also an agent that they leave alone."""
    spec = spec.apply_group_patterns(patterns := dict(grouping.merged_patterns))
    for group, members in spec.groups.items():
        remaining = [a for index in members if (a := str(spec.agents[index])) not in named]
        if len(remaining) < min(2, len(members)) and group not in settings:
            patterns.pop(group, None)
            patterns |= {agent: [agent] for agent in remaining}
    reason = f"{', '.join(f'groups.{agent}' for agent in named)} makes that agent a group"
    reason += f"; otherwise {grouping.reason}" * grouping.is_inferred
    return Grouping(reason, True, patterns | {agent: [agent] for agent in named})


def _describe_static_groups(env: TeamEnv, settings: GroupSettings, group_by: str) -> str:
    patterns = get_agent_patterns(settings)
    reasons = [f"set by {', '.join(f'groups.{name}.agents' for name in patterns)}"] * bool(patterns)
    if env.spec.groups.keys() - patterns.keys():
        if _has_fixed_groups(env):
            reasons.append("defined by the environment")
        elif DEFAULT_GROUP in env.spec.groups:
            reasons.append("the agent ids do not name several roles")
        elif group_by == "role":
            reasons.append("one group per role (group_by=role)")
        else:
            names = ", ".join(f"groups.{name}" for name in settings if name not in patterns)
            reasons.append("one group per role" + f", because {names} is set" * bool(names))
    return "; otherwise ".join(reasons)


def _infer_grouping(spec: TeamSpec, probe: CooperationProbe, roles: Sequence[str]) -> Grouping:
    """Merge cooperating `roles` transitively, but never two whose rewards are opposed."""
    names = list(spec.groups)
    indices = [names.index(role) for role in roles]
    components = {index: [index] for index in indices}
    evidence: dict[int, set[str]] = {index: set() for index in indices}
    for first, second in combinations(indices, 2):
        if components[first] is components[second]:
            continue
        if probe.has_equal_rewards(first, second):
            finding = "equal rewards"
        elif probe.has_edges(first, second):
            finding = "graph edges between them"
        else:
            continue
        pairs = product(components[first], components[second])
        if not any(probe.has_opposed_rewards(*pair) for pair in pairs):
            members = sorted(components[first] + components[second])
            components |= dict.fromkeys(members, members)
            evidence[first].add(finding)

    distinct = [members for index, members in components.items() if index == members[0]]
    patterns, reasons, labels = {}, [], []
    for members in distinct:
        member_roles = [names[index] for index in members]
        name = DEFAULT_GROUP if len(members) == len(names) else "_".join(member_roles)
        if len(members) > 1:
            while name != DEFAULT_GROUP and (name in names or name in patterns):
                name += "_group"
            patterns[name] = [glob for role in member_roles for glob in _build_globs(spec, role)]
            findings = " and ".join(sorted(set().union(*(evidence[index] for index in members))))
            reasons.append(f"roles {', '.join(member_roles)} share a group: they have {findings}")
        labels.append(name)
    if len(distinct) > 1:
        pairs = product(distinct[0], distinct[1])
        are_opposed = len(distinct) == 2 and any(probe.has_opposed_rewards(*p) for p in pairs)
        cause = "their rewards are opposed" if are_opposed else "no cooperation was observed"
        reasons.append(f"{', '.join(labels)} are separate groups: {cause}")
    interruption = f", ended by {probe.error}" if probe.error else ""
    reason = f"{'; '.join(reasons)} ({probe.step_count} random steps{interruption})"
    return Grouping(reason, is_inferred=True, merged_patterns=patterns)


def _build_globs(spec: TeamSpec, role: str) -> list[str]:
    """Return a glob for any number of agents of `role`; their ids if it would match other roles."""
    glob, agents = f"{role}_[0-9]*", list(map(str, spec.agents))
    if all(get_role(agent) == role for agent in fnmatch.filter(agents, glob)):
        return [glob]
    return [agents[index] for index in spec.groups[role]]
