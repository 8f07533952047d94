"""A stream for our own copies, beside the streams that training uses."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class SideStream:
    """One stream of one accelerator, which any thread may queue work on."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.Stream(device)

    def _on_device(self) -> torch.accelerator.device_index:
        """A new thread starts on device 0. Torch's calls would give every rank a context there."""
        return torch.accelerator.device_index(self.device.index)

    @contextmanager
    def queueing(self, *views: Tensor) -> Iterator[None]:
        """Within this, the thread's operations go to this stream. They use the live `views`."""
        # Only in inference mode can a model that was built in it be written to.
        with self._on_device(), torch.inference_mode():
            # Not `with self._stream`, which keeps what it must restore where all threads share it.
            before = torch.accelerator.current_stream(self.device)
            torch.accelerator.set_stream(self._stream)
            try:
                for view in views:  # training may free a tensor before its copy ends
                    view.record_stream(self._stream)
                yield
            finally:
                torch.accelerator.set_stream(before)

    def follow_caller(self) -> None:
        """Order later work on this stream after what the calling thread has queued so far."""
        with self._on_device():
            self._stream.wait_stream(torch.accelerator.current_stream(self.device))

    def synchronize(self) -> None:
        with self._on_device():
            self._stream.synchronize()

    def record_event(self) -> torch.Event:
        """Marks the end of the work that is queued so far."""
        with self._on_device():
            return self._stream.record_event()

    def wait_for(self, event: torch.Event) -> None:
        with self._on_device():
            event.synchronize()

    def pinned(self, size: int) -> Tensor:
        """Pinned bytes from torch's cache, which rounds sizes up to a power of two."""
        with self._on_device():
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
