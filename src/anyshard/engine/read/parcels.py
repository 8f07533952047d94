"""The units in which ranks ask each other for blocks.

Every rank wants the same tiny blocks, such as each parameter's `step`, and they lie all over one
file. Asked for one by one, they would cost that file's reader memory for ranks times tensors.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anyshard.engine.read.blocks import Block, Extent

_TINY_BYTES = 4096
_MOST_BYTES = 1 << 20


class Parcel(NamedTuple):
    """One block of a file, or several tiny ones. It is read by one rank, and sent in one step."""

    path: str
    offset: int  # of its first block
    size: int  # of its blocks together
    packed: bytes = b""  # for several: their distances and their sizes, compressed

    def extents(self) -> list[Extent]:
        if not self.packed:
            return [Extent(self.path, self.offset, self.size)]
        distances, sizes = np.frombuffer(zlib.decompress(self.packed), "<i8").reshape(2, -1)
        offsets = (self.offset + np.cumsum(distances)).tolist()
        return [Extent(self.path, *pair) for pair in zip(offsets, sizes.tolist(), strict=True)]


class Delivery(NamedTuple):
    """A parcel that this rank wants, and the blocks that take its bytes."""

    parcel: Parcel
    blocks: Sequence[Block]


def deliveries_of(blocks: Sequence[Block], in_order: bool) -> list[Delivery]:
    """For one file's sorted blocks, sorted. With `in_order`, no block overtakes another."""
    groups: list[list[Block]] = []
    tiny: list[Block] = []
    size = 0
    for block in blocks:
        if in_order or block.extent.size > _TINY_BYTES:
            groups.append([block])
            continue
        if not tiny or size + block.extent.size > _MOST_BYTES:
            tiny, size = [], 0
            groups.append(tiny)
        tiny.append(block)
        size += block.extent.size
    return sorted((Delivery(_parcel(group), group) for group in groups), key=lambda d: d.parcel)


def _parcel(blocks: Sequence[Block]) -> Parcel:
    first = blocks[0].extent
    if len(blocks) == 1:
        return Parcel(*first)
    distances = np.diff([block.extent.offset for block in blocks], prepend=first.offset)
    sizes = [block.extent.size for block in blocks]
    packed = zlib.compress(np.array([distances, sizes], "<i8").tobytes())
    return Parcel(first.path, first.offset, sum(sizes), packed)
