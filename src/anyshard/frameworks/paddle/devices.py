"""Copies between accelerators and host memory."""

import threading
from typing import Any, NamedTuple

import numpy as np
import paddle

from anyshard.engine.shards import Device
from anyshard.errors import CheckpointError
from anyshard.format.dtypes import DTYPES, Array
from anyshard.layout import Box, Shape

# Types that every device can slice and assign, one for each width.
_CARRIERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}


class BoxView(NamedTuple):
    """A box of a tensor on an accelerator, which the engine can slice and reshape like an array.

    Paddle's own slices may be copies, and a write to those would be lost. So this only keeps track
    of the box, and `PaddleAccelerator` indexes `base` when it copies.
    """

    base: Any
    box: Box

    @staticmethod
    def of(tensor: Any, dtype: str) -> "BoxView":
        shape = tuple(tensor.shape)
        base = tensor.detach().reshape(list(shape) or [1]).view(_CARRIERS[DTYPES[dtype].size])
        _check_address(base, tensor.data_ptr())
        return BoxView(base, Box.whole(shape))

    @property
    def shape(self) -> Shape:
        return self.box.shape

    def data_ptr(self) -> int:
        return int(self.base.data_ptr())

    def __getitem__(self, index: Any) -> "BoxView":
        cuts = [i for i in (index if isinstance(index, tuple) else (index,)) if i is not ...]
        cuts += [slice(None)] * (len(self.shape) - len(cuts))
        runs = [range(a, a + n)[cut] for a, n, cut in zip(*self.box, cuts, strict=True)]
        return BoxView(self.base, Box(tuple(r.start for r in runs), tuple(map(len, runs))))

    def reshape(self, shape: Shape) -> "BoxView":
        """This run of a flat tensor, in another shape."""
        run = self.base[self.slices]
        _check_address(run, self.data_ptr() + self.box.offset[0] * run.element_size())
        base = run.reshape(list(shape) or [1])
        _check_address(base, run.data_ptr())
        return BoxView(base, Box.whole(shape))

    @property
    def slices(self) -> tuple[Any, ...]:
        return self.box.slices()[:-1] or (slice(None),)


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
