"""Joins the indexes of a folder that DCP saved with `use_collectives=False`.

Each rank then writes an index of its own, and all that it holds, replicas included. DCP gives each
rank its own copy back. So copies that differ stay per-rank copies here, and equal ones become one.
A sharded tensor has no per-rank copies, so it is refused if the copies of a chunk differ.
"""

import re
import zipfile
from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from typing import Any

from xxhash import xxh3_128

from anyshard.errors import CheckpointError
from anyshard.interop.contents import PerRank, PerRankTensor
from anyshard.interop.files import Folder
from anyshard.interop.formats.dcp.index import (
    NAME,
    Fqn,
    Path,
    Place,
    TensorItem,
    check_index,
    read_index,
)
from anyshard.interop.formats.dcp.items import ItemReader, is_in_safetensors
from anyshard.interop.pickles.refused import Refused
from anyshard.interop.pickles.torchfile import buffered
from anyshard.interop.tensors import LazyTensor
from anyshard.layout import Box
from anyshard.storage import Reader, read_range

RANK_INDEX = re.compile(r"__(\d{1,7})\.metadata")
_PORTION = 1 << 20

_Copies = dict[int, TensorItem | Place]  # by rank


def read_joined(folder: Folder, world_size: int) -> tuple[dict[Fqn, Any], dict[Fqn, Path]]:
    """The items and their paths."""
    names = [f"__{rank}.metadata" for rank in range(world_size)]
    folder.require(NAME, names)
    copies: dict[Fqn, _Copies] = defaultdict(dict)
    paths: dict[Fqn, Path] = {}
    indexes = folder.each(lambda name: check_index(folder, read_index(folder, name=name)), names)
    for rank, index in enumerate(indexes):
        paths |= index.paths
        for fqn, item in index.items.items():
            copies[fqn][rank] = item
    reader = ItemReader(folder)
    items = folder.each(lambda fqn: _join(folder, reader, fqn, copies[fqn]), copies)
    return dict(zip(copies, items, strict=True)), paths


def _join(folder: Folder, reader: ItemReader, fqn: Fqn, copies: _Copies) -> Any:
    tensors = {rank: item for rank, item in copies.items() if isinstance(item, TensorItem)}
    if not all(map(_is_whole, tensors.values())):
        return _join_chunks(folder, reader, fqn, list(tensors.values()))
    identity = partial(_identity, folder, reader, fqn)
    if len(copies) == 1 or len(set(map(identity, copies.values()))) == 1:
        return reader.read(fqn, copies[min(copies)])
    if len(tensors) == len(copies):
        return PerRankTensor({rank: reader.tensor(fqn, item) for rank, item in tensors.items()})
    return PerRank(lambda rank: reader.read(fqn, copies[rank]), list(copies))


def _is_whole(item: TensorItem) -> bool:
    whole = Box.whole(item.shape)
    return not whole.size or [box for box, _ in item.chunks] == [whole]


def _join_chunks(
    folder: Folder, reader: ItemReader, fqn: Fqn, items: list[TensorItem]
) -> LazyTensor | Refused:
    """Each box once. Unrelated tensors may share an FQN, such as two stages' `0.weight`."""
    places: dict[Box, list[Place]] = defaultdict(list)
    for item in items:
        for box, place in item.chunks:
            places[box].append(place)

    def differ(box: Box) -> bool:
        copies = [items[0]._replace(chunks=[(box, place)]) for place in places[box]]
        return len(copies) > 1 and len({_identity(folder, reader, fqn, c) for c in copies}) > 1

    forms = {(item.dtype, item.shape) for item in items}
    overlap = sum(box.size for box in places) > Box.whole(items[0].shape).size
    if len(forms) > 1 or overlap or any(map(differ, places)):
        return Refused(
            CheckpointError(
                "ranks saved different sharded tensors under this name. Load it with DCP on the "
                "ranks that saved it, and save each under a name of its own"
            )
        )
    return reader.tensor(fqn, items[0]._replace(chunks=[(b, p[0]) for b, p in places.items()]))


def _identity(folder: Folder, reader: ItemReader, fqn: Fqn, item: TensorItem | Place) -> Hashable:
    """Equal for copies with the same contents. A tensor must have at most one chunk."""
    if isinstance(item, Place):
        return _digest(folder, item)
    if not item.chunks:
        return item.dtype, item.shape
    ((box, place),) = item.chunks
    if is_in_safetensors(item.dtype, box, place):  # its place has only the length right
        (shard,) = reader.tensor(fqn, item).shards[0].stored()
        place = Place(place.relative_path, shard.offset, place.length)
    return item.dtype, item.shape, _digest(folder, place)


def _digest(folder: Folder, place: Place) -> Hashable:
    with folder.open(place.relative_path) as reader:
        return _archive_checksums(reader, place) or _hash(reader, place)


def _archive_checksums(reader: Reader, place: Place) -> Hashable:
    """The CRCs that `torch.save` recorded, if it did. They spare reading a large tensor."""
    if place.length <= _PORTION or place.is_compressed:
        return None
    try:
        members = zipfile.ZipFile(buffered(reader, place.offset, place.length)).infolist()
    except zipfile.BadZipFile:
        return None
    checksums = tuple(member.CRC for member in members)
    return checksums if checksums and all(checksums) else None


def _hash(reader: Reader, place: Place) -> bytes:
    digest, end = xxh3_128(), place.offset + place.length
    for at in range(place.offset, end, _PORTION):
        digest.update(read_range(reader, at, min(_PORTION, end - at)))
    return digest.digest()
