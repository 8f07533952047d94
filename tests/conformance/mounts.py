"""A bucket of MinIO, mounted in the sandbox by s3fs or by rclone."""

import itertools
import json
import os
import signal
from functools import cache
from urllib.request import Request, urlopen

from . import servers

_control_ports = itertools.count(10000)


@cache
def _connections():
    """The kernel's folder with the state of each FUSE mount."""
    folder = servers.new_folder()
    servers.run("mount", "-t", "fusectl", "none", folder)
    return folder


class FuseMount:
    """A mount at the new folder `path`. A subclass says which program serves it."""

    write_back = False
    caches_listings = False

    def __init__(self, bucket):
        self.path = servers.new_folder()
        self._process = servers.start(*self._command(bucket), ready=self._is_ready)
        self._waiting = _connections() / str(os.minor(self.path.stat().st_dev)) / "waiting"

    def _is_ready(self):
        return self.path.is_mount()

    def settle(self):
        """Wait until the bucket has all. The kernel may tell the program late of a `close`."""
        servers.wait_until(lambda: int(self._waiting.read_text()) == 0, "the mount is idle")

    def expire_listings(self):
        """Do what the passing of a few minutes would: see the files that other nodes wrote."""

    def kill(self):
        """End the program as the loss of its node would, and with it what it has cached."""
        self._process.kill()
        status = self._process.wait()
        servers.run("umount", "--lazy", "--no-canonicalize", self.path)
        assert status == -signal.SIGKILL, f"the mount's program had ended with status {status}"


class S3fs(FuseMount):
    """s3fs with its default options."""

    def _command(self, bucket):
        options = f"url={servers.S3_URL},use_path_request_style"
        return ["s3fs", bucket, self.path, "-f", "-o", options]


class Rclone(FuseMount):
    """`rclone mount` with its default options: it caches no files, and listings for 5 minutes."""

    caches_listings = True
    options = ()

    def _command(self, bucket):
        self._port = next(_control_ports)
        control = ["--rc", "--rc-no-auth", f"--rc-addr={servers.HOST}:{self._port}"]
        cache = f"--cache-dir={servers.new_folder()}"
        return ["rclone", "mount", f"s3:{bucket}", self.path, *control, cache, *self.options]

    def _is_ready(self):
        return super()._is_ready() and servers.listens(self._port)

    def _control(self, command, **arguments):
        url = f"http://{servers.HOST}:{self._port}/{command}"
        request = Request(url, json.dumps(arguments).encode(), {"Content-Type": "application/json"})
        with urlopen(request, timeout=60) as answer:
            return json.load(answer)

    def expire_listings(self):
        self._control("vfs/refresh", recursive="true")


class CachedRclone(Rclone):
    """`rclone mount --vfs-cache-mode writes`, which uploads a file some time after it is closed.

    That time is normally 5 s. Here it is an hour, and `settle` cuts it short, so that the test and
    not the machine's speed decides what the bucket has.
    """

    write_back = True
    options = ("--vfs-cache-mode=writes", "--vfs-write-back=1h")

    def settle(self):
        super().settle()
        for upload in self._control("vfs/queue")["queue"]:
            self._control("vfs/queue-set-expiry", id=upload["id"], expiry=-1)
        servers.wait_until(lambda: not self._control("vfs/queue")["queue"], "all is uploaded")
