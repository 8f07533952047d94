"""A lock on a local folder, which is freed when its holder dies.

On a disk it is a POSIX lock on a file. A remote mount may keep such locks to one client, as NFS
does with `nolock`, Lustre with `localflock`, and most FUSE programs. Nor can one client tell how
the others are mounted. So there a lease comes first, and the POSIX lock is for older releases.
"""

import errno
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from anyshard.errors import CheckpointError, printable
from anyshard.storage.base import NO_SPACE, LockCheck
from anyshard.storage.local.descriptors import Descriptor, retry_stale
from anyshard.storage.local.lease import FolderLease
from anyshard.storage.local.mounts import Mount
from anyshard.storage.lock import LOCK, busy

# POSIX locks are not inherited by forked workers, which is why we use them, but they do not keep
# apart the threads of one process.
_held: dict[str, object] = {}
os.register_at_fork(after_in_child=_held.clear)


class FileLock:
    """A POSIX lock on the folder's lock file, which its holder deletes at the end."""

    def __init__(self, folder: str, mount: Mount) -> None:
        self.supported = True  # False once the mount has turned out to have no locks
        self._folder, self._mount = folder, mount
        self._path = os.path.join(os.path.realpath(folder), LOCK)
        self._file: Descriptor | None = None

    def try_take(self) -> bool:
        """Take the lock, unless another thread or process has it."""
        if _held.setdefault(self._path, self) is not self:
            return False
        taken = False
        try:
            # The last holder may have deleted the file between our opening and locking it.
            taken = self._open_and_lock() and self._is_current()
        finally:
            if not taken:
                self._let_go()
        return taken

    def check(self) -> None:
        if not self._is_current():
            raise busy(self._folder)

    def release(self) -> None:
        with suppress(OSError):  # in a sticky folder, a colleague's file stays
            if self._is_current():
                retry_stale(lambda: os.unlink(self._path))
        self._let_go()

    def _open_and_lock(self) -> bool:
        try:
            self._file = Descriptor.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        except FileExistsError:
            return self._lock_existing_file()
        with suppress(OSError):  # whatever the umask, a colleague must be able to lock it
            os.fchmod(self._file.fd, 0o666)
        return self._lock(self._file, fcntl.LOCK_EX)

    def _lock_existing_file(self) -> bool:
        try:
            self._file = Descriptor.open(self._path, os.O_RDWR | os.O_NOFOLLOW)
        except FileNotFoundError:
            return False
        except PermissionError:
            return self._lock_colleagues_file()
        return self._lock(self._file, fcntl.LOCK_EX)

    def _lock_colleagues_file(self) -> bool:
        """For a file that we may not write. Older releases give it the mode of their umask."""
        try:
            self._file = Descriptor.open(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except FileNotFoundError:
            return False
        except PermissionError:
            self._delete_private_file()
            return False
        # A shared lock keeps out those who can write the file, and `flock` those who cannot.
        if not self._lock(self._file, fcntl.LOCK_SH):
            return False
        try:
            fcntl.flock(self._file.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno != errno.EAGAIN  # NFS refuses it, and has the lease
        return True

    def _delete_private_file(self) -> None:
        """If its holder lives, that finds the lock lost before it changes anything more."""
        try:
            with suppress(FileNotFoundError):
                os.unlink(self._path)
        except PermissionError as error:
            raise CheckpointError(
                f"{printable(self._path)} is another user's lock, which you may neither read nor "
                "delete. If their job has ended, ask them to delete it"
            ) from error

    def _lock(self, file: Descriptor, kind: int) -> bool:
        try:
            fcntl.lockf(file.fd, kind | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN, errno.ESTALE):
                return False
            self.supported = False
        return True

    def _is_current(self) -> bool:
        """Whether the path still names the file that we have open."""
        if self._file is None:
            return False
        try:
            ours = os.fstat(self._file.fd)
            named = retry_stale(lambda: os.stat(self._path))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                return False
            raise
        # NFS may answer `stat` from its cache of names, but locking refreshed the file's own count.
        deleted = ours.st_nlink == 0 and self._mount.kind.startswith("nfs")
        return os.path.samestat(ours, named) and not deleted

    def _let_go(self) -> None:
        if self._file is not None:
            self._file.discard()
        self._file = None
        _held.pop(self._path, None)


class FolderLock:
    """The locks that a folder needs on its mount, taken in order.

    On a full disk a lock's file cannot be created. That happens only when nobody else has the lock,
    so we go on without it, or nothing could be pruned. Each `check` then tries for it again.
    """

    def __init__(self, folder: str, mount: Mount, timeout: float) -> None:
        self._folder, self._timeout = folder, timeout
        self._taken: list[FileLock | FolderLease] = []
        self._wanted: list[FileLock | FolderLease] = []
        self._guard = threading.Lock()
        self._has_lease = mount.is_remote
        if self._has_lease:
            self._wanted.append(FolderLease(folder, timeout))
        if not mount.is_bucket:  # where a file that is deleted while it is open may come back
            self._wanted.append(FileLock(folder, mount))

    def try_take(self) -> bool:
        """Take the locks that are still wanted. False if another job has one of them."""
        while self._wanted:
            lock = self._wanted[0]
            try:
                if not lock.try_take():
                    return False
            except OSError as error:
                if error.errno not in NO_SPACE:
                    raise
                return True
            self._taken.append(self._wanted.pop(0))
            if isinstance(lock, FileLock) and not lock.supported:
                self._replace_with_lease()
        return True

    def _replace_with_lease(self) -> None:
        self._taken.pop().release()
        if not self._has_lease:
            self._wanted.append(FolderLease(self._folder, self._timeout))

    def check(self) -> None:
        with self._guard:
            if not self.try_take():
                raise busy(self._folder)
        for lock in self._taken:
            lock.check()

    def release(self) -> None:
        with self._guard:
            self._wanted.clear()
        for lock in reversed(self._taken):
            lock.release()


@contextmanager
def lock_folder(folder: str, mount: Mount, timeout: float) -> Iterator[LockCheck]:
    """Hold the folder's lock. Yields a function that raises if the lock has been lost."""
    lock, deadline = FolderLock(folder, mount, timeout), time.monotonic() + timeout
    try:
        while not lock.try_take():
            if time.monotonic() > deadline:
                raise busy(folder)
            time.sleep(0.02)
        yield lock.check
    finally:
        # A stalled disk may be why we are leaving, and must not keep the error from the caller.
        thread = threading.Thread(target=lock.release, name="anyshard-unlock", daemon=True)
        thread.start()
        thread.join(timeout / 10 or None)
