"""Reads blocks from the copies of a file that this rank can reach, and checks them."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from anyshard.format.dtypes import Array
from anyshard.format.manifest import DataFile
from anyshard.format.schema import digest
from anyshard.format.sidecar import ShardRecord
from anyshard.storage import Reader, Store
from anyshard.storage.pages import PAGE, allocate

BATCH_BYTES = 8 << 20
MISSING = "it is missing"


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
    after: "Block | None" = field(default=None, repr=False, compare=False)  # is delivered first

    def accept(self, data: Array) -> bool:
        """Check the bytes and deliver them. Returns False if they cannot be used."""
        if self.after is not None and self.after.problem is not None:
            self.problem = self.after.problem
            return False
        if self.checksum is not None and digest(data) != self.checksum:
            self.problem = f"the bytes of {self.name} fail their checksum"
            return False
        self.deliver(data)
        return True

    def deliver(self, data: Array) -> None:
        """Pass on bytes that have been checked."""
        if self.into is not None and data is not self.into:
            self.into[:] = data
        for use in self.uses:
            use(data)
        self.problem = None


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


@dataclass
class _OpenFile:
    """A reader that threads share. The first to need it opens it, under the lock."""

    reader: Reader | None = None
    users: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def close(self) -> None:
        if self.reader is not None:
            self.reader.close()


class BlockReader:
    """Reads from this rank's copies of a checkpoint's files, on any thread.

    `stores` gives, for each file, the stores that have a copy. They are tried in that order.
    """

    _OPEN_FILES = 64

    def __init__(self, stores: Mapping[str, Sequence[Store]]) -> None:
        self.stores = stores
        self.once = False  # see `Store.open`
        self.per_thread = False  # each thread opens a file anew, so that the kernel reads ahead
        self._files: dict[tuple[str, int, int], _OpenFile] = {}  # the last used comes last
        self._lock = threading.Lock()
        self._scratch = threading.local()

    def read(self, first: Extent, buffers: Sequence[Array], copy: int = 0) -> str | OSError | None:
        """Fill the buffers from the start of `first` on, or say what went wrong."""
        try:
            with self._opened(first.path, copy) as reader:
                reader.read_into(first.offset, buffers)
        except FileNotFoundError:
            return MISSING
        except EOFError:
            return "it is cut short"
        except OSError as error:
            return error
        return None

    def is_cached(self, extent: Extent) -> bool:
        with self._opened(extent.path, 0) as reader:
            return reader.is_cached(extent.offset, extent.size)

    @contextmanager
    def _opened(self, path: str, copy: int) -> Iterator[Reader]:
        key = path, copy, threading.get_ident() if self.per_thread else 0
        with self._lock:
            file = self._files[key] = self._files.pop(key) if key in self._files else _OpenFile()
            file.users += 1
        try:
            with file.lock:
                file.reader = file.reader or self.stores[path][copy].open(path, self.once)
            yield file.reader
        finally:
            with self._lock:
                file.users -= 1
                if len(self._files) > self._OPEN_FILES:
                    self._close_idle(most=1)

    def _close_idle(self, most: int | None = None) -> None:
        """A worker that was left behind may still be reading from the others."""
        for key in [key for key, file in self._files.items() if not file.users][:most]:
            self._files.pop(key).close()

    def load(self, blocks: Sequence[Block], scratch: Array | None = None) -> None:
        """Read one batch. A block that fails in every copy is left with a `problem`.

        The blocks that have no `into` fill `scratch`, which by default is this thread's buffer.
        """
        first = blocks[0].extent
        if scratch is None:
            size = sum(block.extent.size for block in blocks if block.into is None)
            scratch = self._scratch_for(first.offset, size)
        buffers, at = [], 0
        for block in blocks:
            if block.into is None:
                buffers.append(scratch[at : at + block.extent.size])
                at += block.extent.size
            else:
                buffers.append(block.into)
        is_all_scratch = all(block.into is None for block in blocks)
        problem = self.read(first, [scratch] if is_all_scratch else buffers)
        for block, buffer in zip(blocks, buffers, strict=True):
            block.problem = problem
            if problem is None and block.accept(buffer):
                continue
            for copy in range(1, len(self.stores[block.extent.path])):
                if self.read(block.extent, [buffer], copy) is None and block.accept(buffer):
                    break

    def _scratch_for(self, offset: int, size: int) -> Array:
        """This thread's buffer. Its pages line up with the file's, so direct I/O can fill it."""
        if len(getattr(self._scratch, "memory", ())) < size + PAGE:
            self._scratch.memory = allocate(max(size, BATCH_BYTES) + PAGE)
        memory: Array = self._scratch.memory
        return memory[offset % PAGE : offset % PAGE + size]

    def close(self) -> None:
        with self._lock:
            self._close_idle()
