"""Statistics of finished episodes, and their summary metrics."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from math import isnan, nan
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

NUM_COUNT_COLUMNS = 3
MAX_INFO_KEYS = 32
INFO_SUFFIXES = ("_mean", "_sum", "_last")
ZERO_SUM_TOLERANCE = 1e-5
"""Rewards cancel if their sum is at most this fraction of the sum of their magnitudes."""
MAX_COMPETING_AGENTS = 16


class EpisodeStatistics(NamedTuple):
    """The length, returns and measures of one episode. The methods match RLlib's episodes."""

    length: int
    num_agent_steps: int
    """The number of actions, summed over all agents."""
    num_agents: int
    """The number of agents that took part."""
    group_returns: Sequence[float]
    """For each group, the sum of its agents' returns."""
    measures: Sequence[float]
    info_measures: Mapping[str, float] = {}
    """The measures that were read from infos, by name."""
    winners: Sequence[int] = ()
    """If all agents form one group and their returns cancel, those with a positive return."""

    @property
    def is_zero_sum(self) -> bool:
        tolerance = ZERO_SUM_TOLERANCE * sum(map(abs, self.group_returns))
        return bool(self.winners) or abs(self.team_return) <= tolerance

    @property
    def winning_groups(self) -> list[int]:
        """The groups with the highest return. Empty if all returns are equal."""
        low, high = min(self.group_returns), max(self.group_returns)
        return [i for i, value in enumerate(self.group_returns) if low < value == high]

    @property
    def team_return(self) -> float:
        return sum(self.group_returns)

    @property
    def agent_return(self) -> float:
        return self.team_return / max(self.num_agents, 1)

    def env_steps(self) -> int:
        return self.length

    def agent_steps(self) -> int:
        return self.num_agent_steps

    def get_state(self) -> dict[str, Any]:
        """Return the constructor's arguments, without the optional ones that are empty."""
        return {k: v for k, v in self._asdict().items() if k not in self._field_defaults or v}


class EpisodeTable(Sequence[EpisodeStatistics]):
    """Episodes as array rows. A GPU ends more episodes than Python can build objects for.

    Args:
        rows: Each has an episode's three counts, its group returns and its measures.
        num_groups: The number of group returns.
    """

    def __init__(self, rows: np.ndarray, num_groups: int) -> None:
        self.rows, self._num_groups = rows, num_groups

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(map(self._convert_row, self.rows[index].tolist()))
        return self._convert_row(self.rows[index].tolist())

    def _convert_row(self, row: list[float]) -> EpisodeStatistics:
        length, num_agent_steps, num_agents, *values = row
        returns, measures = values[: self._num_groups], values[self._num_groups :]
        return EpisodeStatistics(
            int(length), int(num_agent_steps), int(num_agents), returns, measures
        )


def get_info_measure_names(keys: Iterable[str]) -> list[str]:
    """Return the names of the measures that the info `keys` have."""
    return [key + suffix for key in keys for suffix in INFO_SUFFIXES]


def find_winners(returns: np.ndarray) -> dict[int, list[int]]:
    """Return the `winners` of each row of `[episodes, N]` returns that has any, by row index."""
    if returns.shape[1] > MAX_COMPETING_AGENTS:
        return {}
    cancels = np.abs(returns.sum(1)) < ZERO_SUM_TOLERANCE * np.abs(returns).sum(1)
    return {int(row): np.flatnonzero(returns[row] > 0).tolist() for row in np.flatnonzero(cancels)}


def is_competitive(episodes: Collection[EpisodeStatistics]) -> bool:
    """Return whether all `episodes` are zero-sum, between groups or the agents of one group."""
    has_sides = any(len(e.group_returns) > 1 or e.winners for e in episodes)
    return has_sides and all(episode.is_zero_sum for episode in episodes)


def summarize_outcomes(
    episodes: Collection[EpisodeStatistics], groups: Collection[str], agents: Iterable[object]
) -> dict[str, Any]:
    """Return the `draw_rate`, and the `win_rate` by group, or by agent if there is one group."""
    by_group = len(groups) > 1
    winners = [e.winning_groups if by_group else e.winners for e in episodes]
    count, names = len(winners) or nan, map(str, groups if by_group else agents)
    return {
        "win_rate": {name: sum(i in w for w in winners) / count for i, name in enumerate(names)},
        "draw_rate": sum(not indices for indices in winners) / count,
    }


def average_outcomes(summaries: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the mean of several results of `summarize_outcomes`."""
    rates = [summary["win_rate"] for summary in summaries]
    return {
        "win_rate": {name: fmean(rate[name] for rate in rates) for name in rates[0]},
        "draw_rate": fmean(summary["draw_rate"] for summary in summaries),
    }


def summarize_episodes(
    episodes: Collection[EpisodeStatistics],
    groups: Collection[str],
    measure_names: Sequence[str],
    info_names: Iterable[str] = (),
) -> dict[str, Any]:
    """Return the episode metrics of training, `Algorithm.evaluate` and `graphmarl evaluate`.

    Args:
        episodes: The episodes to summarize. If empty, every metric is NaN.
        groups: The group names, in the order of `group_returns`.
        measure_names: The measure names, in the order of `measures`.
        info_names: The `info_measures` to report.
    """

    def compute_mean(values: Iterable[float]) -> float:
        """Ignore NaN, which marks an undefined measure, such as the delay if nothing arrived."""
        return fmean([value for value in values if not isnan(value)] or [nan])

    returns, lengths = [e.team_return for e in episodes], [e.length for e in episodes]
    return {
        "team_return_mean": compute_mean(returns),
        "agent_return_mean": compute_mean(e.agent_return for e in episodes),
        "episode_return_mean": compute_mean(returns),
        "episode_return_min": min(returns, default=nan),
        "episode_return_max": max(returns, default=nan),
        "episode_len_mean": compute_mean(lengths),
        "episode_len_min": min(lengths, default=nan),
        "episode_len_max": max(lengths, default=nan),
        "module_episode_returns_mean": {
            group: compute_mean(e.group_returns[i] for e in episodes)
            for i, group in enumerate(groups)
        },
        "measures": {
            name: compute_mean(e.measures[i] for e in episodes)
            for i, name in enumerate(measure_names)
        }
        | {
            name: compute_mean(e.info_measures.get(name, nan) for e in episodes)
            for name in info_names
            if name not in measure_names
        },
    }
