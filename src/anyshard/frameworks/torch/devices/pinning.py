"""Pins large host buffers in place, where the accelerator's runtime can: under CUDA and ROCm.

Torch's own pinned allocator would round their sizes up to a power of two, and never free them.
"""

import threading
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import torch

from anyshard.errors import log
from anyshard.format.dtypes import Array
from anyshard.storage.pages import PAGE, address, allocate

_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable


class HostPinner:
    """Makes buffers on any thread, and pins them only on the training thread.

    Pinning on another thread would spoil a graph that the training thread is capturing.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._training_thread: threading.Thread | None = None
        self._unpinned: deque[weakref.ref[Array]] = deque()

    def allocate(self, size: int) -> Array:
        memory = allocate(size)
        # Else the driver would fault the pages in, and hold up the process's other calls meanwhile.
        memory[::PAGE] = 0
        if threading.current_thread() is self._training_thread:
            self._pin(memory)
        else:
            self._unpinned.append(weakref.ref(memory))
        return memory

    def catch_up(self) -> None:
        """On the training thread: pin what other threads have allocated."""
        self._training_thread = threading.current_thread()
        while self._unpinned:
            if (memory := self._unpinned.popleft()()) is not None:
                self._pin(memory)

    def _runtime(self) -> Any:
        return torch.get_device_module(self._device).cudart()

    def _pin(self, memory: Array) -> None:
        start, size = address(memory), len(memory)
        with torch.accelerator.device_index(self._device.index):
            status = int(self._runtime().cudaHostRegister(start, size, _FOR_ALL_DEVICES))
        if status == 0:
            weakref.finalize(memory.base, self._unpin, start).atexit = False
            return
        # CUDA reports the failure again at the next launch, which must not be the training's.
        with suppress(RuntimeError):
            torch.ones(1, device=self._device)
        log.warning("could not pin %d bytes (CUDA error %d); copies are slower", size, status)

    def _unpin(self, start: int) -> None:
        with torch.accelerator.device_index(self._device.index):
            self._runtime().cudaHostUnregister(start)
