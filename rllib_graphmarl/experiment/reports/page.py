"""Renders the report: each task's scores, curves and differing settings, and the data as CSV."""

import csv
from base64 import b64encode
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from io import StringIO
from math import isnan
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader

from rllib_graphmarl.experiment.evaluation import PolicyEvaluator
from rllib_graphmarl.experiment.reports import charts
from rllib_graphmarl.experiment.reports.aggregate import Aggregate, compute_aggregate
from rllib_graphmarl.experiment.reports.runs import (
    COLUMNS,
    MISSING,
    Run,
    Variant,
    find_differences,
    find_runs,
    group_by_task,
)
from rllib_graphmarl.experiment.scores import SEED, flatten_baselines, read_evaluation
from rllib_graphmarl.experiment.statistics import compute_interquartile_mean
from rllib_graphmarl.utils.filesystem import Location, write_file
from rllib_graphmarl.utils.imports import UntrustedCodeError, set_code_trust

CURVE_FILES = {"training-return": "team_return", "evaluated-return": "evaluated_team_return"}
type Metrics = dict[str, float | None]


class Report:
    """Compares the runs below `locations`.

    Args:
        locations: Directories or URIs to search for runs and Tune trials.
        evaluate: Whether to evaluate policies that have no stored score.
        trust_code: If False, only built-in environments and entry points are evaluated.
    """

    def __init__(
        self, locations: Sequence[Location], *, evaluate: bool = True, trust_code: bool = False
    ) -> None:
        self._notes: dict[str, list[str]] = {}
        self._baselines: dict[str, dict[str, Any]] = {}
        with ExitStack() as stack, set_code_trust(trust_code):
            self._runs = find_runs(locations, stack)
            self._tasks = group_by_task(self._runs)
            self._titles = _get_task_titles(self._tasks)
            for task, variants in self._tasks.items():
                runs, notes = (
                    [run for v in variants for run in v.runs],
                    self._notes.setdefault(task, []),
                )
                self._baselines[task] = _assign_scores(runs, notes, evaluate)
                variants.sort(key=_get_sort_key)
            self.aggregate = compute_aggregate(self._tasks)
        charts.assign_colors(self._tasks)

    def render_page(self, **template_variables: object) -> str:
        """Return a self-contained HTML page. `template_variables` are passed to `page.html`."""
        sections = [
            _build_section(task, variants, self._baselines[task], list(self._notes[task]))
            for task, variants in self._tasks.items()
        ]
        files = {"curves.csv": _format_curves_csv(self._runs)} | self._format_tables()
        templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True)
        return templates.get_template("page.html").render(
            sections=sections,
            runs=len(self._runs),
            files={name: b64encode(content).decode() for name, content in files.items()},
            seed=SEED,
            aggregate=self.aggregate,
            aggregate_charts=map(charts.render_inline_svg, self._draw_aggregate().values()),
            **template_variables,
        )

    def write_figures(self, directory: Location) -> None:
        """Write each figure as PDF and SVG, and the scores and their aggregates as CSV."""
        tasks = {self._titles[task]: variants for task, variants in self._tasks.items()}
        baselines = {self._titles[task]: _get_returns(b) for task, b in self._baselines.items()}
        curves = {
            stem: charts.draw_curve_panels(tasks, y, baselines) for stem, y in CURVE_FILES.items()
        }
        files = self._format_tables()
        for stem, figure in (curves | self._draw_aggregate()).items():
            if figure:
                files |= {f"{stem}.{f}": charts.encode_figure(figure, f) for f in ("pdf", "svg")}
        for name, content in files.items():
            write_file(directory, name, content)

    def _draw_aggregate(self) -> dict[str, Any]:
        colors = {v.label: v.color for variants in self._tasks.values() for v in variants}
        return charts.draw_aggregate(self.aggregate, colors) if self.aggregate else {}

    def _format_tables(self) -> dict[str, bytes]:
        tables = {"scores.csv": _format_scores_csv(self._runs)}
        if self.aggregate:
            tables["aggregate.csv"] = _format_aggregate_csv(self.aggregate)
        return tables


def render_report(locations: Sequence[Location], **options: bool) -> str:
    """Return the page of `Report(locations, **options)`."""
    return Report(locations, **options).render_page()


def _get_task_titles(tasks: dict[str, list[Variant]]) -> dict[str, str]:
    """Return a study's name for each task if that is unique, else its environment and options."""
    names = {task: (*variants[0].study_names, task)[0] for task, variants in tasks.items()}
    return names if len(set(names.values())) == len(names) else {task: task for task in tasks}


def _get_returns(baselines: dict[str, Any]) -> dict[str, float]:
    return {name: score["team_return_mean"] for name, score in baselines.items()}


def _build_section(
    task: str, variants: list[Variant], baselines: dict[str, Any], notes: list[str]
) -> dict[str, Any]:
    runs = [run for variant in variants for run in variant.runs]
    metrics = {name: None for run in runs for name in _get_run_metrics(run)}
    rows = [
        {
            "name": variant.label,
            "runs": variant.name,
            "color": variant.color,
            "seeds": len(variant.runs),
            "steps": f"{np.mean([run.steps for run in variant.runs]):,.0f}",
            "seconds": f"{np.mean([run.columns['seconds'][-1] for run in variant.runs]):,.0f}",
            "cells": _build_cells(list(map(_get_run_metrics, variant.runs)), metrics),
        }
        for variant in variants
    ]
    for name, score in baselines.items():
        rows.append({"name": name, "cells": _build_cells([_get_score_metrics(score)], metrics)})
    if counts := sorted({run.score["episodes"] for run in runs if run.score}):
        notes.append(f"Episodes in a score: {' or '.join(f'{count:,}' for count in counts)}.")
    if len(variants) > len(charts.COLORS):
        notes.append(f"The curves are those of the best {len(charts.COLORS)}.")
    render_chart = partial(charts.render_chart, variants)
    svgs = [
        render_chart(x, y, _get_returns(baselines))
        for y in CURVE_FILES.values()
        for x in ("steps", "seconds")
    ]
    if decisions_chart := render_chart("episodes", "decisions_saved", {}):
        svgs += [decisions_chart, render_chart("episodes", "episode_length", {})]
    return {
        "task": task,
        "metrics": list(metrics),
        "rows": rows,
        "charts": list(filter(None, svgs)),
        "differences": find_differences(variants),
        "notes": notes,
    }


def _assign_scores(runs: list[Run], notes: list[str], evaluate: bool) -> dict[str, Any]:
    """Give each run its stored score, or else evaluate it like the others. Return the baselines."""
    stored = [read_evaluation(run.directory, run.steps) for run in runs]
    complete = [entry for entry in stored if entry and not entry.get("is_partial")]
    episodes = complete[0]["score"]["episodes"] if complete else None
    baselines = _select_baselines(complete)
    untrusted_names = []
    for run, entry in zip(runs, stored, strict=True):
        run.score, is_complete = entry.get("score"), entry in complete
        if is_complete and (seed := entry.get("seed", SEED)) != SEED:
            notes.append(f"The score of {run.name} is from graphmarl evaluate --seed {seed}.")
        if not evaluate or (is_complete and baselines):
            continue
        try:
            evaluator = PolicyEvaluator(run.directory, {}, SEED)
            run.score = run.score if is_complete else evaluator.evaluate_policy(episodes)
            baselines = baselines or flatten_baselines(evaluator.evaluate_baselines(episodes))
        except UntrustedCodeError:
            untrusted_names.append(run.name)
        except Exception as error:  # One missing environment must not fail the whole report.
            notes.append(f"{run.name} could not be evaluated: {error}")
    if untrusted_names:
        notes.append(
            f"Only stored results are shown for {', '.join(untrusted_names)}, because evaluation "
            "imports code that the run names. If you trust it, pass --trust-code."
        )
    if names := [run.name for run in runs if not run.score]:
        notes.append(
            f"There is no final score for {', '.join(names)}, so the last team returns in "
            "result.json are shown. A training return includes exploration."
        )
    return baselines or _select_baselines(stored)


def _select_baselines(evaluations: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the stored baselines with the most episodes."""
    candidates = [entry["baselines"] for entry in evaluations if entry.get("baselines")]
    return max(candidates, key=lambda baselines: baselines["random"]["episodes"], default={})


def _get_run_metrics(run: Run) -> Metrics:
    return _get_score_metrics(run.score) or run.get_last_returns()


def _get_sort_key(variant: Variant) -> float:
    """Sort by descending score, or by the last training return if a run has no score."""
    final_returns = [
        run.score["team_return_mean"] if run.score else run.columns["team_return"][-1]
        for run in variant.runs
    ]
    return float(np.nan_to_num(-np.mean(final_returns), nan=np.inf))


def _get_score_metrics(score: dict[str, Any] | None) -> Metrics:
    if not score:
        return {}
    groups = score["group_return_mean"] if len(score["group_return_mean"]) > 1 else {}
    win_rates = score["win_rate"] if score.get("is_competitive") else {}
    return {
        "team return": score["team_return_mean"],
        "per agent": score["agent_return_mean"],
        **{f"return of {group}": value for group, value in groups.items()},
        **{f"win rate of {name}": rate for name, rate in win_rates.items()},
        **score["measures"],
    }


def _build_cells(run_metrics: list[Metrics], names: Iterable[str]) -> list[dict[str, str]]:
    return [_build_cell(run_metrics, name) for name in names]


def _build_cell(run_metrics: list[Metrics], name: str) -> dict[str, str]:
    values = np.array([metrics.get(name) for metrics in run_metrics], float)
    if not (values := values[~np.isnan(values)]).size:
        return {"value": MISSING}
    mean, interval = compute_interquartile_mean(values)
    interval_text = "" if interval is None else " to ".join(map(_format_number, interval))
    return {"value": _format_number(float(mean)), "interval": interval_text}


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _format_curves_csv(runs: list[Run]) -> bytes:
    rows = [
        {"run": run.name, "seed": run.settings.get("seed")} | dict(zip(COLUMNS, row, strict=True))
        for run in runs
        for row in zip(*(column.tolist() for column in run.columns.values()), strict=True)
    ]
    return _format_csv(rows)


def _format_scores_csv(runs: list[Run]) -> bytes:
    rows = []
    for run in runs:
        settings = {key: run.settings.get(key) for key in ("algorithm", "env", "seed")}
        rows.append({"run": run.name, **settings, "steps": run.steps} | _get_run_metrics(run))
    return _format_csv(rows)


def _format_aggregate_csv(aggregate: Aggregate) -> bytes:
    statistics = zip(("normalized IQM", "probability of improvement"), aggregate, strict=True)
    return _format_csv(
        [{"statistic": k} | e._asdict() for k, estimates in statistics for e in estimates]
    )


def _format_csv(rows: list[dict[str, Any]]) -> bytes:
    header, text = list({key: None for row in rows for key in row}), StringIO()
    table = (header, *(map(row.get, header) for row in rows))
    csv.writer(text).writerows(map(_escape_cell, cells) for cells in table)
    return text.getvalue().encode("utf-8-sig")


def _escape_cell(value: object) -> object:
    """Escape text that a spreadsheet would execute as a formula, and replace NaN by None."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return None if isinstance(value, float) and isnan(value) else value
