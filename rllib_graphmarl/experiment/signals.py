"""Converts SIGINT (Ctrl-C) and SIGTERM to a stop request."""

import os
import signal
import socket
import threading
from contextlib import ExitStack, suppress
from typing import Self

from rllib_graphmarl.utils.watchdog import WATCHDOG

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
HANDLER_TIMEOUT_S = 1
"""How long the main thread may take to handle a second signal before the process exits."""


class StopSignalHandler:
    """The first signal is stored in `signal` and requests a stop; the second ends the process.

    Python runs no handler while the main thread is in native code, so a thread also reads the
    signal numbers from the wakeup file descriptor.
    """

    signal: int | None = None

    def __enter__(self) -> Self:
        self._handled_count = 0
        self._second_signal, self._first_signal_lock = threading.Event(), threading.Lock()
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        thread = threading.Thread(target=self._read_signals, args=[reader], daemon=True)
        thread.start()
        with ExitStack() as stack:
            stack.callback(WATCHDOG.clear_stop_request)
            stack.callback(thread.join)
            stack.enter_context(writer)
            stack.callback(writer.shutdown, socket.SHUT_WR)  # A forked child may share the socket.
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
            for signum in STOP_SIGNALS:
                stack.callback(signal.signal, signum, signal.signal(signum, self._handle_signal))
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def _handle_signal(self, signum: int, _: object) -> None:
        self._handled_count += 1
        if self._handled_count > 1:
            self._second_signal.set()
            raise KeyboardInterrupt
        self._handle_stop_request(signum)

    def _read_signals(self, reader: socket.socket) -> None:
        received_count = 0
        with reader:
            while data := reader.recv(1):
                if (signum := data[0]) in STOP_SIGNALS:
                    received_count += 1
                    self._handle_stop_request(signum)
                    if received_count > 1 and not self._second_signal.wait(HANDLER_TIMEOUT_S):
                        os._exit(128 + signum)

    def _handle_stop_request(self, signum: int) -> None:
        if self._first_signal_lock.acquire(blocking=False):
            self.signal = signum
            WATCHDOG.request_stop(128 + signum)
            with suppress(OSError):  # Unbuffered, as the signal may have come during a `print`.
                os.write(2, b"\nStopping and saving. Press Ctrl-C again to exit without saving.\n")


if hasattr(os, "register_at_fork"):
    # A signal to a simulator's forked process must not be read as a signal to this one.
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
