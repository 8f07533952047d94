"""A lock in a bucket: an object that its holder keeps rewriting with conditional writes.

A waiter takes over once it has seen the object unchanged for the holder's term. Each side times
that by its own clock, so no two clocks need to agree.
"""

import errno
import secrets
import threading
import time
from contextlib import suppress
from typing import Annotated, NamedTuple

import msgspec

from anyshard.errors import CheckpointError
from anyshard.storage.base import LockCheck
from anyshard.storage.lock import busy
from anyshard.storage.object.bucket import Bucket

_LONGEST_TERM = 20.0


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
        with self._renewing:
            if time.monotonic() - self._renewed > self._term / 2:
                self._renew()

    def _keep(self) -> None:
        with suppress(CheckpointError):  # lost, as `check` will find
            while not self._released.wait(self._term / 4):
                with suppress(OSError), self._renewing:
                    self._renew()
            with suppress(OSError):
                self.check()
                with self._bucket.request(self._key) as client:
                    client.delete(self._key)

    def _renew(self) -> None:
        seen = self._read()  # for servers that ignore conditions
        if seen is None or seen.holder.name != self._name or not self._write(seen):
            self._renewed = float("-inf")
            raise self._busy()

    def _read(self) -> _Seen | None:
        try:
            with self._bucket.request(self._key, absent=True) as client:
                found = client.get(self._key)
                meta = found.meta
                data = bytes(found.buffer()) if meta["size"] < 1024 else b""
        except FileNotFoundError:
            return None
        holder = _Holder()
        with suppress(msgspec.MsgspecError, UnicodeError):
            holder = msgspec.json.decode(data, type=_Holder)
        return _Seen(holder, {key: meta[key] for key in ("e_tag", "version") if meta[key]})

    def _write(self, over: _Seen | None) -> bool:
        self._beat += 1
        data = msgspec.json.encode(_Holder(self._name, self._term, self._beat))
        sent = time.monotonic()
        try:
            with self._bucket.request(self._key) as client:
                try:
                    client.put(self._key, data, mode=over.version if over else "create")
                except NotImplementedError:  # AWS_CONDITIONAL_PUT=disabled
                    client.put(self._key, data)
        except OSError as error:
            # A write may have gone through although its answer was lost.
            if (seen := self._read()) is None or seen.holder.name != self._name:
                if error.errno == errno.ESTALE:
                    return False
                raise
            if seen == over:
                raise
        self._renewed = sent
        return True

    def _busy(self) -> CheckpointError:
        return busy(self._bucket.url(self._key.rpartition("/")[0]))
