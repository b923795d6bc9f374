"""Options, declared once as annotated class attributes with a docstring beneath."""

from functools import cache
from inspect import get_annotations
from pathlib import Path
from typing import Annotated, Any, ClassVar, get_origin

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, ValidationError

from rllib_graphmarl.utils.errors import UserError, make_unknown_name_error
from rllib_graphmarl.utils.paths import resolve_portable_path

Fraction = Annotated[float, Field(ge=0, le=1)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
PositiveFloat = Annotated[float, Field(gt=0)]
PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]
Width = Annotated[int, Field(ge=1, le=16_384)]


def _validate_file(name: str | Path) -> str:
    if not (path := Path(name).expanduser()).is_file():
        raise ValueError(f"there is no file {path.absolute()}")
    return str(resolve_portable_path(path))


File = Annotated[str | Path, AfterValidator(_validate_file)]
"""An existing file, converted to a path that is valid in other processes."""


class Options:
    """Base of every class that has options. A subclass may reassign an inherited default.

    Args:
        **values: Option values, which are validated.
    """

    def __init__(self, **values: Any) -> None:
        for name, value in values.items():
            setattr(self, name, self.validate_option(name, value))

    @classmethod
    @cache
    def get_option_types(cls) -> dict[str, Any]:
        """Return each option's type annotation, by name."""
        return {
            name: annotation
            for base in reversed(cls.__mro__)
            if issubclass(base, Options)
            for name, annotation in get_annotations(base, eval_str=True).items()
            if not name.startswith("_") and get_origin(annotation) is not ClassVar
        }

    @classmethod
    def validate_option(cls, name: str, value: Any) -> Any:
        """Return `value` converted to the type of the option `name`."""
        if name not in cls.get_option_types():
            raise make_unknown_name_error(f"{cls.__name__} option", name, cls.get_option_types())
        return convert_option(name, cls.get_option_types()[name], value)


def convert_option(name: str, annotation: Any, value: Any) -> Any:
    """Return `value` converted to `annotation`, or raise a `UserError` that names the option."""
    try:
        converted = _get_type_adapter(annotation).validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
        reason += "" if reason.endswith((".", "?")) else "."
        raise UserError(f"Bad value {value!r} for {name}: {reason}") from None
    if isinstance(value, bool) and not isinstance(converted, bool):
        raise UserError(f"Bad value {value!r} for {name}: the option takes a number.")
    return converted


@cache
def _get_type_adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False))
