"""The process's handlers for SIGTERM and SIGUSR1, which all its Checkpointers share."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)

_listeners: list[Callable[[], None]] = []
_listening_pid: int | None = None  # a forked child has its parent's, until it adds a listener


class StopHandler:
    """Tells every listener of a signal, and then calls the handler that it replaced.

    It can outlive the listeners, since only the main thread may remove it, and other code may put
    it back. It then behaves as the handler that it replaced.
    """

    def __init__(self, previous: Any) -> None:
        self.previous = signal.SIG_DFL if previous is None else previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != _listening_pid:  # a child that is very new, or has a handler that chains
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            return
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
    global _listening_pid
    _listening_pid = os.getpid()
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
        for number, handler in _installed().items():
            signal.signal(number, handler.previous)


def _installed() -> dict[int, StopHandler]:
    """Our handlers, by signal, where the program has not replaced them."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    return {number: found for number, found in handlers.items() if isinstance(found, StopHandler)}


def _forget_in_child() -> None:
    """A forked process saves nothing for its parent, so a signal ends it.

    It does not get the program's earlier handler, or a pool could not terminate its workers.
    """
    _listeners.clear()
    for number in _installed():
        signal.signal(number, signal.SIG_DFL)


os.register_at_fork(after_in_child=_forget_in_child)
