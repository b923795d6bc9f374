"""Resolves the `agents` and `policy` entries of the option `groups`."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.env_runners.exploration import sample_random_actions
from rllib_graphmarl.env_runners.opponents import (
    FixedPolicy,
    Opponent,
    Snapshots,
    find_snapshot_source,
    is_snapshot_entry,
    list_entries,
)
from rllib_graphmarl.env_runners.rollout_policy import ActorRolloutPolicy, RolloutPolicy
from rllib_graphmarl.envs.base import TeamEnv
from rllib_graphmarl.envs.hooks import ScriptedPolicy
from rllib_graphmarl.inference.compatibility import check_compatibility
from rllib_graphmarl.inference.policy_files import read_policy
from rllib_graphmarl.models.actor import Actor
from rllib_graphmarl.utils.errors import UserError, make_unknown_name_error
from rllib_graphmarl.utils.imports import import_reference
from rllib_graphmarl.utils.paths import resolve_portable_path, resolve_reference

type GroupSettings = Mapping[str, Mapping[str, Any]]
FIXED_GROUP_KEYS = ("agents", "policy")


def get_agent_patterns(groups: GroupSettings) -> dict[str, list[str]]:
    """Return the glob patterns of each group that has an `agents` entry."""
    patterns = {name: group["agents"] for name, group in groups.items() if "agents" in group}
    return {name: globs if isinstance(globs, list) else [globs] for name, globs in patterns.items()}


def load_fixed_policies(groups: GroupSettings, env: TeamEnv) -> dict[str, Opponent]:
    """Return the scripted policy, saved actor or pool of each group that has a `policy` entry.

    Args:
        groups: The option `groups`.
        env: The environment, which provides scripted policies and the sizes that actors must match.
    """
    for name in groups.keys() - env.spec.groups.keys():
        raise make_unknown_name_error("group", name, env.spec.groups)
    fixed = {name: group for name, group in groups.items() if group.get("policy") is not None}
    for key in set().union(*fixed.values()) - set(FIXED_GROUP_KEYS):
        raise make_unknown_name_error("setting for a group with a policy:", key, FIXED_GROUP_KEYS)
    trainable = [name for name in env.spec.groups if name not in fixed]
    return {name: _load_opponent(g["policy"], name, env, trainable) for name, g in fixed.items()}


def resolve_policy_reference(entry: Any, policy: Opponent | Snapshots) -> object:
    """Return the `entry` that loaded `policy`, made independent of the working directory."""
    if is_snapshot_entry(entry):
        return entry
    if isinstance(policy, list):
        return list(map(resolve_policy_reference, entry, policy, strict=True))
    is_directory = isinstance(policy, Actor)
    return str(resolve_portable_path(entry)) if is_directory else resolve_reference(entry)


def make_rollout_policy(policy: FixedPolicy, env: TeamEnv) -> RolloutPolicy:
    """Return the `RolloutPolicy` that runs `policy` in `env`."""
    if isinstance(policy, Actor):
        return ActorRolloutPolicy(policy)
    if isinstance(policy, str):
        return RolloutPolicy(_get_scripts(env)[policy])
    return RolloutPolicy(partial(_run_user_script, policy, env.spec.action_layout.is_composite))


def _run_user_script(
    script: ScriptedPolicy, is_composite: bool, step: TimeStep[np.ndarray], rng: np.random.Generator
) -> np.ndarray:
    """Return the actions of `script`, after checking them against `step`'s shape and mask."""
    actions = np.asarray(script(step, rng))
    if actions.shape != step.action.shape:
        raise UserError(f"Scripted actions have shape {actions.shape}, not {step.action.shape}.")
    if step.action.dtype.kind != "f":
        legal = (np.arange(step.action_mask.shape[-1]) == actions[..., None]) & step.action_mask
        if (illegal := step.active & ~legal.any(-1)).any():
            raise UserError(f"A scripted policy returned the illegal action {actions[illegal][0]}.")
    elif is_composite and ((actions > 0) & ~step.action_mask)[step.active].any():
        raise UserError("A scripted policy returned a positive value in a masked action column.")
    return actions


def _get_scripts(env: TeamEnv) -> dict[str, ScriptedPolicy]:
    return {"random": sample_random_actions, **env.scripts()}


def _load_opponent(entry: Any, group: str, env: TeamEnv, trainable: list[str]) -> Opponent:
    if not (isinstance(entry, list | tuple) or is_snapshot_entry(entry)):
        return _load_policy(entry, group, env)
    if not entry:
        raise UserError(f"groups.{group}.policy must list one or more policies.")
    return [
        Snapshots(find_snapshot_source(member, group, trainable))
        if is_snapshot_entry(member)
        else _load_policy(member, group, env)
        for member in list_entries(entry)
    ]


def _load_policy(entry: Any, group: str, env: TeamEnv) -> FixedPolicy:
    scripts, name = _get_scripts(env), str(entry)
    if callable(entry) or name in scripts:
        return entry
    if not Path(name).expanduser().is_dir():
        if ":" in name:
            return import_reference(name)
        raise UserError(
            f"The policy {name!r} of group {group!r} is neither a directory nor a scripted "
            f"policy: {', '.join(scripts)}. For self-play, use `self`."
        )
    _, actors = read_policy(name)
    if group not in actors and len(actors) > 1:
        raise UserError(f"{name} has no policy for group {group!r}, only for {', '.join(actors)}.")
    actor = actors.get(group) or next(iter(actors.values()))
    check_compatibility(actor, env.spec.get_dims(group), group)
    return actor
