"""Runs inside a data loader's worker, and makes it outlive a signal that asks the job to stop.

`workers.py` is the rank's half, and says why.
"""

import ctypes
import multiprocessing
import os
import queue
import signal
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import NoReturn

from anyshard.run.signals import STOP_SIGNALS

# It does to a shielded worker what SIGTERM did before. No scheduler sends a real-time signal.
END_SIGNAL = signal.SIGRTMAX - 3


def shield_at_start(init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """The `worker_init_fn` of a new worker, which has had the signals blocked until now."""
    _shield()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # subprocesses would inherit that
    if init_fn is not None:
        init_fn(worker_id)
        _ignore_stop_signals()  # it may have installed handlers


def shield_between_tasks() -> NoReturn:
    """Called by unpickling, when a running worker asks its queue for the next task."""
    _shield()
    raise queue.Empty  # the worker takes this for a wait without a task, and asks again


def _shield() -> None:
    rank, parent = multiprocessing.parent_process(), os.getppid()
    assert rank is not None
    if parent != rank.pid:
        # The parent is a fork server, which the signal kills. A worker quits if its parent changes.
        os.getppid = lambda: parent
    threading.Thread(target=_end_with, args=(rank,), name="anyshard-shield", daemon=True).start()
    _ignore_stop_signals()


def _end_with(rank: BaseProcess) -> None:
    rank.join()
    os.kill(os.getpid(), END_SIGNAL)


def _ignore_stop_signals() -> None:
    """Ignore both signals, and give `END_SIGNAL` the handler that SIGTERM had.

    That is usually the loader's, which is written in C and hidden from the `signal` module. It ends
    even a worker that is stuck, and with a status that the loader does not report as a crash.
    """
    sigaction = ctypes.CDLL(None).sigaction
    action = ctypes.create_string_buffer(512)  # room for any platform's `struct sigaction`
    sigaction(signal.SIGTERM, None, action)
    previous = signal.getsignal(signal.SIGTERM)
    for number in STOP_SIGNALS:
        signal.signal(number, _ignore)
        signal.siginterrupt(number, False)  # or a decoder's read would fail with EINTR
    if previous is _ignore:
        return
    if callable(previous):
        signal.signal(END_SIGNAL, lambda _, frame: previous(signal.SIGTERM, frame))
    sigaction(END_SIGNAL, action, None)  # last, since the rank waits for this


def _ignore(number: int, frame: FrameType | None) -> None:
    """Not `SIG_IGN`, which the worker's own subprocesses would inherit."""
