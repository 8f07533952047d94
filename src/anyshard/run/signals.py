"""The process's handlers for SIGTERM and SIGUSR1, which all its Checkpointers share."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)

_listeners: list[Callable[[], None]] = []


class StopHandler:
    """Tells every listener of a signal, and then calls the handler that it replaced.

    It can outlive the listeners, since only the main thread may remove it, and other code may put
    it back. It then behaves as the handler that it replaced.
    """

    def __init__(self, previous: Any) -> None:
        self.previous = signal.SIG_DFL if previous is None else previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        listeners = list(_listeners)  # no lock: the thread that was interrupted may hold it
        is_installed = signal.getsignal(number) is self  # else another handler has called it
        if is_installed and not listeners:
            signal.signal(number, self.previous)
            signal.raise_signal(number)
            return
        for listener in listeners:
            listener()
        if callable(self.previous):
            self.previous(number, frame)


def add_listener(listener: Callable[[], None]) -> bool:
    """Have `listener` called on either signal, in place of ending the process.

    Returns whether the handlers are in place. Only the main thread can install them.
    """
    _listeners.append(listener)
    if threading.current_thread() is not threading.main_thread():
        return isinstance(signal.getsignal(signal.SIGTERM), StopHandler)
    for number in STOP_SIGNALS:
        found = signal.getsignal(number)
        signal.signal(number, found if isinstance(found, StopHandler) else StopHandler(found))
    return True


def remove_listener(listener: Callable[[], None]) -> None:
    """Undo `add_listener`. The last listener to go restores the handlers that were replaced."""
    if listener in _listeners:  # a forked child has none
        _listeners.remove(listener)
    if not _listeners and threading.current_thread() is threading.main_thread():
        _restore_handlers()


def _restore_handlers() -> None:
    for number in STOP_SIGNALS:
        if isinstance(found := signal.getsignal(number), StopHandler):  # else it is the program's
            signal.signal(number, found.previous)


def _forget_in_child() -> None:
    """A forked process saves nothing for its parent, so a signal ends it as usual."""
    _listeners.clear()
    _restore_handlers()


os.register_at_fork(after_in_child=_forget_in_child)
