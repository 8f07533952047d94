"""A prefix in an object store. Writes are atomic and durable there, and folders are only names."""

from __future__ import annotations

import errno
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

import numpy as np

from anyshard.storage.base import (
    TRIES,
    FileInfo,
    LockCheck,
    Progress,
    TransientError,
    Writer,
    write_file,
)
from anyshard.storage.lock import LOCK, Fence
from anyshard.storage.object.bucket import Bucket, final
from anyshard.storage.object.connection import Patience
from anyshard.storage.object.lease import Lease
from anyshard.storage.object.transfers import ObjectReader, ObjectWriter

_COPY_BYTES = 5 << 30  # the most that S3 copies in one request
_STEP_BYTES = 16 << 20
_HEAD = {"head": True}


class ObjectStore:
    """A `Store` in S3, Google Cloud Storage or Azure, which every rank sees alike."""

    readers = 8
    remote = True
    write_back = False

    def __init__(self, bucket: Bucket, prefix: str, fence: Fence | None = None) -> None:
        self.location = bucket.url(prefix)
        self._bucket, self._prefix = bucket, prefix
        self._fence = fence or Fence()

    def _key(self, path: str) -> str:
        return "/".join(filter(None, (self._prefix, path)))

    def identity(self) -> str:
        return repr((self._bucket.server, self.location))

    def child(self, path: str) -> ObjectStore:
        return ObjectStore(self._bucket, self._key(path), self._fence)

    def parent(self) -> ObjectStore:
        return ObjectStore(self._bucket, self._prefix.rpartition("/")[0])

    def list(self, path: str = "", brief: bool = False) -> dict[str, FileInfo]:
        key = self._key(path)
        found = self._bucket.call(key, lambda c: c.list_with_delimiter(key or None))  # all pages
        start = len(key) + 1 if key else 0
        items = {
            meta["path"][start:]: FileInfo(
                meta["size"],
                is_folder=False,
                stamp=f"{meta['e_tag']}-{meta['last_modified'].timestamp()}",
                written=meta["last_modified"].timestamp(),
            )
            for meta in found["objects"]
        }
        items.update((prefix[start:], FileInfo(0, True)) for prefix in found["common_prefixes"])
        items.pop("", None)  # consoles make an empty object to stand for a folder
        return items

    def open(self, path: str, once: bool = False) -> ObjectReader:
        return ObjectReader(self._bucket, self._key(path))

    def create(self, path: str, size: int) -> ObjectWriter:
        return ObjectWriter(self._bucket, self._key(path), size)

    def put(self, path: str, data: bytes) -> None:
        self._write(path, len(data), lambda writer: writer.write(np.frombuffer(data, np.uint8)))

    def touch(self, path: str) -> None:
        key = self._key(path)
        self._bucket.call(key, lambda client: client.put(key, b"\n"))

    def time_of(self, path: str) -> float:
        key = self._key(path)
        meta = self._bucket.call(key, lambda client: client.head(key), absent=True)
        return float(meta["last_modified"].timestamp())

    def _write(self, path: str, size: int, fill: Callable[[Writer], None]) -> None:
        def fill_and_check(writer: Writer) -> None:
            fill(writer)
            self._fence.check()

        write_file(self, path, size, fill_and_check)

    def copy(self, source: str, path: str, progress: Progress = lambda: None) -> None:
        reader = self.open(source)
        if reader.size < self._bucket.failed_copy_bytes:
            try:
                self._copy_on_server(reader, source, path)
                return
            except OSError:
                self._fence.check()
                self._bucket.failed_copy_bytes = reader.size  # so as not to wait for it again
        buffer = np.empty(min(reader.size, _STEP_BYTES), np.uint8)

        def stream(writer: Writer) -> None:
            for at in range(0, reader.size, _STEP_BYTES):
                progress()
                reader.read_into(at, [buffer[: reader.size - at]])
                progress()
                writer.write(buffer[: reader.size - at])
            progress()

        self._write(path, reader.size, stream)

    def link(self, source: str, path: str) -> None:
        self._copy_on_server(self.open(source), source, path)

    def _copy_on_server(self, original: ObjectReader, source: str, path: str) -> None:
        """A copy can fail inside an HTTP 200, unnoticed by obstore. So this looks at the result."""
        source, key = self._key(source), self._key(path)
        if original.size > _COPY_BYTES:
            raise OSError(errno.EFBIG, "too large to copy on the server", self._bucket.url(source))
        before = self._open_if_there(path)
        failure = OSError(errno.EIO, "the server's copy has not arrived", self._bucket.url(key))
        deadline = time.monotonic() + self._bucket.window
        for tries in range(TRIES):
            time.sleep(min(self._bucket.window / 20, 0.25) * tries)
            self._fence.check()
            try:
                self._bucket.attempt(key, lambda client: client.copy(source, key), Patience.ONCE)
            except TransientError as error:
                failure = final(error)
                if error.errno == errno.ETIMEDOUT:
                    break
            else:
                if _has_arrived(original, before, after=self._open_if_there(path)):
                    return
            if time.monotonic() > deadline:
                break
        raise failure

    def _open_if_there(self, path: str) -> ObjectReader | None:
        try:
            return self.open(path)
        except FileNotFoundError:
            return None

    def sync(self, path: str = "") -> None:
        """Nothing to do: an object's name is durable once it is written."""

    def delete(self, path: str) -> None:
        if key := self._key(path):
            self._fence.check()
            with suppress(FileNotFoundError):
                self._bucket.call(key, lambda client: client.delete(key), absent=True)

    def remove_folder(self, path: str = "") -> None:
        """A folder goes with its last object, except in a hierarchical Azure account (ADLS Gen2).

        There it is an empty blob with a mark.
        """
        if self._bucket.scheme == "az" and (key := self._key(path)):
            with suppress(OSError):
                blob = self._bucket.call(key, lambda c: c.get(key, options=_HEAD), absent=True)
                if blob.attributes.get("hdi_isfolder") == "true" and not self.list(path):
                    self.delete(path)

    def claim(self, path: str, text: str) -> None:
        """Nothing to claim: whoever uses a bucket sees the same objects."""

    def lock(self, timeout: float) -> AbstractContextManager[LockCheck]:
        return self._fence.behind(Lease(self._bucket, self._key(LOCK), timeout))


def _has_arrived(
    original: ObjectReader, before: ObjectReader | None, after: ObjectReader | None
) -> bool:
    """Whether the target of a copy, as seen `before` and `after` it, has the original's bytes."""
    if after is None or after.size != original.size:
        return False
    if after.etag is not None and after.etag == original.etag:
        return True
    return before is None or after.etag != before.etag  # a copy may get an ETag of its own
