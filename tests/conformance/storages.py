"""Each kind of storage, empty and with the same few methods. These objects live in the sandbox."""

import secrets
import shutil
import tempfile
from functools import cache
from multiprocessing import forkserver
from pathlib import Path

import psutil

from support import needs, ranks

from . import servers


def _living_processes():
    processes = psutil.process_iter(["status"])
    return {process.pid for process in processes if process.info["status"] != psutil.STATUS_ZOMBIE}


class Storage:
    """A place for runs. Paths are relative to it, and `scratch` is a folder that pytest sees too.

    A subclass has `location(path)`, which is what a user would give to anyshard, `write(path,
    data)` and `close()`. Its `_copy_to(folder)` reads what is stored without anyshard.
    """

    def __init__(self, scratch):
        self._scratch = scratch

    def run(self, world, job, *args, **kwargs):
        """Each rank's result of a job, which has processes of its own."""
        forkserver.ensure_running()
        before = _living_processes()
        results = ranks.run(world, job, *args, **kwargs)
        servers.wait_until(lambda: _living_processes() <= before, "the job's helpers have ended")
        return results

    def contents(self):
        """A folder with a copy of all that the storage holds. For a mount, that is its bucket."""
        folder = self._scratch / "contents"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        self._copy_to(folder)
        return folder

    def is_write_back(self):
        return False

    def has_hard_links(self):
        return False

    def change_node(self):
        """Forget what only this node knows, as if the next job ran on another."""


class Disk(Storage):
    """A folder on a local file system, which must be of the type `kind`."""

    def __init__(self, scratch, kind):
        super().__init__(scratch)
        self._path = Path(tempfile.mkdtemp(dir=_folder_on(kind, scratch.parent)))
        assert needs.file_system(self._path) == kind

    def location(self, path):
        return str(self._path / path)

    def write(self, path, data):
        (self._path / path).write_bytes(data)

    def has_hard_links(self):
        return True

    def _copy_to(self, folder):
        shutil.copytree(self._path, folder, dirs_exist_ok=True)

    def close(self):
        shutil.rmtree(self._path)


@cache
def _folder_on(kind, temporary):
    if kind == "tmpfs":
        return servers.new_folder()
    if needs.file_system(temporary) == kind:
        return temporary
    folder = servers.new_folder()
    servers.run(f"mkfs.{kind}", "-q", folder / "image", "1G")
    servers.run("mount", "-o", "loop", folder / "image", folder)
    return folder


class Bucket(Storage):
    """A bucket of MinIO (`s3`) or a container of Azurite (`az`). rclone is the other client."""

    def __init__(self, scratch, scheme):
        super().__init__(scratch)
        {"s3": servers.minio, "az": servers.azurite}[scheme]()
        self._scheme, self._name = scheme, f"bucket-{secrets.token_hex(4)}"
        self._remote = f"{scheme}:{self._name}"
        servers.run("rclone", "mkdir", self._remote)

    def url(self, path):
        return f"{self._scheme}://{self._name}/{path}"

    location = url

    def write(self, path, data):
        servers.run("rclone", "rcat", f"{self._remote}/{path}", stdin=data)

    def _copy_to(self, folder):
        servers.run("rclone", "copy", "--create-empty-src-dirs", self._remote, folder)

    def close(self):
        servers.run("rclone", "purge", self._remote)


class GoogleBucket(Storage):
    """The bucket of our stand-in for Google's store, whose objects are a dict in this process."""

    def __init__(self, scratch):
        super().__init__(scratch)
        self._server, self._prefix = servers.google(), f"{secrets.token_hex(4)}/"

    def location(self, path):
        return f"gs://bucket/{self._prefix}{path}"

    def write(self, path, data):
        self._server.store(self._prefix + path, data)

    def _copy_to(self, folder):
        for key, stored in list(self._server.objects.items()):
            path = folder / key.removeprefix(self._prefix)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(stored.data)

    def close(self):
        self._server.objects.clear()


class MountedBucket(Bucket):
    """A bucket of MinIO that each of `nodes` nodes has mounted. `kind` is a class of `mounts`."""

    def __init__(self, scratch, kind, nodes=1):
        super().__init__(scratch, "s3")
        self._kind = kind
        self._mounts = [kind(self._name) for _ in range(nodes)]

    def location(self, path, node=0):
        return str(self._mounts[node].path / path)

    def write(self, path, data):
        Path(self.location(path)).write_bytes(data)
        self._settle()

    def run(self, world, job, *args, settle=True, **kwargs):
        """Unless `settle` is false, the mounts upload what they still hold when the job ends."""
        results = super().run(world, job, *args, **kwargs)
        if settle:
            self._settle()
        return results

    def _settle(self):
        for mount in self._mounts:
            mount.settle()

    def caches_listings(self):
        return self._kind.caches_listings

    def expire_listings(self):
        for mount in self._mounts:
            mount.expire_listings()

    def is_write_back(self):
        return self._kind.write_back

    def change_node(self):
        for mount in self._mounts:
            mount.kill()
        self._mounts = [self._kind(self._name) for _ in self._mounts]

    def close(self):
        for mount in self._mounts:
            mount.kill()
        super().close()
