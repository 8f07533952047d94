"""What the locks of all stores share: the file's name, the error, and the fence."""

import errno
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from anyshard.errors import CheckpointError, printable
from anyshard.storage.base import LockCheck

LOCK = ".anyshard-lock"


def busy(location: str) -> CheckpointError:
    """The error for a root whose lock another job holds."""
    return CheckpointError(
        f"another job is writing to {printable(location)}. Stop it, or give each job its own root"
    )


class Fence:
    """Stops the renames and deletions of a store and its children once they lack the lock.

    A store calls `check` before each such change. It raises in a job that was paused until another
    took over, and in a stalled thread that wakes after its save has failed.
    """

    def __init__(self) -> None:
        self.check: LockCheck = lambda: None

    @contextmanager
    def behind(self, lock: AbstractContextManager[LockCheck]) -> Iterator[LockCheck]:
        """Hold `lock`, and let `check` be its check. After a failure, `check` goes on raising."""
        with lock as self.check:
            try:
                yield self.check
            except BaseException:
                self.check = _refuse
                raise
            self.check = lambda: None


def _refuse() -> None:
    raise OSError(errno.ECANCELED, "the save that this change belongs to has failed")
