"""Connections between ranks, for data that is too large for the key-value store."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Protocol

from anyshard.format.dtypes import Array
from anyshard.ranks.network import require_descriptors
from anyshard.ranks.watchdog import Watchdog

Transfer = Callable[[], object]  # a started send or receive: call it to wait for its end


class Transport(Protocol):
    """Moves byte arrays between connected ranks. One thread uses it at a time.

    A pair has at most one message under way in each direction.
    """

    def connect(self, peer: int, swap: Callable[[bytes], bytes], timeout: float) -> None:
        """Connect to a peer that does the same. `swap` gives it our address, and returns its own.

        Raises `Unreachable` if the two cannot connect.
        """

    def send(self, peer: int, data: Array) -> Transfer:
        """Start sending. `data` must not change until the transfer has ended."""

    def receive(self, peer: int, into: Array) -> Transfer:
        """Start receiving the peer's next message, which must have the size of `into`."""

    def abort(self) -> None:
        """Close all connections, and make waiting transfers fail. Any thread may call this."""


class Connections:
    """A rank's part of one set of connections. A pair connects when it first has data to exchange.

    Attributes:
        name: The same on all ranks of the set.
        hosts: For each rank, the lowest rank on its host.
    """

    def __init__(self, name: str, hosts: list[int], rank: int, transport: Transport) -> None:
        self.name, self.hosts, self.transport = name, hosts, transport
        self._rank, self._connected = rank, {rank}

    def connect(
        self, swap: Callable[[int, bytes], bytes], watchdog: Watchdog, peers: Collection[int]
    ) -> None:
        """Connect to peers that do the same, unless that has been done."""
        if new := set(peers) - self._connected:
            require_descriptors(len(new))
            # All ranks take pairs in the same order, in which each step pairs up many of them.
            for peer in sorted(new, key=lambda peer: peer ^ self._rank):
                watchdog.tick(f"connecting to rank {peer}")
                self.transport.connect(peer, partial(swap, peer), watchdog.timeout)
                self._connected.add(peer)
            watchdog.tick("exchanging data with other ranks")

    def transfer(
        self,
        swap: Callable[[int, bytes], bytes],
        watchdog: Watchdog,
        outgoing: Mapping[int, Array],
        incoming: Mapping[int, Array],
    ) -> None:
        """Send to and receive from peers that do the opposite, and wait until all has ended.

        All transfers are started before any is waited for, so no set of ranks can deadlock.
        """
        rank, transport = self._rank, self.transport
        self.connect(swap, watchdog, {*outgoing, *incoming})
        transfers = [(p, transport.receive(p, into)) for p, into in incoming.items() if p != rank]
        transfers += [(p, transport.send(p, data)) for p, data in outgoing.items() if p != rank]
        if rank in incoming:
            incoming[rank][:] = outgoing[rank]
        for peer, wait in transfers:
            with watchdog.waiting_for(peer):
                wait()
