"""Agrees on the step for a save that one rank's clock or signal asks for, at no cost per step.

A thread on each rank watches for a request. Then each freezes its count of calls, and all save at
the call after the highest count. A training thread waits only while its count is frozen, and only
for the other watchers, which no collective of the training can hold up.
"""

import threading
import time
from typing import Any, NamedTuple

from anyshard.errors import CheckpointError
from anyshard.ranks.daemons import stop_at_exit
from anyshard.ranks.team import Team
from anyshard.run import signals
from anyshard.run.workers import WorkerShield

_CLOSED = "a rank has closed its Checkpointer"

_triggers: list["SaveTrigger"] = []  # those that are open


class StepVote(NamedTuple):
    """A rank's proposal for the next save, or the one that all have agreed on."""

    after: int  # this many calls of `check`
    stop: bool  # a signal asked for it


class SaveTrigger:
    """Tells all ranks at the same step that time is up, or that a signal has come."""

    def __init__(self, team: Team, group: Any = None) -> None:
        """Listens for signals, shields the loaders' workers, and starts the watcher.

        `team` has the ranks of `group`, and is for the watcher's thread alone.
        """
        self._team, self._group = team, group
        self._caller = threading.current_thread()
        self._step: int | None = None  # of the last call
        self._stop_next = False
        self._deadline = float("inf")
        self._last_save = time.monotonic()
        self._signalled = False
        self._calls = 0
        self._failure: CheckpointError | None = None
        self._agreed: StepVote | None = None
        self._changed = threading.Condition()
        self._frozen = self._ended = False
        self._wake = threading.Event()
        self._shield: WorkerShield | None = None
        try:
            if signals.add_listener(self.request_stop):
                self._shield = WorkerShield(min(10, team.watchdog.timeout / 2))  # peers may wait
        except BaseException:  # such as Ctrl-C: no `close` will follow
            signals.remove_listener(self.request_stop)
            raise
        _triggers.append(self)
        self._thread = threading.Thread(target=self._watch, name="anyshard-due", daemon=True)
        if team.size > 1:
            self._thread.start()
            stop_at_exit(self._thread, team, _CLOSED)

    def request_stop(self) -> None:
        """What a signal does. One rank is enough."""
        self._signalled = True  # no lock: the thread that was interrupted may hold it

    def saved(self) -> None:
        with self._changed:
            self._last_save, self._deadline = time.monotonic(), float("inf")

    def check(self, step: int, seconds: float | None) -> StepVote | None:
        """Called once a step. Returns the agreed vote on all ranks at the same call.

        The triggers that one loop calls for one group, such as an actor's and a critic's, all stop
        at the same step. All ranks call them in one order, so that takes no messages.
        """
        vote, self._step = self._next_vote(seconds), step
        if self._stop_next:
            self._stop_next = False
            return StepVote(self._calls, stop=True)
        if vote is None or not vote.stop:
            return vote
        others = self._others_of_the_loop()
        for other in others:
            other._stop_next = True
        if any(other._step == step for other in others):  # too late for that one
            self._stop_next = True
            return None
        return vote

    def _others_of_the_loop(self) -> list["SaveTrigger"]:
        return [
            other
            for other in _triggers
            if other is not self and other._group is self._group and other._caller is self._caller
        ]

    def _next_vote(self, seconds: float | None) -> StepVote | None:
        with self._changed:
            self._deadline = float("inf") if seconds is None else self._last_save + seconds
            if self._team.size == 1:
                vote = StepVote(0, self._signalled) if self._asking() else None
                if vote is not None and vote.stop:
                    self._signalled = False
                return vote
            while not self._ended and (self._frozen or (self._signalled and not self._agreed)):
                self._wake.set()
                self._changed.wait(0.1)
            if self._failure is not None:  # or timed saves would stop, and signals be swallowed
                raise self._failure
            self._calls += 1
            agreed = self._agreed
            if agreed is None or self._calls <= agreed.after:
                return None
            self._agreed, self._deadline = None, float("inf")
            if agreed.stop:
                self._signalled = False
            return agreed

    def _asking(self) -> bool:
        return self._signalled or (self._team.rank == 0 and time.monotonic() >= self._deadline)

    def _watch(self) -> None:
        team = self._team
        try:
            # With a vote pending it leaves the team alone, so no error would end it at the exit.
            while not self._ended and team.watchdog.failure is None:
                self._wake.wait(0.05 + team.size / 4000)
                self._wake.clear()
                if self._agreed is None and team.round_requested(self._asking()):
                    self._agree()
        except CheckpointError as error:
            self._failure = None if str(error) == _CLOSED else error
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _agree(self) -> None:
        def latest(votes: list[StepVote]) -> StepVote:
            return StepVote(max(vote.after for vote in votes), any(vote.stop for vote in votes))

        self._team.barrier()  # first, so that nobody is frozen while others have yet to notice
        with self._changed:
            self._frozen = True
        agreed = self._team.all_reduce(
            StepVote(self._calls, self._signalled), StepVote, latest, StepVote
        )
        with self._changed:
            self._agreed, self._frozen = agreed, False
            self._changed.notify_all()

    def close(self) -> None:
        self._ended = True
        self._wake.set()
        self._team.abort(_CLOSED)
        if self._thread.is_alive():
            self._thread.join()
        if self._shield is not None:
            self._shield.close()
        signals.remove_listener(self.request_stop)
        _triggers.remove(self)
