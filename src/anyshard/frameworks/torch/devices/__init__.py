"""Copies between accelerators and host memory, and what else differs between accelerators.

Our copies run on a side stream (`stream.py`). Those to or from a pinned buffer (`pinning.py`) go
directly, and all others through a ring of pinned buffers (`ring.py`).
"""

import gc
from collections.abc import Iterator
from functools import cache, partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyshard.engine.shards import Device, WaitForCopies
from anyshard.format.dtypes import Array, DType
from anyshard.frameworks.torch.devices.pinning import HostPinner
from anyshard.frameworks.torch.devices.ring import PinnedRing
from anyshard.frameworks.torch.devices.stream import SideStream
from anyshard.layout import Box

# Signed, because not every device has kernels for the unsigned types.
RAW = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def _as_tensor(array: Array) -> Tensor:
    """The same memory, with the dtype that `RAW` gives for its width."""
    signed = array if array.itemsize == 16 else array.view(f"int{8 * array.itemsize}")
    return torch.from_numpy(signed)


def _if_pinned(array: Array) -> Tensor | None:
    """The array as a tensor, if the bus can reach it in one asynchronous copy."""
    if not (array.size and array.flags.c_contiguous and array.flags.writeable):
        return None
    tensor = _as_tensor(array)
    return tensor if tensor.is_pinned() else None


class BlockingDevice(Device):
    """A device without streams, such as XLA's, with plain blocking copies."""

    def download(self, view: Tensor, into: Array) -> None:
        _as_tensor(into).copy_(view)

    def upload(self, data: Array, view: Tensor) -> None:
        with torch.inference_mode():  # or else a model that was built in it cannot be written to
            view.copy_(_as_tensor(np.require(data, requirements=["C", "A", "W"])))

    def zero(self, view: Tensor) -> None:
        with torch.inference_mode():
            view.zero_()


class TorchAccelerator(Device):
    """A device with streams. Its copies overlap with training and with the collectives."""

    def __init__(self, device: torch.device) -> None:
        self._stream = SideStream(device)
        self._uploads = PinnedRing(self._stream, uploads=True)
        self._downloads = PinnedRing(self._stream, uploads=False)
        self._pinner = HostPinner(device) if hasattr(_module(device.type), "cudart") else None

    def begin(self) -> None:
        for ring in (self._uploads, self._downloads):
            ring.forget_failure()
        self.wait()  # or the copies of a failed save could land on what the next has staged
        self._stream.follow_caller()
        if self._pinner is not None:
            self._pinner.catch_up()

    def allocate(self, size: int) -> Array:
        return super().allocate(size) if self._pinner is None else self._pinner.allocate(size)

    def download(self, view: Tensor, into: Array) -> None:
        with self._stream.queueing(view):
            if (pinned := _if_pinned(into)) is not None:
                pinned.copy_(view, non_blocking=True)
                return
        self._downloads.add(into, view)

    def upload(self, data: Array, view: Tensor) -> None:
        self._uploads.add(data, view)

    def upload_kept(self, data: Array, view: Tensor) -> None:
        with self._stream.queueing(view):
            if (pinned := _if_pinned(data)) is not None:
                view.copy_(pinned, non_blocking=True)
                return
        self.upload(data, view)

    def zero(self, view: Tensor) -> None:
        self._uploads.finish()  # earlier uploads must not overtake it
        with self._stream.queueing(view):
            view.zero_()

    def stream(self, view: Tensor, dtype: DType, limit: int) -> Iterator[Array]:
        """Yields one pinned buffer while the next window is copied into another."""
        buffers = cycle(self._stream.pinned(limit // 2) for _ in range(2))
        arriving = None
        for window in Box.whole(tuple(view.shape)).chunks(limit // 2 // dtype.size):
            pinned, arrived = next(buffers)[: window.size * dtype.size], arriving
            if arrived is not None:
                self._stream.synchronize()
            with self._stream.queueing(view):
                into = pinned.view(view.dtype).view(window.shape)
                into.copy_(view[window.slices()], non_blocking=True)
            arriving = pinned.numpy()
            if arrived is not None:
                yield arrived
        if arriving is not None:
            self._stream.synchronize()
            yield arriving

    def record_event(self) -> WaitForCopies:
        self._downloads.finish()  # the host makes the last part of those, so no event covers them
        return partial(self._stream.wait_for, self._stream.record_event())

    def wait(self) -> None:
        self._uploads.finish()
        self._downloads.finish()
        self._stream.synchronize()


def _module(kind: str) -> Any:
    """Such as `torch.cuda`. None for a kind of device that has none."""
    return getattr(torch, kind, None)


def _accelerator() -> str:
    """The kind of device that this build of torch drives, or "". The machine may have none."""
    device = torch.accelerator.current_accelerator()
    return "" if device is None else device.type


@cache
def device_for(device: torch.device, purpose: str = "checkpoints") -> Device:
    """Each `purpose` gets a stream of its own, so that their copies can run at the same time."""
    if device.type == _accelerator() and hasattr(_module(device.type), "Stream"):
        return TorchAccelerator(device)
    return BlockingDevice()


def place_of(origin: str) -> str:
    """Where to rebuild a tensor: on the kind of device that it was on, if this machine has it."""
    kind = origin.partition(":")[2]
    return kind if kind and kind == _accelerator() and torch.accelerator.is_available() else "cpu"


def is_in_use() -> bool:
    """Whether the program has used an accelerator. Asking does not initialize one."""
    module = _module(_accelerator())
    return hasattr(module, "is_initialized") and bool(module.is_initialized())


def default_generators() -> dict[str, torch.Generator]:
    """Those of the accelerator's devices, named like "cuda" and "cuda+1"."""
    if not is_in_use():
        return {}
    kind = _accelerator()
    # Counted from the rank's own device, whose number may be another one after a restart.
    own = torch.accelerator.current_device_index()
    everyones = getattr(_module(kind), "default_generators", ())
    turned = [*everyones[own:], *everyones[:own]]
    return {f"{kind}+{i}" if i else kind: generator for i, generator in enumerate(turned)}


def is_capturing() -> bool:
    """Whether this thread's operations are being recorded in a graph, and not run."""
    ask = getattr(_module(_accelerator()), "is_current_stream_capturing", None)
    return ask is not None and is_in_use() and bool(ask())


def may_have_graphs() -> bool:
    """Whether the process may hold a captured graph. Torch keeps no list, so this is slow."""
    if not is_in_use():
        return False
    objects, kind = gc.get_objects(), _accelerator()
    if not any(one is torch.nn.Module for one in objects):  # `gc.freeze` has hidden the older ones
        return True
    graph_types = (
        getattr(_module(kind), f"{kind.upper()}Graph", ()),
        getattr(torch.accelerator, "Graph", ()),
    )
    return any(issubclass(type_, graph_types) for type_ in map(type, objects))
