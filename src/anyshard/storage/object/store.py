"""A prefix in an object store. Writes are atomic and durable there, and folders are only names."""

from __future__ import annotations

from contextlib import AbstractContextManager, closing, suppress

import numpy as np

from anyshard.storage.base import FileInfo, LockCheck, Progress
from anyshard.storage.lock import LOCK, Fence
from anyshard.storage.object.bucket import Bucket
from anyshard.storage.object.lease import Lease
from anyshard.storage.object.transfers import ObjectReader, ObjectWriter

_COPY_BYTES = 5 << 30  # the most that S3 copies in one request
_STEP_BYTES = 16 << 20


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

    def child(self, path: str) -> ObjectStore:
        return ObjectStore(self._bucket, self._key(path), self._fence)

    def list(self, path: str = "", brief: bool = False) -> dict[str, FileInfo]:
        key = self._key(path)
        with self._bucket.request(key) as client:
            found = client.list_with_delimiter(key or None)  # follows the pages
        start = len(key) + 1 if key else 0
        items = {
            meta["path"][start:]: FileInfo(
                meta["size"], False, f"{meta['e_tag']}-{meta['last_modified'].timestamp()}"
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
        with closing(self.create(path, len(data))) as writer:
            writer.write(np.frombuffer(data, np.uint8))
            self._fence.check()
            writer.finish()

    def copy(self, source: str, path: str, progress: Progress = lambda: None) -> None:
        with closing(self.open(source)) as reader:
            if reader.size <= _COPY_BYTES:
                self._fence.check()
                with self._bucket.request(self._key(path), bulky=True) as client:
                    client.copy(self._key(source), self._key(path))
                return
            buffer = np.empty(_STEP_BYTES, np.uint8)
            with closing(self.create(path, reader.size)) as writer:
                for at in range(0, reader.size, _STEP_BYTES):
                    reader.read_into(at, [buffer[: reader.size - at]])
                    writer.write(buffer[: reader.size - at])
                self._fence.check()
                writer.finish()

    def link(self, source: str, path: str) -> None:
        self.copy(source, path)

    def sync(self, path: str = "") -> None:
        """Nothing to do: an object's name is durable once it is written."""

    def delete(self, path: str) -> None:
        if key := self._key(path):
            self._fence.check()
            with suppress(FileNotFoundError), self._bucket.request(key, absent=True) as client:
                client.delete(key)

    def remove_folder(self, path: str = "") -> None:
        """Nothing to do: a folder goes with its last object."""

    def claim(self, path: str, text: str) -> None:
        """Nothing to claim: whoever uses a bucket sees the same objects."""

    def lock(self, timeout: float) -> AbstractContextManager[LockCheck]:
        return self._fence.behind(Lease(self._bucket, self._key(LOCK), timeout))
