"""A simulation in the calling process."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from rllib_graphmarl.envs.sumo.tools import import_libsumo
from rllib_graphmarl.utils.errors import EnvError, SimulatorError


class LocalHost:
    _open_hosts: ClassVar[weakref.WeakSet[LocalHost]] = weakref.WeakSet()

    def __init__(self, simulation_class: type, *arguments: Any) -> None:
        self._simulation = _call_translating_errors(simulation_class, *arguments)
        self._open_hosts.add(self)
        # Runs at most once: a second `close` would end the next host's simulation.
        self._finalizer = weakref.finalize(self, self._simulation.close)

    @classmethod
    def is_available(cls) -> bool:
        """Return True if neither a host nor the user's own code uses libsumo in this process."""
        return not cls._open_hosts and not import_libsumo().isLoaded()

    def call_method(self, method: str, *arguments: Any) -> Any:
        if not self._finalizer.alive:
            raise EnvError("This environment has been closed.")
        return _call_translating_errors(getattr(self._simulation, method), *arguments)

    def submit_call(self, method: str, *arguments: Any) -> Callable[[], Any]:
        # Deferred, so that calls to remote hosts are submitted first and run in parallel.
        return lambda: self.call_method(method, *arguments)

    def close(self) -> None:
        self._finalizer()
        self._open_hosts.discard(self)


def _call_translating_errors(function: Callable[..., Any], *arguments: Any) -> Any:
    """Raise `SimulatorError` instead of libsumo's exceptions, which cannot be pickled."""
    try:
        return function(*arguments)
    except (import_libsumo().TraCIException, import_libsumo().FatalTraCIError) as error:
        message = str(error)
    raise SimulatorError(f"SUMO stopped: {message}")
