"""Reaches the other ranks through Paddle's TCP stores, apart from the training's collectives.

Paddle's process groups would not do for the background: their sends block, share one sequence of
tags, and cannot be aborted. So each rank also serves a store of its own, as a mailbox.
"""

import os
import secrets
import socket
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import numpy as np
import paddle.distributed as dist

from anyshard.errors import CheckpointError, printable
from anyshard.format.dtypes import Array
from anyshard.format.schema import digest
from anyshard.frameworks.paddle import private
from anyshard.ranks.communicator import GroupCache
from anyshard.ranks.deadline import StoreThread
from anyshard.ranks.network import Unreachable, is_loopback, require_descriptors, this_host
from anyshard.ranks.transport import Transfer

_CONNECT_SECONDS = 50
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
        self._lent: OrderedDict[str, list[int]] = OrderedDict()  # by key, the oldest first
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
                if self.has(oldest := next(iter(self._lent))):
                    self._lent.move_to_end(oldest)
                    looks -= 1
                else:
                    self._free += self._lent.pop(oldest)
            lacking = max(0, count - len(self._free))
            self._free += range(self._slot_count, self._slot_count + lacking)
            self._slot_count += lacking
            return [self._free.pop() for _ in range(count)]

    def put(self, key: str, value: memoryview) -> None:
        with self._lock:
            self._free += self._lent.pop(key, [])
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
            self._lent[key] = slots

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
def _mailbox(host: str) -> tuple[str, _StoreConnection]:
    """Serve this rank's own store on a free port, and return its address and a connection."""
    require_descriptors(5)
    for _ in range(_PORTS_TRIED):
        with socket.socket() as probe:  # the store cannot tell which port it was given
            probe.bind((host, 0))
            address = f"{host}:{probe.getsockname()[1]}"
        try:
            return address, _StoreConnection(address, serve=True)
        except (OSError, RuntimeError, ValueError) as error:
            problem = error
    raise Unreachable(f"cannot open a port on {printable(host)} for the other ranks: {problem}")


class StoreTransport:
    """A `Transport` in which a rank sends by writing into its peer's mailbox store.

    The write happens at once, but the send ends only when the peer has begun the matching receive.
    So a mailbox holds at most two messages of a sender, whose keys alternate.
    """

    def __init__(self, rank: int, name: str, host: str) -> None:
        self._rank, self._name = rank, f"anyshard/{name}"
        self._address, self._mailbox = _mailbox(host)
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

    def connect(self, peer: int, swap: Callable[[bytes], bytes], timeout: float) -> None:
        address = swap(self._address.encode()).decode()
        try:
            self._peers[peer] = _connect(address)
        except (OSError, RuntimeError, ValueError) as error:
            raise Unreachable(
                f"cannot connect to rank {peer} on {printable(address)}. Give each rank a "
                "PADDLE_CURRENT_ENDPOINT that the other hosts reach, and let TCP on any port pass "
                "between them. If that is so, a host was lost"
            ) from error

    def send(self, peer: int, data: Array) -> Transfer:
        self._sent[peer] += 1
        mailbox, key, number = self._peers[peer], f"{self._name}/{self._rank}", self._sent[peer]
        mailbox.put(f"{key}/{number % 2}", data.data)
        return lambda: self._until(lambda: mailbox.add(f"{key}/expected", 0) >= number)

    def receive(self, peer: int, into: Array) -> Transfer:
        self._expected[peer] += 1
        mailbox, key, number = self._mailbox, f"{self._name}/{peer}", self._expected[peer]
        mailbox.add(f"{key}/expected", 1)

        def wait() -> None:
            message, at = f"{key}/{number % 2}", 0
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

    It has a connection of its own, since Paddle's is not safe to share between threads.
    """

    # The constructor of Paddle's store registers the new object without the interpreter lock. That
    # corrupts pybind11's table of objects if another thread is calling Paddle.
    connects_in_background = False

    def __init__(self, address: str, ranks: Sequence[int]) -> None:
        self.rank, self.size = ranks.index(dist.get_rank()), len(ranks)
        self.cache = GroupCache(_STORE_THREAD)
        self.prefix = f"anyshard/{digest(repr(list(ranks)).encode())}"
        self._address = address
        self._host: tuple[str, str] | None = None

    @cached_property
    def _store(self) -> _StoreConnection:
        require_descriptors(2)  # the server's end may be here too
        return _connect(self._address)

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

    def host(self) -> tuple[str, str]:
        self._host = self._host or this_host(self._address.rpartition(":")[0])
        return self._host

    def listen(self, name: str, address: str) -> StoreTransport:
        # The launcher's choice is loopback if the host's name resolves so.
        chosen = os.getenv("PADDLE_CURRENT_ENDPOINT", "").rpartition(":")[0]
        return StoreTransport(
            self.rank, name, address if is_loopback(chosen) else chosen or address
        )


_STORE_THREAD = StoreThread()
_communicator = cache(PaddleCommunicator)


def communicator_of(group: Any) -> PaddleCommunicator:
    """The communicator of a process group or a mesh. None stands for all ranks."""
    if group is None:
        ranks = tuple(range(dist.get_world_size()))
    else:
        ranks = tuple(group.process_ids if hasattr(group, "process_ids") else group.ranks)
    if dist.get_rank() not in ranks:
        raise CheckpointError(f"rank {dist.get_rank()} is not a member of `group`")
    endpoints = os.getenv("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"]
    return _communicator(endpoints.split(",")[0], ranks)
