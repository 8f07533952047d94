"""Copies between accelerators and host memory."""

import threading
from typing import Any, NamedTuple

import numpy as np
import paddle

from anyshard.engine.shards import Device
from anyshard.errors import CheckpointError
from anyshard.format.dtypes import DTYPES, Array
from anyshard.layout import Shape

# Types that every device can slice and assign, one for each width.
_CARRIERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}


class BoxView(NamedTuple):
    """Part of a tensor on an accelerator, which the engine can slice and reshape like an array.

    Paddle's own slices may be copies, and a write to those would be lost. So this only keeps the
    indices along each dimension, and `PaddleAccelerator` indexes `base` when it copies.
    """

    base: Any
    ranges: tuple[range, ...]

    @staticmethod
    def of(tensor: Any, dtype: str) -> "BoxView":
        shape = tuple(tensor.shape)
        base = tensor.detach()
        base = base.reshape(list(shape)) if shape else base.unsqueeze(0)  # reshape copies a scalar
        base = base.view(_CARRIERS[DTYPES[dtype].size])
        _check_address(base, tensor.data_ptr())
        return BoxView(base, tuple(map(range, shape)))

    @property
    def shape(self) -> Shape:
        return tuple(map(len, self.ranges))

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return tuple(r.step * s for r, s in zip(self.ranges, self.base.strides, strict=False))

    def data_ptr(self) -> int:
        return int(self.base.data_ptr())

    def __getitem__(self, index: Any) -> "BoxView":
        cuts = [i for i in (index if isinstance(index, tuple) else (index,)) if i is not ...]
        cuts += [slice(None)] * (len(self.ranges) - len(cuts))
        return BoxView(self.base, tuple(r[cut] for r, cut in zip(self.ranges, cuts, strict=True)))

    def reshape(self, shape: Shape) -> "BoxView":
        """This run of a flat tensor, in another shape."""
        run = self.base[self.slices]
        _check_address(run, self.data_ptr() + self.ranges[0].start * run.element_size())
        base = run.reshape(list(shape) or [1])
        _check_address(base, run.data_ptr())
        return BoxView(base, tuple(map(range, shape)))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(r.start, r.stop, r.step) for r in self.ranges) or (slice(None),)


def _check_address(view: Any, expected: int) -> None:
    """Raise if Paddle has made a copy where we needed a view."""
    if view.data_ptr() != expected:
        raise CheckpointError(
            "a tensor on the accelerator cannot be reached in place; make it contiguous, and leave "
            "FLAGS_use_stride_kernel on"
        )


class PaddleAccelerator(Device):
    """Any of Paddle's devices but the CPU, with plain blocking copies."""

    _lock = threading.Lock()  # an assignment may rewrite all of its tensor

    def begin(self) -> None:
        if paddle.get_device() != "cpu":
            paddle.device.synchronize()

    def wait(self) -> None:
        self.begin()

    def download(self, view: BoxView, into: Array) -> None:
        values = view.base[view.slices].contiguous().numpy()
        np.copyto(into, values.view(into.dtype).reshape(into.shape))

    def upload(self, data: Array, view: BoxView) -> None:
        values = np.ascontiguousarray(data).view(_CARRIERS[data.itemsize])
        base, before = view.base, view.data_ptr()
        with self._lock, paddle.no_grad():
            base[view.slices] = paddle.to_tensor(values, place=base.place)
        _check_address(view, before)

    def zero(self, view: BoxView) -> None:
        self.upload(np.zeros(view.shape, f"uint{8 * view.base.element_size()}"), view)


ACCELERATOR = PaddleAccelerator()
