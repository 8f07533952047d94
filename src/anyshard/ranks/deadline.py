"""Gives calls to the key-value store a deadline.

The frameworks' clients have none that can be relied on: if the store's host is frozen or cut off, a
call returns when TCP gives up, or never. So calls are made on a thread that can be left waiting.
"""

import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, TypeVar

from anyshard.ranks.clock import awake
from anyshard.ranks.watchdog import POLL_SECONDS

T = TypeVar("T")


@dataclass
class _Queue:
    tasks: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = field(
        default_factory=SimpleQueue
    )
    busy_since: float | None = None


class StoreThread:
    """The one thread that uses a connection to the store. It runs tasks in the order given."""

    def __init__(self) -> None:
        self._queue = _Queue()
        self._lock = threading.Lock()
        self._pid: int | None = None  # of the process that has the thread

    def call(self, task: Callable[[], T], limit: Callable[[], float]) -> T:
        """Run the task, or raise `TimeoutError` once the store has been silent for too long.

        The silence may have begun in an earlier task, so several calls wait out only one deadline.
        `limit` gives the seconds. It is polled, and may raise to stop waiting. A task that has
        been given up on still runs in its turn.
        """
        self._start()
        overdue, seconds = None, limit()
        future: Future[T] = Future()
        self._queue.tasks.put((task, future))
        while not wait([future], min(seconds / 50, POLL_SECONDS)).done:
            since, seconds = self._queue.busy_since, limit()
            if since is not None and awake() - since > seconds:
                if since == overdue:
                    raise TimeoutError
                overdue = since  # look once more: the answer may have come while we did not run
        return future.result()

    def _start(self) -> None:
        if self._pid == os.getpid():
            return
        with self._lock:
            if self._pid != os.getpid():
                self._queue = _Queue()
                name = "anyshard-store"
                threading.Thread(target=_serve, args=(self._queue,), name=name, daemon=True).start()
                weakref.finalize(self, self._queue.tasks.put, None).atexit = False
                self._pid = os.getpid()


def _serve(queue: _Queue) -> None:
    while (item := queue.tasks.get()) is not None:
        queue.busy_since = awake()
        _run(*item)
        queue.busy_since = item = None  # an idle thread must not keep the connection alive


def _run(task: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(task())
    except BaseException as error:
        future.set_exception(error)
