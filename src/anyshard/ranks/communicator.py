"""What a team needs from a framework to reach the other ranks."""

from collections.abc import Callable, Sequence
from typing import Protocol

from anyshard.format.dtypes import Array

Transfer = Callable[[], object]  # a started send or receive: call it to wait for its end


class Transport(Protocol):
    """Moves byte arrays between ranks, in order for each pair. One thread uses it at a time.

    It carries tensor data, which is too large for the key-value store.
    """

    def send(self, peer: int, data: Array) -> Transfer:
        """Start sending. `data` must not change until the transfer has ended."""

    def receive(self, peer: int, into: Array) -> Transfer:
        """Start receiving the peer's next message, which must have the size of `into`."""

    def abort(self) -> None:
        """Make waiting transfers fail. Any thread may call this."""


class Communicator(Protocol):
    """One rank's access to a key-value store that all ranks share, and to a transport.

    Ranks coordinate through the store rather than the framework's collectives, because a
    background save must not interleave with the training's collectives, and because a rank that
    polls can give up. No call but `connect` waits for another rank.
    """

    rank: int
    size: int

    def put(self, key: str, value: bytes) -> None:
        """Set a key, whether or not it exists."""

    def has(self, key: str) -> bool:
        """Whether the key exists."""

    def get(self, keys: Sequence[str]) -> list[bytes]:
        """The values of the keys, all of which must exist."""

    def add(self, key: str, amount: int) -> int:
        """Atomically add to a counter, which starts at 0, and return the sum."""

    def delete(self, key: str) -> None:
        """Remove a key if it exists."""

    def connect(self, name: str, timeout: float) -> Transport:
        """Collective: open a transport of our own, apart from the training's collectives."""
