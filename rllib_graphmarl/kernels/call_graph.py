"""Compiles a plain function, and the functions that it calls, for one target."""

import hashlib
import inspect
import linecache
from collections.abc import Callable, Mapping
from functools import cache
from types import CellType, FunctionType
from typing import Any

type Function = Callable[..., Any]


@cache
def find_callees(function: Function) -> dict[str, Function]:
    """Return the Python functions among the globals and closure of `function`, by name."""
    variables = inspect.getclosurevars(function)
    values = {**variables.globals, **variables.nonlocals}
    return {name: value for name, value in values.items() if isinstance(value, FunctionType)}


def has_callee(caller: Function, callee: Function) -> bool:
    """Return True if `caller` is `callee`, or calls it directly or indirectly."""
    return caller is callee or any(has_callee(f, callee) for f in find_callees(caller).values())


@cache
def get_unique_name(function: Function) -> str:
    """Return a name that changes with the source files of `function` and of its callees.

    Numba's disk cache is keyed by name, and itself detects changes in the caller's file only.
    """
    callees = sorted((name, get_unique_name(f)) for name, f in find_callees(function).items())
    source = linecache.getlines(function.__code__.co_filename)
    digest = hashlib.sha256(repr((function.__qualname__, source, callees)).encode())
    return f"{function.__name__}_{digest.hexdigest()[:12]}"


def rebind_function(function: Function, name: str, variables: Mapping[str, Any]) -> Function:
    """Return a copy of `function` named `name`, with global or closure `variables` replaced."""
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(CellType(variables[key]) if key in variables else cell for key, cell in cells)
    result = FunctionType(code, {**function.__globals__, **variables}, name, None, closure)
    result.__qualname__ = name
    return result


def rebind_callees(function: Function, compile_callee: Callable[[Function], Any]) -> Function:
    """Return a copy of `function` that calls `compile_callee(f)` instead of each function f."""
    callees = {name: compile_callee(f) for name, f in find_callees(function).items()}
    return rebind_function(function, get_unique_name(function), callees)
