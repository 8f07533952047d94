"""A lock for mounts whose own locks other hosts may not see: files that their holder keeps making.

A job creates a *claim* with a name of its own, and then lists the folder. It holds the lease if it
finds no other live claim, and otherwise withdraws. Of two jobs that race, at least one sees the
other, so this needs no exclusive create, which mounted buckets lack.

The holder shows that it lives by creating a new *beat* file every few seconds. A claim whose beats
have not changed for its term is dead. Each side times that by its own clock. Everything is in the
files' names, because mounts cache contents and times for longer than they cache listings.
"""

import os
import random
import re
import secrets
import threading
import time
from contextlib import suppress

from anyshard.errors import CheckpointError
from anyshard.storage.base import NO_SPACE
from anyshard.storage.local.descriptors import Descriptor, retry_stale
from anyshard.storage.lock import LOCK, busy
from anyshard.storage.processes import has_exited, this_host

_SHORTEST_TERM, _LONGEST_TERM = 0.1, 20.0
_NAME = re.compile(
    rf"(?P<claim>{re.escape(LOCK)}-(?P<host>[0-9a-f]+)-(?P<pid>[0-9]{{1,7}})-[0-9a-f]+"
    r"-(?P<term>[0-9]{1,5})ms)(?:\.[0-9]+)?"
)

# For the path of each claim that we have waited for: its files, and since when they have been
# those. It outlives one wait, since a dead claim in a sticky folder may not be ours to delete.
_watched: dict[str, tuple[set[str], float]] = {}


class FolderLease:
    """The lease on a folder. Once it is taken, a thread renews it until it is released."""

    def __init__(self, folder: str, timeout: float) -> None:
        self._folder = folder
        self._term = max(_SHORTEST_TERM, min(_LONGEST_TERM, timeout / 3))
        self._claim = ""
        self._beat = 0
        self._renewed = 0.0
        self._asked = 0.0  # when the last listing began
        self._lost = False
        self._renewing = threading.Lock()
        self._released = threading.Event()

    def try_take(self) -> bool:
        """Take the lease, unless another job has it or wants it at this moment."""
        if self._has_rival(self._list()):
            time.sleep(0.2)  # each look lists the whole folder
            return False
        term = round(self._term * 1000)
        self._claim = f"{LOCK}-{this_host()}-{os.getpid()}-{secrets.token_hex(4)}-{term}ms"
        began, taken = time.monotonic(), False
        try:
            os.makedirs(self._folder, exist_ok=True)  # a bucket's folder goes with its last file
            self._create(self._claim)
            claims = self._list()
            taken = not self._has_rival(claims)
        except FileNotFoundError:
            return False
        finally:
            if not taken:
                self._delete(self._claim)
        if not taken:
            time.sleep(random.SystemRandom().uniform(0, 2 * (time.monotonic() - began)))
            return False
        for claim in claims.keys() - {self._claim}:
            for name in sorted(claims[claim]):
                self._delete(name)
        self._renewed = began
        threading.Thread(target=self._keep, name="anyshard-lease", daemon=True).start()
        return True

    def check(self) -> None:
        """Raise unless the lease is ours, with a good part of its term to go."""
        with self._renewing:
            if self._lost or time.monotonic() - self._renewed > self._term / 2:
                self._renew()

    def release(self) -> None:
        self._released.set()
        with self._renewing:
            self._lost = True
            if self._beat:
                self._delete(f"{self._claim}.{self._beat}")
            self._delete(self._claim)

    def _keep(self) -> None:
        with suppress(CheckpointError):  # lost, as `check` will find
            while not self._released.wait(self._term / 4):
                with suppress(OSError), self._renewing:
                    self._renew()

    def _renew(self) -> None:
        if self._lost:
            raise busy(self._folder)
        began, renewed = time.monotonic(), self._renewed
        try:
            self._create(f"{self._claim}.{self._beat + 1}")
        except OSError as error:
            if error.errno not in NO_SPACE:  # on a full disk we must still be able to delete
                raise
        else:
            self._beat += 1
            renewed = began
        claims = self._list()
        # Within our term nobody can take over, so another claim is about to be withdrawn.
        overdue = time.monotonic() - self._renewed > self._term
        if self._claim not in claims.get(self._claim, ()) or (overdue and self._has_rival(claims)):
            self._lost = True
            raise busy(self._folder)
        self._renewed = renewed
        for name in claims[self._claim] - {self._claim, f"{self._claim}.{self._beat}"}:
            self._delete(name)

    def _list(self) -> dict[str, set[str]]:
        """The files of each claim in the folder."""
        claims: dict[str, set[str]] = {}
        self._asked = time.monotonic()
        with suppress(FileNotFoundError):
            for name in retry_stale(lambda: os.listdir(self._folder)):
                if found := _NAME.fullmatch(name):
                    claims.setdefault(found["claim"], set()).add(name)
        return claims

    def _has_rival(self, claims: dict[str, set[str]]) -> bool:
        dead = {c for c, files in claims.items() if c != self._claim and self._is_dead(c, files)}
        return bool(claims.keys() - dead - {self._claim})

    def _is_dead(self, claim: str, files: set[str]) -> bool:
        holder = _NAME.fullmatch(claim)
        assert holder is not None
        if holder["host"] == this_host() and has_exited(int(holder["pid"])):
            return True
        path = os.path.join(self._folder, claim)
        if path not in _watched or _watched[path][0] != files:
            _watched[path] = files, time.monotonic()
        return self._asked - _watched[path][1] > int(holder["term"]) / 1000

    def _create(self, name: str) -> None:
        touch_file(os.path.join(self._folder, name))

    def _delete(self, name: str) -> None:
        with suppress(OSError):  # what stays is dead after its term
            retry_stale(lambda: os.unlink(os.path.join(self._folder, name)))


def touch_file(path: str) -> None:
    file = Descriptor.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW)
    try:
        os.write(file.fd, b"\n")  # rclone uploads an empty file only some time after its close
        file.close()
    except OSError as error:
        if error.errno not in NO_SPACE:  # the name is enough
            raise
    finally:
        file.discard()
