"""File descriptors that forked workers do not keep, and handles that NFS has let go stale."""

from __future__ import annotations

import errno
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

_STALE_PAUSES = (0.0, 0.01, 0.1, 0.5)  # seconds before each further try
_FORK_WAIT_SECONDS = 0.1

_open: set[Descriptor] = set()
_opening: set[int] = set()  # threads that may have a descriptor which is not yet in `_open`


class Descriptor:
    """An open file, whose `fd` becomes -1 when it is closed.

    A forked child closes it at once. Otherwise a DataLoader worker that was forked during a save
    would keep the file's space in use long after it has been pruned.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd
        _open.add(self)

    @classmethod
    def open(cls, path: str, flags: int) -> Descriptor:
        _opening.add(threading.get_ident())
        try:
            return cls(retry_stale(lambda: os.open(path, flags, 0o666)))
        finally:
            _opening.discard(threading.get_ident())

    def close(self) -> None:
        """Close it, unless it is closed. Raises what the mount reports, such as a failed upload."""
        fd, self.fd = self.fd, -1
        _open.discard(self)
        if fd >= 0:
            os.close(fd)

    def discard(self) -> None:
        """Close it, where an error would not matter or would hide an earlier one."""
        with suppress(OSError):
            self.close()


def retry_stale(operation: Callable[[], T]) -> T:
    """Repeat an operation on a path while NFS says ESTALE. Each try looks the path up afresh."""
    for pause in _STALE_PAUSES:
        try:
            return operation()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(pause)
    return operation()


def _wait_for_opens() -> None:
    """Briefly, since a stalled mount must not stall a fork."""
    deadline = time.monotonic() + _FORK_WAIT_SECONDS
    while _opening and time.monotonic() < deadline:
        time.sleep(0.001)


def _close_all() -> None:
    _opening.clear()
    for descriptor in list(_open):
        descriptor.discard()


os.register_at_fork(before=_wait_for_opens, after_in_child=_close_all)
