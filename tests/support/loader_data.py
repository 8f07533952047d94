"""Data sets for workers. A spawned worker imports this module, so it is light."""

import ctypes
import os
import signal
import subprocess
import time
from pathlib import Path


class Indices:
    """A sample is its index, and the process that loaded it."""

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index, os.getpid()


class StuckAt(Indices):
    """One sample never comes. Its worker holds the GIL, so no Python code can end it.

    That would also stop the thread that sends the earlier samples, so it first waits for `gate`.
    """

    def __init__(self, index, flag, gate):
        self.index, self.flag, self.gate = index, flag, gate

    def __getitem__(self, index):
        if index == self.index:
            while not Path(self.gate).exists():
                time.sleep(0.01)
            Path(self.flag).touch()
            while True:
                ctypes.PyDLL(None).pause()
        return super().__getitem__(index)


def exit_on_sigterm(_):
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))


def terminate_a_subprocess(_):
    with subprocess.Popen(["sleep", "600"]) as program:
        program.terminate()
        assert program.wait(60) == -signal.SIGTERM
