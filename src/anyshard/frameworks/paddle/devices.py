"""Copies between accelerators and host memory."""

import threading
from typing import Any, NamedTuple

import numpy as np
import paddle

from anyshard.engine.device import Device
from anyshard.errors import CheckpointError
from anyshard.format.dtypes import DTYPES, Array
from anyshard.layout import Box, Shape

# Types that every device can slice and assign, one for each width.
_CARRIERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}


class Region(NamedTuple):
    """A box of a tensor. Paddle's own slices may be copies, and a write to those would be lost."""

    base: Any
    box: Box

    @staticmethod
    def of(tensor: Any, dtype: str) -> "Region":
        shape = tuple(tensor.shape)
        carrier = _CARRIERS[DTYPES[dtype].size]
        base = _alias(tensor, tensor.detach().reshape(list(shape) or [1]).view(carrier))
        return Region(base, Box.whole(shape))

    @property
    def shape(self) -> Shape:
        return self.box.shape

    def data_ptr(self) -> int:
        return int(self.base.data_ptr())

    def __getitem__(self, index: Any) -> "Region":
        cuts = [i for i in (index if isinstance(index, tuple) else (index,)) if i is not ...]
        cuts += [slice(None)] * (len(self.shape) - len(cuts))
        runs = [range(a, a + n)[cut] for a, n, cut in zip(*self.box, cuts, strict=True)]
        return Region(self.base, Box(tuple(r.start for r in runs), tuple(map(len, runs))))

    def reshape(self, shape: Shape) -> "Region":
        """Of a flat tensor."""
        run = self.base[self.slices]
        if run.data_ptr() != self.data_ptr() + self.box.offset[0] * run.element_size():
            raise _no_views()
        return Region(_alias(run, run.reshape(list(shape) or [1])), Box.whole(shape))

    @property
    def slices(self) -> tuple[Any, ...]:
        return self.box.slices()[:-1] or (slice(None),)


def _no_views() -> CheckpointError:
    return CheckpointError(
        "a tensor on the accelerator cannot be reached in place; make it contiguous, and leave "
        "FLAGS_use_stride_kernel on"
    )


def _alias(tensor: Any, view: Any) -> Any:
    if view.data_ptr() != tensor.data_ptr():
        raise _no_views()
    return view


class PaddleAccelerator(Device):
    """Any device, with plain blocking copies."""

    _lock = threading.Lock()  # an assignment may rewrite all of its tensor

    def begin(self) -> None:
        if paddle.get_device() != "cpu":
            paddle.device.synchronize()

    def wait(self) -> None:
        self.begin()

    def download(self, view: Region, into: Array) -> None:
        values = view.base[view.slices].contiguous().numpy()
        np.copyto(into, values.view(into.dtype).reshape(into.shape))

    def upload(self, data: Array, view: Region) -> None:
        values = np.ascontiguousarray(data).view(_CARRIERS[data.itemsize])
        base, before = view.base, view.data_ptr()
        with self._lock, paddle.no_grad():
            base[view.slices] = paddle.to_tensor(values, place=base.place)
        if view.data_ptr() != before:
            raise _no_views()

    def zero(self, view: Region) -> None:
        self.upload(np.zeros(view.shape, f"uint{8 * view.base.element_size()}"), view)


ACCELERATOR = PaddleAccelerator()
