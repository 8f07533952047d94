"""Writing a file on a mounted bucket, where any close of its descriptor starts the upload."""

import errno
import os
import signal
import socket
import sys
from contextlib import suppress

from anyshard.format.dtypes import Array
from anyshard.storage.base import CACHED_BYTES, Release
from anyshard.storage.local import sink
from anyshard.storage.local.descriptors import Descriptor


class SinkWriter:
    """A `Writer` that passes its `size` bytes to a small process, which alone has the file open.

    Whenever training forks a worker or runs a program, the child gets copies of our descriptors
    and closes them. A mounted bucket takes that for the end of the file: s3fs uploads the part that
    it has, and rclone without its cache also refuses the rest.
    """

    portion_bytes = CACHED_BYTES

    def __init__(self, path: str, size: int) -> None:
        self._path, self._left = path, size
        self._socket, theirs = (Descriptor(end.detach()) for end in socket.socketpair())
        self._pid: int | None = None
        try:
            for end in (self._socket, theirs):
                os.set_blocking(end.fd, True)  # whatever `socket.setdefaulttimeout` says
            # Not `subprocess`: it waits on a pipe, which a worker forked meanwhile would keep open.
            self._pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-I", "-S", sink.__file__, path, str(size)],
                os.environ,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, theirs.fd, 0),
                    (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
                ],
                setsigmask=signal.valid_signals(),  # a preemption signals every process of a job
            )
            theirs.close()
            self._await_answer()
        except BaseException:
            theirs.discard()
            self.close()
            raise

    def _await_answer(self) -> None:
        answer = b""
        with suppress(ConnectionError):
            answer = os.read(self._socket.fd, 1)
        if not answer:
            raise OSError(errno.EIO, "the process that wrote the file has died", self._path)
        if code := answer[0]:
            raise OSError(code, os.strerror(code), self._path)

    def write(self, data: Array, release: Release | None = None) -> None:
        self._left -= len(data)
        assert self._left >= 0, f"{self._path} got more bytes than planned"
        try:
            while len(data):
                data = data[os.write(self._socket.fd, data.data) :]
        except ConnectionError:
            self._await_answer()  # which says why
            raise
        if release is not None:
            release()

    def finish(self) -> None:
        assert self._left == 0, f"{self._path} got fewer bytes than planned"
        self._await_answer()

    def close(self) -> None:
        if self._socket.fd >= 0:
            # This ends the process even if a worker has a copy of the socket, as a close would not.
            with suppress(OSError):
                end = socket.socket(fileno=self._socket.fd)
                try:
                    end.shutdown(socket.SHUT_RDWR)
                finally:
                    end.detach()
        self._socket.discard()
        pid, self._pid = self._pid, None
        if pid is not None:
            with suppress(ChildProcessError):  # the program reaps its children itself
                os.waitpid(pid, 0)
