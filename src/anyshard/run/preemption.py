"""Agrees on the step for a save that one rank's clock or signal asks for, at no cost per step.

A thread on each rank watches for a request. Then each freezes its count of calls, and all save at
the call after the highest count. A training thread waits only while its count is frozen, and only
for the other watchers, which no collective of the training can hold up.
"""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any, NamedTuple

from anyshard.errors import CheckpointError
from anyshard.ranks.team import Team

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_CLOSED = "a rank has closed its Checkpointer"


class Verdict(NamedTuple):
    after: int  # this many calls
    stop: bool


class Due:
    def __init__(self, team: Team) -> None:
        """Collective."""
        self._team = team
        self._deadline = float("inf")
        self._last_save = time.monotonic()
        self._signalled = False
        self._calls = 0
        self._failure: CheckpointError | None = None
        self._verdict: Verdict | None = None
        self._changed = threading.Condition()
        self._frozen = self._ended = False
        self._wake = threading.Event()
        self._pid = os.getpid()
        self._previous: dict[int, Any] = {}
        team.task = "agreeing on a step to save"
        team.barrier()
        team.settle()
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}
        self._thread = threading.Thread(target=self._watch, name="anyshard-due", daemon=True)
        if team.size > 1:
            self._thread.start()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked worker should die as it would have
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
        self._signalled = True  # no lock: the thread that was interrupted may hold it
        if callable(self._previous.get(number)):
            self._previous[number](number, frame)

    def saved(self) -> None:
        with self._changed:
            self._last_save, self._deadline = time.monotonic(), float("inf")

    def check(self, seconds: float | None) -> Verdict | None:
        """Called once a step. All ranks get a verdict at the same call."""
        with self._changed:
            self._deadline = float("inf") if seconds is None else self._last_save + seconds
            if self._team.size == 1:
                return Verdict(0, self._signalled) if self._asking() else None
            while not self._ended and (self._frozen or (self._signalled and not self._verdict)):
                self._wake.set()
                self._changed.wait(0.1)
            if self._failure is not None:  # or timed saves would stop, and signals be swallowed
                raise self._failure
            self._calls += 1
            verdict = self._verdict
            if verdict is None or self._calls <= verdict.after:
                return None
            self._verdict, self._deadline = None, float("inf")
            self._signalled &= not verdict.stop
            return verdict

    def _asking(self) -> bool:
        return self._signalled or (self._team.rank == 0 and time.monotonic() >= self._deadline)

    def _watch(self) -> None:
        team = self._team
        try:
            while not self._ended:
                self._wake.wait(0.05 + team.size / 4000)
                self._wake.clear()
                if self._verdict is None and team.summoned(self._asking()):
                    self._agree()
        except CheckpointError as error:
            self._failure = None if str(error) == _CLOSED else error
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _agree(self) -> None:
        def judge(votes: list[Verdict]) -> Verdict:
            return Verdict(max(vote.after for vote in votes), any(vote.stop for vote in votes))

        self._team.barrier()  # first, so that nobody is frozen while others have yet to notice
        with self._changed:
            self._frozen = True
        verdict = self._team.all_reduce(
            Verdict(self._calls, self._signalled), Verdict, judge, Verdict
        )
        with self._changed:
            self._verdict, self._frozen = verdict, False
            self._changed.notify_all()

    def close(self) -> None:
        self._ended = True
        self._wake.set()
        self._team.give_up(_CLOSED)
        if self._thread.is_alive():
            self._thread.join()
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._previous.items():
                if signal.getsignal(number) == self._on_signal:
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)
