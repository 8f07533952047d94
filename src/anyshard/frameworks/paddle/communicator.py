"""Reaches the other ranks through Paddle's TCP stores, apart from the training's collectives.

Paddle's process groups would not do for the background: their sends block, share one sequence of
tags, and cannot be aborted. So each rank also serves a store of its own, as a mailbox.
"""

import os
import secrets
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import paddle.distributed as dist

from anyshard.errors import CheckpointError
from anyshard.format.dtypes import Array
from anyshard.format.schema import digest
from anyshard.frameworks.paddle import private
from anyshard.ranks.communicator import Transfer

_CONNECT_SECONDS = 60
_PART_BYTES = 256 << 10  # the store copies a value several times, which is cheap within the cache
_INLINE_BYTES = 128
_PORTS_TRIED = 5


def _disable_nagle(port: int) -> None:
    """Turn Nagle's algorithm off on this process's connections to a port.

    Paddle's client writes a request in several parts, which makes each call wait 40 ms for an
    acknowledgement. It does not give its socket away, so we look for it.
    """
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # closed meanwhile, no socket, or not connected
            # Said to be non-blocking so that Python leaves its mode alone.
            found = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
            try:
                if found.getpeername()[1:2] == (port,):
                    found.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            finally:
                found.detach()


class _StoreConnection:
    """A connection to one of Paddle's key-value stores, for any thread. It may serve it too.

    Paddle can neither look for a key nor delete one, and a key keeps the memory of its longest
    value. So the counter `KEY?` says whether `KEY` exists. A short value is stored as "=" and its
    bytes. A long one is cut into *slots*, which are keys of this connection that are used again
    once the value is deleted; `KEY` then lists their owner and numbers.
    """

    def __init__(self, address: str, serve: bool = False) -> None:
        host, _, port = address.rpartition(":")
        self._store = private.tcp_store(host, int(port), serve, _CONNECT_SECONDS)
        self._lock = threading.RLock()
        self._owner, self._slot_count = secrets.token_hex(8), 0
        self._free: list[int] = []
        self._lent: deque[tuple[str, list[int]]] = deque()
        _disable_nagle(int(port))

    def _set(self, key: str, value: bytes) -> None:
        with self._lock:
            self._store.set(key, value)

    def _get(self, key: str) -> bytes:
        with self._lock:
            return bytes(self._store.get(key))

    def _take_slots(self, count: int) -> list[int]:
        """Free slots, then those of deleted values, and then new ones.

        The search for deleted values ends after two that still exist, or many would make it slow.
        """
        with self._lock:
            looks = min(2, len(self._lent))
            while len(self._free) < count and self._lent and looks:
                if self.has(self._lent[0][0]):
                    self._lent.rotate(-1)
                    looks -= 1
                else:
                    self._free += self._lent.popleft()[1]
            lacking = max(0, count - len(self._free))
            self._free += range(self._slot_count, self._slot_count + lacking)
            self._slot_count += lacking
            return [self._free.pop() for _ in range(count)]

    def put(self, key: str, value: memoryview) -> None:
        if len(value) <= _INLINE_BYTES:
            self._set(key, b"=" + bytes(value))
            self.add(f"{key}?", 1)
            return
        starts = range(0, len(value), _PART_BYTES)
        slots = self._take_slots(len(starts))
        for slot, at in zip(slots, starts, strict=True):
            self._set(f"anyshard/{self._owner}/{slot}", bytes(value[at : at + _PART_BYTES]))
        self._set(key, " ".join([self._owner, *map(str, slots)]).encode())
        with self._lock:
            self.add(f"{key}?", 1)
            self._lent.append((key, slots))

    def parts(self, key: str) -> Iterator[bytes]:
        """The value of a key that exists, a slot at a time."""
        value = self._get(key)
        if value.startswith(b"="):
            yield value[1:]
        else:
            owner, *slots = value.decode().split()
            yield from (self._get(f"anyshard/{owner}/{slot}") for slot in slots)

    def has(self, key: str) -> bool:
        return self.add(f"{key}?", 0) > 0

    def add(self, key: str, amount: int) -> int:
        with self._lock:
            return int(self._store.add(key, amount))

    def delete(self, key: str) -> None:
        self._set(f"{key}?", b"0")
        self._set(key, b"0")  # for a counter


_connect = cache(_StoreConnection)


@cache
def _mailbox() -> tuple[str, _StoreConnection]:
    """Serve this rank's own store on a free port, and return its address and a connection."""
    host = os.environ["PADDLE_CURRENT_ENDPOINT"].rpartition(":")[0]
    for _ in range(_PORTS_TRIED):
        with socket.socket() as probe:  # the store cannot tell which port it was given
            probe.bind((host, 0))
            address = f"{host}:{probe.getsockname()[1]}"
        try:
            return address, _StoreConnection(address, serve=True)
        except (OSError, RuntimeError, ValueError) as error:
            problem = error
    raise CheckpointError(f"cannot open a port on {host} for the other ranks: {problem}")


class StoreTransport:
    """A `Transport` in which a rank sends by writing into its peer's mailbox store.

    The write happens at once, but the send ends only when the peer has begun the matching receive.
    That bounds how much can pile up in a mailbox.
    """

    def __init__(self, comm: "PaddleCommunicator", name: str) -> None:
        self._comm, self._name = comm, f"{comm.prefix}/{name}"
        address, self._mailbox = _mailbox()
        self._directory = f"mailbox/{name}"  # where the ranks publish their addresses
        comm.put(f"{self._directory}/{comm.rank}", address.encode())
        self._peers: dict[int, _StoreConnection] = {}
        self._sent: Counter[int] = Counter()
        self._expected: Counter[int] = Counter()
        self._aborted = False

    def _until(self, ready: Callable[[], bool]) -> None:
        """Poll, ever more slowly, until `ready()` or an abort."""
        began = time.monotonic()
        while not ready():
            if self._aborted:
                raise CheckpointError("a transfer between ranks was abandoned")
            time.sleep(min(0.01, 0.0001 + (time.monotonic() - began) / 20))

    def _peer(self, peer: int) -> _StoreConnection:
        if peer not in self._peers:
            key = f"{self._directory}/{peer}"
            self._until(lambda: self._comm.has(key))
            self._peers[peer] = _connect(self._comm.get([key])[0].decode())
        return self._peers[peer]

    def send(self, peer: int, data: Array) -> Transfer:
        self._sent[peer] += 1
        mailbox, key, number = self._peer(peer), f"{self._name}/{self._comm.rank}", self._sent[peer]
        mailbox.put(f"{key}/{number}", data.data)
        return lambda: self._until(lambda: mailbox.add(f"{key}/expected", 0) >= number)

    def receive(self, peer: int, into: Array) -> Transfer:
        self._expected[peer] += 1
        mailbox, key, number = self._mailbox, f"{self._name}/{peer}", self._expected[peer]
        mailbox.add(f"{key}/expected", 1)

        def wait() -> None:
            message, at = f"{key}/{number}", 0
            self._until(lambda: mailbox.has(message))
            for part in mailbox.parts(message):
                into[at : at + len(part)] = np.frombuffer(part, np.uint8)
                at += len(part)
            mailbox.delete(message)

        return wait

    def abort(self) -> None:
        self._aborted = True


class PaddleCommunicator:
    """A `Communicator` on the key-value store that Paddle's launcher gives the job.

    It has a connection of its own, since Paddle's is not safe to share between threads. `group` is
    a process group, a mesh, or None for all ranks.
    """

    def __init__(self, group: Any) -> None:
        if group is None:
            ranks = list(range(dist.get_world_size()))
        else:
            ranks = list(group.process_ids if hasattr(group, "process_ids") else group.ranks)
        if dist.get_rank() not in ranks:
            raise CheckpointError(f"rank {dist.get_rank()} is not a member of `group`")
        self.rank, self.size = ranks.index(dist.get_rank()), len(ranks)
        self.prefix = f"anyshard/{digest(repr(ranks).encode())}"
        endpoints = os.getenv("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"]
        self._store = _connect(endpoints.split(",")[0])

    def put(self, key: str, value: bytes) -> None:
        self._store.put(f"{self.prefix}/{key}", memoryview(value))

    def has(self, key: str) -> bool:
        return self._store.has(f"{self.prefix}/{key}")

    def get(self, keys: Sequence[str]) -> list[bytes]:
        return [b"".join(self._store.parts(f"{self.prefix}/{key}")) for key in keys]

    def add(self, key: str, amount: int) -> int:
        return self._store.add(f"{self.prefix}/{key}", amount)

    def delete(self, key: str) -> None:
        self._store.delete(f"{self.prefix}/{key}")

    def connect(self, name: str, timeout: float) -> StoreTransport:
        return StoreTransport(self, name)
