"""Turns a hang or a `sys.exit` inside an environment into an error that names the call."""

import signal
import traceback
from collections.abc import Callable
from typing import NamedTuple

from rllib_graphmarl.utils.errors import SimulatorError
from rllib_graphmarl.utils.watchdog import WATCHDOG

DEFAULT_ENV_TIMEOUT_S = 300


class EnvGuard(NamedTuple):
    """Runs calls to one environment under the watchdog.

    Args:
        label: Names the environment and its runner in messages.
        timeout_s: The time limit of each call. None: no limit.
    """

    label: str
    timeout_s: float | None = DEFAULT_ENV_TIMEOUT_S

    @classmethod
    def from_env(
        cls, env: object, timeout_s: float | None, runner_name: str | None = None
    ) -> EnvGuard:
        """Return a guard labeled with `env`, which is a name, a class or a factory."""
        location = f" on {runner_name}" if runner_name else ""
        return cls(f"environment {getattr(env, '__name__', env)}{location}", timeout_s)

    def run_call[T](self, call_name: str, function: Callable[[], T]) -> T:
        """Return `function()`. Raise a `SimulatorError` if it times out or calls `sys.exit`."""
        description = f"The {call_name} of {self.label}"
        try:
            return WATCHDOG.run_call(function, description, self.timeout_s)
        except SystemExit as error:
            if _is_from_signal_handler(error):
                raise
            raise SimulatorError(f"{description} called sys.exit({error.code!r}).") from error


def _is_from_signal_handler(error: BaseException) -> bool:
    """Ray's SIGTERM handler, or the user's, calls `sys.exit` in whichever frame is running."""
    handlers = filter(callable, map(signal.getsignal, signal.valid_signals()))
    handler_codes = {getattr(handler, "__code__", None) for handler in handlers}
    return any(frame.f_code in handler_codes for frame, _ in traceback.walk_tb(error.__traceback__))
