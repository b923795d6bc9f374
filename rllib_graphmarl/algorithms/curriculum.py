"""Environment options that change during training: by `env_schedule`, or from a callback."""

from collections.abc import Mapping
from typing import Any

from rllib_graphmarl.algorithms import builders
from rllib_graphmarl.algorithms.algorithm_config import TeamConfig
from rllib_graphmarl.checkpoints.serialization import is_serializable
from rllib_graphmarl.env_runners.multi_agent_spec import MultiAgentSpec
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.schedules import TrainingProgress


def get_scheduled_options(config: TeamConfig, progress: TrainingProgress) -> dict[str, Any]:
    """Return the value of each `env_schedule`'s latest point, if it has reached one."""
    options = {}
    for name, points in config.env_schedule.items():
        now = progress.steps if points[-1][0] > 1 else progress.budget_fraction
        if values := [value for time, value in points if time <= now]:
            options[name] = values[-1]
    return options


def check_env_schedule(config: TeamConfig, spec: MultiAgentSpec) -> None:
    """Call `check_env_options` for each point of `env_schedule`."""
    for name, points in config.env_schedule.items():
        for _, value in points:
            check_env_options(config, spec, {name: value})


def check_env_options(config: TeamConfig, spec: MultiAgentSpec, options: Mapping[str, Any]) -> None:
    """Raise a `UserError` unless the environment accepts `options`, and keeps `spec`'s sizes."""
    subject = f"The environment options {dict(options)} cannot be applied during training"
    if not is_serializable(options):
        raise UserError(f"{subject}: a checkpoint stores only numbers, strings, lists and dicts.")
    changed_config = config.copy(copy_frozen=False)
    changed_config.env_config = {**config.env_config, **options}
    try:
        changed = builders.build_spec(changed_config, spec.seed, spec.grouping).spec
    except UserError as error:
        raise UserError(f"{subject}: {error}") from error
    sizes = [
        {group: team.get_dims(group) for group in team.groups} for team in (changed, spec.spec)
    ]
    if sizes[0] != sizes[1]:
        raise UserError(
            f"{subject}: they change the number of agents or a space. "
            "Start a new run with those options and init_from (--init-from)."
        )
