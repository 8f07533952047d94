"""Which mount a path is on, and what that kind of mount can be trusted with."""

import errno
import json
import os
import re
import secrets
import socket
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from anyshard.storage.base import TEMPORARY
from anyshard.storage.local.descriptors import Descriptor

MOUNT_TABLE = "/proc/self/mountinfo"
BOOT_ID = "/proc/sys/kernel/random/boot_id"
LATE_SECONDS = 90  # longer than NFS caches a name's absence

_CLUSTER = re.compile(r"nfs|lustre|gpfs|cifs|smb|ceph|beegfs|weka|panfs|pvfs|afs|gfs2|ocfs2")
_NETWORK = re.compile(rf"{_CLUSTER.pattern}|9p|virtiofs|fuse($|\.)")
# FUSE programs that may upload a file after reporting it as synced. Colab's is called "drive".
# For blobfuse and google-drive-ocamlfuse it depends on an option that cannot be seen from here.
_UPLOAD_LATER = (
    "blobfuse",
    "blobfuse2",
    "davfs",
    "drive",
    "google-drive-ocamlfuse",
    "onedriver",
    "s3ql",
)
# FUSE programs that keep each file as one object.
_BUCKETS = (
    "blobfuse",
    "blobfuse2",
    "gcsfuse",
    "geesefs",
    "goofys",
    "mountpoint-s3",
    "rclone",
    "s3fs",
)


@dataclass(frozen=True)
class Mount:
    """A mounted file system. Its fields are empty where the system has no table of mounts."""

    point: str = ""
    kind: str = ""  # such as "ext4" or "fuse.rclone"
    source: str = ""

    @property
    def is_fuse(self) -> bool:
        return self.kind.startswith("fuse")

    @property
    def is_remote(self) -> bool:
        """Whether other hosts may have the same files mounted."""
        return _NETWORK.match(self.kind) is not None

    @property
    def is_cluster_wide(self) -> bool:
        """Whether its source and inodes mean the same on all hosts, and a listing asks the server.

        A FUSE program may answer from its own cache, and a virtual machine names its shares itself.
        """
        return _CLUSTER.match(self.kind) is not None

    @property
    def has_one_clock(self) -> bool:
        """Whether one host stamps all files. On Lustre or through FUSE, each client may do it."""
        return self.kind.startswith("nfs") or not (self.is_remote or self.is_fuse)

    @property
    def is_bucket(self) -> bool:
        return self._program in _BUCKETS

    @property
    def is_rclone(self) -> bool:
        return self._program == "rclone"

    @property
    def wants_direct_writes(self) -> bool:
        # FUSE may pass on the parts of a direct write in any order, which a bucket cannot take.
        return self.kind != "tmpfs" and not self.is_fuse

    @cached_property
    def _program(self) -> str:
        """The name of the FUSE program. Some give it as the mount's source, and not in its type."""
        if self.kind != "fuse":
            return self.kind.removeprefix("fuse.") if self.is_fuse else ""
        return "davfs" if self.source.startswith(("http://", "https://")) else self.source

    def is_write_back(self, folder: str) -> bool:
        """Whether a synced file may be only in this host's cache; in doubt, True.

        `folder` is on this mount, and need not exist. rclone is tested with a file there.
        """
        if self.is_rclone:
            return _rclone_has_cache(folder)
        if self._program == "juicefs":
            return _juicefs_has_writeback(self.point)
        return self._program in _UPLOAD_LATER


def running_kernel() -> str:
    """Unlike a host's name, it is the same in all of its containers, and on no other host."""
    try:
        with open(BOOT_ID) as file:
            return file.read()
    except OSError:
        return socket.gethostname()


def _rclone_has_cache(folder: str) -> bool:
    """Without its cache rclone streams a file to the server, and so cannot take back a byte."""
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    path, cached = os.path.join(folder, TEMPORARY + secrets.token_hex(6)), True
    with suppress(OSError):
        file = Descriptor.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        try:
            os.write(file.fd, b"\n")
            try:
                os.ftruncate(file.fd, 0)
            except OSError as error:
                cached = error.errno != errno.EPERM
        finally:
            file.discard()
            os.unlink(path)
    return cached


def _juicefs_has_writeback(point: str) -> bool:
    """JuiceFS shows its options in a virtual file at the top of the mount."""
    for name in (".jfs.config", ".config"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            with open(os.path.join(point, name), "rb") as file:
                options = json.loads(file.read(1 << 20))
            return options["Chunk"]["Writeback"] is not False
    return True


class _Row(NamedTuple):
    """A line of the table of mounts. `parent` is the `id` of the mount that it is mounted in."""

    id: str
    parent: str
    mount: Mount


def find_mount(path: str) -> Mount:
    """The mount that `path` is on, or would be on once it is made."""
    os.path.exists(f"{path}/")  # wakes an automount
    path = os.path.realpath(path) + "/"
    rows = [row for row in _read_table() if path.startswith(row.mount.point.rstrip("/") + "/")]
    # Walk down as the kernel does. Of two mounts in one parent, the shallower hides the other.
    ids, found = {row.id for row in rows}, Mount()
    choices = [row for row in rows if row.parent == row.id or row.parent not in ids]
    while choices:
        chosen = min(reversed(choices), key=lambda row: len(row.mount.point))
        found = chosen.mount
        choices = [row for row in rows if row.parent == chosen.id and row.id != chosen.id]
    return found


def _read_table() -> list[_Row]:
    rows = []
    with suppress(OSError), open(MOUNT_TABLE, "rb") as table:
        for line in table:
            before, _, after = line.partition(b" - ")
            with suppress(ValueError):
                number, parent, _, _, point, *_ = before.split(b" ")
                kind, source, *_ = after.split(b" ")
                mount = Mount(_unescape(point), _unescape(kind), _unescape(source))
                rows.append(_Row(number.decode(), parent.decode(), mount))
    return rows


def _unescape(field: bytes) -> str:
    """The table writes spaces, tabs, newlines and backslashes in octal."""
    return os.fsdecode(re.sub(rb"\\([0-3][0-7]{2})", lambda m: bytes([int(m[1], 8)]), field))
