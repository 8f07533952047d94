"""Copies the tensors with the timing LATER, while those that are copied already are written.

The optimizer's next step waits for this copy. So it has a thread of its own, which waits for no
disk and no other rank.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from anyshard.engine.save.progress import COPYING
from anyshard.engine.save.snapshot import WEIGHTS_BATCH, Snapshot
from anyshard.engine.shards import SaveRequest
from anyshard.errors import CheckpointError, printable
from anyshard.ranks.team import Team


class BackgroundCopy:
    """The rest of one snapshot. Call `start`, `wait` before the commit, and `close` in any case."""

    def __init__(
        self, team: Team, request: SaveRequest, snapshot: Snapshot, on_copied: Callable[[], None]
    ) -> None:
        """`on_copied` is called once only streamed shards are still read from the live state."""
        self._team, self._request, self._snapshot = team, request, snapshot
        self._on_copied = on_copied
        self._progress, self._copied = snapshot.progress, snapshot.copied
        self._checked = len(snapshot.batches) + 1  # the stage after the last batch
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """A failure comes from the waits, also on a rank that has nothing left to copy."""
        if self._snapshot.batches:
            self._thread = threading.Thread(target=self._run, name="anyshard-worker", daemon=True)
            self._thread.start()
        else:
            self._run()

    def wait_for_weights(self) -> None:
        """Wait for the shards of the model files, which are copied first.

        A round must follow before they are gathered. It tells all ranks if a copy has failed, which
        in the middle of the exchange would break the team.
        """
        self._wait_for(WEIGHTS_BATCH)

    def wait(self) -> None:
        """Wait for the whole copy. Raises if it has failed, or the state has changed under it."""
        self._wait_for(self._checked)

    def close(self) -> None:
        """Release the snapshot, which cuts the copy short, and wait until its buffer is free."""
        self._snapshot.release()
        if self._thread is not None and self._thread.is_alive():
            with suppress(CheckpointError):  # the team is broken, so no save will reuse the buffer
                self._team.call(self._thread.join, COPYING)

    def _wait_for(self, stage: int) -> None:
        if self._progress.reached < stage:
            self._team.call(partial(self._progress.wait_for, stage), COPYING)

    def _run(self) -> None:
        try:
            self._copy_and_check()
        except BaseException as error:
            self._progress.stop(error)
            self._copied.set()

    def _copy_and_check(self) -> None:
        self._snapshot.take_rest()
        if (name := self._find_change()) is not None:
            raise CheckpointError(
                f"{printable(name)} changed before it was copied, so nothing was saved. With "
                "overlap=True only the optimizer's step may change it; use overlap=False"
            )
        self._on_copied()
        self._copied.set()
        self._progress.advance(self._checked)

    def _find_change(self) -> str | None:
        checks, self._request.checks = self._request.checks, []  # they keep the tensors alive
        return next((name for check in checks if (name := check()) is not None), None)
