"""A quick way to tell that a module or an optimizer is described as it was at the last save."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from anyshard.format.dtypes import Array


class Fingerprint(ABC):
    """All that the description of a plain module, or of a plain optimizer's tensors, depends on.

    It is much quicker to take than that description. If two fingerprints have equal `facts` and
    `addresses`, the descriptions have the same names, layouts and memory, and their `tensors` are
    in one order. A front end gives none for anything whose description runs the user's code.

    Attributes:
        facts: Identities, shapes, keys and so on. They keep no tensor or module alive.
        addresses: Where the memory of each of the `tensors` begins.
        tensors: The live tensors, as `LocalShard.owner` has them.
        memory: Keeps those tensors' present memory alive, even if they are given other memory.
    """

    facts: object
    addresses: Sequence[int]
    tensors: Sequence[Any]
    memory: object

    @abstractmethod
    def versions(self, positions: Sequence[int]) -> Sequence[int]:
        """For each of these tensors, a number that grows when it changes, if that can be known."""

    @abstractmethod
    def device_view(self, position: int) -> Any:
        """A new `LocalShard.data` for a tensor that is on an accelerator."""

    @abstractmethod
    def host_view(self, position: int, name: str) -> Array:
        """A new `LocalShard.data` for a tensor that is on the host. An error has its `name`."""

    @abstractmethod
    def disown(self, data: Array, holder: object) -> None:
        """Make the `LocalShard.data` of a host tensor keep `holder` alive, and not its memory."""
