"""One process per simulation, because libsumo holds a single simulation per process.

The first simulation runs in this process, and each additional one in a Ray actor.
"""

from collections.abc import Callable
from typing import Any, Protocol

from rllib_graphmarl.envs.sumo.local import LocalHost


class Host(Protocol):
    def submit_call(self, method: str, *arguments: Any) -> Callable[[], Any]:
        """Call a method of the simulation, and return a function that waits for its result."""

    def close(self) -> None: ...


def create_host(simulation_class: type, *arguments: Any) -> Host:
    if LocalHost.is_available():
        return LocalHost(simulation_class, *arguments)
    from rllib_graphmarl.envs.sumo.remote import RemoteHost  # Imports Ray.

    return RemoteHost(simulation_class, *arguments)
