"""A folder on a mounted file system."""

from __future__ import annotations

import errno
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import cached_property

import numpy as np

from anyshard.errors import CheckpointError, CorruptCheckpointError, printable
from anyshard.storage.base import FileInfo, LockCheck, Progress
from anyshard.storage.local.files import FileReader, FileWriter, OnceReader
from anyshard.storage.local.lock import lock_folder
from anyshard.storage.lock import Fence

TEMPORARY = ".anyshard-tmp-"

_NETWORK = re.compile(r"nfs|lustre|gpfs|cifs|smb|ceph|beegfs|weka|fuse\.|9p")
_UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)  # removed meanwhile, or a link to nowhere
_LATE_SECONDS = 90  # longer than NFS caches a name's absence


class LocalStore:
    """A `Store` on a local disk or a network mount.

    `put` and `copy` are atomic because they fill a temporary file and rename it. Links that lead
    out of the folder are neither read nor followed for a deletion.
    """

    readers = 4
    write_back = False

    def __init__(self, location: str, fence: Fence | None = None) -> None:
        self.location = location
        self._fence = fence or Fence()

    @cached_property
    def _file_system(self) -> str:
        path, kind, longest = os.path.realpath(self.location) + "/", "", -1
        with suppress(OSError), open("/proc/self/mounts", errors="replace") as mounts:
            for _, point, name, *_ in map(str.split, mounts):
                if path.startswith(point.rstrip("/") + "/") and len(point) >= longest:
                    kind, longest = name, len(point)
        return kind

    @property
    def remote(self) -> bool:
        return _NETWORK.match(self._file_system) is not None

    def _path(self, path: str) -> str:
        return os.path.join(self.location, path) if path else self.location

    def child(self, path: str) -> LocalStore:
        return LocalStore(self._path(path), self._fence)

    def list(self, path: str = "", brief: bool = False) -> dict[str, FileInfo]:
        items = {}
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self._path(path)) as found:
            for entry in found:
                if brief and not entry.is_symlink():
                    items[entry.name] = FileInfo(0, entry.is_dir())
                    continue
                try:
                    info = entry.stat()
                except OSError as error:
                    if error.errno not in _GONE:
                        raise
                    continue
                stamp = f"{info.st_ino}-{info.st_mtime_ns}-{info.st_ctime_ns}"
                is_folder, is_link = entry.is_dir(), entry.is_symlink()
                items[entry.name] = FileInfo(
                    info.st_size, is_folder, stamp, is_link, info.st_mtime_ns
                )
        return items

    def _leads_out(self, path: str) -> bool:
        root = os.path.realpath(self.location)
        return os.path.commonpath([root, os.path.realpath(self._path(path))]) != root

    def open(self, path: str, once: bool = False) -> FileReader:
        if self._leads_out(path) and not self._is_hub_blob(path):
            raise CorruptCheckpointError(
                f"{printable(self._path(path))} is a link that leads out of the checkpoint. "
                "Replace it with the file itself"
            )
        try:
            return (OnceReader if once and not self.remote else FileReader)(self._path(path))
        except OSError as error:
            if error.errno in _GONE:
                raise FileNotFoundError(errno.ENOENT, error.strerror, error.filename) from None
            raise

    def _is_hub_blob(self, path: str) -> bool:
        """The Hugging Face cache links `<repo>/snapshots/<commit>/...` to `<repo>/blobs/`."""
        repo, found, _ = os.path.realpath(self.location).rpartition("/snapshots/")
        target = os.path.realpath(self._path(path))
        return bool(found) and os.path.dirname(target) == f"{repo}/blobs"

    def _make_folder(self, folder: str) -> None:
        deadline = time.monotonic() + _LATE_SECONDS
        while not os.path.isdir(folder):
            self._make_folder(os.path.dirname(folder))
            try:
                os.mkdir(folder)
            except FileExistsError:  # another rank made it, and syncs it; NFS may show it late
                if os.path.lexists(folder) and not os.path.isdir(folder):
                    raise NotADirectoryError(
                        errno.ENOTDIR, "a file is in the way", folder
                    ) from None
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.002)
            else:
                _sync_folder(os.path.dirname(folder))

    def create(self, path: str, size: int) -> FileWriter:
        full = self._path(path)
        self._make_folder(os.path.dirname(full))
        # FUSE may pass the parts of a direct write on in any order, and a bucket needs them in one.
        return FileWriter(full, size, direct=not self._file_system.startswith(("tmpfs", "fuse")))

    def _publish(self, path: str, fill: Callable[[str], None]) -> None:
        full = self._path(path)
        folder = os.path.dirname(full)
        self._make_folder(folder)
        temporary = self._path(TEMPORARY + secrets.token_hex(6))  # at the top, where cleaning looks
        try:
            fill(temporary)
            self._fence.check()
            try:
                os.replace(temporary, full)
            except OSError as error:
                if error.errno not in (*_UNSUPPORTED, errno.EPERM, errno.EXDEV):
                    raise
                raise CheckpointError(
                    f"files cannot be renamed in {printable(folder)} ({error.strerror}), so no "
                    "commit there is atomic. Use another disk, or a mounted bucket's own URL"
                ) from error
        finally:
            with suppress(FileNotFoundError):
                os.unlink(temporary)
        _sync_folder(folder)

    def put(self, path: str, data: bytes) -> None:
        def fill(temporary: str) -> None:
            with closing(FileWriter(temporary, len(data), direct=False)) as writer:
                writer.write(np.frombuffer(data, np.uint8))
                writer.finish()

        self._publish(path, fill)

    def copy(self, source: str, path: str, progress: Progress = lambda: None) -> None:
        def fill(temporary: str) -> None:
            shutil.copyfile(self._path(source), temporary)
            with open(temporary, "rb") as file:
                os.fsync(file.fileno())

        self._publish(path, fill)

    def link(self, source: str, path: str) -> None:
        self._make_folder(os.path.dirname(self._path(path)))
        os.link(self._path(source), self._path(path))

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
            remove(self._path(path))

    def claim(self, path: str, text: str) -> str:
        # An exclusive create is decided by the file server, whatever a client has cached.
        self._make_folder(self.location)
        deadline = time.monotonic() + _LATE_SECONDS
        while time.monotonic() < deadline:  # the file may show late, or be deleted meanwhile
            with _ignoring(errno.EEXIST, errno.ESTALE), open(self._path(path), "x") as file:
                file.write(text + "\n")
            with _ignoring(errno.ENOENT, errno.ESTALE), open(self._path(path)) as file:
                if (winner := file.read()).endswith("\n"):
                    return winner[:-1]
            time.sleep(0.002)
        raise TimeoutError(errno.ETIMEDOUT, "another rank's file never appeared", self._path(path))

    def lock(self, timeout: float) -> AbstractContextManager[LockCheck]:
        self._make_folder(self.location)
        return self._fence.behind(lock_folder(self.location, timeout))


@contextmanager
def _ignoring(*codes: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise


def _sync_folder(folder: str) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:  # some mounts have nothing to sync, and say so
            raise OSError(error.errno, error.strerror, folder) from None
    finally:
        os.close(fd)
