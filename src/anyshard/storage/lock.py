"""A lock on a local folder that dies with its holder."""

import errno
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from anyshard.errors import CheckpointError, printable

LOCK = ".anyshard-lock"

# POSIX locks are not inherited by forked workers, which is why we use them, but they do not keep
# apart the threads of one process.
_held: set[str] = set()
_guard = threading.Lock()
os.register_at_fork(after_in_child=_held.clear)


def busy(location: str) -> CheckpointError:
    return CheckpointError(
        f"another job is writing to {printable(location)}. Stop it, or give each job its own root"
    )


def _is_current(fd: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except FileNotFoundError:
        return False


def _try_lock(path: str) -> int | None:
    with _guard:
        if path in _held:
            return None
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            mine = _is_current(fd, path)  # the last holder may have removed it meanwhile
        except OSError as error:
            mine = error.errno not in (errno.EACCES, errno.EAGAIN)  # else the mount has no locks
        if not mine:
            os.close(fd)
            return None
        _held.add(path)
        return fd


@contextmanager
def lock_folder(folder: str, timeout: float) -> Iterator[Callable[[], None]]:
    path = os.path.join(os.path.realpath(folder), LOCK)
    deadline = time.monotonic() + timeout
    while (fd := _try_lock(path)) is None:
        if time.monotonic() > deadline:
            raise busy(folder)
        time.sleep(0.02)

    def check() -> None:
        if not _is_current(fd, path):
            raise busy(folder)

    try:
        yield check
    finally:
        with _guard:
            with suppress(OSError):
                if _is_current(fd, path):
                    os.unlink(path)
            os.close(fd)
            _held.discard(path)
