"""Holds: leases with which readers ask that a folder's checkpoint be left where it is.

A hold is a series of small *beat* files beside the folder, so that a copy of the folder has none.
As with a folder's lease, everything is in their names. The holder makes a new beat every few
seconds, and keeps the last two, so that a listing which races with it finds at least one.

Nobody waits for a hold, and no two clocks are compared. A hold is dead if its process is on this
host and has exited. From elsewhere it is dead once its last beat is older than a term, by the
storage's own clock or by how long this process has been seeing that beat.

`engine/commit/folder.py` has the order in which holders and deleters look for each other.
"""

import os
import re
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

from anyshard.format.schema import digest
from anyshard.storage.base import Store
from anyshard.storage.processes import is_running, start_time, this_host

HOLD = ".anyshard-hold-"
TERM = 30.0  # seconds

_BEATS_A_TERM = 6
_CLOCK = ".anyshard-probe-clock-"  # the next save clears a probe that a killed process left
_BEAT = re.compile(
    rf"(?P<hold>{re.escape(HOLD)}(?P<folder>[0-9a-f]+)-(?P<token>[0-9a-f]+)-(?P<host>[0-9a-f]+)"
    r"-(?P<pid>[0-9]{1,7})-(?P<started>[0-9]+)-[0-9a-f]+-(?P<term>[0-9]{1,6})ms)\.(?P<beat>[0-9]+)"
)

_Beats = list[re.Match[str]]  # one hold's files, the newest last

# For each root that has holds: their newest beats, and since when we have been seeing each.
_watched: dict[str, dict[str, float]] = {}


class Hold:
    """This process's hold on the save `token` in a folder. A thread renews it until `release`.

    Raises `OSError` if its first beat cannot be written.
    """

    def __init__(self, folder: Store, token: str) -> None:
        self._root, self._pid, self._term = folder.parent(), os.getpid(), TERM
        owner = f"{this_host()}-{self._pid}-{start_time(self._pid)}-{secrets.token_hex(4)}"
        self._name = f"{HOLD}{_key_of(folder)}-{_key(token)}-{owner}-{round(TERM * 1000)}ms"
        self._files: list[str] = []
        self._beat = 0
        self._changing = threading.RLock()  # the garbage collector may release on any thread
        self._released = threading.Event()
        try:
            self._renew()
        except BaseException:
            self.release()
            raise
        threading.Thread(target=self._keep, name="anyshard-hold", daemon=True).start()

    def release(self) -> None:
        if os.getpid() != self._pid:  # a forked worker neither has the hold nor ends it
            return
        self._released.set()
        with suppress(OSError), self._changing:  # the thread tries again
            self._delete_all_but(0)

    def _keep(self) -> None:
        while not self._released.wait(self._term / _BEATS_A_TERM):
            with suppress(OSError), self._changing:
                if not self._released.is_set():
                    self._renew()
        while self._files:  # on this host, a beat that is left would hold for as long as we run
            time.sleep(self._term / _BEATS_A_TERM)
            self.release()

    def _renew(self) -> None:
        name = f"{self._name}.{self._beat}"
        if name not in self._files:
            self._files.append(name)  # first, since a write that fails may have arrived
        self._root.touch(name)
        self._beat += 1
        self._delete_all_but(2)

    def _delete_all_but(self, count: int) -> None:
        while len(self._files) > count:
            self._root.delete(self._files[0])
            del self._files[:1]


def is_held(folder: Store, other_than: str | None = None) -> bool:
    """Whether a follower holds this folder, for any save or for one `other_than` this token.

    Without holds it costs one listing. To rely on the answer, call `folder.give_notice` instead,
    which also keeps new holds from being taken.
    """
    spared = None if other_than is None else _key(other_than)

    def concerns(beat: re.Match[str]) -> bool:
        return beat["folder"] == _key_of(folder) and beat["token"] != spared

    return any(is_live for _, is_live in _examine(folder.parent(), concerns))


def clear_dead_holds(root: Store) -> None:
    for beats, is_live in _examine(root, lambda _: True):
        if not is_live:
            for beat in beats:
                with suppress(PermissionError):  # a colleague's, in a sticky folder
                    root.delete(beat.string)


def _key(text: str) -> str:
    return digest(os.fsencode(text))


def _key_of(folder: Store) -> str:
    return _key(folder.location.rpartition("/")[2])


def _examine(root: Store, concerns: Callable[[re.Match[str]], bool]) -> list[tuple[_Beats, bool]]:
    """Some of the holds in a root, and whether each is live."""
    asked, holds = time.monotonic(), _list(root)
    before, listed = _watched.pop(root.location, {}), time.monotonic()
    seen_since = {beats[-1].string: before.get(beats[-1].string, listed) for beats in holds}
    if seen_since:
        _watched[root.location] = seen_since
    now = cache(partial(_storage_time, root))

    def is_live(last: re.Match[str]) -> bool:
        if last["host"] == this_host():
            if (running := is_running(int(last["pid"]), int(last["started"]))) is not None:
                return running
        term = int(last["term"]) / 1000
        if asked - seen_since[last.string] > term:
            return False
        try:
            written = root.time_of(last.string)
        except FileNotFoundError:  # renewed or released since the listing
            return True
        return written is None or (clock := now()) is None or clock - written <= term

    return [(beats, is_live(beats[-1])) for beats in holds if concerns(beats[-1])]


def _list(root: Store) -> list[_Beats]:
    holds: dict[str, _Beats] = {}
    with suppress(PermissionError):  # above a lone checkpoint; nobody follows what cannot be listed
        for name in root.list(brief=True):
            if beat := _BEAT.fullmatch(name):
                holds.setdefault(beat["hold"], []).append(beat)
    return [sorted(beats, key=lambda beat: int(beat["beat"])) for beats in holds.values()]


def _storage_time(root: Store) -> float | None:
    """What the storage's clock says now, if it can be asked."""
    name = _CLOCK + secrets.token_hex(6)
    try:
        root.touch(name)
        return root.time_of(name)
    except OSError:
        return None
    finally:
        with suppress(OSError):
            root.delete(name)
