"""A layout: which boxes of a global tensor a local tensor holds, and where it keeps them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

from anyshard.layout.box import Box, Shape, run_boxes


class Span(NamedTuple):
    """A range of one dimension that a rank holds.

    It is `length` indices from `start` in the global tensor, and from `at` in the local one.
    """

    start: int
    length: int
    at: int


class Part(NamedTuple):
    """A box of the global tensor, kept at the offset `at` in the local one.

    `run` is None unless the local tensor is flat. Then it is `(start, shape)`: the local elements
    from `start` on are viewed as a tensor of `shape`, and `at` is an offset in that view.
    """

    box: Box
    at: Shape
    run: tuple[int, Shape] | None = None

    def view(self, local: Any, box: Box) -> Any:
        """The elements of `box`, which lies in this part, as a view of the local tensor."""
        if self.run is not None:
            start, shape = self.run
            local = local[start : start + prod(shape)].reshape(shape)
        if box.shape == tuple(local.shape):
            return local
        return local[box.within(self.box).shift(self.at).slices()]


class Layout(NamedTuple):
    """Which boxes of a global tensor of `shape` a rank's local tensor holds, and where.

    Every parallelism is described this way. Local elements that belong to no part are padding.
    No part is empty.
    """

    shape: Shape
    local_shape: Shape
    parts: tuple[Part, ...]

    @staticmethod
    def whole(shape: Shape) -> Layout:
        return _whole(shape)

    @staticmethod
    def box(shape: Shape, box: Box) -> Layout:
        """The local tensor is one box. Whatever sticks out of the global tensor is padding."""
        return Layout.grid(shape, box.shape, [[Span(a, n, 0)] for a, n in zip(*box, strict=True)])

    @staticmethod
    def grid(shape: Shape, local_shape: Shape, spans: Sequence[Sequence[Span]]) -> Layout:
        """The local tensor holds the given spans of each dimension."""
        whole, parts = Box.whole(shape), []
        for sides in product(*spans):
            box = Box(tuple(s.start for s in sides), tuple(s.length for s in sides))
            if (inside := box.intersect(whole)) is not None:
                parts.append(Part(inside, tuple(s.at for s in sides)))
        return Layout(shape, local_shape, tuple(parts))

    @staticmethod
    def flat(shape: Shape, start: int, length: int) -> Layout:
        """The local tensor is a range of the flattened one. What lies past the end is padding."""
        parts, at = [], 0
        for box in run_boxes(shape, start, min(start + length, prod(shape))):
            parts.append(Part(box, (0,) * len(shape), (at, box.shape)))
            at += box.size
        return Layout(shape, (length,), tuple(parts))

    @property
    def boxes(self) -> tuple[Box, ...]:
        return tuple(part.box for part in self.parts)

    @property
    def is_whole(self) -> bool:
        return self == _whole(self.shape)

    @property
    def padded(self) -> bool:
        if len(self.parts) == 1 and self.parts[0].box.shape == self.local_shape:
            return False
        return sum(part.box.size for part in self.parts) != prod(self.local_shape)

    def then(self, inner: Layout) -> Layout:
        """The layout that results when this one's local tensor is sharded again by `inner`."""
        return _compose(self, inner)

    def view(self, local: Any, box: Box) -> Any:
        """The elements of `box`, which lies within one part, as a view of the local tensor."""
        for part in self.parts:
            if part.box == box or part.box.intersect(box) == box:
                return part.view(local, box)
        raise ValueError(f"{box} is not held in {self}")


@lru_cache(maxsize=4096)
def _whole(shape: Shape) -> Layout:
    box = Box.whole(shape)
    return Layout(shape, shape, (Part(box, box.offset),) if box.size else ())


@lru_cache(maxsize=4096)
def _compose(outer: Layout, inner: Layout) -> Layout:
    if inner == _whole(outer.local_shape):
        return outer
    if inner.shape != outer.local_shape or any(part.run for part in outer.parts):
        raise ValueError(f"cannot shard a local tensor of {outer.local_shape} as {inner.shape}")
    parts = []
    for first, second in product(outer.parts, inner.parts):
        kept = Box(first.at, first.box.shape)
        common = kept.intersect(second.box)
        if common is not None:
            at = common.within(second.box).shift(second.at).offset
            parts.append(Part(common.within(kept).shift(first.box.offset), at, second.run))
    return Layout(outer.shape, inner.local_shape, tuple(parts))
