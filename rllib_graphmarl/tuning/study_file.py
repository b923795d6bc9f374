"""Parses a user's study file: algorithms x environments x seeds."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from rllib_graphmarl.experiment.settings import (
    Settings,
    expand_dotted_keys,
    merge_settings,
    read_settings,
)
from rllib_graphmarl.utils.errors import UserError, make_unknown_name_error
from rllib_graphmarl.utils.options import Options, PositiveInt, convert_option
from rllib_graphmarl.utils.paths import resolve_reference

QUICK_STEPS = 2000
MAX_NAME_LENGTH = 100
Entries = Annotated[list[str | dict[str, Any]], Field(min_length=1)]


class StudyOptions(Options):
    algorithms: Entries = []
    """Each is a name, or options with the key `algorithm` and optionally a `name` for its label."""
    environments: Entries = []
    """Each is a name, or options with the key `env` and optionally a `name` for its label."""
    settings: dict[str, Any] = {}
    """Options of every run. An environment's override them, and an algorithm's override both."""
    seeds: Annotated[int, Field(ge=1, le=100)] = 5
    """Runs per algorithm and environment, with the seeds 1, 2, ..."""
    episodes: PositiveInt | None = None
    """Episodes in a run's final evaluation. None: the default of `graphmarl evaluate`."""


def read_study_file(path: Path) -> dict[str, Any]:
    """Return the content of the equivalent built-in study, which has no claims."""
    content, option_names = read_settings(path), StudyOptions.get_option_types()
    for key in content.keys() - option_names:
        raise make_unknown_name_error(f"key in {path}:", key, option_names)
    for key in {"algorithms", "environments"} - content.keys():
        raise UserError(f"{path} has no `{key}`.")
    options = StudyOptions(**content)
    common = expand_dotted_keys(options.settings)
    variants, tasks = parse_entries(options.algorithms, "algorithm"), {}
    for name, overrides in parse_entries(options.environments, "env").items():
        settings = merge_settings(common, overrides)
        budgets = [_get_budget(settings | v, f"{name}/{k}") for k, v in variants.items()]
        task = {"settings": settings, "variants": variants, "episodes": options.episodes}
        tasks[name] = task | {"quick_steps": min(QUICK_STEPS, *budgets)}
    return {"seeds": options.seeds, "tasks": tasks, "claims": []}


def _get_budget(settings: Settings, variant: str) -> int:
    for key in settings.keys() & {"seed", "budget_seconds"}:
        raise UserError(f"{variant}: a study cannot set {key}. It uses `seeds` and budget_steps.")
    if "budget_steps" not in settings:
        raise UserError(f"{variant} has no budget. Add `settings: {{budget_steps: 100_000}}`.")
    return convert_option("budget_steps", PositiveInt, settings["budget_steps"])


def parse_entries(entries: Entries, key: str) -> dict[str, Settings]:
    """Return each entry's settings by its name, which is also its directory."""
    parsed: dict[str, Settings] = {}
    for entry in entries:
        options = {key: entry} if isinstance(entry, str) else dict(entry)
        if not isinstance(options.get(key), str):
            raise UserError(f"The entry {entry} needs `{key}: NAME`.")
        name = str(options.pop("name", None) or _make_entry_name(options, key))
        if not re.fullmatch(rf"(?!\.|tune$)[^/\\\0]{{1,{MAX_NAME_LENGTH}}}", name):
            raise UserError(
                f"{name!r} cannot name a directory. Give its entry a `name` of at most "
                f"{MAX_NAME_LENGTH} characters, other than 'tune', without '/' or a leading '.'."
            )
        if name in parsed:
            raise UserError(f"Two entries are named {name!r}. Remove one, or give it a `name`.")
        parsed[name] = expand_dotted_keys(options | {key: resolve_reference(options[key])})
    return parsed


def _make_entry_name(options: Settings, key: str) -> str:
    """Return a name such as `qmix,lr=0.01`. An environment's has only its `env.KEY` options."""
    parts = [options[key].rpartition(":")[2]]
    for name, value in options.items():
        if name != key and (key != "env" or name.startswith(("env.", "env_config"))):
            text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
            parts.append(f"{name.removeprefix('env.')}={text}")
    return ",".join(parts).replace("/", "_").replace('"', "")
