"""A process in mount, network and pid namespaces of its own, which runs objects for the tests.

Its network has only loopback, and its mounts are seen by nobody else. It is the first process of
its pid namespace, so when it ends the kernel ends every server, mount and rank that it started.
It ends when its standard input closes, which also happens if pytest is killed.
"""

import os
import pickle
import socket
import subprocess
import sys
import threading
import traceback
from multiprocessing.connection import Connection

from support import needs

from . import servers

_DEADLINE = 240
_NOT_INHERITED = ("AWS_", "AZURE_", "GCE_", "GOOGLE_", "MINIO_", "RCLONE_", "XDG_")


def _environment(home):
    """Ours, without the user's accounts, proxies and settings."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_NOT_INHERITED) and not name.lower().endswith("_proxy")
    }
    own = {"HOME": str(home), "TMPDIR": str(home), needs.PRELOAD: f"{__package__}.preload"}
    return inherited | servers.ENVIRONMENT | own


def _send(connection, message):
    connection.send_bytes(pickle.dumps(message))  # `send` would put tensors in shared memory


class Sandbox:
    """The tests' end. The process starts at the first call, with a private tmpfs over `home`."""

    def __init__(self, home):
        self._home = home
        self._process = None

    @property
    def is_running(self):
        return self._process is not None

    def _start(self):
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*needs.UNSHARE, sys.executable, "-m", __name__, str(theirs.fileno())],
                cwd=needs.REPOSITORY,
                env=_environment(self._home),
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
            )
        self._connection = Connection(ours.detach())

    def call(self, function, *args, **kwargs):
        """The result of a module-level function, called in the sandbox."""
        __tracebackhide__ = True
        if not self.is_running:
            self._start()
        try:
            _send(self._connection, (function, args, kwargs))
            assert self._connection.poll(_DEADLINE), f"the sandbox gave no answer in {_DEADLINE} s"
            ok, result = self._connection.recv()
        except BaseException:
            self.close()  # a late answer would be taken for that of the next call
            raise
        assert ok, f"in the sandbox:\n{result}"
        return result

    def create(self, kind, *args):
        """Make an object in the sandbox. Calling a method of the result calls that object's."""
        return _Handle(self, self.call(_create, kind, *args))

    def close(self):
        if self.is_running:
            process, self._process = self._process, None
            self._connection.close()
            process.stdin.close()
            process.wait(_DEADLINE)


class _Handle:
    """Stands for an object in the sandbox."""

    def __init__(self, sandbox, number):
        self._sandbox, self._number = sandbox, number

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)

        def method(*args, **kwargs):
            __tracebackhide__ = True
            return self._sandbox.call(_call_method, self._number, name, *args, **kwargs)

        return method


_objects = []


def _create(kind, *args):
    _objects.append(kind(*args))
    return len(_objects) - 1


def _call_method(number, name, /, *args, **kwargs):
    return getattr(_objects[number], name)(*args, **kwargs)


def _exit_with_pytest():
    while os.read(0, 1):
        pass
    os._exit(0)


def _serve(connection):
    assert os.getpid() == 1, "this must be the first process of a pid namespace"
    threading.Thread(target=_exit_with_pytest, daemon=True).start()
    servers.run("ip", "link", "set", "lo", "up")
    servers.run("mount", "-t", "tmpfs", "home", os.environ["HOME"])
    while True:
        try:
            function, args, kwargs = connection.recv()
        except EOFError:
            os._exit(0)
        try:
            _send(connection, (True, function(*args, **kwargs)))
        except Exception:
            _send(connection, (False, traceback.format_exc()))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
