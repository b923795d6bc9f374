"""Reduces the numbers in an environment's infos to episode measures."""

import logging
from collections.abc import Collection, Hashable, Iterable, Mapping
from copy import deepcopy
from math import isfinite
from statistics import fmean
from typing import Any

import numpy as np

from rllib_graphmarl.data.episode_statistics import MAX_INFO_KEYS, get_info_measure_names
from rllib_graphmarl.envs.base import TeamEnv
from rllib_graphmarl.utils.state_dicts import StateDict

MAX_DEPTH = 3
INFO_TOTALS = "info_totals"
RESERVED_KEYS = ("action_mask", "neighbors", "new_life", "position")
NUMBER_TYPES = frozenset(
    {bool, int, float, *(np.dtype(code).type for code in "?efd" + np.typecodes["AllInteger"])}
)
type Totals = dict[str, list[float]]
"""One agent's sum, count and last value in the current episode, by info key."""


def has_infos(env: TeamEnv) -> bool:
    """Return whether the infos of `env` can hold more than its `measures`."""
    return type(env).get_agent_infos is not TeamEnv.get_agent_infos


class InfoTracker:
    """Accumulates each agent's finite scalar infos over the current episode of each environment.

    Args:
        env: The batched environment.
        keys: The info keys to track. None: the first `MAX_INFO_KEYS` that occur.
    """

    def __init__(self, env: TeamEnv, keys: Collection[str] | None) -> None:
        self._env, self._accepts_new_keys = env, keys is None
        self.is_enabled = has_infos(env) and (keys is None or bool(keys))
        self.keys = dict.fromkeys(keys or ())
        self.reset_totals()

    def reset_totals(self) -> None:
        self.totals: list[dict[Hashable, Totals]] = [{} for _ in range(self._env.copies)]

    def record_infos(self, env_indices: Iterable[int]) -> None:
        """Add the latest infos of the environments that have just taken a step."""
        for env_index in env_indices:
            by_agent = self.totals[env_index]
            for agent, info in self._env.get_agent_infos(env_index).items():
                if info:
                    self._add_values(by_agent.get(agent) or by_agent.setdefault(agent, {}), info)

    def pop_measures(self, env_index: int) -> dict[str, float]:
        """Return an ended episode's measures, each averaged over the agents that have its key."""
        by_agent, self.totals[env_index] = self.totals[env_index], {}
        measures: dict[str, float] = {}
        for key in self.keys:
            if rows := [totals[key] for totals in by_agent.values() if key in totals]:
                columns = zip(*((t / count, t, last) for t, count, last in rows), strict=True)
                measures.update(
                    zip(get_info_measure_names([key]), map(fmean, columns), strict=True)
                )
        return measures

    def get_state(self) -> StateDict:
        """Return the totals of the episodes in progress, or an empty dict if there are none."""
        return {INFO_TOTALS: deepcopy(self.totals)} if any(self.totals) else {}

    def set_state(self, state: StateDict) -> None:
        self.totals = deepcopy(state.get(INFO_TOTALS, self.totals))
        for key in (k for by_agent in self.totals for totals in by_agent.values() for k in totals):
            if key not in self.keys:
                self._register_key(key)

    def _add_values(
        self, totals: Totals, info: Mapping[Any, Any], prefix: str = "", depth: int = 1
    ) -> None:
        for name, value in info.items():
            if type(value) in NUMBER_TYPES:
                if not isfinite(value := float(value)):
                    continue
                if row := totals.get(key := f"{prefix}{name}" if prefix else name):
                    row[0] += value
                    row[1] += 1
                    row[2] = value
                elif key in self.keys or self._register_key(key):
                    totals[key] = [value, 1, value]
            elif isinstance(value, dict) and depth < MAX_DEPTH and name not in RESERVED_KEYS:
                self._add_values(totals, value, f"{prefix}{name}/", depth + 1)

    def _register_key(self, key: str) -> bool:
        """Start to track `key` if that is allowed, and return whether it is."""
        if not (self._accepts_new_keys and isinstance(key, str)) or key in RESERVED_KEYS:
            return False
        if len(self.keys) < MAX_INFO_KEYS:
            self.keys[key] = None
        else:
            self._accepts_new_keys = False
            logging.getLogger(__name__).warning(
                f"The infos have more than {MAX_INFO_KEYS} numeric keys, so {key!r} and later "
                "ones are not reported. Select keys with the option info_keys."
            )
        return self._accepts_new_keys
