"""A box: a rectangular region of a tensor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from operator import sub
from types import EllipsisType
from typing import NamedTuple

Shape = tuple[int, ...]
Index = tuple[slice | EllipsisType, ...]


def with_item(values: Shape, dim: int, value: int) -> Shape:
    """The shape or offset with one item replaced. `dim` is not negative."""
    return (*values[:dim], value, *values[dim + 1 :])


class Box(NamedTuple):
    """A rectangle of a tensor: the index of its first element, and its length in each dimension."""

    offset: Shape
    shape: Shape

    @staticmethod
    def whole(shape: Shape) -> Box:
        return Box((0,) * len(shape), shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def intersect(self, other: Box) -> Box | None:
        """The elements in both boxes, or None if there are none."""
        if self == other:
            return None if 0 in self.shape else self
        offset, shape = [], []
        for a, m, b, n in zip(self.offset, self.shape, other.offset, other.shape, strict=True):
            low, high = max(a, b), min(a + m, b + n)
            if high <= low:
                return None
            offset.append(low)
            shape.append(high - low)
        return Box(tuple(offset), tuple(shape))

    def shift(self, by: Shape) -> Box:
        return Box(tuple(a + b for a, b in zip(self.offset, by, strict=True)), self.shape)

    def within(self, outer: Box) -> Box:
        """This box, with its offset counted from the first element of `outer`."""
        return Box(tuple(map(sub, self.offset, outer.offset)), self.shape)

    def permute(self, axes: Sequence[int]) -> Box:
        return Box(tuple(self.offset[a] for a in axes), tuple(self.shape[a] for a in axes))

    def slices(self) -> Index:
        # The ellipsis keeps the result a view when the tensor is a scalar.
        return (*(slice(a, a + n) for a, n in zip(self.offset, self.shape, strict=True)), ...)

    def extent(self, shape: Shape) -> tuple[int, int]:
        """The start and stop of this non-empty box in the flattened tensor of `shape`."""
        first = last = 0
        for a, n, size in zip(self.offset, self.shape, shape, strict=True):
            first, last = first * size + a, last * size + a + n - 1
        return first, last + 1

    def chunks(self, limit: int) -> Iterator[Box]:
        """Split this box into boxes of at most `limit` elements each, in row-major order."""
        if self.size <= limit:
            if self.size:
                yield self
            return
        top, rows, row = self.offset[0], self.shape[0], prod(self.shape[1:])
        if row <= limit:
            step = limit // row
            for at in range(0, rows, step):
                yield Box((top + at, *self.offset[1:]), (min(step, rows - at), *self.shape[1:]))
            return
        for at in range(top, top + rows):
            for inner in Box(self.offset[1:], self.shape[1:]).chunks(limit):
                yield Box((at, *inner.offset), (1, *inner.shape))


def run_boxes(shape: Shape, start: int, stop: int) -> list[Box]:
    """Elements `start:stop` of a flattened tensor, as at most `2 * ndim - 1` boxes, in order."""
    if stop <= start:
        return []
    if not shape:
        return [Box((), ())]
    rest = shape[1:]
    row = prod(rest)

    def part_of(index: int, low: int, high: int) -> list[Box]:
        return [Box((index, *b.offset), (1, *b.shape)) for b in run_boxes(rest, low, high)]

    (first, head), (last, tail) = divmod(start, row), divmod(stop, row)
    if first == last:
        return part_of(first, head, tail)
    boxes = []
    if head:
        boxes += part_of(first, head, row)
        first += 1
    if last > first:
        boxes.append(Box((first, *(0 for _ in rest)), (last - first, *rest)))
    return boxes + part_of(last, 0, tail)
