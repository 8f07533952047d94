"""Reading and writing one local file."""

import errno
import fcntl
import os
import random
import stat
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np

from anyshard.format.dtypes import Array
from anyshard.storage.base import CACHED_BYTES, Progress, Reader, Release, Writer
from anyshard.storage.local.descriptors import Descriptor, retry_stale
from anyshard.storage.local.inflight import WriteQueue
from anyshard.storage.local.mounts import find_mount
from anyshard.storage.pages import PAGE, address, allocate

_DIRECT = getattr(os, "O_DIRECT", 0)
_STAGE_BYTES = 4 << 20
_SMALL_BYTES = 256 << 10  # below this, a system call of its own costs more than a copy
_DIRECT_WRITE_BYTES = 4 << 20  # no more than a window, or state files would starve the model files
_WRITE_STAGE_BYTES = 2 << 20  # a writer has one such buffer for each write in flight, and one more
_MAX_BUFFERS = 1024  # IOV_MAX
_PROBES, _UNPROBED = 16, 7  # see `OnceReader._is_cold`
_FICLONE = 0x40049409  # `fcntl` has it from Python 3.12

_thread = threading.local()


@contextmanager
def _naming(path: str) -> Iterator[None]:
    """Put the path into the error of a read, which the system reports without it."""
    try:
        yield
    except OSError as error:
        if error.errno is None:  # not the system's, but such as a signal handler's timeout
            raise
        reason = error.strerror
        if error.errno == errno.EIO and find_mount(path).is_rclone:
            reason = (
                f"{reason} (rclone may still list a file that another node has deleted. Send "
                "rclone SIGHUP or wait for its --dir-cache-time, and try again)"
            )
        raise OSError(error.errno, reason, path) from None


class FileReader:
    """A `Reader` of a regular file, through the page cache.

    It opens the file again if NFS calls the handle stale, or in a forked child. If the path names
    another file by then, ours counts as gone, so that the bytes of two files are never mixed.
    """

    def __init__(self, path: str, follow: bool = True) -> None:
        """Without `follow`, a symbolic link fails with ELOOP."""
        self._path = path
        self._flags = os.O_RDONLY | os.O_NONBLOCK  # a pipe must not block
        self._flags |= 0 if follow else os.O_NOFOLLOW
        self._opened: list[Descriptor] = []  # all stay open, since other threads may be using them
        self._version: tuple[int, int, int] | None = None
        try:
            with _naming(path):
                self.size = retry_stale(self._open)
        except BaseException:
            self.close()
            raise

    def _open(self) -> int:
        file = Descriptor.open(self._path, self._flags)
        self._opened.append(file)
        info = os.fstat(file.fd)
        if not stat.S_ISREG(info.st_mode):
            raise FileNotFoundError(errno.ENOENT, "not a regular file", self._path)
        version = (info.st_ino, info.st_size, info.st_mtime_ns)
        if self._version not in (None, version):
            raise FileNotFoundError(errno.ENOENT, "replaced while it was being read", self._path)
        self.file, self._version = file, version
        return info.st_size

    def _read(self, buffers: Sequence[memoryview], offset: int) -> int:
        try:
            return os.preadv(self.file.fd, buffers, offset)
        except OSError as error:
            forked = error.errno == errno.EBADF and bool(self._opened)
            if error.errno != errno.ESTALE and not forked:
                raise

        def read_afresh() -> int:
            self._open()
            return os.preadv(self.file.fd, buffers, offset)

        return retry_stale(read_afresh)

    def read_into(self, offset: int, buffers: Sequence[Array]) -> None:
        left = [buffer.data for buffer in buffers if len(buffer)]
        first = 0
        while first < len(left):
            with _naming(self._path):
                count = self._read(left[first : first + _MAX_BUFFERS], offset)
            if count == 0:
                raise EOFError(f"the file ends at byte {offset}")
            offset += count
            while count and count >= len(left[first]):
                count -= len(left[first])
                first += 1
            if count:
                left[first] = left[first][count:]

    def is_cached(self, offset: int, size: int) -> bool:
        """It asks for a random byte, since the page of a fixed one would be cached next time."""
        at = offset + random.SystemRandom().randrange(size)
        try:
            os.preadv(self.file.fd, [bytearray(1)], at, os.RWF_NOWAIT)
        except OSError as error:
            return error.errno != errno.EAGAIN  # tmpfs, for one, does not know the flag
        return True

    def close(self) -> None:
        while self._opened:
            self._opened.pop().discard()


class OnceReader(FileReader):
    """A `Reader` for bytes that are read only once.

    What is not in the page cache is read with direct I/O, because filling the cache costs more
    than the disk does. A single buffer whose address agrees with its file offset modulo the page
    size is filled as it is; others pass through an aligned buffer.
    """

    def __init__(self, path: str, follow: bool = True) -> None:
        super().__init__(path, follow)
        self._others: list[Descriptor] = []  # one to probe the cache, and one for direct I/O
        self._places = random.Random()  # its own, so that no seed or fork makes it repeat itself
        self._probes = 1  # for each read
        self._unprobed = 0  # reads that are still to be taken for cold without a probe
        with suppress(OSError):  # then every read is an ordinary one
            for flags in (0, _DIRECT):
                other = Descriptor.open(f"/proc/self/fd/{self.file.fd}", os.O_RDONLY | flags)
                self._others.append(other)
                self._opened.append(other)
            os.posix_fadvise(self._others[0].fd, 0, 0, os.POSIX_FADV_RANDOM)  # a probe reads a page

    def read_into(self, offset: int, buffers: Sequence[Array]) -> None:
        size = sum(map(len, buffers))
        if size >= _SMALL_BYTES and self._is_cold(offset, size):
            with suppress(OSError):  # the ordinary read says what is wrong, if anything is
                if len(buffers) == 1 and (address(buffers[0]) - offset) % PAGE == 0:
                    if self._read_direct(offset, buffers[0]):
                        return
                elif size <= _STAGE_BYTES and self._read_staged(offset, size, buffers):
                    return
        super().read_into(offset, buffers)

    def _read_direct(self, offset: int, buffer: Array) -> bool:
        """Direct I/O takes whole pages, so the partial ones at both ends are read aside."""
        if not hasattr(_thread, "ends"):
            _thread.ends = np.split(allocate(2 * PAGE), 2)
        (first, last), head, tail = _thread.ends, -offset % PAGE, (offset + len(buffer)) % PAGE
        stop = len(buffer) - tail
        pages = [first if head else first[:0], buffer[head:stop], last if tail else last[:0]]
        start = offset - offset % PAGE
        count = os.preadv(self._others[1].fd, [part.data for part in pages], start)
        if start + count < offset + len(buffer):
            return False
        buffer[:head], buffer[stop:] = first[PAGE - head :], last[:tail]
        return True

    def _read_staged(self, offset: int, size: int, buffers: Sequence[Array]) -> bool:
        if not hasattr(_thread, "stage"):
            _thread.stage = allocate(_STAGE_BYTES + PAGE)
        at = offset % PAGE
        if not self._read_direct(offset, _thread.stage[at : at + size]):
            return False
        for buffer in buffers:
            buffer[:] = _thread.stage[at : at + len(buffer)]
            at += len(buffer)
        return True

    def _is_cold(self, offset: int, size: int) -> bool:
        """Whether some page of a range is found to be missing from the cache.

        A probe brings its page into the cache, so fixed places would all be found there by the
        next load. A file that has shown a gap may be partly cached, and gets more probes. One
        that misses costs the disk a request, so its answer also stands for the next few reads.
        """
        if len(self._others) < 2:
            return False
        if self._unprobed > 0:
            self._unprobed -= 1
            return True
        try:
            for _ in range(self._probes):
                at = offset + self._places.randrange(size)
                os.preadv(self._others[0].fd, [bytearray(1)], at, os.RWF_NOWAIT)
        except OSError as error:
            if error.errno == errno.EAGAIN:
                self._probes, self._unprobed = _PROBES, _UNPROBED
                return True
        return False


class FileWriter:
    """A `Writer` of a new file, with direct I/O where the file system allows it.

    A direct write waits for the disk or the server, so several are kept in flight. They take whole
    pages from page-aligned memory. Data that the caller lends, and whose address agrees with its
    file offset modulo the page size, goes out as it is; the rest passes through aligned buffers.
    The last, partial page is an ordinary write.

    Without direct I/O the file is written from front to back, and nothing is padded, truncated or
    written twice, because a mounted bucket uploads the bytes as they come.
    """

    def __init__(self, path: str, size: int, direct: bool) -> None:
        self._path, self._size = path, size
        self._file = Descriptor.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        self._direct = direct and size >= _SMALL_BYTES and self._set_direct(True)
        self._queue = WriteQueue() if self._direct else None
        self.portion_bytes = _DIRECT_WRITE_BYTES if self._direct else CACHED_BYTES
        self._stage = allocate(min(_WRITE_STAGE_BYTES, size + PAGE - size % PAGE))
        self._room = self._stage  # the part of the stage that no write has been given yet
        self._staged = 0  # bytes at the start of `_room`
        self._spare_stages: list[Array] = []
        self._offset = 0  # in the file, of the first staged byte

    def _set_direct(self, on: bool) -> bool:
        try:
            fcntl.fcntl(self._file.fd, fcntl.F_SETFL, _DIRECT if on else 0)
        except OSError:
            return False
        return on and _DIRECT != 0

    def clone(self, source: FileReader) -> bool:
        """In place of all writes, make the file a reflink of `source`. False if we cannot."""
        try:
            fcntl.ioctl(self._file.fd, _FICLONE, source.file.fd)
        except OSError:
            if os.fstat(self._file.fd).st_size:  # it failed halfway
                raise
            return False
        return True

    def write(self, data: Array, release: Release | None = None) -> None:
        head = -(self._offset + self._staged) % PAGE
        if len(data) >= _SMALL_BYTES and (
            self._queue is None or (release is not None and (address(data) + head) % PAGE == 0)
        ):
            tail = len(data) - (len(data) - head) % PAGE
            rest = data[tail:].copy()
            self._append(data[:head])
            self._flush(self._staged, data[head:tail], release=release)
            self._append(rest)
            return
        self._append(data)
        if release is not None:
            release()

    def _append(self, data: Array) -> None:
        while len(data):
            count = min(len(data), len(self._room) - self._staged)
            self._room[self._staged : self._staged + count] = data[:count]
            self._staged += count
            data = data[count:]
            if self._staged == len(self._room):
                spare = self._spare_stages
                self._flush(self._staged, release=partial(spare.append, self._stage))
                self._room = self._stage = spare.pop() if spare else allocate(len(self._stage))

    def _flush(self, count: int, *more: Array, release: Release | None = None) -> None:
        """Write the first `count` staged bytes and then `more`. With a queue, only start that."""
        parts = [part for part in (self._room[:count], *more) if len(part)]
        write = partial(self._write, parts, self._offset)
        self._room, self._staged = self._room[count:], self._staged - count
        self._offset += sum(map(len, parts))
        if self._queue is not None:
            if self._offset == self._size:  # so that a file of the full size has no holes
                self._queue.drain()
            self._queue.start(write, release)
            return
        write()
        if release is not None:
            release()

    def _write(self, parts: list[Array], offset: int) -> None:
        while parts:
            was_direct = self._direct  # another write in flight may turn it off
            try:
                if self._queue is None:  # a FUSE program may refuse to take an offset
                    count = os.write(self._file.fd, parts[0].data)
                else:
                    count = os.pwritev(self._file.fd, [part.data for part in parts], offset)
            except OSError as error:
                if not (was_direct and error.errno in (errno.EINVAL, errno.EFAULT)):
                    raise OSError(error.errno, error.strerror, self._path) from None
                self._direct = self._set_direct(False)  # accepted at first, refused in use
                continue
            offset += count
            while parts and count >= len(parts[0]):
                count -= len(parts.pop(0))
            if count:
                parts[0] = parts[0][count:]

    def finish(self) -> None:
        if self._queue is not None:
            self._flush(self._staged - self._staged % PAGE)
            self._queue.drain()
            if self._staged:
                self._direct = self._set_direct(False)
        if self._staged:
            self._write([self._room[: self._staged]], self._offset)
        try:
            os.fsync(self._file.fd)  # where NFS reports a full disk
            self._file.close()  # where a mounted bucket reports a failed upload
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._path) from None

    def close(self) -> None:
        if self._queue is not None:
            self._queue.close()  # first, or a late write could reach the descriptor's next file
        self._file.discard()


def copy_contents(reader: Reader, writer: Writer, progress: Progress = lambda: None) -> None:
    """Write all of a file, front to back. The caller finishes the writer."""
    buffer = allocate(min(reader.size, _STAGE_BYTES))
    for offset in range(0, reader.size, _STAGE_BYTES):
        portion = buffer[: reader.size - offset]
        reader.read_into(offset, [portion])
        writer.write(portion)
        progress()
