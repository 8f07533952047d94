"""Copies between accelerators and host memory."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from anyshard.engine.shards import Device
from anyshard.errors import log
from anyshard.format.dtypes import Array
from anyshard.storage.pages import address, allocate

# Signed, because not every device has kernels for the unsigned types.
RAW = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def _as_tensor(array: Array) -> torch.Tensor:
    """The same memory, with the dtype that `RAW` gives for its width."""
    signed = array if array.itemsize == 16 else array.view(f"int{8 * array.itemsize}")
    return torch.from_numpy(signed)


class TorchAccelerator(Device):
    """Any device, with plain blocking copies."""

    def download(self, view: torch.Tensor, into: Array) -> None:
        _as_tensor(into).copy_(view)

    def upload(self, data: Array, view: torch.Tensor) -> None:
        view.copy_(_as_tensor(np.require(data, requirements=["C", "A", "W"])))

    def zero(self, view: torch.Tensor) -> None:
        view.zero_()


class Cuda(TorchAccelerator):
    """Copies on a side stream, so that they overlap with training and with NCCL."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        # The device first: a new thread starts on GPU 0, and restoring that one's stream would
        # give every rank a context there.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield

    def begin(self) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))

    def allocate(self, size: int) -> Array:
        # Registered in place: torch's pinned allocator rounds up to a power of two, and keeps it.
        memory = allocate(size)
        runtime: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        with torch.cuda.device(self._device):
            status = int(runtime.cudaHostRegister(address(memory), size, 1))  # 1: for all devices
        if status == 0:
            weakref.finalize(memory.base, self._unpin, address(memory)).atexit = False
        else:
            # CUDA reports the failure again at the next launch, which must not be the training's.
            with suppress(RuntimeError):
                torch.ones(1, device=self._device)
            log.warning("could not pin %d bytes (CUDA error %d); copies are slower", size, status)
        return memory

    def _unpin(self, start: int) -> None:
        runtime: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        with torch.cuda.device(self._device):
            runtime.cudaHostUnregister(start)

    def download(self, view: torch.Tensor, into: Array) -> None:
        with self._on_side_stream():
            _as_tensor(into).copy_(view, non_blocking=True)
            view.record_stream(self._stream)  # training may free the tensor before the copy ends

    def upload(self, data: Array, view: torch.Tensor) -> None:
        with self._on_side_stream():
            super().upload(data, view)

    def zero(self, view: torch.Tensor) -> None:
        with self._on_side_stream():
            view.zero_()

    def wait(self) -> None:
        self._stream.synchronize()


@cache
def device_for(device: torch.device) -> Device:
    return Cuda(device) if device.type == "cuda" else TorchAccelerator()
