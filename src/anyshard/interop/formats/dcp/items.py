"""Reads the items of a DCP index. Each value and each chunk is a `torch.save` of its own.

There are two exceptions. `SerializationFormat.SAFETENSORS` ends each file with one safetensors
file of all its chunks. The extension `ZStandard` compresses each `torch.save` as one stream.
"""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from anyshard.engine.read.source import StoredShard
from anyshard.errors import CheckpointError, CorruptCheckpointError
from anyshard.format.dtypes import DTYPES, Array, as_bytes
from anyshard.format.foreign import DCP_METADATA
from anyshard.format.schema import MAX_METADATA_BYTES, damaged
from anyshard.interop.files import Folder, read_at
from anyshard.interop.formats.dcp import compressed
from anyshard.interop.formats.dcp.chunk_files import read_chunks
from anyshard.interop.formats.dcp.index import Fqn, Place, TensorItem
from anyshard.interop.pickles.refused import Refused
from anyshard.interop.pickles.torchfile import TORCH_NAMES, read_torch
from anyshard.interop.tensors import LazyShard, LazyTensor
from anyshard.layout import Box

_TOO_LARGE = (
    "its shape is too large for its place in the file. If it is a quantized tensor, load it with "
    "DCP, and save it again as a plain one"
)
_ARCHIVE_BYTES = 1 << 20  # more than `torch.save` adds to a tensor's elements


def is_in_safetensors(dtype: str, box: Box, place: Place) -> bool:
    """The index does not say, but a `torch.save` would be longer than the chunk's elements."""
    return box.size * DTYPES[dtype].size == place.length and not place.is_compressed


class ItemReader:
    """Turns the items of one folder's index into plain values and lazy tensors."""

    def __init__(self, folder: Folder, allowed: Mapping[str, Any] = TORCH_NAMES) -> None:
        """`allowed` says what the names in pickled values stand for."""
        self._folder, self._allowed = folder, allowed
        self._safetensors = cache(partial(read_chunks, folder))

    def read_all(self, items: Mapping[Fqn, TensorItem | Place]) -> dict[Fqn, Any]:
        """The values are read now, and the tensors when they are needed."""
        found = self._folder.each(lambda fqn: self.read(fqn, items[fqn]), items)
        return dict(zip(items, found, strict=True))

    def read(self, fqn: Fqn, item: TensorItem | Place) -> Any:
        return self.value(item) if isinstance(item, Place) else self.tensor(fqn, item)

    def value(self, place: Place) -> Any:
        """Each value is a pickle of its own, so one that is refused need not spoil the others."""
        folder, name = self._folder, place.relative_path
        try:
            if not place.is_compressed:
                return read_torch(folder, name, self._allowed, span=(place.offset, place.length))
            data = read_at(folder.store, folder.path(name), place.offset, place.length)
            return compressed.read_item(folder, name, data, MAX_METADATA_BYTES, self._allowed)
        except CorruptCheckpointError:
            raise
        except CheckpointError as error:
            return Refused(error)

    def tensor(self, fqn: Fqn, item: TensorItem) -> LazyTensor:
        shards = [self._shard(fqn, item.dtype, box, place) for box, place in item.chunks]
        return LazyTensor(item.dtype, item.shape, shards)

    def _shard(self, fqn: Fqn, dtype: str, box: Box, place: Place) -> LazyShard:
        size, room, find = box.size * DTYPES[dtype].size, place.length, self._in_archive
        if place.is_compressed:
            room, find = place.length * compressed.MAX_RATIO, self._in_stream
        elif is_in_safetensors(dtype, box, place):
            find = self._in_safetensors
        doubt = "" if size <= room else _TOO_LARGE
        return LazyShard.filling(box, partial(find, fqn, dtype, box, place), doubt)

    def _in_archive(self, fqn: Fqn, dtype: str, box: Box, place: Place) -> list[StoredShard]:
        found = read_torch(self._folder, place.relative_path, span=(place.offset, place.length))
        return self._checked(found, fqn, dtype, box, place).stored()

    def _in_safetensors(self, fqn: Fqn, dtype: str, box: Box, place: Place) -> list[StoredShard]:
        chunk = self._safetensors(place.relative_path, place.offset).get(str(fqn))
        # Of a rank's several chunks of one tensor, such a file keeps only the last.
        found = LazyTensor.of_stored(chunk.stored) if chunk and chunk.box == box else None
        return self._checked(found, fqn, dtype, box, place).stored()

    def _in_stream(self, fqn: Fqn, dtype: str, box: Box, place: Place) -> list[StoredShard]:
        """A stream cannot be read in parts, so the whole chunk is one block."""
        name, size = place.relative_path, box.size * DTYPES[dtype].size

        def decode(data: Array, _: int) -> Array:
            found = compressed.read_item(self._folder, name, data.data, size + _ARCHIVE_BYTES)
            (shard,) = self._checked(found, fqn, dtype, box, place).stored()
            assert shard.data is not None
            return as_bytes(shard.data)

        whole, path = Box.whole(box.shape), self._folder.path(name)
        lengths = [place.length]
        return [
            StoredShard(
                whole, dtype, path, place.offset, block_bytes=size, lengths=lengths, decode=decode
            )
        ]

    def _checked(self, found: object, fqn: Fqn, dtype: str, box: Box, place: Place) -> LazyTensor:
        if not isinstance(found, LazyTensor) or (found.dtype, found.shape) != (dtype, box.shape):
            where = self._folder.where(place.relative_path)
            raise damaged(where, f"it does not hold {fqn} as {DCP_METADATA} describes it")
        return found
