"""Environments that hang, exit or never end an episode."""

import ctypes
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from tasks import OneRewardedAction


def run_busy_loop():
    while True:
        pass


def read_socket_forever():
    reader, _writer = socket.socketpair()
    with suppress(Exception):
        reader.recv(1)


def lock_mutex_twice(library):
    """A deadlock in native code, from which no signal returns."""
    mutex = ctypes.create_string_buffer(128)
    library.pthread_mutex_init(mutex, None)
    library.pthread_mutex_lock(mutex)
    library.pthread_mutex_lock(mutex)


FAULTS = {
    "sleep": lambda: time.sleep(3600),
    "loop": run_busy_loop,
    "socket": read_socket_forever,
    "native": lambda: lock_mutex_twice(ctypes.CDLL(None)),
    "native_with_gil": lambda: lock_mutex_twice(ctypes.PyDLL(None)),
    "exit": lambda: sys.exit(0),
}


class HangingEnv(OneRewardedAction):
    """Runs `fault` in `call` if the file `trigger` exists, and deletes the file unless `repeat`."""

    trigger, call, fault, repeat = "trigger", "step", "sleep", False
    reset_count = 0

    def __init__(self, **attributes):
        super().__init__(**attributes)
        self.run_fault("constructor")

    def run_fault(self, call):
        if call == self.call and Path(self.trigger).exists():
            if not self.repeat:
                Path(self.trigger).unlink()
            FAULTS[self.fault]()

    def begin(self):
        self.reset_count += 1
        if self.reset_count > 1:  # The first belongs to the adapter's constructor.
            self.run_fault("reset")

    def step(self, actions):
        self.run_fault("step")
        return super().step(actions)

    def close(self):
        self.run_fault("close")


class SlowEnv(OneRewardedAction):
    def step(self, actions):
        time.sleep(0.02)
        return super().step(actions)
