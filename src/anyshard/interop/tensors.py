"""Tensors that are still in their files, and the ways to put them together."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from anyshard.engine.read.source import StoredShard
from anyshard.format.dtypes import DTYPES, Array, as_bytes, convert
from anyshard.format.sidecar import BLOCK_BYTES
from anyshard.layout import Box, Shape, run_boxes


class Slab(NamedTuple):
    """A box of a tensor. `find` may read a header, and counts from the box's corner."""

    box: Box
    find: Callable[[], Sequence[StoredShard]]

    def pieces(self) -> list[StoredShard]:
        placed = []
        for piece in self.find():
            extra = len(self.box.shape) - len(piece.box.shape)  # dimensions added by stacking
            box = Box((0,) * extra + piece.box.offset, (1,) * extra + piece.box.shape)
            placed.append(replace(piece, box=box.shift(self.box.offset)))
        return placed


class Storage(NamedTuple):
    """A range of a file."""

    path: str
    size: int
    start: Callable[[], int]


class View(NamedTuple):
    """Elements of a storage, as torch describes them."""

    storage: Storage
    dtype: str
    offset: int
    shape: Shape
    strides: Shape

    @property
    def span(self) -> int:
        """Elements from the first to the last."""
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def contiguous(self) -> bool:
        steps = zip(self.shape, self.strides, row_major(self.shape), strict=True)
        return all(n == 1 or ours == plain for n, ours, plain in steps)

    def part(self, box: Box) -> "View":
        skipped = sum(at * step for at, step in zip(box.offset, self.strides, strict=True))
        return self._replace(offset=self.offset + skipped, shape=box.shape)

    def pieces(self) -> list[StoredShard]:
        width, path, start = DTYPES[self.dtype].size, self.storage.path, self.storage.start()
        if self.contiguous:
            return [
                StoredShard(Box.whole(self.shape), self.dtype, path, start + self.offset * width)
            ]
        return [
            StoredShard(
                box,
                self.dtype,
                path,
                start + part.offset * width,
                block_bytes=box.size * width,
                lengths=[part.span * width],
                decode=part._gather,
            )
            for box, part in self._blocks(Box.whole(self.shape), BLOCK_BYTES // width)
        ]

    def _blocks(self, box: Box, limit: int) -> Iterator[tuple[Box, "View"]]:
        """Halve a box until both its elements and the range that they lie in are few."""
        part = self.part(box)
        if max(part.span, box.size) <= limit:
            yield box, part
            return
        # Cutting the slowest dimension first keeps the halves' ranges apart.
        dim = max(range(len(box.shape)), key=lambda d: (box.shape[d] > 1, self.strides[d]))
        at, length = box.offset[dim], box.shape[dim]
        for low, count in ((at, length // 2), (at + length // 2, length - length // 2)):
            half = Box(_with(box.offset, dim, low), _with(box.shape, dim, count))
            yield from self._blocks(half, limit)

    def _gather(self, data: Array, _: int) -> Array:
        dtype = DTYPES[self.dtype]
        strides = [s * dtype.size * (n > 1) for n, s in zip(self.shape, self.strides, strict=True)]
        return as_bytes(np.ndarray(self.shape, dtype.raw, data, strides=strides).copy())


@dataclass(frozen=True, eq=False)
class LazyTensor:
    dtype: str
    shape: Shape
    slabs: Sequence[Slab]
    view: View | None = None  # if all of it lies in one storage

    @staticmethod
    def of(view: View) -> "LazyTensor":
        slabs = [Slab(Box.whole(view.shape), view.pieces)] if prod(view.shape) else []
        return LazyTensor(view.dtype, view.shape, slabs, view)

    @staticmethod
    def of_array(array: Array, dtype: str) -> "LazyTensor":
        box = Box.whole(array.shape)
        piece = StoredShard(box, dtype, "", 0, data=as_bytes(array.copy()))
        return LazyTensor(dtype, array.shape, [Slab(box, lambda: [piece])] if box.size else [])

    @property
    def identity(self) -> Hashable:
        """Equal for tensors that were tied."""
        return self.view if self.view is not None and self.slabs else self

    def cast(self, dtype: str) -> "LazyTensor":
        """The same values, rounded as they are read. The slabs must be contiguous."""
        if dtype == self.dtype:
            return self

        def find(slab: Slab) -> list[StoredShard]:
            return [_cast(piece, dtype) for piece in slab.find()]

        return LazyTensor(dtype, self.shape, [Slab(s.box, partial(find, s)) for s in self.slabs])


def _cast(piece: StoredShard, dtype: str) -> StoredShard:
    old, total = DTYPES[piece.dtype], piece.box.size
    step = BLOCK_BYTES // old.size
    return replace(
        piece,
        dtype=dtype,
        block_bytes=step * DTYPES[dtype].size,
        lengths=[min(step, total - at) * old.size for at in range(0, total, step)],
        decode=lambda data, _: as_bytes(convert(data.view(old.raw), old.name, dtype)),
    )


def _with(values: Shape, dim: int, value: int) -> Shape:
    return (*values[:dim], value, *values[dim + 1 :])


def row_major(shape: Shape) -> Shape:
    return tuple(prod(shape[d + 1 :]) for d in range(len(shape)))


class Run(NamedTuple):
    """`count` elements of a contiguous tensor, from its element `start` on."""

    flat: LazyTensor
    start: int
    count: int  # type: ignore[assignment]


def from_runs(dtype: str, shape: Shape, runs: Sequence[Run]) -> LazyTensor:
    """The tensor whose row-major elements are these runs. What is left over is padding."""
    slabs, at, total = [], 0, prod(shape)
    for flat, start, count in runs:
        view, count = flat.view, min(count, total - at)
        if count <= 0:
            continue
        if view is None or not view.contiguous or view.dtype != dtype:
            raise ValueError(f"a partition is not a flat tensor of {dtype}")
        if start + count > prod(view.shape):
            raise ValueError("a partition is shorter than its parameters")
        offset = view.offset + start
        for box in run_boxes(shape, at, at + count):
            part = View(view.storage, dtype, offset, box.shape, row_major(box.shape))
            slabs.append(Slab(box, part.pieces))
            offset += box.size
        at += count
    if at != total:
        raise ValueError("the partitions are shorter than their parameters")
    return LazyTensor(dtype, shape, slabs)


def stack(rows: Sequence[Sequence[LazyTensor]]) -> LazyTensor | None:
    """Each row joined along its first dimension, and the rows stacked. None if they differ."""
    first = rows[0][0]
    forms = {(len(row), t.dtype, t.shape) for row in rows for t in row}
    if len(forms) > 1 or not first.shape:
        return None
    height, rest = first.shape[0], first.shape[1:]
    slabs = [
        Slab(Box((i, j * height + box.offset[0], *box.offset[1:]), (1, *box.shape)), find)
        for i, row in enumerate(rows)
        for j, tensor in enumerate(row)
        for box, find in tensor.slabs
    ]
    return LazyTensor(first.dtype, (len(rows), len(rows[0]) * height, *rest), slabs)
