"""Moves data between ranks over gloo, whatever back end the training uses.

Each pair of ranks is a gloo group of its own, and a rank's groups share one listening socket. One
group of all ranks would connect every pair. They are built directly, since `new_group` needs every
rank of the job, and dies with the default group.
"""

import atexit
import ctypes
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from msgspec import msgpack

from anyshard.errors import printable
from anyshard.format.dtypes import Array
from anyshard.frameworks.torch import private
from anyshard.ranks.network import Unreachable, require_descriptors
from anyshard.ranks.transport import Transfer

_NEVER = timedelta(days=7)  # the watchdog keeps the time: it knows if others make progress
_DEVICE_DESCRIPTORS = 4
_CURE = "Set GLOO_SOCKET_IFNAME on each host to the interface through which it reaches the others"
_EXIT_SECONDS = 60  # longer than gloo takes to give up connecting

_workers: WeakSet[threading.Thread] = WeakSet()  # those that have called gloo
_transports: WeakSet["GlooTransport"] = WeakSet()


def never_destroy(owner: object) -> None:
    """In a forked child: keep an object's destructor from running, also at the exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


def _leave_to_parent() -> None:
    """Gloo's destructors would take the sockets out of the epoll set that both processes share."""
    for transport in _transports:
        never_destroy((transport._device, *transport._pairs.values()))


os.register_at_fork(after_in_child=_leave_to_parent)


def _note_worker() -> None:
    if (thread := threading.current_thread()).daemon:
        _workers.add(thread)


@atexit.register
def _wait_for_workers() -> None:
    """A thread that returns from gloo while the interpreter exits would abort the process."""
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in threading.enumerate():
        if thread in _workers:
            thread.join(deadline - time.monotonic())


class _PairStore(dist.Store):  # type: ignore[name-defined,misc]
    """What gloo takes for a store while two ranks connect. Its waits are ours, so they can end."""

    def __init__(self, swap: Callable[[bytes], bytes], place: str) -> None:
        super().__init__()
        self.swap: Callable[[bytes], bytes] | None = swap
        self.peer_place: str | None = None
        self._place, self._values = place, dict[str, bytes]()

    def set(self, key: str, value: bytes) -> None:
        self._values[key] = value

    def wait(self, *_: object) -> None:
        pass

    def get(self, key: str) -> bytes:
        if key not in self._values and self.swap is not None:
            answer = self.swap(msgpack.encode((self._place, self._values)))
            self.peer_place, theirs = msgpack.decode(answer, type=tuple[str, dict[str, bytes]])
            self._values |= theirs
        return self._values[key]


class GlooTransport:
    """A `Transport` over gloo."""

    def __init__(self, rank: int, address: str) -> None:
        self._rank = rank
        self._pairs: dict[int, Any] = {}
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        self._place = printable(f"interface {interface}" if interface else address)
        require_descriptors(_DEVICE_DESCRIPTORS)
        create: Any = dist.ProcessGroupGloo.create_device
        where = {"interface": interface} if interface else {"hostname": address}
        try:
            self._device = create(**where, lazy_init=False)
        except RuntimeError as error:
            raise Unreachable(f"cannot listen on {self._place}. {_CURE}") from error
        _transports.add(self)

    def connect(self, peer: int, swap: Callable[[bytes], bytes], timeout: float) -> None:
        if (device := self._device) is None:
            raise ConnectionError("the connections are closed")
        # Gloo waits five times this. It should give up well before the watchdog, and in a minute.
        options = private.gloo_options(device, timedelta(seconds=min(max(timeout / 12, 0.5), 10)))
        store = _PairStore(swap, self._place)
        _note_worker()
        try:
            group = dist.ProcessGroupGloo(store, int(self._rank > peer), 2, options)
        except RuntimeError as error:
            if store.peer_place is None:
                raise
            raise Unreachable(
                f"on {self._place} cannot connect to rank {peer} on {printable(store.peer_place)}. "
                f"{_CURE}, and let TCP pass between them. If that is so, a host was lost"
            ) from error
        finally:
            store.swap = None
        self._pairs[peer] = group
        if self._device is None:  # aborted meanwhile
            self.abort()

    def send(self, peer: int, data: Array) -> Transfer:
        _note_worker()
        work = self._pairs[peer].send([torch.from_numpy(data)], int(peer > self._rank), 0)
        return partial(work.wait, _NEVER)

    def receive(self, peer: int, into: Array) -> Transfer:
        _note_worker()
        work = self._pairs[peer].recv([torch.from_numpy(into)], int(peer > self._rank), 0)
        return partial(work.wait, _NEVER)

    def abort(self) -> None:
        self._device = None
        pairs, self._pairs = self._pairs, {}
        # Gloo has no abort, but a timeout closes the connection.
        for peer, group in list(pairs.items()):
            with suppress(RuntimeError):
                work = group.recv([torch.empty(1)], int(peer > self._rank), 1)
                work.wait(timedelta(milliseconds=1))
