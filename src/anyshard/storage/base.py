"""The protocol that every kind of storage implements.

Paths are relative to the store and use `/`. Failures are `OSError`s; what is absent raises
`FileNotFoundError`, and nothing else does.
"""

from __future__ import annotations

import errno
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from typing import NamedTuple, Protocol

import numpy as np

from anyshard.format.dtypes import Array
from anyshard.format.schema import check_size

TEMPORARY = ".anyshard-tmp-"  # starts the name of a file that is not yet renamed into place
NO_SPACE = (errno.ENOSPC, errno.EDQUOT)

LockCheck = Callable[[], None]  # raises if the lock has been lost
Progress = Callable[[], None]  # called as a long operation moves on; may raise to end it
Release = Callable[[], object]  # gives an array back to its owner, who may then change it

UNKNOWN_SIZE = -1  # in a listing, of an entry that could not be examined; opening it says why
CACHED_BYTES = 2 << 20  # this much is still in the processor's cache after it has been hashed
TRIES = 4  # how often to try what raises `TransientError`


class TransientError(OSError):
    """A failure that will probably not come again. From a `Writer`: write the file once more."""


class FileInfo(NamedTuple):
    """What a listing says about one file or folder."""

    size: int
    is_folder: bool
    stamp: str = ""  # changes when the file is replaced, and differs between its copies
    is_link: bool = False
    modified: int = 0  # in nanoseconds, where `stamp` also changes with a file's mode or links
    written: float = 0  # by the storage's clock, in seconds; too coarse to tell of a change


class Reader(Protocol):
    """An open file of `size` bytes, which is read at any offset."""

    size: int

    def read_into(self, offset: int, buffers: Sequence[Array]) -> None:
        """Fill the byte arrays, in order, from `offset` on. `EOFError` if the file ends first."""

    def is_cached(self, offset: int, size: int) -> bool:
        """A guess at whether a range is in this host's memory. It waits for no storage."""

    def close(self) -> None: ...


class Writer(Protocol):
    """A new file, which is written from front to back, finished and then closed."""

    portion_bytes: int  # the best size for a `write`

    def write(self, data: Array, release: Release | None = None) -> None:
        """Append bytes. The write may go on in the background, and a later call raise its error.

        Without `release`, the caller may reuse `data` on return. With it, the writer may spare
        itself a copy: `data` must not change until it has called `release`, or has been closed.
        """

    def finish(self) -> None:
        """Make the contents durable. The name is durable once its folder is synced."""

    def close(self) -> None:
        """Release everything, finished or not. It waits for writes in flight, so it can stall."""


class Store(Protocol):
    """A folder on a file system, or a prefix in a bucket. `open_store` gives one.

    It has only what a commit and a load need, and knows nothing of checkpoints or ranks, so that
    one commit order serves every kind of storage. Methods block, and may be called from any thread.
    """

    location: str  # for messages and reports
    readers: int  # how many reads are worth having in flight

    @property
    def remote(self) -> bool:
        """Whether reading costs more than passing data between ranks."""

    @property
    def write_back(self) -> bool:
        """Whether this is a mount that reports files as synced while only its cache has them."""

    def identity(self) -> str:
        """Equal on two ranks only if they see the same files here. It lists and writes nothing."""

    def child(self, path: str) -> Store:
        """The store for a folder in this one, which need not exist yet."""

    def parent(self) -> Store:
        """The store for the folder that this one is in. At the top, that is this one again."""

    def list(self, path: str = "", brief: bool = False) -> dict[str, FileInfo]:
        """What is directly in a folder; nothing if there is no such folder.

        With `brief`, sizes and stamps may be left out, which saves a call for each entry.
        """

    def open(self, path: str, once: bool = False) -> Reader:
        """Open a file for reading.

        `once` says that no other rank is about to read the same bytes, so they need not be cached.
        """

    def create(self, path: str, size: int) -> Writer:
        """Start a new file of `size` bytes, and the folders above it."""

    def put(self, path: str, data: bytes) -> None:
        """Write or replace a file atomically and durably."""

    def touch(self, path: str) -> None:
        """Create a file of which only the name matters. It need not be durable."""

    def time_of(self, path: str) -> float | None:
        """When a file was written, in seconds by the storage's own clock.

        None where the storage has no one clock, and each host stamps the files that it writes.
        """

    def copy(self, source: str, path: str, progress: Progress = lambda: None) -> None:
        """Like `put`, with another file's contents. Rewriting either leaves the other as it was."""

    def link(self, source: str, path: str) -> None:
        """Give a file that nobody rewrites a new, second name, without moving its bytes.

        Raises `OSError` if the store cannot. The name is durable once its folder is synced.
        """

    def sync(self, path: str = "") -> None:
        """Make the names in a folder durable."""

    def delete(self, path: str) -> None:
        """Remove a file. What is absent, or is a folder, is no error."""

    def remove_folder(self, path: str = "") -> None:
        """Remove a folder if it is empty. Anything else stays, and is no error."""

    def claim(self, path: str, text: str) -> str | None:
        """Create a file unless another process did first, and return the winner's text.

        None means that whoever uses this location sees the same files, and nothing was created.
        """

    def lock(self, timeout: float) -> AbstractContextManager[LockCheck]:
        """Keep other jobs from writing here. A killed holder frees the lock."""


def locate(store: Store, path: str) -> str:
    """The full path or URL of `path` in the store."""
    return f"{store.location.rstrip('/')}/{path}" if path else store.location


def write_file(store: Store, path: str, size: int, fill: Callable[[Writer], None]) -> None:
    """Create a file and finish it. `fill` writes all its bytes, anew after a `TransientError`."""
    for tries in range(1, TRIES + 1):
        try:
            with closing(store.create(path, size)) as writer:
                fill(writer)
                writer.finish()
            return
        except TransientError:
            if tries == TRIES:
                raise


def read_range(reader: Reader, offset: int, size: int) -> bytes:
    buffer = np.empty(size, np.uint8)
    if size:
        reader.read_into(offset, [buffer])
    return buffer.tobytes()


def read_metadata(store: Store, path: str) -> bytes:
    """Read a whole file that ought to be small. One that is too large counts as damaged."""
    with closing(store.open(path)) as reader:
        check_size(reader.size, locate(store, path))
        return read_range(reader, 0, reader.size)
