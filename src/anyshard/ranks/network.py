"""This host's addresses, and the descriptors that connections need."""

import ipaddress
import os
import resource
import socket
from contextlib import suppress

LOOPBACK = "127.0.0.1"
MORE_DESCRIPTORS = "Raise the limit with `ulimit -n` before starting the job"
_SPARE_DESCRIPTORS = 8  # for other threads


class Unreachable(Exception):
    """A rank cannot reach the store or a peer. The text continues "rank N", and has the cure."""


def this_host(store_host: str | None) -> tuple[str, str]:
    """This host's name, and the address from which it reaches the store, if that is a server."""
    name = socket.gethostname()
    return name, address_towards(store_host or name)


def address_towards(host: str) -> str:
    """The address from which this host would reach another; loopback if there is none."""
    with suppress(socket.gaierror):
        found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
        # IPv4 first, since the ranks need the same family.
        for family, kind, _, _, target in sorted(found, key=lambda f: f[0] != socket.AF_INET):
            with socket.socket(family, kind) as probe, suppress(OSError):
                probe.connect(target)  # asks the routing table, and sends nothing
                return str(probe.getsockname()[0]).removeprefix("::ffff:")
    return LOOPBACK


def is_loopback(address: str) -> bool:
    """Whether it is a numeric address that no other host can reach."""
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def require_descriptors(count: int) -> None:
    """Raise unless `count` more can be opened. Gloo ends the process if it runs out."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    used, needed = limit, count + _SPARE_DESCRIPTORS
    with suppress(OSError):  # the listing takes one too
        used = len(os.listdir("/proc/self/fd" if os.path.isdir("/proc/self") else "/dev/fd"))
    if limit != resource.RLIM_INFINITY and used + needed > limit:
        raise Unreachable(
            f"is short of file descriptors: {used} of {limit} are open, and its connections need "
            f"{needed} more. {MORE_DESCRIPTORS}"
        )
