"""What a team needs from a framework to reach the other ranks."""

from collections.abc import Callable, Sequence
from typing import Protocol

from anyshard.format.dtypes import Array


class Transport(Protocol):
    """Moves byte arrays between ranks, in order for each pair. One thread uses it at a time.

    `send` and `receive` start the transfer and return a function that waits for it.
    """

    def send(self, peer: int, data: Array) -> Callable[[], object]: ...

    def receive(self, peer: int, into: Array) -> Callable[[], object]: ...

    def abort(self) -> None:
        """From any thread: make waiting transfers fail."""


class Communicator(Protocol):
    """A key-value store that the ranks share. No call blocks on another rank."""

    rank: int
    size: int

    def put(self, key: str, value: bytes) -> None: ...

    def has(self, key: str) -> bool: ...

    def get(self, keys: Sequence[str]) -> list[bytes]:
        """The values of keys that exist."""

    def add(self, key: str, amount: int) -> int: ...

    def delete(self, key: str) -> None: ...

    def connect(self, name: str, timeout: float) -> Transport:
        """Collective: a transport of our own, apart from the training's collectives."""
