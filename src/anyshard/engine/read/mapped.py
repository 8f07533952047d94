"""Finds a box of a mapped entry in the blocks of the model file's tensor that holds it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from anyshard.engine.read.source import StoredShard
from anyshard.format.dtypes import DTYPES, Array, as_bytes
from anyshard.layout import Box
from anyshard.layout.strided import StridedBox


def shards_of(tensor: StoredShard, place: StridedBox, wanted: Sequence[Box]) -> list[StoredShard]:
    """Shards of the entry that cover what `place`, which lies in `tensor`, has of the boxes.

    Checksums are those of the tensor's blocks. So unless the place is all of the tensor, each shard
    is a part of one block, and picks its elements from it once the block has been checked.
    """
    size, width = tensor.box.size, DTYPES[tensor.dtype].size
    if place.box.size == size and place.is_contiguous:
        return [replace(tensor, box=place.box)]
    step, numbers = tensor.block_bytes // width, set[int]()
    for common in filter(None, map(place.box.intersect, wanted)):
        part = place.part(common)
        numbers.update(range(part.start // step, (part.stop - 1) // step + 1))
    shards = []
    for number in sorted(numbers):
        low, high = number * step, min(number * step + step, size)
        for part in place.between(low, high):
            shard = StoredShard(
                part.box,
                tensor.dtype,
                tensor.path,
                offset=tensor.offset + low * width,
                checksums=tensor.checksum(number),
                block_bytes=part.box.size * width,
                lengths=[(high - low) * width],
                decode=partial(_pick, part, tensor.dtype),
            )
            shards.append(shard)
    return shards


def _pick(part: StridedBox, dtype: str, block: Array, _: int) -> Array:
    return as_bytes(np.ascontiguousarray(part.view(block, DTYPES[dtype].raw)))
