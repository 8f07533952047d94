"""A lock in a bucket: an object that its holder keeps rewriting with conditional writes.

A waiter takes over once it has seen the object unchanged for the holder's term. Each side times
that by its own clock, so no two clocks need to agree.
"""

import errno
import os
import secrets
import threading
import time
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import msgspec

from anyshard.errors import CheckpointError, log, printable
from anyshard.storage.base import LockCheck, TransientError
from anyshard.storage.lock import busy
from anyshard.storage.object.bucket import Bucket, final
from anyshard.storage.object.connection import Patience

_LONGEST_TERM = 20.0
_SHORTEST_GOOGLE_TERM = 5.0  # it takes one write a second to a name, and a term has four renewals
_PAUSE = 0.1

_warned: set[str] = set()  # buckets without conditional writes


class _Holder(msgspec.Struct, frozen=True):
    """The contents of the lock object: who holds it, and for how many seconds after a write."""

    name: str = ""
    term: Annotated[float, msgspec.Meta(gt=0, le=_LONGEST_TERM)] = _LONGEST_TERM
    beat: int = 0  # makes every version's contents, and so its ETag, new


class _Seen(NamedTuple):
    """One reading of the lock object, with the version that a conditional write must name."""

    holder: _Holder
    version: dict[str, str]


class Lease:
    """A context that holds the lock object at `key`, and renews it from a thread.

    Entering waits up to `timeout` for another holder, and yields `check`.
    """

    def __init__(self, bucket: Bucket, key: str, timeout: float) -> None:
        self._bucket, self._key, self._timeout = bucket, key, timeout
        self._name, self._term = secrets.token_hex(8), min(_LONGEST_TERM, timeout / 3)
        if bucket.scheme == "gs":
            self._term = max(self._term, _SHORTEST_GOOGLE_TERM)
        self._beat = 0
        self._renewed = 0.0
        self._renewing = threading.Lock()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="anyshard-lease", daemon=True)

    def __enter__(self) -> LockCheck:
        began = since = time.monotonic()
        last = None
        while True:
            asked = time.monotonic()
            seen = self._read()
            if seen != last:
                last, since = seen, time.monotonic()
            if (seen is None or asked - since > seen.holder.term) and self._write(seen):
                self._thread.start()
                return self.check
            if asked - began > self._timeout:
                raise self._busy()
            time.sleep(min(1.0, 0.02 + (asked - began) / 10))

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._thread.join(self._term / 2)  # if the store is down, the lease runs out by itself

    def check(self) -> None:
        """Raise unless the lease is ours, with a good part of its term to go."""
        if self._is_fresh():  # without waiting for a renewal that the server is throttling
            return
        with self._renewing:
            if not self._is_fresh():
                self._renew()

    def _is_fresh(self) -> bool:
        return time.monotonic() - self._renewed <= self._term / 2

    def _keep(self) -> None:
        with suppress(CheckpointError):  # lost, as `check` will find
            while not self._released.wait(self._term / 4):
                with suppress(OSError), self._renewing:
                    self._renew()
            with suppress(OSError):
                self._release()

    def _release(self) -> None:
        """Each try is checked, since a late deletion would remove the next holder's lease."""
        deadline = time.monotonic() + self._term
        while time.monotonic() < deadline:
            self.check()
            with suppress(TransientError):
                self._bucket.attempt(self._key, lambda c: c.delete(self._key), Patience.ONCE)
                return
            time.sleep(_PAUSE)
            if not self._is_ours(self._read()):  # only the answer was lost
                return

    def _renew(self) -> None:
        seen = self._read()  # for servers that ignore conditions
        if not self._is_ours(seen) or not self._write(seen):
            self._renewed = float("-inf")
            raise self._busy()

    def _is_ours(self, seen: _Seen | None) -> bool:
        return seen is not None and seen.holder.name == self._name

    def _read(self) -> _Seen | None:
        def get(client: Any) -> tuple[Any, bytes]:
            found = client.get(self._key)
            meta = found.meta
            return meta, bytes(found.buffer()) if meta["size"] < 1024 else b""

        try:
            meta, data = self._bucket.call(self._key, get, absent=True)
        except FileNotFoundError:
            return None
        holder = _Holder()
        with suppress(msgspec.MsgspecError, UnicodeError):
            holder = msgspec.json.decode(data, type=_Holder)
        return _Seen(holder, {key: meta[key] for key in ("e_tag", "version") if meta[key]})

    def _write(self, over: _Seen | None) -> bool:
        """Replace the version `over`. False if another job has written first."""
        self._beat += 1
        data = msgspec.json.encode(_Holder(self._name, self._term, self._beat))
        sent, faults = time.monotonic(), 0
        while True:
            form, mode = self._condition(over)
            failure = self._put(data, mode)
            if failure is None and form != "none":
                break
            # A write may have gone through although its answer was lost. And one without a
            # condition may have been overwritten at once.
            if (seen := self._read()) != over or failure is None:
                if self._is_ours(seen):
                    break
                return False
            if isinstance(failure, TransientError):
                faults += 1
                if faults > 1 and time.monotonic() - sent > max(self._bucket.window, 1.0):
                    raise final(failure) from failure.__cause__
                time.sleep(min(_PAUSE * faults, self._term / 8))
            elif failure.errno == errno.ESTALE and over is None:
                return False  # another job has come and gone
            elif failure.errno in (errno.ESTALE, errno.ENOTSUP) and form != "none":
                self._give_up(form)  # the condition held, so the server does not understand it
            else:
                raise failure
        self._renewed = sent
        return True

    def _put(self, data: bytes, mode: object) -> OSError | None:
        try:
            self._bucket.attempt(
                self._key, lambda client: client.put(self._key, data, mode=mode), Patience.ONCE
            )
        except OSError as error:
            return error
        return None

    def _condition(self, over: _Seen | None) -> tuple[str, object]:
        """The best form of condition that the server has not refused, and obstore's `mode`."""
        forms: dict[str, object] = {"create": "create"}
        if over is not None:
            bare = over.version.get("e_tag", "").strip('"')  # some versions of Ceph want that
            forms = {"etag": over.version, "bare etag": over.version | {"e_tag": bare}}
        for form, mode in forms.items():
            if form not in self._bucket.refused_conditions:
                return form, mode
        return "none", "overwrite"

    def _give_up(self, form: str) -> None:
        self._bucket.refused_conditions.add(form)
        url, chosen = self._bucket.url(""), os.getenv("AWS_CONDITIONAL_PUT") == "disabled"
        if form != "etag" and not chosen and url not in _warned:
            _warned.add(url)
            log.warning(
                "%s does not accept conditional writes, so two jobs that start to save to one "
                "root at the same instant may not notice each other. Give each job its own root",
                printable(url),
            )

    def _busy(self) -> CheckpointError:
        return busy(self._bucket.url(self._key.rpartition("/")[0]))
