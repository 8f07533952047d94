"""Room for offloaded state, in host memory or in nameless files. No framework is involved."""

import errno
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from anyshard.engine.device import Device
from anyshard.engine.shards import StagingEvents
from anyshard.errors import CheckpointError, printable
from anyshard.format.dtypes import Array, as_bytes
from anyshard.storage.pages import address, allocate

_FIRST_FILE = 16 << 20
_WINDOW = 4 << 20  # the most that a strided copy holds in memory


class Readers:
    """The saves that still read some state. Whatever would change it waits for them."""

    def __init__(self) -> None:
        self._events: list[StagingEvents] = []

    def add(self, events: StagingEvents) -> None:
        self._events = [*(g for g in self._events if not g.drained.is_set()), events]

    def wait(self) -> None:
        for events in self._events:
            events.drained.wait()


class Space(Device):
    """Host memory for offloaded state. As a device, its views are views of what it reserved."""

    def __init__(self, readers: Readers, pages: Callable[[int], Array] = allocate) -> None:
        self.readers, self._pages = readers, pages

    def reserve(self, size: int) -> Array:
        """Page-aligned bytes, which are given back when the last view of them is dropped."""
        return self._pages(size)

    def upload(self, data: Array, view: Array) -> None:
        self.readers.wait()
        super().upload(data, view)

    def zero(self, view: Array) -> None:
        self.upload(np.broadcast_to(np.zeros((), view.dtype), view.shape), view)


class _File:
    """A sparse file without a name, so that it ends with the process, and a mapping of it."""

    def __init__(self, folder: Path, size: int) -> None:
        with tempfile.TemporaryFile(dir=folder, prefix=".anyshard-", buffering=0) as file:
            file.truncate(size)
            self.mapping = mmap.mmap(file.fileno(), size)
            self.fd = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.fd).atexit = False
        self.start = address(np.frombuffer(self.mapping, np.uint8))
        self.size, self.used = size, 0
        self.lock = threading.Lock()
        self._pid = os.getpid()

    def read(self, into: Array, offset: int) -> None:
        while len(into):
            count = os.preadv(self.fd, [into.data], offset)
            if not count:
                raise OSError(errno.EIO, "a scratch file was cut short")
            into, offset = into[count:], offset + count

    def write(self, data: Array, offset: int) -> None:
        while len(data):
            count = os.pwrite(self.fd, data.data, offset)
            data, offset = data[count:], offset + count

    def claim(self, offset: int, size: int) -> None:
        """Take the blocks now, so that a full disk shows before anything is changed."""
        try:
            os.posix_fallocate(self.fd, offset, size)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise
            zeros = np.zeros(min(size, _WINDOW), np.uint8)
            for at in range(0, size, len(zeros)):
                self.write(zeros[: size - at], offset + at)

    def release(self, offset: int, size: int) -> None:
        if os.getpid() == self._pid:  # a forked worker shares the file
            with suppress(OSError):
                self.mapping.madvise(mmap.MADV_REMOVE, offset, size)


class Scratch(Space):
    """Files under a folder. What it reserves is mapped, so that anyone can look at it.

    Our own copies use read and write calls and never touch the mapping: nothing stays resident,
    and a failing disk is an error where a mapping would give SIGBUS.
    """

    def __init__(self, readers: Readers, folder: str | os.PathLike[str]) -> None:
        super().__init__(readers)
        self.folder = Path(folder).expanduser().absolute()
        self._files: list[weakref.ref[_File]] = []
        self._last: _File | None = None
        self.reserve(1)  # fail now, not in the first step

    @contextmanager
    def _reporting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            raise CheckpointError(
                f"the offload folder {printable(self.folder)} "
                f"{'is full' if full else f'cannot be {verb}'} ({error.strerror}). "
                f"{'Free some space, or offload' if full else 'Offload'} to another folder"
            ) from error

    def _open(self) -> list[_File]:
        return [file for ref in self._files if (file := ref()) is not None]

    def reserve(self, size: int) -> Array:
        whole = max(size + -size % mmap.PAGESIZE, mmap.PAGESIZE)
        with self._reporting("written"):
            file = self._last
            if file is None or file.used + whole > file.size:
                # Doubling keeps descriptors few, and the unused part takes no room.
                files = self._open()
                self.folder.mkdir(parents=True, exist_ok=True)
                file = _File(self.folder, max(whole, _FIRST_FILE, sum(f.used for f in files)))
                self._last, self._files = file, [weakref.ref(f) for f in (*files, file)]
            try:
                file.claim(file.used, whole)
            except OSError:
                file.release(file.used, whole)
                raise
        array = np.frombuffer(file.mapping, np.uint8, size, file.used)
        weakref.finalize(array, file.release, file.used, whole).atexit = False
        file.used += whole
        return array

    def holds(self, view: Array) -> bool:
        return self._find(view) is not None

    def trim(self) -> None:
        """Let go of the pages that others have looked at. Their contents stay in the files."""
        for file in self._open():
            file.mapping.madvise(mmap.MADV_DONTNEED)

    def _find(self, view: Array) -> _File | None:
        at = address(view)
        return next((f for f in self._open() if f.start <= at < f.start + f.size), None)

    def download(self, view: Array, into: Array) -> None:
        with self._reporting("read"):
            for file, offset, part, ours in self._windows(view, into):
                if part.flags.c_contiguous and ours.flags.c_contiguous:
                    file.read(as_bytes(ours), offset)
                else:
                    window, values = _window(part)
                    file.read(window, offset)
                    np.copyto(ours, values)

    def upload(self, data: Array, view: Array) -> None:
        self.readers.wait()
        with self._reporting("written"):
            for file, offset, part, ours in self._windows(view, data):
                with file.lock:  # another thread may be filling the gaps of a strided view
                    if part.flags.c_contiguous:
                        file.write(as_bytes(np.ascontiguousarray(ours)), offset)
                    else:
                        window, values = _window(part)
                        file.read(window, offset)
                        np.copyto(values, ours)
                        file.write(window, offset)

    def _windows(self, view: Array, other: Array) -> Iterator[tuple[_File, int, Array, Array]]:
        """Matching parts of both arrays, each of which is one run or a short stretch of a file."""
        if not view.size:
            return
        assert (view.shape, view.itemsize) == (other.shape, other.itemsize)
        direct = view.flags.c_contiguous and other.flags.c_contiguous
        if direct or _extent(view) <= _WINDOW:
            file = self._find(view)
            assert file is not None, "the view is not of these scratch files"
            yield file, address(view) - file.start, view, other
            return
        axis = max(range(view.ndim), key=lambda a: view.strides[a] * (view.shape[a] > 1))
        step = max(_WINDOW // view.strides[axis], 1)
        for at in range(0, view.shape[axis], step):
            index = (*[slice(None)] * axis, slice(at, at + step))
            yield from self._windows(view[index], other[index])


def _extent(view: Array) -> int:
    """The bytes from a view's first element to the end of its last."""
    spans = ((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True))
    return sum(spans) + view.itemsize


def _window(view: Array) -> tuple[Array, Array]:
    """Memory for the stretch that a view spans, and the same view of it."""
    window = np.empty(_extent(view), np.uint8)
    return window, np.ndarray(view.shape, view.dtype, window, strides=view.strides)
