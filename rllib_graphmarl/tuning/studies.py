"""Runs the comparison of a built-in study or of a user's file, and tests the study's claims."""

import json
from collections.abc import KeysView, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from math import ceil, inf, nan
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from rllib_graphmarl.experiment.listing import load_studies
from rllib_graphmarl.experiment.reports.runs import STUDY
from rllib_graphmarl.experiment.settings import (
    Settings,
    expand_dotted_keys,
    merge_settings,
    write_settings,
)
from rllib_graphmarl.experiment.statistics import (
    MAX_SAMPLE_SIZE,
    compare_means,
    compute_mean_interval,
    estimate_sample_size,
)
from rllib_graphmarl.tuning.comparison import Comparison
from rllib_graphmarl.tuning.launch import ProgressCallback
from rllib_graphmarl.tuning.study_file import read_study_file
from rllib_graphmarl.tuning.trial import get_score
from rllib_graphmarl.utils.errors import UserError, make_unknown_name_error
from rllib_graphmarl.utils.filesystem import Location
from rllib_graphmarl.utils.options import NonNegativeInt, PositiveInt, convert_option

QUICK_SEEDS, QUICK_EPISODES = 2, 2
NUM_EVALUATIONS, MIN_EPISODES = 10, 8
STUDY_DEFINED_KEYS = {"algorithm", "env", "env_config", "seed", "budget_seconds"}
VERDICTS = {1: "holds", 0: "cannot be told apart", -1: "does not hold"}


class StudyResults(NamedTuple):
    claims: list[dict[str, Any]]
    scores: list[dict[str, Any]]
    """The final score of each variant, with its cost and any published `[score, steps]`."""


@dataclass
class Study:
    """A study, scaled to a budget.

    Args:
        name: The stem of a file in `studies`, or the path of a user's YAML file.
        quick: Whether to use the study's smoke test budget.
        fraction: Multiplies the full budget.
        seeds: Runs per variant. None: the study's default.
        task_names: The tasks to run, or `TASK/VARIANT`, with wildcards. Empty: all.
        overrides: Options that replace the study's in every run.
    """

    name: str
    quick: bool = False
    fraction: float = 1.0
    seeds: int | None = None
    task_names: Sequence[str] = ()
    overrides: Settings = field(default_factory=dict)

    def __post_init__(self) -> None:
        path = Path(self.name).expanduser()
        self.is_built_in = path.suffix.lower() not in (".yaml", ".yml")
        self.name = self.name.lower() if self.is_built_in else path.stem
        studies = load_studies() if self.is_built_in else {self.name: read_study_file(path)}
        if self.name not in studies:
            raise make_unknown_name_error("study", self.name, [*studies, "FILE.yaml"])
        if self.quick and self.fraction != 1:
            raise UserError("--quick sets the budget. Pass --quick or --share, not both.")
        for key in self.overrides.keys() & STUDY_DEFINED_KEYS:
            raise UserError(
                f"KEY=VALUE cannot set {key} in a study. Use --only, --seeds and --share, "
                "or write a study file."
            )
        self._content, tasks = studies[self.name], studies[self.name]["tasks"]
        self.seeds = self.seeds or (QUICK_SEEDS if self.quick else self._content["seeds"])
        self._tasks = {f"{n}/{v}": task for n, task in tasks.items() for v in task["variants"]}
        """The task of each `TASK/VARIANT`."""
        for pattern in self.task_names:
            if not any(_is_selected_by(name, pattern) for name in self._tasks):
                raise make_unknown_name_error("task", pattern, [*tasks, *self._tasks])
        self.variants: dict[str, Settings] = {
            name: self._build_settings(task, task["variants"][name.partition("/")[2]])
            for name, task in self._tasks.items()
            if any(_is_selected_by(name, pattern) for pattern in self.task_names or ["*"])
        }
        """Each variant's settings, by `TASK/VARIANT`."""

    def to_settings(self) -> Settings:
        """Return the content of `study.yaml`, which must be unchanged for a study to resume."""
        return {"study": self.name, "seeds": self.seeds, "arms": self.variants}

    def describe_size(self) -> str:
        return "quick version" if self.quick else f"{100 * self.fraction:.3g}% of the full budget"

    def list_claims(self) -> list[dict[str, Any]]:
        """Return the claims. One without a `metric` gets that of its first variant's task."""
        return [
            {"metric": self._get_metric(next(iter(_list_claim_variants(claim))))} | claim
            for claim in self._content["claims"]
        ]

    def list_caveats(self) -> list[str]:
        """Return the limitations that apply to the verdicts."""
        claims = self._content["claims"]
        skipped = sum(bool(_list_claim_variants(claim) - self.variants.keys()) for claim in claims)
        kind, result = ("verdicts", "A verdict") if claims else ("scores", "An interval")
        options = {key: value for key, value in self.overrides.items() if key != "device"}
        arguments = " ".join(f"{key}={json.dumps(value)}" for key, value in options.items())
        applies = {
            f"Every run has {arguments} in place of the study's settings.": options,
            f"A quick version only shows that the study runs: its {kind} mean little.": self.quick,
            f"With one seed no difference is significant. {result} needs two.": self.seeds == 1,
            f"{skipped} of the {len(claims)} claims need tasks that are left out.": skipped,
        }
        return list(filter(applies.get, applies))

    def run_comparison(self, directory: Location, on_progress: ProgressCallback) -> StudyResults:
        """Run or resume training, and evaluate the claims whose variants were all trained."""
        write_settings(directory, STUDY, self.to_settings())
        episodes = {name: self._get_episode_count(name) for name in self.variants}
        assert self.seeds is not None
        final = {n: expand_dotted_keys(t.get("final_settings", {})) for n, t in self._tasks.items()}
        seeds = range(1, self.seeds + 1)
        comparison = Comparison(
            directory, STUDY, self.variants, seeds, episodes, final_settings=final
        )
        results = comparison.train_variants("tune", on_progress)
        scores = {name: [result["evaluations"][0] for result in results[name]] for name in results}
        claims = (evaluate_claim(claim, scores) for claim in self.list_claims())
        rows = [self._summarize_variant(name, scores[name]) for name in scores]
        return StudyResults(list(filter(None, claims)), rows)

    def _summarize_variant(self, name: str, summaries: Sequence[Settings]) -> dict[str, Any]:
        task, metric = self._tasks[name], self._get_metric(name)
        values = [get_score(summary, metric) for summary in summaries]
        return {
            "variant": name,
            "metric": metric,
            "by_seed": values,
            "mean": fmean(values),
            "interval": compute_mean_interval(values),
            "steps": self.variants[name]["budget_steps"],
            "seconds": fmean(summary.get("training_seconds", nan) for summary in summaries),
            "published": task.get("published", {}).get(name.partition("/")[2]),
        }

    def _get_metric(self, variant: str) -> str:
        return str(self._tasks[variant].get("metric", "team_return_mean"))

    def _get_episode_count(self, variant: str) -> int | None:
        """Scale the final evaluation too: on a slow simulator it would outlast a short run."""
        task = self._tasks[variant]
        if self.quick:
            return task.get("quick_episodes", QUICK_EPISODES)
        if task["episodes"] is None:
            return None
        return min(task["episodes"], max(MIN_EPISODES, ceil(task["episodes"] * self.fraction)))

    def _build_settings(self, task: Mapping[str, Any], variant: Settings) -> Settings:
        settings = merge_settings(*map(expand_dotted_keys, (task["settings"], variant)))
        settings = merge_settings(settings, self.overrides)
        budget = convert_option("budget_steps", PositiveInt, settings["budget_steps"])
        steps = ceil(task["quick_steps"] if self.quick else budget * self.fraction)
        evaluations = settings.get("num_evaluations", NUM_EVALUATIONS)
        evaluations = convert_option("num_evaluations", NonNegativeInt, evaluations)
        evaluations = 0 if self.quick else int(evaluations * min(1, self.fraction))
        budget_settings = {"budget_steps": steps, "num_evaluations": evaluations}
        if isinstance(settings.get("replay_capacity"), int):
            budget_settings["replay_capacity"] = min(settings["replay_capacity"], 2 * steps)
        quick_settings = expand_dotted_keys(task.get("quick_settings", {})) if self.quick else {}
        return {"checkpoints_kept": 1} | merge_settings(settings, quick_settings) | budget_settings


def _is_selected_by(variant: str, pattern: str) -> bool:
    names = variant, variant.partition("/")[0]
    return pattern in names or any(fnmatchcase(name, pattern) for name in names)


def _list_claim_variants(claim: Mapping[str, Any]) -> KeysView[str]:
    sides = (side for name, baselines in claim["above"].items() for side in (name, *baselines))
    return dict.fromkeys(side for side in sides if isinstance(side, str)).keys()


def evaluate_claim(
    claim: Mapping[str, Any], scores: Mapping[str, Sequence[Mapping[str, Any]]]
) -> dict[str, Any] | None:
    """Test whether each variant in `claim` scores above `factor` times each of its baselines.

    The claim holds if all are significantly above, and fails if one is significantly below. A
    side is a variant or a number. Returns None if `scores` lacks one of the variants.
    """
    metric, factor = claim["metric"], claim.get("factor", 1)
    pairs = [(name, other) for name, baselines in claim["above"].items() for other in baselines]
    if (variant_names := _list_claim_variants(claim)) - scores.keys():
        return None
    values = {name: [get_score(score, metric) for score in scores[name]] for name in variant_names}
    samples = [
        (values.get(name, [name] * 2), [factor * value for value in values.get(other, [other] * 2)])
        for name, other in pairs
    ]
    sign = min(compare_means(*pair) for pair in samples)
    seeds_needed = None if sign else _estimate_seed_count(samples)
    return {
        "claim": claim["text"],
        "verdict": VERDICTS[sign],
        "seeds_needed": seeds_needed,
        "note": "" if sign else _describe_seed_count(seeds_needed, min(map(len, values.values()))),
        "metric": metric,
        "means": {variant: fmean(values[variant]) for variant in values},
        "intervals": {variant: compute_mean_interval(values[variant]) for variant in values},
    }


def _estimate_seed_count(samples: Sequence[tuple[list[float], list[float]]]) -> int | None:
    """Return the seeds per variant that would settle an open claim, or None if no estimate exists.

    One comparison against the claim refutes it, whereas all must be significant to confirm it.
    """
    open_pairs = [pair for pair in samples if not compare_means(*pair)]
    opposed_pairs = [pair for pair in open_pairs if fmean(pair[0]) < fmean(pair[1])]
    counts = [estimate_sample_size(*pair) or inf for pair in opposed_pairs or open_pairs]
    count = min(counts) if opposed_pairs else max(counts)
    return None if count == inf else int(count)


def _describe_seed_count(seeds_needed: int | None, seed_count: int) -> str:
    if seeds_needed:
        return f"About {seeds_needed} seeds would settle it."
    return f"{MAX_SAMPLE_SIZE:,} seeds would not settle it." if seed_count > 1 else ""
