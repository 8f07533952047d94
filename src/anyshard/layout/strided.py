"""A box of one tensor that lies in the flat memory of another, as `torch.as_strided` has it."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from anyshard.layout.box import Box, Shape, run_boxes, with_item


class StridedBox(NamedTuple):
    """A box that is not empty, and the positions of its elements in a flat array.

    The element at `index`, counted from the box's first, is at `start + sum(index * strides)`.
    """

    box: Box
    start: int
    strides: Shape

    @staticmethod
    def contiguous(box: Box, start: int = 0) -> StridedBox:
        """The box in row-major order, without gaps."""
        return StridedBox(box, start, _row_major(box.shape))

    @property
    def stop(self) -> int:
        """The position after that of the last element."""
        steps = zip(self.box.shape, self.strides, strict=True)
        return self.start + 1 + sum((n - 1) * stride for n, stride in steps)

    @property
    def is_contiguous(self) -> bool:
        steps = zip(self.box.shape, self.strides, _row_major(self.box.shape), strict=True)
        return all(n == 1 or ours == theirs for n, ours, theirs in steps)

    @property
    def is_ordered(self) -> bool:
        """Whether each stride steps past all that the smaller ones reach. `between` needs that."""
        reach = 0
        for dim in reversed(self._slowest_first()):
            if self.box.shape[dim] > 1 and self.strides[dim] <= reach:
                return False
            reach += (self.box.shape[dim] - 1) * self.strides[dim]
        return True

    def _slowest_first(self) -> list[int]:
        return sorted(range(len(self.strides)), key=lambda dim: -self.strides[dim])

    def part(self, box: Box) -> StridedBox:
        """The positions of a box that lies within this one."""
        if box == self.box:
            return self
        steps = zip(box.offset, self.box.offset, self.strides, strict=True)
        return StridedBox(box, self.start + sum((a - b) * s for a, b, s in steps), self.strides)

    def between(self, low: int, high: int) -> list[StridedBox]:
        """The elements at the positions `low:high`, which are now counted from `low`."""
        if high <= self.start or self.stop <= low:
            return []
        order = self._slowest_first()
        back, shape = np.argsort(order).tolist(), self.box.permute(order).shape
        runs = run_boxes(shape, self._count_below(low, order), self._count_below(high, order))
        moved = StridedBox(self.box, self.start - low, self.strides)
        return [moved.part(run.permute(back).shift(self.box.offset)) for run in runs]

    def _count_below(self, position: int, order: list[int]) -> int:
        left, count, size = position - self.start, 0, self.box.size
        if left <= 0:
            return 0
        for dim in order:
            if (length := self.box.shape[dim]) > 1:
                size //= length
                index = min(left // self.strides[dim], length - 1)
                count, left = count + index * size, left - index * self.strides[dim]
        return count + 1 if left else count

    def view(self, memory: Any, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
        """The box as a view of a buffer that holds the flat array."""
        width = dtype.itemsize
        strides = [stride * width for stride in self.strides]
        return np.ndarray(self.box.shape, dtype, memory, self.start * width, strides)


@lru_cache(maxsize=1024)
def _row_major(shape: Shape) -> Shape:
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))


def coalesce(boxes: Iterable[StridedBox]) -> list[StridedBox]:
    """The same positions in fewer boxes. Rows that are evenly spaced become one box, say."""
    merged = list(boxes)
    for dim in reversed(range(len(merged[0].strides) if len(merged) > 1 else 0)):

        def line(one: StridedBox, dim: int = dim) -> tuple[Shape, Shape, int]:
            offset, shape = one.box
            return with_item(offset, dim, 0), with_item(shape, dim, 0), offset[dim]

        before, merged = sorted(merged, key=line), []
        for one in before:
            if merged and (joined := _join(merged[-1], one, dim)):
                merged[-1] = joined
            else:
                merged.append(one)
    return merged


def _join(first: StridedBox, second: StridedBox, dim: int) -> StridedBox | None:
    """One box for both, if the second goes on along `dim` where and as the first ends."""
    (offset, shape), added = first.box, second.box.shape[dim]
    follows = Box(with_item(offset, dim, offset[dim] + shape[dim]), with_item(shape, dim, added))
    stride = first.strides[dim] if shape[dim] > 1 else second.start - first.start
    box = Box(offset, with_item(shape, dim, shape[dim] + added))
    joined = StridedBox(box, first.start, with_item(first.strides, dim, stride))
    if second.box != follows or joined.part(follows).start != second.start:
        return None
    steps = zip(follows.shape, joined.strides, second.strides, strict=True)
    alike = all(n == 1 or ours == theirs for n, ours, theirs in steps)
    return joined if alike and joined.is_ordered else None
