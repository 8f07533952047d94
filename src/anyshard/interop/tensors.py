"""Tensors that have not been read yet, and the ways to cut, join and transpose them.

Readers build them from ranges of files, and translations from the entries of another source. No
operation reads anything: each only works out where the stored shards lie in the result.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from operator import add
from typing import NamedTuple

import numpy as np

from anyshard.engine.read.source import StoredShard
from anyshard.format.dtypes import DTYPES, Array, as_bytes, convert
from anyshard.format.sidecar import BLOCK_BYTES
from anyshard.interop.files import MalformedError
from anyshard.layout import Box, Shape, run_boxes

# An entry's name, or a function that finds a tensor's stored shards and may read a header for it.
Origin = Callable[[], Sequence[StoredShard]] | str

_MAX_EXPANDED_BYTES = 256 << 20  # to allocate for a tensor that repeats its storage


class LazyShard(NamedTuple):
    """A box of a lazy tensor, which shows a part of a stored tensor, its origin.

    Attributes:
        box: The part of the lazy tensor that it fills.
        origin: The stored tensor.
        corner: Where the origin's first element would lie in the lazy tensor. It is outside of
            `box` if the origin's beginning was cut off.
        transposed: Whether the origin's last two dimensions are swapped.
        doubt: Why no memory may be allocated by its shape, if its file is too small for that.
    """

    box: Box
    origin: Origin
    corner: Shape
    transposed: bool = False
    doubt: str = ""

    @staticmethod
    def filling(box: Box, origin: Origin, doubt: str = "") -> "LazyShard":
        """A box that shows all of its origin."""
        return LazyShard(box, origin, box.offset, doubt=doubt)

    def moved(self, by: Shape) -> "LazyShard":
        return self._replace(box=self.box.shift(by), corner=tuple(map(add, self.corner, by)))

    def stored(self, located: Mapping[str, Sequence[StoredShard]] = {}) -> list[StoredShard]:
        """Its stored shards, in the lazy tensor's coordinates. `located` has those of entries."""
        found = located[self.origin] if isinstance(self.origin, str) else self.origin()
        return [placed for shard in found if (placed := self._place(shard)) is not None]

    def _place(self, shard: StoredShard) -> StoredShard | None:
        box, region, axes = shard.box, shard.region, shard.axes
        if box == self.box and not self.transposed and not any(self.corner):
            return shard
        if extra := len(self.corner) - len(box.shape):  # dimensions that stacking has added
            box, region = (Box((0,) * extra + o, (1,) * extra + s) for o, s in (box, region))
            axes = axes and (*range(extra), *(axis + extra for axis in axes))
        if self.transposed:
            plain = tuple(range(len(box.shape)))
            order = swapped(plain)
            box, region = box.permute(order), region.permute(order)
            axes = tuple(order[axis] for axis in axes or plain)
            axes = None if axes == plain else axes
        box, region = box.shift(self.corner), region.shift(self.corner)
        shown = region.intersect(self.box)
        if shown is None:
            return None
        return replace(shard, box=box, crop=None if shown == box else shown, axes=axes)


class Storage(NamedTuple):
    """A range of a file that holds the elements of tensors. `start` may read a header."""

    path: str
    size: int
    start: Callable[[], int]


class StorageView(NamedTuple):
    """A tensor in a storage, as torch describes it. The offset and the strides count elements."""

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

    def stored(self) -> list[StoredShard]:
        """One shard if it is contiguous, and else small ones that gather their elements."""
        whole, width = Box.whole(self.shape), DTYPES[self.dtype].size
        if self.contiguous:
            return [self._as_shard(whole)]
        shards = []
        for box, part in self._blocks(whole, BLOCK_BYTES // width):
            one_block = replace(part._as_shard(box), block_bytes=box.size * width)
            shards.append(replace(one_block, lengths=[part.span * width], decode=part._gather))
        return shards

    def _as_shard(self, box: Box) -> StoredShard:
        start = self.storage.start() + self.offset * DTYPES[self.dtype].size
        return StoredShard(box, self.dtype, self.storage.path, start)

    def _blocks(self, box: Box, limit: int) -> Iterator[tuple[Box, "StorageView"]]:
        """Halve a box until both its elements and the range that they lie in are few."""
        skipped = sum(at * step for at, step in zip(box.offset, self.strides, strict=True))
        part = self._replace(offset=self.offset + skipped, shape=box.shape)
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
        dtype, steps = DTYPES[self.dtype], zip(self.shape, self.strides, strict=True)
        strides = [step * dtype.size if n > 1 else 0 for n, step in steps]
        return as_bytes(np.ndarray(self.shape, dtype.raw, data, strides=strides).copy())


class LazyTensor:
    """A tensor whose dtype and shape are known, and whose shards say where its elements are.

    `view` is set if all of it lies in one storage. It is no dataclass, since `msgspec.convert`
    would then make one out of any dict in a file.
    """

    def __init__(
        self, dtype: str, shape: Shape, shards: Iterable[LazyShard], view: StorageView | None = None
    ) -> None:
        self.dtype, self.shape, self.shards, self.view = dtype, shape, tuple(shards), view

    @staticmethod
    def whole(dtype: str, shape: Shape, origin: Origin, doubt: str = "") -> "LazyTensor":
        return LazyTensor(dtype, shape, [LazyShard.filling(Box.whole(shape), origin, doubt)])

    @staticmethod
    def of_view(view: StorageView) -> "LazyTensor":
        size, doubt = prod(view.shape), ""
        if size > max(view.span, _MAX_EXPANDED_BYTES // DTYPES[view.dtype].size):
            doubt = (
                f"a tensor repeats its storage to fill the shape {view.shape}, which is over "
                f"{_MAX_EXPANDED_BYTES >> 20} MiB. If that is meant, save it after .contiguous()"
            )
        shards = [LazyShard.filling(Box.whole(view.shape), view.stored, doubt)] if size else []
        return LazyTensor(view.dtype, view.shape, shards, view)

    @staticmethod
    def of_stored(shard: StoredShard) -> "LazyTensor":
        return LazyTensor.whole(shard.dtype, shard.box.shape, lambda: [shard])

    @staticmethod
    def of_array(array: Array) -> "LazyTensor":
        return LazyTensor.of_stored(StoredShard.of_array(array.copy(), array.dtype.name))

    @property
    def identity(self) -> Hashable:
        """Equal for tensors that were tied in their file."""
        return self.view if self.view is not None and self.shards else self

    @property
    def doubt(self) -> str:
        return next((shard.doubt for shard in self.shards if shard.doubt), "")

    @property
    def entry_names(self) -> list[str]:
        """The entries that it is made of."""
        return list({shard.origin: None for shard in self.shards if isinstance(shard.origin, str)})

    def stored(self, located: Mapping[str, Sequence[StoredShard]] = {}) -> list[StoredShard]:
        return [stored for shard in self.shards for stored in shard.stored(located)]

    def made_of(self, names: Mapping[str, str]) -> "LazyTensor":
        """The same cuts of other entries."""
        shards = (shard._replace(origin=names[str(shard.origin)]) for shard in self.shards)
        return LazyTensor(self.dtype, self.shape, shards)

    def transposed(self) -> "LazyTensor":
        """With its last two dimensions swapped."""
        shards = (
            s._replace(
                box=Box(*map(swapped, s.box)), corner=swapped(s.corner), transposed=not s.transposed
            )
            for s in self.shards
        )
        return LazyTensor(self.dtype, swapped(self.shape), shards)

    def narrow(self, dim: int, start: int, length: int) -> "LazyTensor":
        """As `torch.narrow`."""
        zero = (0,) * len(self.shape)
        kept = Box(_with(zero, dim, start), _with(self.shape, dim, length))
        shards = (
            shard._replace(box=common).moved(_with(zero, dim, -start))
            for shard in self.shards
            if (common := shard.box.intersect(kept) if kept.size else kept)
        )
        return LazyTensor(self.dtype, kept.shape, shards)

    def cast(self, dtype: str) -> "LazyTensor":
        """The same values, rounded as they are read. Each shard must be contiguous in its file."""
        if dtype == self.dtype:
            return self
        old = DTYPES[self.dtype]

        def decode(data: Array, _: int) -> Array:
            return as_bytes(convert(data.view(old.raw), old.name, dtype))

        def find(shard: LazyShard) -> list[StoredShard]:
            return [decoded(s, dtype, BLOCK_BYTES // old.size, decode) for s in shard.stored()]

        zero = (0,) * len(self.shape)
        shards = (LazyShard(s.box, partial(find, s), zero, doubt=s.doubt) for s in self.shards)
        return LazyTensor(dtype, self.shape, shards)


def concat(tensors: Sequence[LazyTensor], dim: int) -> LazyTensor:
    """As `torch.cat`. The caller checks that the dtypes and the other dimensions agree."""
    first, shards, at = tensors[0], list[LazyShard](), 0
    for tensor in tensors:
        shards += (shard.moved(_with((0,) * len(first.shape), dim, at)) for shard in tensor.shards)
        at += tensor.shape[dim]
    return LazyTensor(first.dtype, _with(first.shape, dim, at), shards)


def stack(tensors: Sequence[LazyTensor]) -> LazyTensor:
    """As `torch.stack`, for tensors of one dtype and shape."""
    shape = (len(tensors), *tensors[0].shape)
    shards = (
        s._replace(box=Box((i, *s.box.offset), (1, *s.box.shape)), corner=(i, *s.corner))
        for i, tensor in enumerate(tensors)
        for s in tensor.shards
    )
    return LazyTensor(tensors[0].dtype, shape, shards)


def unflatten(shape: Shape, runs: Sequence[tuple[LazyTensor, int, int]], dtype: str) -> LazyTensor:
    """The tensor whose row-major elements are these runs. What is left over is padding.

    A run is a contiguous tensor in a storage, the first element to take from it, and a count.
    """
    shards, at, total = [], 0, prod(shape)
    for flat, start, count in runs:
        view, count = flat.view, min(count, total - at)
        if count <= 0:
            continue
        if view is None or not view.contiguous or view.dtype != dtype:
            raise MalformedError(f"a partition is not a flat tensor of {dtype}")
        if start + count > prod(view.shape):
            raise MalformedError("a partition is shorter than its parameters")
        offset = view.offset + start
        for box in run_boxes(shape, at, at + count):
            part = StorageView(view.storage, dtype, offset, box.shape, row_major(box.shape))
            shards.append(LazyShard.filling(box, part.stored))
            offset += box.size
        at += count
    if at != total:
        raise MalformedError("the partitions are shorter than their parameters")
    return LazyTensor(dtype, shape, shards)


def decoded(
    shard: StoredShard, dtype: str, step: int, decode: Callable[[Array, int], Array]
) -> StoredShard:
    """A contiguous shard whose elements become `dtype` as they are read, `step` at a time."""
    total, width, block_bytes = shard.box.size, DTYPES[shard.dtype].size, step * DTYPES[dtype].size
    lengths = [min(step, total - at) * width for at in range(0, total, step)]
    return replace(shard, dtype=dtype, block_bytes=block_bytes, lengths=lengths, decode=decode)


def _with(values: Shape, dim: int, value: int) -> Shape:
    dim %= len(values)
    return (*values[:dim], value, *values[dim + 1 :])


def swapped(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])


def row_major(shape: Shape) -> Shape:
    """The strides of a contiguous tensor."""
    return tuple(prod(shape[d + 1 :]) for d in range(len(shape)))
