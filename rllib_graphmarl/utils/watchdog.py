"""Interrupts a call on the main thread after its timeout, or after a stop request."""

import faulthandler
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from math import inf
from typing import NoReturn

from rllib_graphmarl.utils.errors import SimulatorError, StopRequestedError

TICKS_PER_SECOND = 10
STOP_TIMEOUT_S = 2
"""How long a call may continue after a stop request."""
INTERRUPT_TIMEOUT_S = 3
"""How long an interrupted call may take to return before the process saves and exits."""
PROCESS_TIMEOUT_MARGIN_S = 10
INTERRUPT_SIGNAL = getattr(signal, "SIGURG", 0)
"""Ignored by default and rarely used, unlike SIGALRM. Windows has none."""
ERROR_EXIT_STATUS = 2


class CallInterrupt(KeyboardInterrupt):
    """Bypasses `except Exception`. Ray's blocking calls propagate no other type from a handler."""


@dataclass(slots=True)
class Call:
    """Durations are counted in ticks, so the time that a process is suspended does not count."""

    description: str
    timeout_s: float
    outer: Call | None
    ticks: int = 0
    ticks_since_stop: int = 0
    ticks_since_error: int = 0
    error: Exception | None = None


class Watchdog:
    """A thread polls the calls in progress, so starting one needs no system call."""

    _main_thread_id: int
    """0 until the polling thread starts."""
    _call: Call | None
    _process_timeout_s: float | None
    _exit_lock: threading.Lock

    def __init__(self) -> None:
        self.stop_requested = False
        self.exit_callbacks: list[Callable[[Exception], None]] = []
        """Run on the watchdog's thread before it ends a process whose main thread is blocked."""
        self._exit_status = ERROR_EXIT_STATUS
        self._reset_thread_state()
        if INTERRUPT_SIGNAL:
            os.register_at_fork(after_in_child=self._reset_thread_state)

    def request_stop(self, exit_status: int = ERROR_EXIT_STATUS) -> None:
        """Request a stop. The process exits with `exit_status` if a call cannot be interrupted."""
        self._exit_status, self.stop_requested = exit_status, True

    def clear_stop_request(self) -> None:
        self._exit_status, self.stop_requested = ERROR_EXIT_STATUS, False

    def run_call[T](
        self, function: Callable[[], T], description: str, timeout_s: float | None = None
    ) -> T:
        """Return `function()`. Only the main thread handles signals, so only it is monitored.

        Args:
            function: The call to monitor.
            description: The subject of error messages, such as "The evaluation".
            timeout_s: The time limit. None: no limit.

        Raises:
            SimulatorError: After `timeout_s`.
            StopRequestedError: If the call is still running `STOP_TIMEOUT_S` after a stop request.
        """
        if threading.get_ident() != self._main_thread_id and not self._start_thread():
            return function()
        call = Call(description, timeout_s or inf, self._call)
        try:
            self._call = call
            return function()
        finally:
            self._call = call.outer
            if call.error:
                with self._exit_lock:  # Blocks if the exit callbacks have begun to save.
                    raise call.error

    def enable_process_timeout(self, timeout_s: float | None) -> None:
        """Exit if native code holds the GIL beyond `timeout_s`. For a process that Ray restarts."""
        if timeout_s and self._start_thread():
            self._process_timeout_s = timeout_s + PROCESS_TIMEOUT_MARGIN_S
            self._restart_process_timer()

    def _reset_thread_state(self) -> None:
        self._call = self._process_timeout_s = None
        self._main_thread_id, self._exit_lock = 0, threading.Lock()

    def _start_thread(self) -> bool:
        """Return whether the current thread is monitored."""
        if not INTERRUPT_SIGNAL or threading.current_thread() is not threading.main_thread():
            return False
        if not self._main_thread_id:
            self._main_thread_id = threading.get_ident()
            signal.signal(INTERRUPT_SIGNAL, self._handle_interrupt)
            threading.Thread(target=self._poll_calls, name="watchdog", daemon=True).start()
        return True

    def _iterate_calls(self) -> Iterator[Call]:
        call = self._call
        while call:
            yield call
            call = call.outer

    def _handle_interrupt(self, *_: object) -> None:
        if any(call.error for call in self._iterate_calls()):
            raise CallInterrupt

    def _poll_calls(self) -> None:
        for tick in count():
            time.sleep(1 / TICKS_PER_SECOND)
            if tick % TICKS_PER_SECOND == 0:
                self._restart_process_timer()
            for call in self._iterate_calls():
                call.ticks += 1
                call.ticks_since_stop += self.stop_requested
                call.error = call.error or _get_timeout_error(call)
                if call.error:
                    self._interrupt_call(call, call.error)

    def _interrupt_call(self, call: Call, error: Exception) -> None:
        if call.ticks_since_error >= INTERRUPT_TIMEOUT_S * TICKS_PER_SECOND:
            with self._exit_lock:
                if any(active is call for active in self._iterate_calls()):
                    self._exit_process(error)
        elif call.ticks_since_error % TICKS_PER_SECOND == 0:
            signal.pthread_kill(self._main_thread_id, INTERRUPT_SIGNAL)
        call.ticks_since_error += 1

    def _restart_process_timer(self) -> None:
        """The timer runs on a native thread, which does not need the GIL."""
        if self._process_timeout_s:
            faulthandler.dump_traceback_later(self._process_timeout_s, exit=True, file=2)

    def _exit_process(self, error: Exception) -> NoReturn:
        try:
            faulthandler.cancel_dump_traceback_later()
            self.stop_requested = True
            for callback in list(self.exit_callbacks):
                try:
                    callback(error)
                except Exception:
                    traceback.print_exc()
            os.write(2, f"{error} It cannot be interrupted, so the process exits.\n".encode())
        finally:
            os._exit(self._exit_status)


def _get_timeout_error(call: Call) -> Exception | None:
    subject, timeout_s = call.description, call.timeout_s
    if call.ticks > timeout_s * TICKS_PER_SECOND + 1:
        return SimulatorError(f"{subject} timed out after {timeout_s:g} s (env_timeout_s).")
    if call.ticks_since_stop > STOP_TIMEOUT_S * TICKS_PER_SECOND:
        return StopRequestedError(
            f"{subject} was still running {STOP_TIMEOUT_S} s after the stop request."
        )
    return None


WATCHDOG = Watchdog()
