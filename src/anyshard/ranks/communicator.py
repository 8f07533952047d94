"""What a team needs from a framework to reach the other ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from anyshard.ranks.deadline import StoreThread
from anyshard.ranks.transport import Connections, Transport


@dataclass
class GroupCache:
    """What the teams of one process group share in this process, and pass on to later ones."""

    thread: StoreThread
    idle: list[Connections] = field(default_factory=list)  # in use by no call
    sessions: list[str] = field(default_factory=list)  # on rank 0: names that are free again


class Communicator(Protocol):
    """One rank's access to a key-value store that all ranks share, and to a transport.

    Ranks coordinate through the store rather than the framework's collectives, because a
    background save must not interleave with the training's collectives, and because a rank that
    polls can give up. No call waits for another rank. Any may block if the store's host is lost,
    so the store is used only on `cache.thread`. A front end keeps one communicator for a group.

    Attributes:
        connects_in_background: Whether its transport may make a connection while training runs.
            If not, later transports must use again the connections that earlier ones have made.
    """

    rank: int
    size: int
    cache: GroupCache
    connects_in_background: bool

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

    def host(self) -> tuple[str, str]:
        """This host's name, and the address from which it reaches the store."""

    def listen(self, name: str, address: str) -> Transport:
        """Open a transport at this host's `address`, unless the user has chosen another."""
