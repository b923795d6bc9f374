"""Confidence intervals and significance tests for scores."""

from collections.abc import Callable, Sequence

import numpy as np
import scipy  # It imports `scipy.stats` on first use, which takes a second.

Values = Sequence[float] | np.ndarray
SIGNIFICANCE_LEVEL, POWER = 0.05, 0.8
MAX_SAMPLE_SIZE = 1000


def compute_mean_interval(values: Values) -> list[float] | None:
    """Return the 95% Student's t confidence interval of the mean, or None for a single value."""
    if len(values) < 2:
        return None
    margin = scipy.stats.t.ppf(0.975, len(values) - 1) * scipy.stats.sem(values)
    return [float(np.mean(values) - margin), float(np.mean(values) + margin)]


def compare_means(first: Values, second: Values) -> int:
    """Return the sign of `mean(first) - mean(second)`, or 0 unless Welch's test gives p < 0.05."""
    if min(len(first), len(second)) < 2:
        return 0
    # `ttest_ind` warns about constant samples, which deterministic tasks produce.
    moments = [(np.mean(x), np.std(x, ddof=1), len(x)) for x in (first, second)]
    result = scipy.stats.ttest_ind_from_stats(*moments[0], *moments[1], equal_var=False)
    return int(np.sign(result.statistic)) if result.pvalue < SIGNIFICANCE_LEVEL else 0


def estimate_sample_size(first: Values, second: Values) -> int | None:
    """Return the size of each sample at which `compare_means` has a power of `POWER`.

    The observed means and variances are taken as the true ones. Returns None if a sample has one
    value, or if `MAX_SAMPLE_SIZE` is too small.
    """
    if min(len(first), len(second)) < 2 or not (effect := abs(np.mean(first) - np.mean(second))):
        return None
    variances = np.array([np.var(first, ddof=1), np.var(second, ddof=1)])
    if not variances.any():
        return 2
    sizes = np.arange(2, MAX_SAMPLE_SIZE + 1)
    degrees_of_freedom = (sizes - 1) / np.square(variances / variances.sum()).sum()
    threshold = scipy.stats.t.isf(SIGNIFICANCE_LEVEL / 2, degrees_of_freedom)
    power = scipy.stats.nct.sf(
        threshold, degrees_of_freedom, effect * np.sqrt(sizes / variances.sum())
    )
    return next(map(int, sizes[power >= POWER]), None)


def compute_interquartile_mean(*strata: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the IQM of the pooled rows of `strata`, and its 95% stratified bootstrap interval."""

    def compute_iqm(*samples: np.ndarray, axis: int) -> np.ndarray:
        return scipy.stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    return _bootstrap_statistic(strata, compute_iqm)


def compute_improvement_probability(
    first: Sequence[np.ndarray], second: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return P(a run of `first` scores above a run of `second`), and its 95% bootstrap interval.

    Each argument has an array of scores per task. Tasks weigh equally, and a tie counts as half.
    """

    def compute_probability(*samples: np.ndarray, axis: int) -> np.ndarray:
        runs = [np.moveaxis(sample, axis, -1) for sample in samples]
        pairs = zip(runs[: len(first)], runs[len(first) :], strict=True)
        signs = [np.sign(x[..., None] - y[..., None, :]).mean((-2, -1)) for x, y in pairs]
        return (1 + np.mean(signs, axis=0)) / 2

    return _bootstrap_statistic([*first, *second], compute_probability)


def _bootstrap_statistic(
    strata: Sequence[np.ndarray], statistic: Callable[..., np.ndarray]
) -> tuple[np.ndarray, np.ndarray | None]:
    """Resample the rows of each stratum separately. The interval is None if one has one row."""
    value = statistic(*strata, axis=0)
    if min(map(len, strata)) < 2:
        return value, None
    result = scipy.stats.bootstrap(strata, statistic, n_resamples=2000, method="percentile", rng=0)
    return value, np.array(result.confidence_interval)
