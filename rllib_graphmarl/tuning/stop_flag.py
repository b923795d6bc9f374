"""A stop request for trials that are busy, whose actors would queue a method call."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import ray

from rllib_graphmarl.utils.watchdog import WATCHDOG

POLL_INTERVAL_S = 0.5


class StopFlag:
    """The flag is set while a named actor of this class exists, which every node can look up."""


@contextmanager
def set_stop_flag(name: str) -> Iterator[None]:
    actor = ray.remote(num_cpus=0)(StopFlag).options(name=name, get_if_exists=True).remote()
    try:
        yield
    finally:
        ray.kill(actor)


@cache
def start_stop_flag_thread(name: str) -> None:
    """Request a stop in this process once the flag is set."""
    threading.Thread(target=_poll_stop_flag, args=[name], name="stop flag", daemon=True).start()


def _poll_stop_flag(name: str) -> None:
    while ray.is_initialized():
        if name in ray.util.list_named_actors():
            WATCHDOG.request_stop()
            return
        time.sleep(POLL_INTERVAL_S)
