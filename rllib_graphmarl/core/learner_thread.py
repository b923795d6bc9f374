"""A thread that runs updates while the main thread samples."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import ray
import torch

from rllib_graphmarl.utils.ray_private import get_cpu_quota


class LearnerThread:
    """Environments and callbacks stay on the main thread, where simulators expect to be.

    A second torch thread is no substitute: on small networks it is slower than one, and it stalls
    whenever its core is busy.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "learner", torch.set_num_threads, (1,))

    @staticmethod
    def is_available() -> bool:
        """Return whether Ray is not initialized, and torch's threads and the CPU quota exceed 1."""
        return not ray.is_initialized() and min(torch.get_num_threads(), get_cpu_quota()) > 1

    def wait_until_idle(self) -> None:
        self._thread.submit(bool).result()

    @contextmanager
    def run_concurrently(self, function: Callable[[], None]) -> Iterator[None]:
        """Run `function` during the block, and wait for it even after an error or Ctrl-C."""
        future = self._thread.submit(function)
        try:
            yield
        finally:
            try:
                future.result()
            finally:
                wait([future])
