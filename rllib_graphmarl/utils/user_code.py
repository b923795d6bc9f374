"""Sends the user's modules to Ray actors.

Ray's `runtime_env` cannot be set for RLlib's learners once Ray runs, and pickling by value misses
modules that are imported inside a function or named by a string.
"""

import copyreg
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pickle import DEFAULT_PROTOCOL
from typing import Any

from ray import cloudpickle

from rllib_graphmarl.utils.imports import get_file_modules
from rllib_graphmarl.utils.user_modules import UserModules


class UserCode(UserModules):
    """Classes from `file.py:name` are also pickled by value, so checkpoints open without it."""

    def __init__(self) -> None:
        super().__init__()
        for module in get_file_modules():
            cloudpickle.register_pickle_by_value(module)

    @contextmanager
    def attach_to(self, *classes: type) -> Iterator[None]:
        """Within this context, pickles of instances of `classes` begin with this snapshot.

        An actor then has the modules before it unpickles a reference to one. Checkpoints are
        written outside the context, so they hold no source.
        """

        def reduce_instance(instance: Any) -> Any:
            constructor, arguments, *state = instance.__reduce_ex__(DEFAULT_PROTOCOL)
            return _create_instance, (self, constructor, arguments), *state

        for cls in classes:
            copyreg.pickle(cls, reduce_instance)
        try:
            yield
        finally:
            for cls in classes:
                copyreg.dispatch_table.pop(cls, None)


def _create_instance(_: UserCode, constructor: Callable[..., object], args: tuple) -> object:
    return constructor(*args)
