"""A communicator for ranks that are threads of one process, so that tests need no processes."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from anyshard.format.dtypes import Array
from anyshard.ranks.communicator import GroupCache
from anyshard.ranks.deadline import StoreThread
from anyshard.ranks.transport import Transfer

_Link = tuple[str, int, int]  # a transport's name, the sender, the receiver
_Waiting = dict[_Link, list[tuple[Array, Future[None]]]]


class Hub:
    """What the threads share: the key-value store, and the transfers that wait for their peer."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.values: dict[str, bytes] = {}
        self.sends: _Waiting = defaultdict(list)
        self.receives: _Waiting = defaultdict(list)
        self.aborted: set[tuple[str, int]] = set()  # a transport's name, and a rank

    def advance(self, link: _Link) -> None:
        """End the link's transfers that can end. The caller holds the lock."""
        name, sender, receiver = link
        sends, receives = self.sends[link], self.receives[link]
        if self.aborted & {(name, sender), (name, receiver)}:
            while sends or receives:
                _, ended = (sends or receives).pop()
                ended.set_exception(ConnectionError("the transport was aborted"))
        elif sends and receives:
            (data, sent), (into, received) = sends.pop(0), receives.pop(0)
            into[:] = data.reshape(into.shape)  # refuses another size, rather than broadcasting
            sent.set_result(None)
            received.set_result(None)


@dataclass
class InProcessTransport:
    """A `Transport` as strict as gloo's: a send ends only once the peer has started to receive."""

    hub: Hub
    name: str
    rank: int
    connected: set[int] = field(default_factory=set)

    def connect(self, peer: int, swap: Callable[[bytes], bytes], timeout: float) -> None:
        assert swap(f"{self.name} {self.rank}".encode()) == f"{self.name} {peer}".encode()
        self.connected.add(peer)

    def send(self, peer: int, data: Array) -> Transfer:
        return self._start(self.hub.sends, (self.name, self.rank, peer), data)

    def receive(self, peer: int, into: Array) -> Transfer:
        return self._start(self.hub.receives, (self.name, peer, self.rank), into)

    def abort(self) -> None:
        with self.hub.lock:
            self.hub.aborted.add((self.name, self.rank))
            for link in list(self.hub.sends):
                self.hub.advance(link)

    def _start(self, waiting: _Waiting, link: _Link, array: Array) -> Transfer:
        ended: Future[None] = Future()
        assert {*link[1:]} - {self.rank} <= self.connected
        with self.hub.lock:
            waiting[link].append((array, ended))
            self.hub.advance(link)
        return ended.result


@dataclass
class InProcessCommunicator:
    """The `Communicator` of one thread. All ranks of a team are given the same hub."""

    hub: Hub
    rank: int
    size: int
    host_name: object = 0
    cache: GroupCache = field(default_factory=lambda: GroupCache(StoreThread()))
    connects_in_background = True

    def put(self, key: str, value: bytes) -> None:
        self.hub.values[key] = value

    def has(self, key: str) -> bool:
        return key in self.hub.values

    def get(self, keys: Sequence[str]) -> list[bytes]:
        return [self.hub.values[key] for key in keys]

    def add(self, key: str, amount: int) -> int:
        with self.hub.lock:
            total = int(self.hub.values.get(key, 0)) + amount
            self.hub.values[key] = b"%d" % total
        return total

    def delete(self, key: str) -> None:
        self.hub.values.pop(key, None)

    def host(self) -> tuple[str, str]:
        return str(self.host_name), "127.0.0.1"

    def listen(self, name: str, address: str) -> InProcessTransport:
        return InProcessTransport(self.hub, name, self.rank)
