"""Faults below the code under test: in the calls that it makes to the operating system."""

import os
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from unittest import mock

from anyshard.storage.local import mounts

CHANGES = ("create", "write", "ftruncate", "fsync", "replace", "link", "mkdir", "unlink", "rmdir")
READS = ("open", "preadv", "scandir")
TAKES_SPACE = ("create", "write", "fsync", "link", "mkdir")


@contextmanager
def intercept(folder, around, also=()):
    """Send this process's file operations under `folder` through `around(name, path, proceed)`.

    `also` names functions of `os` to intercept besides `CHANGES` and `READS`. A direct write,
    which is an `os.pwritev`, also has the name "write".
    """
    folder, inside = os.path.realpath(folder), threading.local()

    def wrap(name, real):
        def wrapper(target=".", *args, **kwargs):
            path = os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else target
            path = os.fsdecode(path)
            if getattr(inside, "busy", False) or not f"{path}/".startswith(f"{folder}/"):
                return real(target, *args, **kwargs)
            creates = name == "open" and args and args[0] & os.O_CREAT
            inside.busy = True  # `around` may use files itself
            try:
                return around(
                    "create" if creates else name, path, lambda: real(target, *args, **kwargs)
                )
            finally:
                inside.busy = False

        return wrapper

    with ExitStack() as stack:
        for name in (*CHANGES[1:], *READS, *also):
            stack.enter_context(mock.patch.object(os, name, wrap(name, getattr(os, name))))
        stack.enter_context(mock.patch.object(os, "pwritev", wrap("write", os.pwritev)))
        yield


class After:
    """For `intercept`: lets `count` of the operations pass, then calls `strike` before each."""

    def __init__(self, count, operations, strike):
        self.count, self.operations, self.strike = count, operations, strike
        self.seen = 0

    @property
    def struck(self):
        return self.seen > self.count

    def __call__(self, name, path, proceed):
        if name in self.operations:
            self.seen += 1
            if self.struck:
                self.strike(path)
        return proceed()


def failing(code):
    def strike(path):
        raise OSError(code, os.strerror(code), path)

    return strike


@contextmanager
def mounted(folder, kind, source="server:/export"):
    """Have this process's table of mounts say that `folder` is a mount of the type `kind`."""
    point = os.path.realpath(folder).replace(" ", "\\040")
    with tempfile.NamedTemporaryFile("w") as table:
        table.write(
            f"1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:9 / {point} rw - {kind} {source} rw\n"
        )
        table.flush()
        with mock.patch.object(mounts, "MOUNT_TABLE", table.name):
            yield
