"""What the engine needs from a framework: a way to reach other ranks, and to reach memory."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from anyshard.format.dtypes import Array
from anyshard.storage.pages import allocate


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


class Device:
    """Copies between host arrays and views of live tensors. This base is plain host memory.

    A view has a `shape`, and NumPy's slicing and `reshape`. Host arrays and views both hold raw
    elements (see `format.dtypes`).
    """

    def begin(self) -> None:
        """On the training thread: order our copies after the work queued so far."""

    def allocate(self, size: int) -> Array:
        """Page-aligned host bytes that this device copies to quickly."""
        return allocate(size)

    def download(self, view: Any, into: Array) -> None:
        """Start a copy; `into` is valid after `wait`."""
        np.copyto(into, view)

    def upload(self, data: Array, view: Any) -> None:
        """Copy into a live tensor. `data` may be reused on return."""
        np.copyto(view, data)

    def zero(self, view: Any) -> None:
        view[...] = 0

    def wait(self) -> None:
        """Until every copy started so far has ended."""


HOST = Device()
