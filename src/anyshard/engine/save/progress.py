"""Tells the writers how far the background copy of a snapshot has come."""

import threading

from anyshard.ranks.watchdog import POLL_SECONDS, note_activity

COPYING = "copying the state"


class CopyProgress:
    """Counts the stages of one save's copy that have ended. The copy never waits for a reader."""

    def __init__(self) -> None:
        self.reached = 0
        self._failure: BaseException | None = None
        self._changed = threading.Condition()

    def advance(self, stage: int) -> None:
        """All stages up to this one have ended. After `stop` that no longer counts."""
        with self._changed:
            if self._failure is None:
                self.reached = stage
                self._changed.notify_all()

    def stop(self, failure: BaseException) -> None:
        """No further stage will end, and whoever waits for one gets this error."""
        with self._changed:
            self._failure = failure
            self._changed.notify_all()

    def wait_for(self, stage: int) -> None:
        """On a watched thread, since a copy can hang."""
        with self._changed:
            while self.reached < stage:
                if self._failure is not None:
                    raise self._failure
                note_activity(COPYING)  # again and again, or a stall would be blamed on the disk
                self._changed.wait(POLL_SECONDS)
