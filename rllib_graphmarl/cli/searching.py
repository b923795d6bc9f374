"""Runs `graphmarl tune` and `graphmarl reproduce`, and prints their progress and results."""

import json
import shlex
import time
from math import isfinite
from pathlib import Path
from statistics import fmean
from typing import Any

from rllib_graphmarl.algorithms.builders import build_spec
from rllib_graphmarl.cli.tables import format_with_margin, print_table
from rllib_graphmarl.experiment.configs import build_config
from rllib_graphmarl.experiment.reports.page import Report
from rllib_graphmarl.experiment.reports.runs import STUDY
from rllib_graphmarl.experiment.result_logger import to_json_compatible
from rllib_graphmarl.experiment.run_directory import (
    lock_directory,
    make_run_path,
    require_unused_directory,
)
from rllib_graphmarl.experiment.settings import read_settings
from rllib_graphmarl.experiment.statistics import compute_mean_interval
from rllib_graphmarl.tuning.launch import ExperimentInterruptedError, ProgressCallback, TrialResults
from rllib_graphmarl.tuning.search import BEST, SEARCH, run_search
from rllib_graphmarl.tuning.search_file import Search
from rllib_graphmarl.tuning.studies import Study
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.filesystem import Location, write_file
from rllib_graphmarl.utils.registry import ENVIRONMENTS

PRINT_INTERVAL_S = 10
MAX_TRIALS_SHOWN = 10


def run_search_command(file: Path, directory: Location | None) -> int | None:
    """Run the search in `file`. Return the signal that interrupted it, if any."""
    search = Search.from_file(file)
    directory = _resolve_directory(directory or make_run_path(file.stem), SEARCH, search.content)
    seeds = f"{search.options.seeds} seed{'s' * (search.options.seeds > 1)}"
    print(f"{search.num_trials} trials, each with {seeds}. Writing to {directory}")
    try:
        with lock_directory(directory):
            summary = run_search(search, directory, make_progress_printer)
    except ExperimentInterruptedError as error:
        return _report_interruption(error, directory)
    _print_summary(summary)
    print(f"Next: graphmarl train --config {shlex.quote(str(directory / BEST))}")
    return None


def run_study_command(study: Study, directory: Location | None) -> int | None:
    """Run `study` and write its report. Return the signal that interrupted it, if any."""
    _validate_variants(study)
    content, size, caveats = study.to_settings(), study.describe_size(), study.list_caveats()
    directory = _resolve_directory(directory or make_run_path(study.name), STUDY, content)
    run_count = len(study.variants) * content["seeds"]
    print(f"{run_count} runs. Writing to {directory}", *caveats, sep="\n")
    try:
        with lock_directory(directory):
            on_progress = make_progress_printer("Training", run_count)
            claims, scores = study.run_comparison(directory, on_progress)
    except ExperimentInterruptedError as error:
        return _report_interruption(error, directory)
    record = {"format": 1, "size": size, "seeds": study.seeds, "caveats": caveats, "claims": claims}
    record |= {"scores": to_json_compatible(scores)}
    write_file(directory, "claims.json", json.dumps(record, indent=1).encode())
    title = f"{study.name}: {size}"
    report = Report([directory], trust_code=True)
    page = report.render_page(title=title, claims=claims, caveats=caveats)
    write_file(directory, "report.html", page.encode())
    report.write_figures(directory / "figures")
    _print_scores(scores)
    titles = ("IQM of normalized team return", "Probability of improvement")
    for title, estimates in zip(titles, report.aggregate or (), strict=False):
        rows = [(e.label, f"{e.value:.2f}", f"{e.low:.2f} to {e.high:.2f}") for e in estimates]
        print_table("", (title, "value", "95% interval"), rows, numeric=True)
    verdicts = [f"{c['verdict'].capitalize()}: {c['claim']} {c['note']}".strip() for c in claims]
    written = f"Wrote {directory / 'report.html'} and {directory / 'figures'}"
    print(*verdicts, *caveats, written, sep="\n")
    return None


def _print_scores(scores: list[dict[str, Any]]) -> None:
    columns = {
        "variant": [score["variant"] for score in scores],
        "score": [format_with_margin(score["mean"], score["interval"]) for score in scores],
        "steps": [f"{score['steps']:,}" for score in scores],
        "seconds": [f"{score['seconds']:.0f}" for score in scores],
    }
    if any(published := [score["published"] for score in scores]):
        columns["published"] = [f"{entry[0]:.2f}" if entry else "" for entry in published]
        columns["its steps"] = [f"{entry[1]:,}" if entry else "" for entry in published]
    rows = list(zip(*columns.values(), strict=True))
    print_table("Final policies, with 95% intervals", tuple(columns), rows, numeric=True)


def _validate_variants(study: Study) -> None:
    """Fail before any training if a variant is invalid, or needs an extra that is missing."""
    for name, settings in study.variants.items():
        try:
            ENVIRONMENTS.get(settings["env"])
            config = build_config(settings)
            config.validate()
            if not study.is_built_in:
                build_spec(config, seed=0)
        except UserError as error:
            raise UserError(f"{name}: {error}") from None


def _report_interruption(error: ExperimentInterruptedError, directory: Location) -> int:
    location = shlex.quote(str(directory))
    print(f"Stopped early and saved. To resume, repeat the command with --out {location}")
    return error.signal


def _resolve_directory(directory: Location, marker_file: str, content: dict[str, Any]) -> Location:
    """Return the absolute directory, if it is unused or its `marker_file` equals `content`."""
    if not (directory / marker_file).is_file():
        require_unused_directory(directory)
    elif (stored := read_settings(directory / marker_file)) != content:
        differing = ", ".join(k for k in stored | content if stored.get(k) != content.get(k))
        raise UserError(
            f"{directory} holds another experiment: its {marker_file} differs in {differing}. "
            "Choose another --out."
        )
    return directory.absolute() if isinstance(directory, Path) else directory


def make_progress_printer(phase: str, total: int) -> ProgressCallback:
    next_print_time = 0.0

    def print_progress(results: TrialResults) -> None:
        nonlocal next_print_time
        if results and time.monotonic() >= next_print_time:
            next_print_time = time.monotonic() + PRINT_INTERVAL_S
            done_count = sum(result["done"] for result in results)
            fraction = sum(r["done"] or r["progress"] for r in results) / total
            print(f"{phase}: {fraction:.0%}, {done_count} of {total} trials ended", flush=True)

    return print_progress


def _print_summary(summary: dict[str, Any]) -> None:
    trials, metric = summary["points"], summary["metric"]
    rows = [
        (
            trial["trial_id"],
            *(f"{v:.4g}" if isinstance(v, float) else str(v) for v in trial["point"].values()),
            f"{trial['score']:.2f}" if isfinite(trial["score"]) else "",
            f"{trial['progress']:.0%}",
        )
        for trial in trials[:MAX_TRIALS_SHOWN]
    ]
    title = f"The best {len(rows)} of {len(trials)} trials"
    print_table(title, ("trial", *trials[0]["point"], metric, "trained"), rows, numeric=True)
    for trial in trials:
        if "refusal" in trial:
            print(f"{trial['trial_id']} failed: {trial['refusal']}")
    rows = [
        (name, format_with_margin(fmean(summary[name]), compute_mean_interval(summary[name])))
        for name in ("best", "default")
    ]
    print_table(f"On {len(summary['fresh_seeds'])} fresh seeds", ("", metric), rows, numeric=True)
    verdict = summary["verdict"]
    preposition = "from" if verdict.startswith("not") else "than"
    print(f"At 95% confidence, the best config is {verdict} {preposition} the default.")
