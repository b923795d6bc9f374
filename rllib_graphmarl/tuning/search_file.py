"""Parses a search file: a run's settings plus a `search` section with the space and method."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from inspect import signature
from itertools import product
from math import nan, prod
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field
from ray import tune
from ray.tune.search.sample import Domain

from rllib_graphmarl.algorithms.algorithm_config import TeamConfig
from rllib_graphmarl.core.callback_entries import import_callback_class, parse_callback_entries
from rllib_graphmarl.data.episode_statistics import INFO_SUFFIXES, get_info_measure_names
from rllib_graphmarl.env_runners.multi_agent_spec import MultiAgentSpec
from rllib_graphmarl.envs.factory import is_team_env_class
from rllib_graphmarl.experiment.configs import build_config
from rllib_graphmarl.experiment.settings import (
    Settings,
    expand_dotted_keys,
    merge_settings,
    read_settings,
)
from rllib_graphmarl.tuning.suite import Suite
from rllib_graphmarl.utils.errors import UserError, make_unknown_name_error
from rllib_graphmarl.utils.options import Options, PositiveInt, convert_option
from rllib_graphmarl.utils.paths import resolve_reference
from rllib_graphmarl.utils.registry import ENVIRONMENTS

MAX_RUNS = 100_000
FIXED_OPTIONS = ("seed", "budget_steps", "budget_seconds", "num_evaluations", "run_name")
"""Options that the search sets, or that must be equal across trials for a fair comparison."""
EPISODE_METRICS = ("team_return_mean", "agent_return_mean", "episode_len_mean")


class SearchOptions(Options):
    space: Annotated[dict[str, Any], Field(min_length=1)] = {}
    """For each option: a list of values, or `{low: A, high: B}` with an optional `log: true`."""
    tasks: list[str | dict[str, Any]] = []
    """Environments to train every trial on, each with `env`, `score_range` and any options."""
    method: Literal["grid", "random", "optuna"] = "grid"
    """The search algorithm. `grid` tries every combination of the lists, and samples the ranges."""
    samples: PositiveInt | None = None
    """Number of trials; for `grid`, of repetitions. None: 1 for a grid without ranges, else 16."""
    scheduler: Literal["none", "asha", "pbt"] = "none"
    """`asha` stops the worse half at each rung. `pbt` replaces weak trials by mutated good ones."""
    seeds: Annotated[int, Field(ge=1, le=100)] = 2
    """Runs per trial, each with a different seed. A trial's score is their mean."""
    stages: Annotated[int, Field(ge=1, le=1000)] = 10
    """Evaluations per run, evenly spaced over its budget. The scheduler acts after each."""
    metric: str = "team_return_mean"
    """Or `agent_return_mean`, `episode_len_mean`, `measures/NAME`, `groups/GROUP` for its return,
    or, with several groups, `win_rate/GROUP`."""
    mode: Literal["max", "min"] = "max"
    """Whether to maximize or minimize `metric`."""
    final_episodes: PositiveInt | None = None
    """Episodes in a run's final evaluation. None: the default of `graphmarl evaluate`."""
    confirm_seeds: Annotated[int, Field(ge=2, le=100)] = 3
    """Number of fresh seeds on which the best config and the default config are finally trained."""
    max_concurrent: PositiveInt | None = None
    """Maximum number of concurrent trials. None: as many as the cluster's resources allow."""


@dataclass
class Range:
    """An inclusive range to sample from: of integers if `low` is an int."""

    low: float
    high: float
    log: bool = False

    def to_domain(self) -> Domain:
        if isinstance(self.low, int):
            return (tune.lograndint if self.log else tune.randint)(self.low, self.high + 1)
        return (tune.loguniform if self.log else tune.uniform)(self.low, self.high)


@dataclass
class Search:
    """A validated search file. `base` holds the settings outside its `search` section."""

    content: Settings
    """The file's content."""
    base: Settings
    options: SearchOptions
    space: dict[str, list[Any] | Range]
    suite: Suite

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Parse `path`, and validate every listed value and range bound before any training."""
        content = read_settings(path)
        base = {key: value for key, value in content.items() if key != "search"}
        section = convert_option("search", dict[str, Any], content.get("search", {}))
        options = SearchOptions(**section)
        for key in {"algorithm", "search", *["env"] * (not options.tasks)} - content.keys():
            raise UserError(f"{path} has no `{key}`.")
        base |= {key: resolve_reference(base[key]) for key in base.keys() & {"algorithm", "env"}}
        if "callbacks" in base:
            base["callbacks"] = parse_callback_entries(base["callbacks"])
        if "init_from" in base:
            base["init_from"] = TeamConfig.validate_option("init_from", base["init_from"])
        space = SearchOptions.validate_option("space", options.space)
        space = {key: _parse_dimension(key, values) for key, values in space.items()}
        search = cls(content, base, options, space, Suite.from_entries(options.tasks))
        search._validate_space()
        return search

    @property
    def samples(self) -> int:
        is_finite = all(isinstance(values, list) for values in self.space.values())
        return self.options.samples or (1 if self.options.method == "grid" and is_finite else 16)

    @property
    def num_trials(self) -> int:
        lists = [len(values) for values in self.space.values() if isinstance(values, list)]
        return self.samples * (prod(lists) if self.options.method == "grid" else 1)

    def get_seeds(self) -> tuple[range, range]:
        """Return the seeds of the search, and the disjoint seeds that confirm its result."""
        start = self.base.get("seed") or 0
        stop = start + self.options.seeds
        return range(start, stop), range(stop, stop + self.options.confirm_seeds)

    def get_param_space(self) -> dict[str, Any]:
        from_list = tune.grid_search if self.options.method == "grid" else tune.choice
        return {
            k: from_list(v) if isinstance(v, list) else v.to_domain() for k, v in self.space.items()
        }

    def clip_config(self, config: dict[str, Any]) -> dict[str, Any]:
        ranges = {key: bounds for key, bounds in self.space.items() if isinstance(bounds, Range)}
        return config | {k: min(max(config[k], r.low), r.high) for k, r in ranges.items()}

    def get_settings(self, trial_config: Mapping[str, Any]) -> Settings:
        return merge_settings(self.base, expand_dotted_keys(trial_config))

    def list_task_settings(self, trial_config: Mapping[str, Any]) -> list[Settings]:
        """Return `get_settings` for each task, or once if there are no tasks."""
        return list(self.suite.expand_runs({"": self.get_settings(trial_config)}).values())

    def iterate_probe_configs(self) -> Iterator[dict[str, Any]]:
        """Yield the default config, then one config per listed value and per range bound."""
        yield {}
        for key, values in self.space.items():
            for value in values if isinstance(values, list) else (values.low, values.high):
                yield {key: value}

    def _validate_space(self) -> None:
        options = self.options
        task_count = len(self.suite.tasks) or 1
        if (run_count := self.num_trials * options.seeds * task_count) > MAX_RUNS:
            raise UserError(f"The search has {run_count:,} runs; the limit is {MAX_RUNS:,}.")
        if options.scheduler == "pbt" and options.method == "optuna":
            raise UserError("PBT mutates configs itself, so method must be grid or random.")
        if options.scheduler == "pbt" and (options.max_concurrent or MAX_RUNS) < self.num_trials:
            raise UserError(
                f"PBT compares all {self.num_trials} trials, but max_concurrent="
                f"{options.max_concurrent} starts some only after others have ended. Remove "
                "max_concurrent: PBT pauses the trials that the cluster has no resources for."
            )
        for (name, task), key in product(self.suite.tasks.items(), (*self.space, "seed")):
            searched = expand_dotted_keys({key: nan})
            if merge_settings(searched, task.settings) == task.settings:
                raise UserError(f"The search sets {key}, so the task {name} cannot.")
        for task_index in range(task_count):
            self._validate_task(task_index)

    def _validate_task(self, task_index: int) -> None:
        options, expected_shapes = self.options, None
        for trial_config in self.iterate_probe_configs():
            config = build_config(self.list_task_settings(trial_config)[task_index])
            config.validate()
            for entry in config.get_callback_entries():
                import_callback_class(entry)
            spec = MultiAgentSpec(config, 0)
            _check_metric(options.metric, spec)
            for key in trial_config:
                self._cast_range(key, config, spec)
            if options.scheduler == "pbt":
                modules = spec.get_module_spec(inference_only=False).build().items()
                shapes = [(g, n, w.shape) for g, m in modules for n, w in m.state_dict().items()]
                if shapes != (expected_shapes := expected_shapes or shapes):
                    (key,) = trial_config
                    raise UserError(f"PBT copies weights, so it cannot vary {key}.")

    def _cast_range(self, key: str, config: TeamConfig, spec: MultiAgentSpec) -> None:
        """Cast the bounds of the range of `key` to the option's type, int or float."""
        if isinstance(bounds := self.space[key], Range):
            owners: dict[str, Any] = {f"groups.{g}": vars(c) for g, c in spec.group_configs.items()}
            owners |= {"": vars(config), "env": spec.env_config}
            owner, _, name = key.rpartition(".")
            values = owners.get(owner, {})
            value = values.get(name, values.get(f"{name}_"))
            if owner == "env" and not is_team_env_class(source := ENVIRONMENTS.get(config.env)):
                value = getattr(signature(source).parameters.get(name), "default", None)
                value = value if isinstance(value, float) else bounds.low
            if type(value) in (int, float):
                bounds.low, bounds.high = type(value)(bounds.low), type(value)(bounds.high)


def _check_metric(metric: str, spec: MultiAgentSpec) -> None:
    """Without `info_keys`, any info key may occur later, so only the suffix can be checked."""
    keys = spec.info_keys or []
    if spec.has_infos and spec.info_keys is None and metric.startswith("measures/"):
        name = metric.removeprefix("measures/")
        keys = [name.rpartition("_")[0] if name.endswith(INFO_SUFFIXES) else name]
    measure_names = [*spec.measure_names, *get_info_measure_names(keys)]
    metrics = [*EPISODE_METRICS, *(f"measures/{name}" for name in measure_names)]
    metrics += [f"groups/{group}" for group in spec.spec.groups]
    if len(spec.spec.groups) > 1:
        metrics += [f"win_rate/{group}" for group in spec.spec.groups]
    if metric not in metrics:
        raise make_unknown_name_error("metric", metric, metrics)


def _parse_dimension(key: str, value: Any) -> list[Any] | Range:
    if key in FIXED_OPTIONS:
        raise UserError(f"A search cannot vary {key}.")
    if isinstance(value, list) and value:
        return value
    if not (isinstance(value, dict) and value.keys() >= {"low", "high"}):
        raise UserError(f"The space of {key} must be a list of values, or {{low: A, high: B}}.")
    for name in value.keys() - {"low", "high", "log"}:
        raise make_unknown_name_error(f"key in the range of {key}:", name, ("low", "high", "log"))
    number_type = int if all(type(value[end]) is int for end in ("low", "high")) else float
    low, high = (convert_option(f"{key}.{end}", number_type, value[end]) for end in ("low", "high"))
    bounds = Range(low, high, convert_option(f"{key}.log", bool, value.get("log", False)))
    if low >= high or (bounds.log and low <= 0):
        raise UserError(f"The range of {key} needs {'0 < ' * bounds.log}low < high.")
    return bounds
