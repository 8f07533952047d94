"""Writes one data file as a stream of bytes, checksumming it on the way, and then its sidecar."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from itertools import accumulate

import numpy as np
import xxhash

from anyshard.format.dtypes import Array
from anyshard.format.header import encode_header
from anyshard.format.manifest import Blob, DataFile, sidecar_path
from anyshard.format.sidecar import ShardRecord, encode_sidecar
from anyshard.ranks.watchdog import Watchdog
from anyshard.storage import Store, locate

_WRITE_BYTES = 16 << 20


class BlockHasher:
    """Hashes a stream that arrives in any portions, as blocks of the given sizes."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self.digests: list[str] = []
        self._ends = list(accumulate(sizes))
        self._at = 0
        self._partial: xxhash.xxh3_64 | None = None

    @property
    def complete(self) -> bool:
        return len(self.digests) == len(self._ends)

    def update(self, data: Array) -> None:
        view, base, stop = data.data, self._at, self._at + len(data)
        while self._at < stop:
            end = self._ends[len(self.digests)]
            portion = view[self._at - base : end - base]
            if self._partial is None and end <= stop:
                self.digests.append(xxhash.xxh3_64_hexdigest(portion))
            else:
                self._partial = self._partial or xxhash.xxh3_64()
                self._partial.update(portion)
                if end <= stop:
                    self.digests.append(self._partial.hexdigest())
                    self._partial = None
            self._at = min(end, stop)


def _write_small(store: Store, path: str, data: bytes) -> None:
    """A small new file. Unlike `put` it is not atomic, and costs one sync instead of two."""
    with closing(store.create(path, len(data))) as writer:
        writer.write(np.frombuffer(data, np.uint8))
        writer.finish()


def stream_to_file(
    store: Store,
    path: str,
    records: Mapping[str, ShardRecord],
    data: Iterable[Array],
    watchdog: Watchdog,
    format_tag: str,
) -> DataFile:
    """Write a data file and its sidecar. `data` is the bytes of the `records`, in order.

    The records' positions and checksums are filled in.
    """
    size = 0
    for record in records.values():
        record.start = size
        size += record.nbytes
    header = encode_header(records, format_tag)
    blocks = [record.block_sizes() for record in records.values()]
    hasher = BlockHasher(size for sizes in blocks for size in sizes)
    activity = f"writing {locate(store, path)}"
    watchdog.tick(activity)
    with closing(store.create(path, len(header) + size)) as writer:
        writer.write(np.frombuffer(header, np.uint8))
        for array in data:
            for at in range(0, len(array), _WRITE_BYTES):
                portion = array[at : at + _WRITE_BYTES]
                hasher.update(portion)
                writer.write(portion)
                watchdog.tick(activity)
        assert hasher.complete, f"{path} got fewer bytes than planned"
        writer.finish()
    at = 0
    for record, sizes in zip(records.values(), blocks, strict=True):
        record.checksums = "".join(hasher.digests[at : at + len(sizes)])
        at += len(sizes)
    sidecar = encode_sidecar(records)
    watchdog.tick(activity)
    _write_small(store, sidecar_path(path), sidecar)
    return DataFile(path, len(header) + size, Blob.of(header), Blob.of(sidecar))
