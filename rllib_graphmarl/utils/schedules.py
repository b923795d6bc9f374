"""Piecewise linear schedules over training progress."""

from itertools import pairwise
from typing import Annotated, Any, NamedTuple, get_args

import numpy as np
from pydantic import AfterValidator, Discriminator, Field, Tag, TypeAdapter, ValidationError

from rllib_graphmarl.utils.options import NonNegativeFloat, Options


class TrainingProgress(NamedTuple):
    """The time at which schedules are evaluated."""

    steps: int = 0
    """Environment steps sampled so far."""
    budget_fraction: float = 0.0
    """The consumed fraction of the budget."""


def _validate_points(points: list[list[float]]) -> list[list[float]]:
    if not points or any(len(point) != 2 for point in points):
        raise ValueError("a schedule is a list of [time, value] points")
    if any(before[0] >= after[0] for before, after in pairwise(points)):
        raise ValueError("the times of a schedule must increase")
    if points[-1][0] > 1 and any(0 < time < 1 for time, _ in points):
        raise ValueError("the times of a schedule must be all budget fractions or all steps")
    return points


def _list_values(schedule: float | list[list[float]]) -> list[float]:
    return [value for _, value in schedule] if isinstance(schedule, list) else [schedule]


def _validate_probability(schedule: float | list[list[float]]) -> float | list[list[float]]:
    if max(_list_values(schedule)) > 1:
        raise ValueError("a probability must be at most 1")
    return schedule


_POINTS_VALIDATOR = AfterValidator(_validate_points)
Schedule = Annotated[
    Annotated[NonNegativeFloat, Tag("constant")]
    | Annotated[list[list[NonNegativeFloat]], _POINTS_VALIDATOR, Tag("schedule")],
    Discriminator(lambda value: "schedule" if isinstance(value, list | tuple) else "constant"),
]
ProbabilitySchedule = Annotated[Schedule, AfterValidator(_validate_probability)]


def limit_values(**bounds: float) -> AfterValidator:
    """Return a validator of each value of a `Schedule`. `bounds`: pydantic's `gt`, `lt`, `le`."""

    def validate_values(schedule: Schedule) -> Schedule:
        field_options: dict[str, Any] = bounds
        adapter: Any = TypeAdapter(list[Annotated[float, Field(**field_options)]])
        try:
            adapter.validate_python(_list_values(schedule))
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"]) from None
        return schedule

    return AfterValidator(validate_values)


FractionSchedule = Annotated[Schedule, limit_values(le=1)]


def find_schedules(options: Options) -> dict[str, Schedule]:
    """Return the value of each option of type `Schedule` that is not a constant, by name."""
    return {
        name: value
        for name, annotation in options.get_option_types().items()
        if isinstance(value := getattr(options, name), list) and _is_schedule_type(annotation)
    }


def _is_schedule_type(annotation: Any) -> bool:
    return annotation is _POINTS_VALIDATOR or any(map(_is_schedule_type, get_args(annotation)))


def get_schedule_value(schedule: Schedule, progress: TrainingProgress) -> float:
    """Return a constant, or interpolate linearly between `[time, value]` points.

    Args:
        schedule: Times are fractions of the budget or, if any exceeds 1, steps as in RLlib.
        progress: The current time.
    """
    if not isinstance(schedule, list):
        return float(schedule)
    times, values = zip(*schedule, strict=True)
    return float(
        np.interp(progress.steps if times[-1] > 1 else progress.budget_fraction, times, values)
    )
