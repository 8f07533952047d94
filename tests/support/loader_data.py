"""Data sets for workers. A spawned worker imports this module, so it is light."""

import ctypes
import os
import signal
import subprocess
from pathlib import Path


class Indices:
    """A sample is its index, and the process that loaded it."""

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index, os.getpid()


class StuckAt(Indices):
    """One sample never comes. Its worker holds the GIL, so no Python code can end it."""

    def __init__(self, index, flag):
        self.index, self.flag = index, flag

    def __getitem__(self, index):
        if index == self.index:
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
