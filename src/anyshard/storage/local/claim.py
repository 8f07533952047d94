"""Creating a file that several ranks want to create, and learning whose text it has."""

import errno
import os
import time
from contextlib import suppress

from anyshard.storage.local.mounts import LATE_SECONDS, Mount

_LENGTH = 64
_MOST_COLLISIONS = 5
_UNREADABLE_SECONDS = 10


def claim_file(path: str, text: str, mount: Mount) -> str:
    """The text of whoever created the file. A file server decides that, whatever is cached.

    On a mounted bucket each node decides for itself, so the nodes' uploads may overwrite each
    other. A node may then take one file's size for another's, so all have one length.
    """
    late = [errno.ENOENT, errno.ESTALE]  # the file may show late, or be deleted meanwhile
    if mount.is_bucket:  # which may refuse to read a file that it is still uploading
        late += [errno.EPERM, errno.EIO, errno.EBADF]
    began = tried = time.monotonic()
    collisions = 0
    while time.monotonic() - began < LATE_SECONDS:
        try:
            with open(path, "x") as file:
                file.write(text.ljust(_LENGTH) + "\n")
            if mount.is_bucket:
                return text
        except OSError as error:
            collided = mount.is_bucket and error.errno in (errno.EIO, errno.EPERM)
            if collided and collisions < _MOST_COLLISIONS:
                collisions += 1  # rclone finds another node's upload in place of its own
            elif error.errno not in (errno.EEXIST, errno.ESTALE):
                _delete(path)  # or the other ranks would wait for its text
                raise
        try:
            with open(path) as file:
                if (winner := file.read()).endswith("\n"):
                    return winner.rstrip()
        except OSError as error:
            if error.errno not in late:
                raise
        if mount.is_bucket and time.monotonic() - tried > _UNREADABLE_SECONDS:
            _delete(path)  # this node may remember a file that another has deleted
            tried = time.monotonic()
        time.sleep(0.002)
    raise TimeoutError(errno.ETIMEDOUT, "another rank's file never appeared", path)


def _delete(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
