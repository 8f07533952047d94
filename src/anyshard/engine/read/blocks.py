"""Reads blocks from the copies of a file that this rank can reach, and checks them."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from anyshard.format.dtypes import Array
from anyshard.format.manifest import DataFile
from anyshard.format.schema import digest
from anyshard.format.sidecar import ShardRecord
from anyshard.storage import Reader, Store

BATCH_BYTES = 8 << 20


class Extent(NamedTuple):
    """A range of bytes in a file."""

    path: str
    offset: int
    size: int


@dataclass(slots=True)
class Block:
    """Bytes to fetch, and where they go.

    They are read straight `into` their destination if there is one, and then given to each of
    `uses`. `into` is never live memory, since a read that was given up on may still fill it.
    """

    extent: Extent
    checksum: str | None
    name: str  # what it is part of, for messages
    into: Array | None = None
    uses: list[Callable[[Array], None]] = field(default_factory=list)
    problem: str | OSError | None = None  # why the last attempt failed

    def accept(self, data: Array) -> bool:
        """Check the bytes and deliver them. Returns False if they fail their checksum."""
        if self.checksum is not None and digest(data) != self.checksum:
            self.problem = f"the bytes of {self.name} fail their checksum"
            return False
        if self.into is not None and data is not self.into:
            self.into[:] = data
        for use in self.uses:
            use(data)
        self.problem = None
        return True


def header_block(file: DataFile) -> Block:
    return Block(Extent(file.path, 0, file.header.size), file.header.checksum, "its header")


def sidecar_block(file: DataFile, into: Array | None = None) -> Block:
    extent = Extent(file.sidecar_path, 0, file.sidecar.size)
    return Block(extent, file.sidecar.checksum, "the sidecar", into)


def data_blocks(path: str, at: int, records: Mapping[str, ShardRecord]) -> Iterator[Block]:
    """All blocks of a data file in order, given where its header ends and its sidecar's records."""
    for key, record in records.items():
        for i, size in enumerate(record.block_sizes()):
            yield Block(Extent(path, at, size), record.checksums[16 * i : 16 * i + 16], key)
            at += size


def batches(extents: Sequence[Extent], limit: int = BATCH_BYTES) -> Iterator[slice]:
    """Runs of sorted extents that follow each other in a file, and so make one read."""
    start = size = 0
    for i, extent in enumerate(extents):
        before = extents[i - 1]
        apart = extent.path != before.path or extent.offset != before.offset + before.size
        if i and (apart or size + extent.size > limit):
            yield slice(start, i)
            start, size = i, 0
        size += extent.size
    if extents:
        yield slice(start, len(extents))


class BlockReader:
    """Reads from this rank's copies of a checkpoint's files, on any thread.

    `stores` gives, for each file, the stores that have a copy. They are tried in that order.
    """

    _OPEN_FILES = 64

    def __init__(self, stores: Mapping[str, Sequence[Store]]) -> None:
        self.stores = stores
        self.once = False  # see `Store.open`
        self._idle: dict[tuple[str, int, int], list[Reader]] = {}
        self._lock = threading.Lock()
        self._scratch = threading.local()

    def read(self, first: Extent, buffers: Sequence[Array], copy: int = 0) -> str | OSError | None:
        """Fill the buffers from the start of `first` on, or say what went wrong."""
        key = first.path, copy, threading.get_ident()  # reading ahead is per descriptor
        try:
            with self._lock:
                reader = self._idle[key].pop() if self._idle.get(key) else None
            reader = reader or self.stores[first.path][copy].open(first.path, self.once)
            try:
                reader.read_into(first.offset, buffers)
            finally:
                with self._lock:
                    self._idle.setdefault(key, []).append(reader)
                    if len(self._idle) > self._OPEN_FILES:
                        for old in self._idle.pop(next(iter(self._idle))):
                            old.close()
        except FileNotFoundError:
            return "it is missing"
        except EOFError:
            return "it is cut short"
        except OSError as error:
            return error
        return None

    def load(self, blocks: Sequence[Block]) -> None:
        """Read one batch. A block that fails in every copy is left with a `problem`."""
        size = sum(block.extent.size for block in blocks if block.into is None)
        if len(getattr(self._scratch, "memory", ())) < size:
            self._scratch.memory = np.empty(max(size, BATCH_BYTES), np.uint8)
        buffers, at = [], 0
        for block in blocks:
            if block.into is None:
                buffers.append(self._scratch.memory[at : at + block.extent.size])
                at += block.extent.size
            else:
                buffers.append(block.into)
        problem = self.read(blocks[0].extent, buffers)
        for block, buffer in zip(blocks, buffers, strict=True):
            block.problem = problem
            if problem is None and block.accept(buffer):
                continue
            for copy in range(1, len(self.stores[block.extent.path])):
                if self.read(block.extent, [buffer], copy) is None and block.accept(buffer):
                    break

    def close(self) -> None:
        with self._lock:
            for readers in self._idle.values():
                for reader in readers:
                    reader.close()
            self._idle.clear()
