"""The places for offloaded state: host memory, or nameless files in a folder."""

import errno
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from anyshard.engine.shards import HOST, Device, LocalShard, Timing
from anyshard.errors import CheckpointError, printable
from anyshard.format.dtypes import Array, as_bytes
from anyshard.storage.pages import address

Destination = str | os.PathLike[str]  # "cpu", or a folder

_FIRST_FILE = 16 << 20
_WINDOW = 4 << 20  # the most that a strided copy holds in memory
_BOUNCE = 8 << 20  # pinned memory between the files and each accelerator, in each direction


class PendingSaves:
    """The background saves that still read some state. Whatever would change it waits for them."""

    def __init__(self) -> None:
        self._events: list[threading.Event] = []

    def add(self, done: threading.Event) -> None:
        """`done` is set when the save no longer needs the state."""
        self._events = [*(event for event in self._events if not event.is_set()), done]

    def wait(self) -> None:
        for event in self._events:
            event.wait()


class OffloadBackend(Device):
    """Where offloaded state lives. This base is host memory, pinned for the device `pin_for`.

    As a `Device`, its views are NumPy views of what `reserve` gave: `download` reads state, and
    `upload` writes it once no save is reading.
    """

    def __init__(self, saves: PendingSaves, pin_for: Device = HOST) -> None:
        self._saves, self._pin_for = saves, pin_for

    def is_at(self, to: Destination) -> bool:
        """Whether this is the place that `to` names."""
        return to == "cpu"

    def reserve(self, size: int) -> Array:
        """Page-aligned zero bytes, which are given back when the last view of them is dropped."""
        return self._pin_for.allocate(size)

    def upload(self, data: Array, view: Array) -> None:
        self._saves.wait()
        super().upload(data, view)

    def zero(self, view: Array) -> None:
        self.upload(np.broadcast_to(np.zeros((), view.dtype), view.shape), view)

    def to_device(self, state: Array, device: Device, view: Any) -> None:
        """Start to copy bytes of state into a flat view on an accelerator."""
        device.upload_kept(state, view)

    def from_device(self, state: Array, device: Device, view: Any) -> None:
        """Start to fill bytes of state from a flat view on an accelerator."""
        device.download(view, state)


def streamed(backend: OffloadBackend | None, local: LocalShard) -> LocalShard:
    """If the shard is offloaded, mark it to be read and written through its backend.

    A save then takes no snapshot of it, but reads it while writing the files.
    """
    data = local.data
    if backend is None or not isinstance(data, np.ndarray) or not data.ndim or not data.size:
        return local
    if isinstance(backend, DiskBackend) and backend.file_of(data) is None:
        return local
    return local._replace(device=backend, timing=Timing.STREAM)


class _MappedFile:
    """A sparse file and a mapping of it. It has no name, so it vanishes with the process."""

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
        """Allocate disk space now, so that a full disk shows before anything is changed."""
        try:
            os.posix_fallocate(self.fd, offset, size)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise
            zeros = np.zeros(min(size, _WINDOW), np.uint8)
            for at in range(0, size, len(zeros)):
                self.write(zeros[: size - at], offset + at)

    def release(self, offset: int, size: int) -> None:
        """Give disk space back."""
        if os.getpid() == self._pid:  # a forked worker shares the file
            with suppress(OSError):
                self.mapping.madvise(mmap.MADV_REMOVE, offset, size)


class DiskBackend(OffloadBackend):
    """Offloaded state in files under a folder, mapped so that the user's code can still read it.

    Our own copies use read and write calls and never touch the mapping: nothing stays resident,
    and a failing disk is an error where a mapping would give SIGBUS.
    """

    def __init__(self, saves: PendingSaves, folder: str | os.PathLike[str]) -> None:
        super().__init__(saves)
        self.folder = Path(folder).expanduser().absolute()
        self._files: list[weakref.ref[_MappedFile]] = []
        self._last: _MappedFile | None = None
        self._bounces: dict[Device, Array] = {}
        self.reserve(1)  # fail now, not in the first step

    def is_at(self, to: Destination) -> bool:
        return to != "cpu" and self.folder == Path(to).expanduser().absolute()

    @contextmanager
    def _reporting(self, verb: str) -> Iterator[None]:
        """Turn an `OSError` into an error that names the folder and the cure."""
        try:
            yield
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            problem = "is full" if full else f"cannot be {verb}"
            cure = "Free some space, or offload" if full else "Offload"
            raise CheckpointError(
                f"the offload folder {printable(self.folder)} {problem} ({error.strerror}). "
                f"{cure} to another folder"
            ) from error

    def _live_files(self) -> list[_MappedFile]:
        return [file for ref in self._files if (file := ref()) is not None]

    def reserve(self, size: int) -> Array:
        whole = max(size + -size % mmap.PAGESIZE, mmap.PAGESIZE)
        with self._reporting("written"):
            file = self._last
            if file is None or file.used + whole > file.size:
                # Doubling keeps descriptors few, and the unused part takes no room.
                files = self._live_files()
                self.folder.mkdir(parents=True, exist_ok=True)
                file = _MappedFile(self.folder, max(whole, _FIRST_FILE, sum(f.used for f in files)))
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

    def trim(self) -> None:
        """Let go of the pages that others have looked at. Their contents stay in the files."""
        for file in self._live_files():
            file.mapping.madvise(mmap.MADV_DONTNEED)

    def file_of(self, view: Array) -> _MappedFile | None:
        """The file that a view lies in, or None if it is not of this backend."""
        at = address(view)
        return next((f for f in self._live_files() if f.start <= at < f.start + f.size), None)

    def download(self, view: Array, into: Array) -> None:
        with self._reporting("read"):
            for file, offset, part, ours in self._windows(view, into):
                if part.flags.c_contiguous and ours.flags.c_contiguous:
                    file.read(as_bytes(ours), offset)
                else:
                    window, values = _buffer_for(part)
                    file.read(window, offset)
                    np.copyto(ours, values)

    def upload(self, data: Array, view: Array) -> None:
        self._saves.wait()
        with self._reporting("written"):
            for file, offset, part, ours in self._windows(view, data):
                with file.lock:  # another thread may be filling the gaps of a strided view
                    if part.flags.c_contiguous:
                        file.write(as_bytes(np.ascontiguousarray(ours)), offset)
                    else:
                        window, values = _buffer_for(part)
                        file.read(window, offset)
                        np.copyto(values, ours)
                        file.write(window, offset)

    def to_device(self, state: Array, device: Device, view: Any) -> None:
        for window, bounce in self._bounced(len(state), device):
            self.download(state[window], bounce)
            super().to_device(bounce, device, view[window])
            device.wait()

    def from_device(self, state: Array, device: Device, view: Any) -> None:
        for window, bounce in self._bounced(len(state), device):
            super().from_device(bounce, device, view[window])
            device.wait()
            self.upload(bounce, state[window])

    def _bounced(self, size: int, device: Device) -> Iterator[tuple[slice, Array]]:
        """The windows of a copy of `size` bytes, each with the pinned memory to pass it through."""
        if device not in self._bounces:
            self._bounces[device] = device.allocate(_BOUNCE)
        for at in range(0, size, _BOUNCE):
            yield slice(at, at + _BOUNCE), self._bounces[device][: size - at]

    def _windows(self, view: Array, ours: Array) -> Iterator[tuple[_MappedFile, int, Array, Array]]:
        """Cut a copy into (file, offset, part of `view`, part of `ours`).

        Each part is either contiguous on both sides, or spans little enough to be held in memory.
        """
        if not view.size:
            return
        assert (view.shape, view.itemsize) == (ours.shape, ours.itemsize)
        direct = view.flags.c_contiguous and ours.flags.c_contiguous
        if direct or _extent(view) <= _WINDOW:
            file = self.file_of(view)
            assert file is not None, "the view is not of these scratch files"
            yield file, address(view) - file.start, view, ours
            return
        long_axes = (axis for axis in range(view.ndim) if view.shape[axis] > 1)
        axis = max(long_axes, key=lambda a: view.strides[a])
        step = max(_WINDOW // view.strides[axis], 1)
        for at in range(0, view.shape[axis], step):
            index = (*[slice(None)] * axis, slice(at, at + step))
            yield from self._windows(view[index], ours[index])


def _extent(view: Array) -> int:
    """The bytes from a view's first element to the end of its last."""
    spans = ((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True))
    return sum(spans) + view.itemsize


def _buffer_for(view: Array) -> tuple[Array, Array]:
    """Memory for all the bytes that a strided view spans, and a view of it with those strides."""
    window = np.empty(_extent(view), np.uint8)
    return window, np.ndarray(view.shape, view.dtype, window, strides=view.strides)
