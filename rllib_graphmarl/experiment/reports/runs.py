"""Finds runs in directories, and groups them by task and settings."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from os.path import commonpath
from pathlib import Path
from typing import Any

import numpy as np

from rllib_graphmarl.experiment import tune_trials
from rllib_graphmarl.experiment.result_logger import (
    RESULTS,
    STEPS,
    read_results,
    to_json_compatible,
)
from rllib_graphmarl.experiment.run_directory import CHECKPOINTS, CONFIG
from rllib_graphmarl.experiment.settings import Settings, read_settings
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.filesystem import Location, fetch_directory

IGNORED_OPTIONS = ("seed", "run_name", "repeatable", "checkpoint_interval_s", "checkpoints_kept")
"""Runs that differ only in these are seeds of one variant."""
RESULT_KEYS = b'"env_runners"', b'"team_return_mean"'
STUDY = "study.yaml"
MISSING = "–"  # noqa: RUF001
MAX_LABEL_OPTIONS = 3
COLUMNS = (
    *("steps", "seconds", "team_return", "agent_return", "evaluated_team_return"),
    *("episodes", "episode_length", "decisions_saved"),
)


@dataclass
class Run:
    name: str
    directory: Path
    settings: Settings
    columns: dict[str, np.ndarray]
    """A value for each result; NaN where there is none."""
    score: dict[str, Any] | None = None

    def get_last_returns(self) -> dict[str, float | None]:
        """Return the last team returns in the results, which substitute for a missing score."""
        labels = {"evaluated_team_return": "last evaluation", "team_return": "last training"}
        columns = {label: self.columns[name] for name, label in labels.items()}
        values = {label: column[~np.isnan(column)] for label, column in columns.items()}
        return {f"{label} return": float(v[-1]) for label, v in values.items() if v.size}

    @property
    def steps(self) -> int:
        return int(self.columns["steps"][-1])


@dataclass
class Variant:
    """The runs that differ only in `IGNORED_OPTIONS`, such as the seed."""

    settings: Settings
    runs: list[Run] = field(default_factory=list)
    label: str = ""
    """Unique within a task. Variants of different tasks are compared if their labels are equal."""
    color: str | None = None
    """None: the variant is not plotted."""

    @property
    def scores(self) -> np.ndarray:
        """The finite final team returns of the runs that have a score."""
        returns = np.array([run.score["team_return_mean"] for run in self.runs if run.score], float)
        return returns[np.isfinite(returns)]

    @property
    def name(self) -> str:
        names = [run.name for run in self.runs]
        if all(Path(name).name.startswith("seed-") for name in names):
            return ", ".join(dict.fromkeys(str(Path(name).parent) for name in names))
        return ", ".join(names)

    @property
    def study_names(self) -> tuple[str, ...]:
        """The task and variant names, if the runs are `TASK/VARIANT/seed-N` of a study."""
        directory = self.runs[0].directory
        is_study = (directory.parent.parent.parent / STUDY).is_file()
        return directory.parts[-3:-1] if is_study and directory.name.startswith("seed-") else ()


def find_runs(locations: Sequence[Location], stack: ExitStack) -> list[Run]:
    """Return the runs below `locations`. Downloaded directories exist until `stack` closes."""
    display_paths: dict[Path, Path] = {}
    for location in locations:
        root = stack.enter_context(fetch_directory(location, without=CHECKPOINTS)).resolve()
        display_root = root if isinstance(location, Path) else Path.cwd() / location.name
        run_directories = sorted(f.parent for f in root.rglob(RESULTS) if _is_run(f.parent))
        if not run_directories:
            raise UserError(
                f"There is no run with results in {location}. A Tune trial counts if it has a "
                "checkpoint of one of this package's algorithms."
            )
        display_paths |= {path: display_root / path.relative_to(root) for path in run_directories}
    # The name of a `seed-N` directory includes its parent.
    root_name = commonpath(p.parents[p.name.startswith("seed-")] for p in display_paths.values())
    return [_read_run(p.relative_to(root_name).as_posix(), d) for d, p in display_paths.items()]


def _is_run(directory: Path) -> bool:
    """Check the content too, because other programs use the same file names."""
    if not (directory / RESULTS).is_file():
        return False
    with (directory / RESULTS).open("rb") as results:
        first_line = results.readline()
    if not (first_line.endswith(b"\n") and all(key in first_line for key in RESULT_KEYS)):
        return False
    if (directory / CONFIG).is_file() or tune_trials.find_trial_checkpoint(directory):
        return True
    if (directory / tune_trials.TRIAL_MARKER).is_file():
        logging.getLogger(__name__).warning(
            f"Skipping the trial {directory}: it has no checkpoint."
        )
    return False


def group_by_task(runs: Sequence[Run]) -> dict[str, list[Variant]]:
    """Group by environment and `env_config`, the scope in which returns are comparable."""
    tasks: dict[str, dict[str, Variant]] = {}
    seed_counts: Counter[tuple[str, Any]] = Counter()
    for run in runs:
        settings = dict(_flatten_settings(run.settings))
        for key in IGNORED_OPTIONS:
            settings.pop(key, None)
        options = [f"{k[4:]}={v}" for k, v in sorted(settings.items()) if k.startswith("env.")]
        task = " ".join([str(settings.get("env")), *options])
        # Separate a search's confirmation seeds from the seeds that selected the best config.
        parent = str(run.directory.parent) if run.directory.name.startswith("seed-") else ""
        key = json.dumps([settings, parent], sort_keys=True)
        # A repeated seed is not an independent sample, so it starts a new variant.
        seed = run.name if run.settings.get("seed") is None else run.settings["seed"]
        seed_counts[key, seed] += 1
        key += str(seed_counts[key, seed])
        tasks.setdefault(task, {}).setdefault(key, Variant(settings)).runs.append(run)
    grouped = {task: list(variants.values()) for task, variants in tasks.items()}
    for variants in grouped.values():
        labels = [_make_label(variant, variants) for variant in variants]
        for variant, label in zip(variants, labels, strict=True):
            variant.label = label if labels.count(label) == 1 else f"{label} ({variant.name})"
    return grouped


def find_differences(variants: list[Variant]) -> dict[str, list[str]]:
    """Return the settings that differ. An option counts only among algorithms that have it."""
    rows = {}
    for key in dict.fromkeys(key for variant in variants for key in variant.settings):
        texts = [_format_setting(variant.settings.get(key, MISSING)) for variant in variants]
        if len(set(texts) - {MISSING}) > 1 or (MISSING in texts and "." in key):
            rows[key] = texts
    return rows


def _make_label(variant: Variant, variants: list[Variant]) -> str:
    """Return a study's name for `variant`, or its algorithm and what differs among its variants."""
    if names := variant.study_names:
        return names[1]
    algorithm = variant.settings.get("algorithm")
    keys = find_differences([v for v in variants if v.settings.get("algorithm") == algorithm])
    options = [f"{k}={_format_setting(variant.settings[k])}" for k in keys if k in variant.settings]
    return " ".join([str(algorithm).rpartition(":")[2], *options[:MAX_LABEL_OPTIONS]])


def _format_setting(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _read_run(name: str, directory: Path) -> Run:
    rows = []
    for result in read_results(directory):
        evaluation = result.get("evaluation", {})
        is_new = evaluation.get("training_iteration") == result["training_iteration"]
        evaluated = evaluation.get("env_runners", {}) if is_new else {}
        metrics = result["env_runners"]
        fractions = [m.get("decisions_saved") for m in metrics.values() if isinstance(m, dict)]
        rows.append(
            [
                result[STEPS],
                result["time_total_s"],
                metrics["team_return_mean"],
                metrics["agent_return_mean"],
                evaluated.get("team_return_mean"),
                metrics["num_episodes_lifetime"],
                metrics["episode_len_mean"],
                next((fraction for fraction in fractions if fraction is not None), None),
            ]
        )
    columns = dict(zip(COLUMNS, np.array(rows, float).reshape(-1, len(COLUMNS)).T, strict=True))
    if checkpoint := tune_trials.find_trial_checkpoint(directory):
        settings = to_json_compatible(tune_trials.read_checkpoint_settings(checkpoint))
        return Run(name, directory, settings, columns)
    return Run(name, directory, read_settings(directory / CONFIG), columns)


def _flatten_settings(settings: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the settings with dotted keys, as on the command line."""
    for key, value in settings.items():
        name = "env" if not prefix and key == "env_config" else f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _flatten_settings(value, f"{name}.")
        else:
            yield name, value
