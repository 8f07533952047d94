"""Reading and writing one object."""

import errno
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from anyshard.format.dtypes import Array
from anyshard.storage.base import Release
from anyshard.storage.object.bucket import Bucket
from anyshard.storage.object.connection import Patience

_MIB = 1 << 20
_PART_BYTES = 8 * _MIB
_MAX_PARTS = 10_000  # S3's limit, and the lowest of the three stores
_IN_FLIGHT_BYTES = 48 * _MIB
_RANGE_BYTES = 16 * _MIB


def part_size(size: int) -> int:
    """The size of each part in a multipart upload of `size` bytes."""
    return max(_PART_BYTES, -(-size // (_MAX_PARTS * _MIB)) * _MIB)


class ObjectReader:
    """A `Reader` of one object. Reads fail if the object is replaced after it was opened."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self._key = bucket, key
        meta = bucket.call(key, lambda client: client.head(key), absent=True)
        self.size: int = meta["size"]
        self.etag: str | None = meta["e_tag"]
        self._same = {"if_match": self.etag} if self.etag else {}

    def read_into(self, offset: int, buffers: Sequence[Array]) -> None:
        end = offset + sum(map(len, buffers))
        if end > max(self.size, offset):
            raise EOFError(f"the file ends at byte {self.size}")
        data: Array = np.empty(0, np.uint8)
        for buffer in buffers:
            while len(buffer):
                if not len(data):
                    data = self._get(offset, min(end, offset + _RANGE_BYTES))
                    offset += len(data)
                count = min(len(buffer), len(data))
                buffer[:count] = data[:count]
                buffer, data = buffer[count:], data[count:]

    def is_cached(self, offset: int, size: int) -> bool:
        return False

    def _get(self, start: int, end: int) -> Array:
        def get(client: Any) -> Any:
            return client.get(self._key, options={"range": (start, end), **self._same}).buffer()

        data = self._bucket.call(self._key, get, bulky=True, absent=True)
        if len(data) != end - start:
            text = f"{len(data)} bytes came for a range of {end - start}"
            raise OSError(errno.EIO, text, self._bucket.url(self._key))
        return np.frombuffer(data, np.uint8)

    def close(self) -> None:
        """Nothing is held open."""


class _Abandoned(Exception):
    """Raised into obstore, which then aborts the upload."""


class ObjectWriter:
    """A `Writer` of one object, which appears whole at `finish` or not at all.

    obstore aborts a multipart upload only when it pulls the parts from an iterator itself. So a
    thread runs the upload, and `write` hands it one part at a time. Parts are not kept, so a
    fault that obstore does not retry ends the upload with a `TransientError`.
    """

    portion_bytes = _PART_BYTES

    def __init__(self, bucket: Bucket, key: str, size: int) -> None:
        self._bucket, self._key = bucket, key
        self._part_bytes = part_size(size)
        self._part: Array = np.empty(max(1, min(size, self._part_bytes)), np.uint8)
        self._filled = 0
        self._thread: threading.Thread | None = None
        self._changed = threading.Condition()
        self._offered: Array | None = None
        self._complete = self._closed = self._ended = False
        self._error: BaseException | None = None

    def write(self, data: Array, release: Release | None = None) -> None:
        while len(data):
            if self._filled == len(self._part):
                self._offer(self._part)
                self._part, self._filled = np.empty(self._part_bytes, np.uint8), 0
            count = min(len(data), len(self._part) - self._filled)
            self._part[self._filled : self._filled + count] = data[:count]
            self._filled += count
            data = data[count:]
        if release is not None:
            release()

    def finish(self) -> None:
        rest = self._part[: self._filled]
        if self._thread is None:
            key, data = self._key, rest.data
            self._bucket.call(key, lambda c: c.put(key, data, use_multipart=False), bulky=True)
            return
        self._offer(rest)
        with self._changed:
            self._complete = True
            self._changed.notify_all()
        self._thread.join()
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._thread is not None:
            self._thread.join()

    def _offer(self, part: Array) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._send, name="anyshard-upload", daemon=True)
            self._thread.start()
        with self._changed:
            self._offered = part
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._offered is None or self._ended)
        if self._error is not None:
            raise self._error

    def _parts(self) -> Iterator[memoryview]:
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._offered is not None or self._complete or self._closed
                )
                part, self._offered = self._offered, None
                self._changed.notify_all()
            if self._closed:
                raise _Abandoned
            if part is None:
                return
            yield part.data

    def _send(self) -> None:
        def upload(client: Any) -> None:
            at_once = max(2, _IN_FLIGHT_BYTES // self._part_bytes)
            parts = self._parts()
            client.put(self._key, parts, chunk_size=self._part_bytes, max_concurrency=at_once)

        try:
            self._bucket.attempt(self._key, upload, Patience.FULL)
        except BaseException as error:
            self._error = error
        with self._changed:
            self._ended = True
            self._changed.notify_all()
