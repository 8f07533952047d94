"""A folder on a mounted file system."""

from __future__ import annotations

import errno
import os
import secrets
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import cached_property

import numpy as np

from anyshard.errors import CheckpointError, CorruptCheckpointError, printable
from anyshard.format.schema import is_inside
from anyshard.storage.base import TEMPORARY, UNKNOWN_SIZE, FileInfo, LockCheck, Progress
from anyshard.storage.local.buckets import SinkWriter
from anyshard.storage.local.claim import claim_file
from anyshard.storage.local.descriptors import Descriptor, retry_stale
from anyshard.storage.local.files import FileReader, FileWriter, OnceReader, copy_contents
from anyshard.storage.local.lease import touch_file
from anyshard.storage.local.lock import lock_folder
from anyshard.storage.local.mounts import LATE_SECONDS, Mount, find_mount, running_kernel
from anyshard.storage.lock import Fence

_UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)
CANNOT_RENAME = (*_UNSUPPORTED, errno.EPERM, errno.EXDEV)
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)  # removed meanwhile, or a link to nowhere
_FOLDER_TRIES = 10
_ONE_WRITE_BYTES = 64 << 10  # a FUSE program gets this much in one request


class LocalStore:
    """A `Store` on a local disk or a network mount.

    `put` and `copy` are atomic because they fill a temporary file and rename it. Links that lead
    out of the folder are neither read nor followed for a deletion.
    """

    readers = 4

    def __init__(self, location: str, parent: LocalStore | None = None) -> None:
        self.location = location
        self._parent = parent
        self._fence: Fence = parent._fence if parent else Fence()
        self._plain_folders = {""}

    @cached_property
    def mount(self) -> Mount:
        return find_mount(self.location)

    @property
    def remote(self) -> bool:
        return self.mount.is_remote

    @cached_property
    def write_back(self) -> bool:
        if self._parent is not None and self._parent.mount == self.mount:
            return self._parent.write_back
        return self.mount.is_write_back(self.location)

    def identity(self) -> str:
        try:
            info = retry_stale(lambda: os.stat(self.location))
        except FileNotFoundError:
            return repr((running_kernel(), os.geteuid(), self.location))
        except OSError:  # anything may be there, so no other rank can look for this one
            return secrets.token_hex(16)
        mount = self.mount
        disk = mount.source if mount.is_cluster_wide else (running_kernel(), info.st_dev)
        # A host whose cache is out of date shows other times. FUSE may make them up at each call.
        version = self.location if mount.is_fuse else (info.st_mtime_ns, info.st_ctime_ns)
        return repr((mount.kind, disk, os.geteuid(), info.st_ino, version))

    def _path(self, path: str) -> str:
        return os.path.join(self.location, path) if path else self.location

    def child(self, path: str) -> LocalStore:
        return LocalStore(self._path(path), self)

    def parent(self) -> LocalStore:
        return LocalStore(os.path.dirname(self.location))

    def list(self, path: str = "", brief: bool = False) -> dict[str, FileInfo]:
        return retry_stale(lambda: _list(self._path(path), brief))

    def _leads_out(self, path: str) -> bool:
        root = os.path.realpath(self.location)
        return os.path.commonpath([root, os.path.realpath(self._path(path))]) != root

    def _is_plain_folder(self, path: str) -> bool:
        """Whether there is a folder at this path, and no link on the way to it."""
        if path not in self._plain_folders and self._is_plain_folder(os.path.dirname(path)):
            with suppress(OSError):
                if stat.S_ISDIR(os.lstat(self._path(path)).st_mode):
                    self._plain_folders.add(path)
        return path in self._plain_folders

    def open(self, path: str, once: bool = False) -> FileReader:
        try:
            return self._open(path, OnceReader if once and not self.remote else FileReader)
        except OSError as error:
            if error.errno in _GONE:
                raise FileNotFoundError(errno.ENOENT, error.strerror, error.filename) from None
            raise

    def _open(self, path: str, reader: type[FileReader]) -> FileReader:
        # Resolving a path takes a call for each of its parts, so only links are resolved.
        if is_inside(path) and self._is_plain_folder(os.path.dirname(path)):
            with _ignoring(errno.ELOOP):
                return reader(self._path(path), follow=False)
        if self._leads_out(path) and not self._is_hub_blob(path):
            raise CorruptCheckpointError(
                f"{printable(self._path(path))} is a link that leads out of the checkpoint. "
                "Replace it with the file itself"
            )
        return reader(self._path(path))

    def _is_hub_blob(self, path: str) -> bool:
        """The Hugging Face cache links `<repo>/snapshots/<commit>/...` to `<repo>/blobs/`."""
        repo, found, _ = os.path.realpath(self.location).rpartition("/snapshots/")
        target = os.path.realpath(self._path(path))
        return bool(found) and os.path.dirname(target) == f"{repo}/blobs"

    def _make_folder(self, folder: str) -> None:
        deadline = time.monotonic() + LATE_SECONDS
        while not os.path.isdir(folder):
            self._make_folder(os.path.dirname(folder))
            try:
                retry_stale(lambda: os.mkdir(folder))
            except FileExistsError:  # another rank made it, and syncs it; NFS may show it late
                if os.path.lexists(folder) and not os.path.isdir(folder):
                    raise NotADirectoryError(
                        errno.ENOTDIR, "a file is in the way", folder
                    ) from None
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.002)
            else:
                if not _sync_folder(os.path.dirname(folder)):
                    _sync_folder(folder)  # on a journalled disk this also keeps its name

    def create(self, path: str, size: int) -> FileWriter | SinkWriter:
        return self._writer(self._path(path), size, cached=False)

    def _writer(self, full: str, size: int, cached: bool) -> FileWriter | SinkWriter:
        def start() -> FileWriter | SinkWriter:
            self._make_folder(os.path.dirname(full))
            if size > _ONE_WRITE_BYTES and self.mount.is_bucket:
                return SinkWriter(full, size)
            return FileWriter(full, size, direct=not cached and self.mount.wants_direct_writes)

        for _ in range(_FOLDER_TRIES if self.mount.is_bucket else 0):
            with suppress(FileNotFoundError):  # a bucket may forget a folder that is still empty
                return start()
        return start()

    def _publish(self, path: str, fill: Callable[[str], int]) -> None:
        """`fill` writes a new file, and returns its size."""
        full = self._path(path)
        folder = os.path.dirname(full)
        self._make_folder(folder)
        temporary = self._path(TEMPORARY + secrets.token_hex(6))  # at the top, where cleaning looks
        try:
            size = fill(temporary)
            if (stored := retry_stale(lambda: os.stat(temporary)).st_size) != size:
                raise OSError(errno.EIO, f"the mount has kept {stored} of {size} bytes", full)
            self._fence.check()
            try:
                retry_stale(lambda: os.replace(temporary, full))
            except OSError as error:
                if error.errno not in CANNOT_RENAME:
                    raise
                raise CheckpointError(
                    f"files cannot be renamed in {printable(folder)} ({error.strerror}), so no "
                    "commit there is atomic. Use another disk, or a mounted bucket's own URL"
                ) from error
        finally:
            with _ignoring(errno.ENOENT, errno.ESTALE):
                os.unlink(temporary)
        _sync_folder(folder)

    def put(self, path: str, data: bytes) -> None:
        def fill(temporary: str) -> int:
            with closing(self._writer(temporary, len(data), cached=True)) as writer:
                writer.write(np.frombuffer(data, np.uint8))
                writer.finish()
            return len(data)

        self._publish(path, fill)

    def touch(self, path: str) -> None:
        touch_file(self._path(path))

    def time_of(self, path: str) -> float | None:
        if not self.mount.has_one_clock:
            return None
        return retry_stale(lambda: os.lstat(self._path(path))).st_mtime

    def copy(self, source: str, path: str, progress: Progress = lambda: None) -> None:
        def fill(temporary: str) -> int:
            with (
                closing(self.open(source, once=True)) as reader,
                closing(self._writer(temporary, reader.size, cached=False)) as writer,
            ):
                if not (isinstance(writer, FileWriter) and writer.clone(reader)):
                    copy_contents(reader, writer, progress)
                writer.finish()
            progress()
            return reader.size

        self._publish(path, fill)

    def link(self, source: str, path: str) -> None:
        self._make_folder(os.path.dirname(self._path(path)))
        retry_stale(lambda: os.link(self._path(source), self._path(path)))

    def sync(self, path: str = "") -> None:
        _sync_folder(self._path(path))

    def delete(self, path: str) -> None:
        self._remove(os.unlink, path, (errno.EISDIR,))

    def remove_folder(self, path: str = "") -> None:
        self._remove(os.rmdir, path, (errno.ENOTEMPTY, errno.EEXIST))

    def _remove(self, remove: Callable[[str], None], path: str, harmless: tuple[int, ...]) -> None:
        if self._leads_out(os.path.dirname(path)):
            return
        self._fence.check()
        with _ignoring(errno.ENOENT, errno.ENOTDIR, errno.EBUSY, *harmless):
            retry_stale(lambda: remove(self._path(path)))

    def claim(self, path: str, text: str) -> str:
        self._make_folder(self.location)
        return claim_file(self._path(path), text, self.mount)

    def lock(self, timeout: float) -> AbstractContextManager[LockCheck]:
        self._make_folder(self.location)
        return self._fence.behind(lock_folder(self.location, self.mount, timeout))


@contextmanager
def _ignoring(*codes: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise


def _list(folder: str, brief: bool) -> dict[str, FileInfo]:
    items = {}
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            try:
                items[entry.name] = _describe(entry, brief)
            except OSError as error:
                if error.errno in _GONE:
                    continue
                os.stat(os.path.join(folder, "."))  # raises if the fault is the folder's
                # A link may lead to a folder. Whoever looks into it then gets the error.
                is_link = entry.is_symlink()
                is_folder = is_link or entry.is_dir()
                items[entry.name] = FileInfo(UNKNOWN_SIZE, is_folder, is_link=is_link)
    return items


def _describe(entry: os.DirEntry[str], brief: bool) -> FileInfo:
    if brief and not entry.is_symlink():
        return FileInfo(0, entry.is_dir())
    info = retry_stale(entry.stat)
    stamp = f"{info.st_ino}-{info.st_mtime_ns}-{info.st_ctime_ns}"
    is_folder, is_link = entry.is_dir(), entry.is_symlink()
    return FileInfo(info.st_size, is_folder, stamp, is_link, info.st_mtime_ns, info.st_mtime)


def _sync_folder(folder: str) -> bool:
    """False if we may not open it, as with a shared parent that nobody may list."""
    try:
        opened = Descriptor.open(folder, os.O_RDONLY)
    except PermissionError:
        return False
    try:
        os.fsync(opened.fd)
    except OSError as error:
        # Some mounts have nothing to sync, and say so. NFS has synced the names already.
        if error.errno not in (*_UNSUPPORTED, errno.ESTALE):
            raise OSError(error.errno, error.strerror, folder) from None
    finally:
        opened.discard()
    return True
