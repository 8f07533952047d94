"""Brings one bucket's state to the device and takes another's away, while a third is stepped."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard.errors import CheckpointError
from anyshard.format.dtypes import Array
from anyshard.frameworks.torch.devices import device_for
from anyshard.frameworks.torch.offload import memory
from anyshard.offloading.scratch import Scratch, Space

_ALIGNMENT = 512  # as torch aligns its own tensors; some kernels round differently otherwise
_BOUNCE = 16 << 20

Bounces = dict[torch.device, Array]  # pinned memory between files and each device


class Transfer(NamedTuple):
    """A flat run of stored state, and the same elements on the device."""

    home: Tensor
    staged: Tensor


class PartialUpdateError(CheckpointError):
    """Stored state could not be read or written in the middle of a step."""


def must_travel(home: Tensor, device: torch.device) -> bool:
    return home.device != device or isinstance(memory.space_of(home), Scratch)


class Prefetcher:
    """Two buffers take turns. One thread makes all copies, in the order they were asked for."""

    def __init__(self, pool: ThreadPoolExecutor, bounces: Bounces) -> None:
        self._pool, self._bounces = pool, bounces
        self._buffers: dict[tuple[int, torch.device], Tensor] = {}
        self._pending: list[Future[None]] = []

    def stage(self, turn: int, device: torch.device, homes: Sequence[Tensor]) -> list[Tensor]:
        """Room on the device for each run. It is valid until the turn after the next."""
        sizes = [home.nbytes + -home.nbytes % _ALIGNMENT for home in homes]
        key = turn % 2, device
        if key not in self._buffers or len(self._buffers[key]) < sum(sizes):
            self._buffers.pop(key, None)
            self._buffers[key] = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
        parts = torch.split(self._buffers[key][: sum(sizes)], sizes)
        return [parts[i][: home.nbytes].view(home.dtype) for i, home in enumerate(homes)]

    def start(self, loads: Sequence[Transfer], inbound: bool) -> None:
        """The copies follow the work that is queued on the device now."""
        for device in {load.staged.device for load in loads if not load.staged.is_cpu}:
            device_for(device).begin()
        if loads:
            self._pending.append(self._pool.submit(_move, loads, inbound, self._bounces))

    def wait(self) -> None:
        pending, self._pending = self._pending, []
        for future in pending:
            try:
                future.result()
            except CheckpointError as error:
                raise PartialUpdateError(str(error)) from error


@contextmanager
def conveyor(bounces: Bounces) -> Iterator[Prefetcher]:
    with ThreadPoolExecutor(1, "anyshard-offload") as pool:
        prefetcher = Prefetcher(pool, bounces)
        try:
            yield prefetcher
        finally:
            prefetcher.wait()


def _move(loads: Sequence[Transfer], inbound: bool, bounces: Bounces) -> None:
    for home, staged in loads:
        space, there = memory.space_of(home), memory.raw(home)
        assert space is not None
        if not staged.is_cpu:
            move_across(space, there, staged.view(torch.int8), inbound, bounces)
        elif inbound:
            space.download(there, memory.raw(staged))
        else:
            space.upload(memory.raw(staged), there)


def move_across(space: Space, there: Array, here: Tensor, inbound: bool, bounces: Bounces) -> None:
    """Copy bytes between a space and an accelerator."""
    device, direct = device_for(here.device), not isinstance(space, Scratch)
    if not direct and here.device not in bounces:
        bounces[here.device] = device.allocate(_BOUNCE)
    step = len(there) if direct else _BOUNCE
    for at in range(0, len(there), step):
        far, near = there[at : at + step], here[at : at + step]
        host = far if direct else bounces[here.device][: len(far)]
        if inbound:
            if not direct:
                space.download(far, host)
            device.upload(host, near)
        else:
            device.download(near, host)
            device.wait()
            if not direct:
                space.upload(host, far)
