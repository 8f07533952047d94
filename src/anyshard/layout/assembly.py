"""An assembly: a tensor described as boxes copied from other tensors, which are known by name.

Slicing, permuting, reshaping and joining an assembly move no data. They only work out which boxes
of the sources make up the result.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from anyshard.layout.box import Box, Shape, with_item


class AssemblyPiece(NamedTuple):
    """A box of an assembly, and the box of a source that fills it.

    Attributes:
        source: The source tensor's name.
        box: The part of the assembly that it fills. It is never empty.
        start: The index in the source of the box's first element.
        axes: For each dimension of `box`, the source's dimension that it runs along. It is None
            only where the box's length is 1.
    """

    source: str
    box: Box
    start: Shape
    axes: tuple[int | None, ...]

    @property
    def source_box(self) -> Box:
        lengths = dict(zip(self.axes, self.box.shape, strict=True))
        return Box(self.start, tuple(lengths.get(dim, 1) for dim in range(len(self.start))))

    @property
    def transposed(self) -> bool:
        """Whether `box` and `source_box` list their elements in different orders."""
        long = [axis or 0 for axis, n in zip(self.axes, self.box.shape, strict=True) if n > 1]
        return long != sorted(long)

    def clip(self, box: Box) -> AssemblyPiece | None:
        """The part of it that lies in a box of the assembly."""
        common = self.box.intersect(box)
        if common is None:
            return None
        start = list(self.start)
        for axis, new, old in zip(self.axes, common.offset, self.box.offset, strict=True):
            if axis is not None:
                start[axis] += new - old
        return AssemblyPiece(self.source, common, tuple(start), self.axes)


class Assembly(NamedTuple):
    """A tensor of `shape`, made of pieces that do not overlap. What none of them covers is zero.

    Its methods take no negative dimensions.
    """

    shape: Shape
    pieces: tuple[AssemblyPiece, ...]

    @staticmethod
    def whole(source: str, shape: Shape) -> Assembly:
        box = Box.whole(shape)
        piece = AssemblyPiece(source, box, box.offset, tuple(range(len(shape))))
        return Assembly(shape, (piece,) if box.size else ())

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(piece.source for piece in self.pieces))

    def narrow(self, dim: int, start: int, length: int) -> Assembly:
        """As `torch.narrow`."""
        zero = (0,) * len(self.shape)
        kept = Box(with_item(zero, dim, start), with_item(self.shape, dim, length))
        inside = filter(None, (piece.clip(kept) for piece in self.pieces))
        return Assembly(kept.shape, tuple(p._replace(box=p.box.within(kept)) for p in inside))

    def permute(self, order: Sequence[int]) -> Assembly:
        """As `torch.permute`."""
        pieces = (
            AssemblyPiece(
                p.source, p.box.permute(order), p.start, tuple(p.axes[dim] for dim in order)
            )
            for p in self.pieces
        )
        return Assembly(tuple(self.shape[dim] for dim in order), tuple(pieces))

    def reshape(self, shape: Shape) -> Assembly:
        """As `torch.reshape`. Where dimensions are merged or split, pieces are cut into lines."""
        if prod(shape) != prod(self.shape):
            raise ValueError(f"a tensor of shape {self.shape} cannot be reshaped to {shape}")
        if shape == self.shape or not self.pieces:
            return Assembly(shape, self.pieces)
        groups = _groups(self.shape, shape)
        pieces = (new for old in self.pieces for new in _reshaped(old, self.shape, shape, groups))
        return Assembly(shape, tuple(pieces))

    @staticmethod
    def concat(parts: Sequence[Assembly], dim: int) -> Assembly:
        """As `torch.cat`."""
        shapes = {part.shape for part in parts}
        if len({with_item(shape, dim, 0) for shape in shapes}) != 1:
            raise ValueError(f"tensors of the shapes {sorted(shapes)} cannot be joined")
        pieces, at, zero = list[AssemblyPiece](), 0, (0,) * len(parts[0].shape)
        for part in parts:
            pieces += (p._replace(box=p.box.shift(with_item(zero, dim, at))) for p in part.pieces)
            at += part.shape[dim]
        return Assembly(with_item(parts[0].shape, dim, at), tuple(pieces))


_Group = tuple[list[int], list[int]]


def _groups(old: Shape, new: Shape) -> list[_Group]:
    """The shortest runs of old and new dimensions with equal sizes. Length 1 is passed over."""
    olds, news = ([dim for dim, n in enumerate(shape) if n > 1] for shape in (old, new))
    groups = []
    while olds:
        before, after = [olds.pop(0)], [news.pop(0)]
        while excess := prod(old[d] for d in before) - prod(new[d] for d in after):
            if excess < 0:
                before.append(olds.pop(0))
            else:
                after.append(news.pop(0))
        groups.append((before, after))
    return groups


class _Line(NamedTuple):
    """Elements that are consecutive along the last dimension of a group, old and new."""

    skipped: list[int]  # from the piece's first element, in each of the old dimensions
    position: int  # in the flattened group
    length: int


def _lines(box: Box, old: Shape, dims: list[int], row: int) -> Iterator[_Line]:
    """A box's lines in one group. `row` is the length of the group's last new dimension."""
    *outer, last = dims
    for index in product(*(range(box.shape[dim]) for dim in outer)):
        first, done = 0, 0
        for dim, skipped in zip(dims, (*index, 0), strict=True):
            first = first * old[dim] + box.offset[dim] + skipped
        while done < box.shape[last]:
            length = min(box.shape[last] - done, row - (first + done) % row)
            yield _Line([*index, done], first + done, length)
            done += length


def _reshaped(
    piece: AssemblyPiece, old: Shape, new: Shape, groups: list[_Group]
) -> Iterator[AssemblyPiece]:
    choices = (_lines(piece.box, old, before, new[after[-1]]) for before, after in groups)
    for lines in product(*choices):
        start, offset, shape = list(piece.start), [0] * len(new), [1] * len(new)
        axes: list[int | None] = [None] * len(new)
        for (before, after), (skips, position, length) in zip(groups, lines, strict=True):
            for dim, skipped in zip(before, skips, strict=True):
                if (axis := piece.axes[dim]) is not None:
                    start[axis] += skipped
            for dim in reversed(after):
                position, offset[dim] = divmod(position, new[dim])
            shape[after[-1]], axes[after[-1]] = length, piece.axes[before[-1]]
        yield AssemblyPiece(
            piece.source, Box(tuple(offset), tuple(shape)), tuple(start), tuple(axes)
        )
