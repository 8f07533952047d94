"""The reads that a module's loading code asks for while it runs.

A read is collective, but one rank's code may ask for it while another's has finished, or waits for
the first in a collective of its own. So a rank that wants nothing joins in with an empty read, from
a thread for as long as its own code runs.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from anyshard.engine.read.plan import plan_load
from anyshard.engine.read.source import Source
from anyshard.errors import StateMismatchError, printable
from anyshard.ranks.team import Team
from anyshard.state.restore.plan import RestorePlan

_POLL_SECONDS = 0.02


class _Interrupt(BaseException):
    """Stops the user's code, which may catch any `Exception`, when a read has failed."""


class EarlyReads:
    """This rank's part in all ranks' reads, while their loading code runs."""

    def __init__(self, team: Team, source: Source) -> None:
        self._team, self._source = team, source
        self._lock = threading.Lock()  # one thread uses the team at a time
        self._finished = threading.Event()
        self._error: Exception | None = None  # raised at the end, even if the code caught it

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Collective: a block that may call `read`, any number of times on each rank."""
        thread = threading.Thread(target=self._serve, name="anyshard-reads", daemon=True)
        thread.start()
        try:
            yield
        except _Interrupt:
            pass
        finally:
            self._finished.set()
            thread.join()
        if self._error is not None:
            raise self._error
        while self._join_in():
            pass

    def read(self, plan: RestorePlan) -> None:
        """Fill the plan's targets now."""
        team, source = self._team, self._source
        try:
            with self._lock:
                if self._error is not None:
                    raise self._error
                if plan.problems:
                    problems = "; ".join(plan.problems[:5])
                    raise StateMismatchError(
                        f"{printable(source.path)} does not fit the state: {problems}"
                    )
                team.round_requested(asking=True)
                team.any(True)
                with team.together():  # or this code may go on to a collective with a failed rank
                    plan.read(team, plan_load(team, source, plan.requests))
        except Exception as error:
            self._error = error
            raise _Interrupt from None

    def _serve(self) -> None:
        while self._error is None and not self._finished.wait(_POLL_SECONDS):
            with self._lock:
                try:
                    if self._team.round_requested(asking=False):
                        self._join_in()
                except Exception as error:
                    self._error = error

    def _join_in(self) -> bool:
        """Returns False if no rank wants to read."""
        if wanted := self._team.any(False):
            with self._team.together():
                plan_load(self._team, self._source, []).run(self._team)
        return wanted
