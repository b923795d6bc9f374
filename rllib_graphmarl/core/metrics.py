"""A run's counters and metrics, kept on the driver so that no mean is a mean of means."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import isfinite, nan
from statistics import fmean
from typing import Any

from ray.rllib.utils import metrics as keys

from rllib_graphmarl.core.updater import COMMON_METRICS, UpdateResult
from rllib_graphmarl.data.episode_statistics import (
    INFO_SUFFIXES,
    MAX_INFO_KEYS,
    EpisodeStatistics,
    get_info_measure_names,
    is_competitive,
    summarize_episodes,
    summarize_outcomes,
)
from rllib_graphmarl.data.rollout import Rollout
from rllib_graphmarl.utils.errors import DivergedError
from rllib_graphmarl.utils.state_dicts import StateDict, unpack_state

STEPS, EPISODES = keys.NUM_ENV_STEPS_SAMPLED, keys.NUM_EPISODES
AGENT_STEPS, TRAINED = keys.NUM_AGENT_STEPS_SAMPLED, keys.NUM_ENV_STEPS_TRAINED
NUM_UPDATES = "num_updates"
CRASHES, LEARNER_RESTARTS = "num_simulator_crashes", "num_learner_restarts"
CUMULATIVE_METRICS = ("broadcasts", "decisions_saved")
"""Actor metrics that also have a lifetime total."""
MAX_UNREAD_RESULTS = 64
MAX_INFO_NAMES = len(INFO_SUFFIXES) * MAX_INFO_KEYS
type MetricNames = Mapping[str, Collection[str]]


class TrainingMetrics:
    """Builds the results of `Algorithm.train`.

    Every key is in every result, as NaN until it has a value, because Tune's logs have fixed
    columns. A measure from infos is in every result after its key has occurred, and the win rates
    of a single group's agents after its episodes were competitive.

    Args:
        multi_agent_spec: The groups, their configs and the environment's measures.
        window: The number of recent episodes that returns are averaged over.
        actor_metrics: The names of each trainable group's actor metrics.
    """

    def __init__(self, multi_agent_spec: Any, window: int, actor_metrics: MetricNames) -> None:
        self._groups, self._agents = multi_agent_spec.spec.groups, multi_agent_spec.spec.agents
        self._reports_outcomes = len(self._groups) > 1
        self._measure_names, self._actor_metrics = multi_agent_spec.measure_names, actor_metrics
        self._loss_metrics = {
            g: c.objective_class.metrics for g, c in multi_agent_spec.group_configs.items()
        }
        self._window = window
        self.info_names = get_info_measure_names(multi_agent_spec.info_keys or ())
        self.recent_episodes: deque[EpisodeStatistics] = deque(maxlen=window)
        self.lifetime: Counter[str] = Counter()
        self.seconds = 0.0
        """Time spent sampling and learning."""
        self._latest_losses: dict[tuple[str, str], float] = {}
        """An iteration without an update repeats these."""
        self._unread_results: list[tuple[str, UpdateResult]] = []
        self.start_iteration()

    @property
    def steps(self) -> int:
        return self.lifetime[STEPS]

    def get_update_count(self, group: str) -> int:
        return self.lifetime[f"{group}/{NUM_UPDATES}"]

    def start_iteration(self) -> None:
        self._start_counts, self._start_seconds = self.lifetime.copy(), self.seconds
        self._actor_totals: dict[str, Counter[str]] = defaultdict(Counter)
        self._losses: dict[tuple[str, str], list[float]] = defaultdict(list)

    @contextmanager
    def measure_time(self) -> Iterator[None]:
        start_time = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - start_time

    def get_iteration_count(self, counter: str) -> int:
        """Return the increase of a lifetime counter in this iteration."""
        return self.lifetime[counter] - self._start_counts[counter]

    def add_info_names(self, names: Iterable[str]) -> None:
        """Report these info measures from now on, up to a limit for all env runners together."""
        limit = max(len(self.info_names), MAX_INFO_NAMES)
        self.info_names = list(dict.fromkeys([*self.info_names, *names]))[:limit]

    def add_rollout(self, rollout: Rollout) -> None:
        self.add_info_names(rollout.info_names)
        self.recent_episodes.extend(rollout.episodes[-self._window :])
        self.lifetime.update({STEPS: rollout.num_env_steps, AGENT_STEPS: rollout.num_agent_steps})
        self.lifetime.update({EPISODES: len(rollout.episodes), CRASHES: rollout.num_crashes})
        for group, totals in rollout.metrics.items():
            self._actor_totals[group].update(totals)
            for name in totals.keys() & CUMULATIVE_METRICS:
                self.lifetime[f"{group}/{name}"] += totals[name]

    def add_update_results(self, by_learner: Sequence[Mapping[str, UpdateResult]]) -> None:
        for group, first_result in by_learner[0].items():
            self.lifetime[f"{group}/{NUM_UPDATES}"] += first_result.num_updates
            for results in by_learner:
                self.lifetime[TRAINED] += results[group].num_env_steps_trained
                self._unread_results.append((group, results[group]))
        is_on_host = all(result.metric_values.is_cpu for _, result in self._unread_results)
        if is_on_host or len(self._unread_results) >= MAX_UNREAD_RESULTS:
            self.read_update_results()

    def read_update_results(self) -> None:
        """Wait for the device's updates. Raise a `DivergedError` if a gradient was not finite."""
        results, self._unread_results = self._unread_results, []
        for group, result in results:
            values = result.metric_values.tolist()
            for name, value in zip(result.metric_names, values, strict=True):
                if name == "gradient_norm" and not isfinite(value):
                    raise DivergedError(
                        f"The gradient of group {group!r} is {value}. Try a lower lr."
                    )
                self._losses[group, name].append(value)
            self._losses[group, "learning_rate"] += [result.lr] * result.num_updates

    def summarize_episodes(self, episodes: Collection[EpisodeStatistics]) -> dict[str, Any]:
        summary = summarize_episodes(episodes, self._groups, self._measure_names, self.info_names)
        if self._reports_outcomes or is_competitive(episodes):
            summary |= summarize_outcomes(episodes, self._groups, self._agents)
        return summary

    def compile_results(self) -> dict[str, Any]:
        runners = self.summarize_episodes(self.recent_episodes) | self._get_counts(STEPS, EPISODES)
        self._reports_outcomes = "win_rate" in runners
        runners |= {name: {"all": count} for name, count in self._get_counts(AGENT_STEPS).items()}
        duration = self.seconds - self._start_seconds
        runners[f"{STEPS}_per_second"] = self.get_iteration_count(STEPS) / (duration or nan)
        learners = {keys.ALL_MODULES: self._get_counts(TRAINED)}
        self._latest_losses |= {key: fmean(v) for key, v in self._losses.items() if v}
        for group, names in self._actor_metrics.items():
            totals = self._actor_totals[group]
            runners[group] = {name: totals[name] / (totals["agent_steps"] or nan) for name in names}
            for name in filter(names.__contains__, CUMULATIVE_METRICS):
                runners[group][f"{name}_lifetime"] = self.lifetime[f"{group}/{name}"]
            names = [*COMMON_METRICS, *self._loss_metrics[group]]
            learners[group] = {name: self._latest_losses.get((group, name), nan) for name in names}
            learners[group][f"{NUM_UPDATES}_lifetime"] = self.get_update_count(group)
        results = {keys.ENV_RUNNER_RESULTS: runners, keys.LEARNER_RESULTS: learners}
        return results | {keys.NUM_ENV_STEPS_SAMPLED_LIFETIME: self.steps}

    def get_state(self) -> StateDict:
        recent = [episode.get_state() for episode in self.recent_episodes]
        return {"recent_episodes": recent, "lifetime": dict(self.lifetime), "seconds": self.seconds}

    def set_state(self, state: StateDict) -> None:
        recent, counts, self.seconds = unpack_state(state, "recent_episodes", "lifetime", "seconds")
        self.recent_episodes.clear()
        self.recent_episodes.extend(EpisodeStatistics(**episode) for episode in recent)
        self.add_info_names(name for e in self.recent_episodes for name in e.info_measures)
        self.lifetime = Counter(counts)
        self.start_iteration()

    def _get_counts(self, *names: str) -> dict[str, Any]:
        counts = {name: self.get_iteration_count(name) for name in names}
        return counts | {f"{name}_lifetime": self.lifetime[name] for name in names}
