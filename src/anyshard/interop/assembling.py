"""Makes a lazy tensor from an assembly of other lazy tensors."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from anyshard.engine.read.source import StoredShard
from anyshard.format.dtypes import widens
from anyshard.interop.files import MalformedError
from anyshard.interop.tensors import LazyShard, LazyTensor
from anyshard.layout import Assembly, AssemblyPiece, Box


def assembled(assembly: Assembly, tensors: Mapping[str, LazyTensor]) -> LazyTensor:
    """The tensor that `assembly` describes. A source that is taken whole is returned itself."""
    sources = assembly.sources
    if len(sources) == 1 and assembly == Assembly.whole(sources[0], tensors[sources[0]].shape):
        return tensors[sources[0]]
    dtypes = [*dict.fromkeys(tensors[name].dtype for name in sources)]
    widest = (wide for wide in (*dtypes, "float32") if all(widens(d, wide) for d in dtypes))
    zero = (0,) * len(assembly.shape)
    doubt = max((tensors[name].doubt for name in sources), default="")
    shards = (
        LazyShard(piece.box, partial(_stored, piece, tensors[piece.source]), zero, doubt=doubt)
        for piece in assembly.pieces
    )
    return LazyTensor(next(widest, "float64"), assembly.shape, shards)


def _stored(piece: AssemblyPiece, source: LazyTensor) -> list[StoredShard]:
    return [placed for shard in source.stored() for placed in _placed(piece, shard)]


def _placed(piece: AssemblyPiece, shard: StoredShard) -> Iterator[StoredShard]:
    """What a stored shard of the source has of a piece, in the assembly's coordinates.

    The shard's bytes are only given another shape. A dimension of which the piece takes one index
    is merged into the next faster one, so that each that is left can be one of the assembly's.
    """
    common = shard.region.intersect(piece.source_box)
    if common is None:
        return
    ndim = len(piece.axes)
    offset, lengths = list(piece.box.offset), [1] * ndim  # of the part that counts
    for dim, axis in enumerate(piece.axes):
        if axis is not None:
            offset[dim] += common.offset[axis] - piece.start[axis]
            lengths[dim] = common.shape[axis]
    crop = Box(tuple(offset), tuple(lengths))
    spare = [dim for dim in range(ndim) if lengths[dim] == 1]

    shape, order, size, skipped = [1] * ndim, [], 1, 0
    for axis in shard.axes or range(len(piece.start)):
        size *= shard.box.shape[axis]
        skipped = skipped * shard.box.shape[axis] + common.offset[axis] - shard.box.offset[axis]
        if common.shape[axis] > 1:
            order.append(dim := piece.axes.index(axis))
            shape[dim], offset[dim], size, skipped = size, offset[dim] - skipped, 1, 0
    if size > 1 and spare:  # it takes one index of the fastest dimensions
        order.append(dim := spare.pop())
        shape[dim], offset[dim] = size, offset[dim] - skipped
    elif size > 1:
        if not ndim:
            raise MalformedError(f"a scalar would have to be cut out of {piece.source}")
        for at in range(lengths[0]):  # this makes the first dimension a spare one
            row = Box((crop.offset[0] + at, *crop.offset[1:]), (1, *lengths[1:]))
            yield from _placed(piece.clip(row) or piece, shard)
        return
    box, axes = Box(tuple(offset), tuple(shape)), (*spare, *order)
    yield replace(
        shard,
        box=box,
        crop=None if crop == box else crop,
        axes=None if order == sorted(order) else axes,
    )
