"""A collector in which a trainable group and its snapshots exchange their agents at random."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rllib_graphmarl.data.episode_statistics import EpisodeStatistics
from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.env_runners.collector import Collector
from rllib_graphmarl.envs.base import Seed
from rllib_graphmarl.utils.state_dicts import StateDict


class SwappingCollector(Collector):
    """Samples for each episode which group's agents (the side) each policy controls.

    Rollouts and group returns follow the policy. `step` and the callbacks follow the environment.

    Args:
        swap_sets: Disjoint lists of groups, whose sides are permuted within each list.
        *args: Those of `Collector`.
        **kwargs: Those of `Collector`.
    """

    def __init__(self, swap_sets: Sequence[Sequence[str]], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._names = list(self.env.spec.groups)
        self._index_sets = [list(map(self._names.index, groups)) for groups in swap_sets]
        self._sides = np.tile(np.arange(len(self._names)), (self.env.copies, 1))
        """`[num_envs, G]` the index of the group whose agents each group's policy controls."""

    def reset(self, seeds: Sequence[Seed]) -> None:
        self._sample_sides(np.arange(self.env.copies))
        super().reset(seeds)

    def get_state(self) -> StateDict:
        return super().get_state() | {"sides": self._sides.copy()}

    def set_state(self, state: StateDict) -> None:
        self._sides = state["sides"].copy()
        super().set_state(state)

    def run_step(self, *, restart: bool, truncate: bool = False) -> dict[int, EpisodeStatistics]:
        self._sample_sides(np.flatnonzero(self.step.done))
        episodes = super().run_step(restart=restart, truncate=truncate)
        return {
            index: episode._replace(group_returns=[episode.group_returns[i] for i in sides])
            for (index, episode), sides in zip(
                episodes.items(), self._sides[list(episodes)], strict=True
            )
        }

    def _sample_sides(self, env_indices: np.ndarray) -> None:
        for indices in self._index_sets:
            sides = np.tile(indices, (len(env_indices), 1))
            self._sides[np.ix_(env_indices, indices)] = self.rng.permuted(sides, axis=1)

    def _select_group(self, step: TimeStep[Any], group: str) -> TimeStep[Any]:
        sides, view = self._sides[:, self._names.index(group)], super()._select_group(step, group)
        if others := {self._names[side] for side in sides.tolist()} - {group}:
            view = view.map_fields(np.copy)
        for other in others:
            rows = sides == self._names.index(other)
            source = self.env.spec.select_group(step, other, include_state=False)
            for name in set(TimeStep._fields) - {"state", "done"}:
                getattr(view, name)[rows] = getattr(source, name)[rows]
        return view

    def _merge_actions(self, group_actions: Mapping[str, Any]) -> Any:
        by_side = {group: np.copy(actions) for group, actions in group_actions.items()}
        for indices in self._index_sets:
            for index in indices:
                actions = np.asarray(group_actions[self._names[index]])
                for side in indices:
                    rows = self._sides[:, index] == side
                    by_side[self._names[side]][rows] = actions[rows]
        return super()._merge_actions(by_side)
