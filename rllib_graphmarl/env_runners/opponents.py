"""The policies of the groups that do not train: fixed ones, snapshots, and pools of both."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rllib_graphmarl.envs.hooks import ScriptedPolicy
from rllib_graphmarl.models.actor import Actor
from rllib_graphmarl.utils.errors import UserError, make_unknown_name_error

SELF, SNAPSHOTS_PREFIX = "self", "snapshots:"


@dataclass(frozen=True)
class Snapshots:
    """Refers to the recent snapshots of the trainable group `source`."""

    source: str


type FixedPolicy = str | ScriptedPolicy | Actor
"""A string names a scripted policy, which each env runner looks up in its environment."""
type Opponent = FixedPolicy | list[FixedPolicy | Snapshots]
"""A list is a pool, from which each episode samples one member."""


def is_snapshot_entry(entry: object) -> bool:
    """Return whether `entry` is `self` or `snapshots:GROUP`."""
    return isinstance(entry, str) and (entry == SELF or entry.startswith(SNAPSHOTS_PREFIX))


def list_snapshot_sources(opponents: Mapping[str, Opponent]) -> list[tuple[str, str]]:
    """Return `(group, source)` for each pool member that is the snapshots of a group `source`."""
    return [(g, m.source) for g, m in _iterate_members(opponents) if isinstance(m, Snapshots)]


def list_saved_actors(opponents: Mapping[str, Opponent]) -> list[Actor]:
    """Return the actors that were read from policy directories, including those in pools."""
    return [member for _, member in _iterate_members(opponents) if isinstance(member, Actor)]


def list_entries(entry: Any) -> list[Any]:
    """Return the members of a pool, or a single policy as a list."""
    return list(entry) if isinstance(entry, list | tuple) else [entry]


def find_snapshot_source(entry: str, group: str, trainable: list[str]) -> str:
    """Return the one of the `trainable` groups that `group`'s snapshot `entry` refers to."""
    if not trainable:
        raise UserError(f"groups.{group}.policy={entry} needs another group that has no `policy`.")
    if entry != SELF:
        if (source := entry.removeprefix(SNAPSHOTS_PREFIX)) not in trainable:
            raise make_unknown_name_error("trainable group", source, trainable)
        return source
    if len(trainable) > 1:
        raise UserError(
            f"groups.{group}.policy=self is ambiguous: the groups {', '.join(trainable)} are "
            f"trainable. Select one, as in groups.{group}.policy={SNAPSHOTS_PREFIX}{trainable[0]}."
        )
    return trainable[0]


def _iterate_members(opponents: Mapping[str, Opponent]) -> Iterator[tuple[str, Any]]:
    for group, opponent in opponents.items():
        yield from ((group, member) for member in list_entries(opponent))
