"""Runs work on threads that can be given up on, and notices when nothing moves."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from anyshard.errors import CheckpointError
from anyshard.ranks.clock import awake

T = TypeVar("T")

POLL_SECONDS = 0.25  # how often a waiting rank looks at the progress of others

_worker = threading.local()  # on a watched thread, `.watchdog` is the one that started it


def note_progress() -> None:
    """Tick the watchdog of this thread, if it has one. For long loops that know of no team."""
    if (watchdog := getattr(_worker, "watchdog", None)) is not None:
        watchdog.tick()


def note_activity(activity: str) -> None:
    """Say what this thread is waiting for, should it stall. This is no progress."""
    if (watchdog := getattr(_worker, "watchdog", None)) is not None:
        watchdog.activity = activity


class Stalled(Exception):
    """Nothing has moved for the whole timeout. The text says what the rank was doing."""


class Watchdog:
    """Counts a rank's progress, and stops waiting for workers that make none.

    The timeout limits the time between two ticks, not the length of the work. A thread stuck in a
    system call cannot be stopped, only left behind. If it wakes after `failure` is set, its next
    tick raises that error, so work ticks just before a step that must not happen late.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.ticks = 0
        self.activity = "working"
        self.failure: CheckpointError | None = None
        self.spent = 0.0  # of the timeout, which the next wait for a round no longer has
        self._waiting: dict[int | None, int] = {}  # by thread, the peer that it is waiting for

    def tick(self, activity: str | None = None) -> None:
        """Note progress, and stop a worker that has been given up on."""
        if self.failure is not None:
            raise self.failure
        self.ticks += 1
        self.activity = activity or self.activity

    def count_wait(self, since: float) -> None:
        """This rank has waited since then for another team of the same ranks, which has broken.

        A lost rank would now be waited for a second time. So the next round gets what is left of
        the timeout, and at least a moment for ranks that have just given up too.
        """
        most = max(0, min(self.timeout * 0.8, self.timeout * 0.9 - 1))
        self.spent = min(time.monotonic() - since, most)

    @contextmanager
    def waiting_for(self, peer: int) -> Iterator[None]:
        """While inside, the other ranks' progress counts as this thread's."""
        self._waiting[threading.get_ident()] = peer
        try:
            yield
        finally:
            del self._waiting[threading.get_ident()]
        self.tick()

    def run(self, tasks: Sequence[Callable[[], T]], peers_moved: Callable[[], bool]) -> list[T]:
        """Run the tasks side by side until all have ended, then raise the earliest error, if any.

        `peers_moved` is polled meanwhile. If it raises, or on `Stalled`, the tasks are left behind.
        """
        results: dict[int, T] = {}
        errors: list[BaseException] = []

        def work(index: int) -> None:
            _worker.watchdog = self
            try:
                results[index] = tasks[index]()
            except BaseException as error:
                errors.append(error)

        threads = [
            threading.Thread(target=work, args=(i,), name="anyshard-worker", daemon=True)
            for i in range(len(tasks))
        ]
        for thread in threads:
            thread.start()
        seen, since = self.ticks, awake()
        while alive := [thread for thread in threads if thread.is_alive()]:
            alive[0].join(min(self.timeout / 50, POLL_SECONDS))
            if not any(thread.is_alive() for thread in alive):
                break
            peers = [self._waiting.get(thread.ident) for thread in alive]
            waiting = None not in peers
            if (peers_moved() and waiting) or self.ticks != seen:
                seen, since = self.ticks, awake()
            # A stalled rank gives up first, so that the others learn the cause from it.
            elif awake() - since > self.timeout * (0.95 if waiting else 0.8):
                raise Stalled(f"waiting for rank {peers[0]}" if waiting else self.activity)
        if errors:
            raise errors.pop(0)
        return [results[index] for index in range(len(tasks))]


def for_each(work: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    """Work on the items side by side, under this thread's watchdog if it has one."""
    watchdog = getattr(_worker, "watchdog", None) or Watchdog(float("inf"))

    def step(item: T) -> None:
        work(item)
        watchdog.tick()

    tasks = worker_tasks(step, items, threads)
    if len(tasks) > 1:
        watchdog.run(tasks, peers_moved=lambda: False)
    elif tasks:
        tasks[0]()


def worker_tasks(
    work: Callable[[T], None], items: Iterable[T], threads: int
) -> list[Callable[[], None]]:
    """Tasks that take items from one queue, in order, until it is empty or one of them fails."""
    queue = list(items)[::-1]

    def task() -> None:
        try:
            while True:
                try:
                    item = queue.pop()
                except IndexError:
                    return
                work(item)
        finally:
            queue.clear()

    return [task] * min(threads, len(queue))
