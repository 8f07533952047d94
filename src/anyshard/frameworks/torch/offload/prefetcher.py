"""Brings one bucket's state to the device and takes another's away, while a third is stepped."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard.errors import CheckpointError
from anyshard.frameworks.torch.devices import device_for
from anyshard.frameworks.torch.offload import memory
from anyshard.offloading.backends import DiskBackend

_ALIGNMENT = 512  # as torch aligns its own tensors; some kernels round differently otherwise


class Swap(NamedTuple):
    """A copy in either direction between a run of offloaded state and its place on the device."""

    offloaded: Tensor
    on_device: Tensor


class PartialUpdateError(CheckpointError):
    """Offloaded state could not be read or written in the middle of a step."""


def must_copy(data: Tensor, device: torch.device) -> bool:
    """Whether state cannot be updated where it lies: on another device, or in a file."""
    return data.device != device or isinstance(memory.backend_of(data), DiskBackend)


class Prefetcher:
    """Copies state to and from the device in the background, for the length of one step.

    Buckets take turns in two buffers on each device. One thread makes all copies, in the order
    they were started, so a buffer is written back before the next bucket is fetched into it.
    """

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "anyshard-offload")
        self._buffers: dict[tuple[int, torch.device], Tensor] = {}
        self._pending: list[Future[None]] = []

    def reserve(self, turn: int, device: torch.device, runs: Sequence[Tensor]) -> list[Tensor]:
        """Room on the device for each run. It is valid until the turn after the next."""
        sizes = [run.nbytes + -run.nbytes % _ALIGNMENT for run in runs]
        key = turn % 2, device
        if key not in self._buffers or len(self._buffers[key]) < sum(sizes):
            self._buffers.pop(key, None)
            self._buffers[key] = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
        parts = torch.split(self._buffers[key][: sum(sizes)], sizes)
        return [parts[i][: run.nbytes].view(run.dtype) for i, run in enumerate(runs)]

    def start(self, swaps: Sequence[Swap], inbound: bool) -> None:
        """Start copies, to the device if `inbound`. They follow the work now queued on it."""
        for device in {swap.on_device.device for swap in swaps if not swap.on_device.is_cpu}:
            device_for(device).begin()
        if swaps:
            self._pending.append(self._pool.submit(_copy, swaps, inbound))

    def wait(self) -> None:
        """Wait for all copies that were started. Raises `PartialUpdateError` if a disk failed."""
        pending, self._pending = self._pending, []
        for future in pending:
            try:
                future.result()
            except CheckpointError as error:
                raise PartialUpdateError(str(error)) from error

    def close(self) -> None:
        """Wait, and end the thread whether or not that raises."""
        with self._pool:
            self.wait()


def _copy(swaps: Sequence[Swap], inbound: bool) -> None:
    for offloaded, on_device in swaps:
        backend, data = memory.backend_of(offloaded), memory.raw(offloaded)
        assert backend is not None
        if not on_device.is_cpu:
            move = backend.to_device if inbound else backend.from_device
            move(data, device_for(on_device.device), on_device.view(torch.int8))
        elif inbound:
            backend.download(data, memory.raw(on_device))
        else:
            backend.upload(memory.raw(on_device), data)
