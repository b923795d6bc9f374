"""Learning curves and interval plots, as inline SVG for the page and as figure files."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from math import ceil
from textwrap import fill

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from rllib_graphmarl.experiment.reports.aggregate import Aggregate, Estimate
from rllib_graphmarl.experiment.reports.runs import Variant
from rllib_graphmarl.experiment.statistics import compute_interquartile_mean

MAX_CURVE_POINTS = 120
MAX_PANEL_COLUMNS = 3
AXIS_LABELS = {
    "steps": "Environment steps",
    "seconds": "Seconds",
    "team_return": "Team return in training",
    "evaluated_team_return": "Evaluated team return",
    "episodes": "Episodes",
    "episode_length": "Steps in a training episode",
    "decisions_saved": "Decisions saved in training",
}
COLORS = (
    *("#2f6fde", "#d9463e", "#2e9e5b", "#e09300", "#a23bd0"),
    *("#14a3b8", "#8a5a2b", "#d65ca8", "#22262b", "#8c9a1d"),
)
"""Only the first `len(COLORS)` variants of a task are plotted."""
GRAY = "#6b7178"
EMPTY_METADATA = {
    "svg": dict.fromkeys(["Creator", "Date", "Format", "Type"]),
    "pdf": dict.fromkeys(["Creator", "CreationDate", "Producer"]),
}
"""By file format. Without a date, the same data gives the same bytes."""
type Curve = tuple[np.ndarray, np.ndarray, np.ndarray | None]
apply_style = mpl.rc_context(
    {
        "svg.fonttype": "none",
        "svg.hashsalt": "graphmarl",
        "pdf.fonttype": 42,  # Publishers reject the default, Type 3.
        "text.parse_math": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
)


def assign_colors(tasks: Mapping[str, list[Variant]]) -> None:
    """Give each label one color in all tasks or, if there are too many labels, in each task."""
    labels = dict.fromkeys(variant.label for variants in tasks.values() for variant in variants)
    for variants in tasks.values():
        keys = labels if len(labels) <= len(COLORS) else [variant.label for variant in variants]
        colors = dict(zip(keys, COLORS, strict=False))
        for variant in variants:
            variant.color = colors.get(variant.label)


def compute_curve(variant: Variant, x: str, y: str) -> Curve | None:
    """Return the x values, IQM and confidence interval over the range that all runs cover."""
    lines = [np.array([run.columns[x], run.columns[y]]) for run in variant.runs]
    lines = [line[:, ~np.isnan(line[1])] for line in lines if not np.isnan(line[1]).all()]
    if not lines:
        return None
    stop = min(line[0, -1] for line in lines)
    start = min(stop, max(line[0, 0] for line in lines))
    max_length = max(line.shape[1] for line in lines)
    grid = np.linspace(start, stop, min(MAX_CURVE_POINTS, max_length))
    return grid, *compute_interquartile_mean(np.array([np.interp(grid, *line) for line in lines]))


@apply_style
def render_chart(variants: list[Variant], x: str, y: str, baselines: dict[str, float]) -> str:
    """Return an SVG of column `y` against column `x`, or "" if no variant has data."""
    if not _has_data(variants, y):
        return ""
    figure = Figure((5.4, 3.5), layout="constrained")
    _plot_curves(figure.subplots(), variants, x, y, baselines)
    return render_inline_svg(figure)


@apply_style
def draw_curve_panels(
    tasks: Mapping[str, list[Variant]], y: str, baselines: Mapping[str, dict[str, float]]
) -> Figure | None:
    """Return a panel of `y` against steps for each task, with a legend. None without data."""
    if not (
        tasks := {task: variants for task, variants in tasks.items() if _has_data(variants, y)}
    ):
        return None
    column_count = min(len(tasks), MAX_PANEL_COLUMNS)
    row_count = ceil(len(tasks) / column_count)
    figure = Figure((max(4.8, 3.8 * column_count), 2.9 * row_count + 0.5), layout="constrained")
    entries = {(v.label, v.color): v for variants in tasks.values() for v in variants if v.color}
    has_shared_legend = len(entries) == len({color for _, color in entries})
    for index, (task, variants) in enumerate(tasks.items(), 1):
        axes = figure.add_subplot(row_count, column_count, index)
        axes.set_title(fill(task, 36))
        _plot_curves(axes, variants, "steps", y, baselines[task])
        if not has_shared_legend:
            axes.legend(*_make_legend_entries(variants), fontsize="x-small")
    if has_shared_legend:
        handles, labels = _make_legend_entries(list(entries.values()))
        label_width = 0.7 + 0.085 * max(map(len, labels))  # In inches.
        ncols = max(1, int(figure.get_figwidth() / label_width))
        figure.legend(handles, labels, loc="outside lower center", ncols=ncols, frameon=False)
    return figure


@apply_style
def draw_aggregate(aggregate: Aggregate, colors: Mapping[str, str | None]) -> dict[str, Figure]:
    """Return the interval plots of `aggregate`, by file stem."""
    means = _plot_estimates(aggregate.means, "IQM of normalized team return", colors)
    improvements = _plot_estimates(aggregate.improvements, "Probability of improvement", {})
    improvements.axes[0].axvline(0.5, color=GRAY, linestyle="--", linewidth=1)
    return {"interquartile-mean": means, "probability-of-improvement": improvements}


@apply_style
def encode_figure(figure: Figure, file_format: str) -> bytes:
    """Return `figure` as a file of `file_format`, a key of `EMPTY_METADATA`."""
    figure.savefig(content := BytesIO(), format=file_format, metadata=EMPTY_METADATA[file_format])
    return content.getvalue()


def render_inline_svg(figure: Figure) -> str:
    """Return an `<svg>` element. Matplotlib escapes its text."""
    svg = encode_figure(figure, "svg").decode()
    return svg[svg.index("<svg") :]


def _has_data(variants: list[Variant], y: str) -> bool:
    return any(not np.isnan(run.columns[y]).all() for v in variants if v.color for run in v.runs)


def _make_legend_entries(variants: list[Variant]) -> tuple[list[Line2D], list[str]]:
    plotted = [variant for variant in variants if variant.color]
    return [Line2D([], [], color=v.color) for v in plotted], [fill(v.label, 40) for v in plotted]


def _plot_curves(
    axes: Axes, variants: list[Variant], x: str, y: str, baselines: dict[str, float]
) -> None:
    for variant in reversed(variants):
        if (color := variant.color) and (curve := compute_curve(variant, x, y)):
            grid, mean, interval = curve
            axes.plot(grid, mean, color=color, marker="o" * (len(grid) < 3))
            if interval is not None:
                axes.fill_between(grid, *interval, color=color, alpha=0.18, linewidth=0)
    for index, (name, value) in enumerate(baselines.items()):
        axes.axhline(value, color=GRAY, linestyle="--", linewidth=1)
        label = axes.text(0.99 - 0.25 * index, value, name, ha="right", va="bottom")
        label.set(color=GRAY, transform=axes.get_yaxis_transform())
    axes.set(xlabel=AXIS_LABELS[x], ylabel=AXIS_LABELS[y])
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)


def _plot_estimates(
    estimates: Sequence[Estimate], axis_label: str, colors: Mapping[str, str | None]
) -> Figure:
    labels = [fill(estimate.label, 32) for estimate in estimates]
    row_height = 0.14 + 0.18 * max(len(label.splitlines()) for label in labels)
    figure = Figure((5.4, 0.8 + row_height * len(labels)), layout="constrained")
    axes = figure.subplots()
    for row, (label, value, low, high) in enumerate(estimates):
        color = colors.get(label) or GRAY
        axes.hlines(row, low, high, color=color, alpha=0.4, linewidth=9)
        axes.plot(value, row, "o", color=color)
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel=axis_label, xlim=(-0.03, 1.03), ylim=(len(labels) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.25)
    return figure
