"""A lock on a local folder, which is freed when its holder dies."""

import errno
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from anyshard.storage.base import LockCheck
from anyshard.storage.lock import LOCK, busy

# POSIX locks are not inherited by forked workers, which is why we use them, but they do not keep
# apart the threads of one process.
_held: set[str] = set()
_guard = threading.Lock()
os.register_at_fork(after_in_child=_held.clear)


def _is_current(fd: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except FileNotFoundError:
        return False


def _try_lock(path: str) -> int | None:
    """The descriptor that now holds the lock, or None if another thread or process has it."""
    with _guard:
        if path in _held:
            return None
        _held.add(path)
    fd, mine = None, False
    try:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            mine = _is_current(fd, path)  # the last holder may have removed it meanwhile
        except OSError as error:
            mine = error.errno not in (errno.EACCES, errno.EAGAIN)  # else the mount has no locks
    finally:
        if not mine:
            _let_go(fd, path)
    return fd if mine else None


def _let_go(fd: int | None, path: str) -> None:
    if fd is not None:
        with suppress(OSError):
            os.close(fd)
    _held.discard(path)


@contextmanager
def lock_folder(folder: str, timeout: float) -> Iterator[LockCheck]:
    """Hold the folder's lock. Yields a function that raises if the lock has been lost."""
    path = os.path.join(os.path.realpath(folder), LOCK)
    deadline = time.monotonic() + timeout
    while (fd := _try_lock(path)) is None:
        if time.monotonic() > deadline:
            raise busy(folder)
        time.sleep(0.02)

    def check() -> None:
        if not _is_current(fd, path):
            raise busy(folder)

    def release() -> None:
        with suppress(OSError):
            if _is_current(fd, path):
                os.unlink(path)
        _let_go(fd, path)

    try:
        yield check
    finally:
        # A stalled disk may be why we are leaving, and must not keep the error from the caller.
        thread = threading.Thread(target=release, name="anyshard-unlock", daemon=True)
        thread.start()
        thread.join(timeout / 10 or None)
