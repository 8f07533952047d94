"""Brings one bucket's state to the device and takes another's away, while a third is stepped."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard.engine.shards import Device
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


def copier_for(device: torch.device, inbound: bool) -> Device:
    """Each direction has a stream of its own, since the bus carries both at once."""
    return device_for(device, "fetching" if inbound else "writing back")


class Prefetcher:
    """Copies state to and from the device in the background, for the length of one step.

    One thread starts all copies, in order. Buckets take turns in two buffers on each device, so a
    buffer is written back before the next bucket is fetched into it. With `duplex` there are three,
    and an accelerator does both at once.
    """

    def __init__(self, duplex: bool = False) -> None:
        self._duplex = duplex
        self._pool = ThreadPoolExecutor(1, "anyshard-offload")
        self._buffers: dict[tuple[int, torch.device], Tensor] = {}
        self._pending: list[Future[None]] = []
        self._busy: set[Device] = set()

    def reserve(self, turn: int, device: torch.device, runs: Sequence[Tensor]) -> list[Tensor]:
        """Room on the device for each run. It is valid until its buffer has another turn."""
        sizes = [run.nbytes + -run.nbytes % _ALIGNMENT for run in runs]
        key = turn % (3 if self._duplex else 2), device
        if key not in self._buffers or len(self._buffers[key]) < sum(sizes):
            self._buffers.pop(key, None)
            self._buffers[key] = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
        parts = torch.split(self._buffers[key][: sum(sizes)], sizes)
        return [parts[i][: run.nbytes].view(run.dtype) for i, run in enumerate(runs)]

    def start(self, swaps: Sequence[Swap], inbound: bool) -> None:
        """Start copies, to the device if `inbound`. They follow the work now queued on it."""
        devices = {swap.on_device.device for swap in swaps if not swap.on_device.is_cpu}
        copiers = [copier_for(device, inbound) for device in devices]
        for copier in copiers:
            copier.begin()
        if swaps:
            self._pending.append(self._pool.submit(_copy, swaps, inbound))
        if self._duplex:
            self._busy.update(copiers)
        else:
            self._pending += [self._pool.submit(copier.wait) for copier in copiers]

    def wait(self) -> None:
        """Wait for all copies that were started. Raises `PartialUpdateError` if a disk failed."""
        pending, self._pending = self._pending, []
        wait(pending)  # so that an error leaves no copy behind
        for future in pending:
            try:
                future.result()
            except CheckpointError as error:
                raise PartialUpdateError(str(error)) from error
        while self._busy:
            self._busy.pop().wait()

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
            move(data, copier_for(on_device.device, inbound), on_device.view(torch.int8))
        elif inbound:
            backend.download(data, memory.raw(on_device))
        else:
            backend.upload(memory.raw(on_device), data)
