"""Tells whether the process that left a lease or a hold still runs, if it is on this host."""

import errno
import os
import secrets
import socket
from functools import cache

from anyshard.format.schema import digest


@cache
def this_host() -> str:
    """Equal for processes that can see each other's ids."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            identity = f"{socket.gethostname()} {boot.read()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return secrets.token_hex(8)
    return digest(identity.encode())


os.register_at_fork(after_in_child=this_host.cache_clear)


def has_exited(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return error.errno == errno.ESRCH
    return False


def start_time(pid: int) -> int:
    """What tells a process from a later one with its id, or 0 if that cannot be read."""
    fields = _status(pid)
    return int(fields[19]) if fields else 0


def is_running(pid: int, started: int) -> bool | None:
    """Whether the process with this id and `start_time` runs. None if the system does not say."""
    if has_exited(pid):
        return False
    fields = _status(pid)
    if not fields or int(fields[19]) != started:
        return None
    return fields[0] not in (b"Z", b"X")  # killed, and its parent has not waited for it


def _status(pid: int) -> list[bytes]:
    """The fields of proc(5)'s `stat` that follow the command's name."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []
