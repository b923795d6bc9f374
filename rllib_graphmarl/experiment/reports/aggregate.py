"""Compares variants across tasks, as Agarwal et al. (2021) recommend."""

from collections.abc import Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np

from rllib_graphmarl.experiment.reports.runs import Variant
from rllib_graphmarl.experiment.statistics import (
    compute_improvement_probability,
    compute_interquartile_mean,
)

MAX_COMPARED = 6
"""Probabilities of improvement are computed for each pair of this many best variants."""


class Estimate(NamedTuple):
    """A statistic and its 95% stratified bootstrap interval."""

    label: str
    value: float
    low: float
    high: float


class Aggregate(NamedTuple):
    means: list[Estimate]
    """Each variant's interquartile mean of normalized scores, best first."""
    improvements: list[Estimate]
    """The probability that a variant scores above another, for pairs in the order of `means`."""


def compute_aggregate(tasks: Mapping[str, list[Variant]]) -> Aggregate | None:
    """Compare the labels with two scored runs in every task. None if fewer than two have them."""
    by_task = _collect_scores(tasks)
    labels = [k for k in by_task[0] if all(len(scores.get(k, ())) > 1 for scores in by_task)]
    if len(labels) < 2:
        return None
    normalized = [_normalize_scores({label: task[label] for label in labels}) for task in by_task]
    strata = {label: [task[label] for task in normalized] for label in labels}
    means = [_make_estimate(label, *compute_interquartile_mean(*strata[label])) for label in labels]
    means.sort(key=lambda estimate: -estimate.value)
    improvements = [
        _make_estimate(f"{x} > {y}", *compute_improvement_probability(strata[x], strata[y]))
        for x, y in combinations([mean.label for mean in means[:MAX_COMPARED]], 2)
    ]
    return Aggregate(means, improvements)


def _collect_scores(tasks: Mapping[str, list[Variant]]) -> list[dict[str, np.ndarray]]:
    """Return each task's scores by label.

    A study defines its own tasks, within which an algorithm may set options of the environment.
    """
    by_names = {v.study_names: v.scores for variants in tasks.values() for v in variants}
    if () in by_names or len(by_names) < sum(map(len, tasks.values())):
        return [{variant.label: variant.scores for variant in task} for task in tasks.values()]
    by_task: dict[str, dict[str, np.ndarray]] = {}
    for (task, label), scores in by_names.items():
        by_task.setdefault(task, {})[label] = scores
    return list(by_task.values())


def _normalize_scores(scores: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Map a task's lowest score to 0 and its highest to 1. If they are equal, all are 0."""
    pooled = np.concatenate(list(scores.values()))
    return {k: (values - pooled.min()) / (np.ptp(pooled) or 1) for k, values in scores.items()}


def _make_estimate(label: str, value: np.ndarray, interval: np.ndarray | None) -> Estimate:
    assert interval is not None
    return Estimate(label, float(value), *interval.tolist())
