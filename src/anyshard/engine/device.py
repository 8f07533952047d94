"""What the engine needs from a framework to reach the memory of its tensors."""

from typing import Any

import numpy as np

from anyshard.format.dtypes import Array
from anyshard.storage.pages import allocate


class Device:
    """Copies between host arrays and views of live tensors. This base class is host memory.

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
