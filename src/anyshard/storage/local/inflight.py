"""Keeps several writes to one file in flight."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from anyshard.storage.base import Release

WRITES_IN_FLIGHT = 4


class WriteQueue:
    """Runs up to `WRITES_IN_FLIGHT` writes at a time, for one caller.

    It has threads of its own, because a `ThreadPoolExecutor` refuses work once the interpreter
    begins to exit, which is when the last save runs. After a write has failed, `start` and `drain`
    raise its error, and keep raising it.
    """

    def __init__(self) -> None:
        self._tasks: SimpleQueue[tuple[Callable[[], None], Future[None]] | None] = SimpleQueue()
        self._pending: deque[tuple[Future[None], Release | None]] = deque()
        self._threads: list[threading.Thread] = []

    def start(self, write: Callable[[], None], release: Release | None) -> None:
        """Wait for room, and start `write`. A later call runs `release` once it has ended."""
        pending = self._pending
        while pending and (len(pending) == WRITES_IN_FLIGHT or pending[0][0].done()):
            self._wait_for_oldest()
        if len(self._threads) == len(pending):
            thread = threading.Thread(target=self._serve, name="anyshard-write", daemon=True)
            self._threads.append(thread)  # first, so that `close` knows of it after a Ctrl-C
            thread.start()
        future: Future[None] = Future()
        pending.append((future, release))
        self._tasks.put((write, future))

    def drain(self) -> None:
        """Wait until all writes have ended."""
        while self._pending:
            self._wait_for_oldest()

    def close(self) -> None:
        """Wait until no write is running, whatever its outcome, and end the threads."""
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            if thread.is_alive():  # it may never have started
                thread.join()
        self._threads.clear()
        self._pending.clear()

    def _wait_for_oldest(self) -> None:
        future, release = self._pending[0]
        future.result()
        self._pending.popleft()
        if release is not None:
            release()

    def _serve(self) -> None:
        while (task := self._tasks.get()) is not None:
            write, future = task
            try:
                write()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(None)
