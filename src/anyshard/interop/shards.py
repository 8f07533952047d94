"""State dicts in one file or in indexed shards, as safetensors or from `torch.save`."""

from typing import Any, NamedTuple

import msgspec

from anyshard.errors import CorruptCheckpointError, printable
from anyshard.format.dtypes import DTYPES
from anyshard.format.schema import damaged
from anyshard.interop.files import Folder, opened, read_header
from anyshard.interop.pickles.torchfile import is_torch_file, read_torch
from anyshard.interop.tensors import LazyTensor, Storage, View, row_major
from anyshard.storage import read_range

INDEX_SUFFIX = ".index.json"

_ORIGINS = {"np": "numpy", "pd": "paddle", "paddle": "paddle"}
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")


class Index(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: dict[str, Any] | None = None


class Loaded(NamedTuple):
    value: Any
    metadata: dict[str, Any] | None = None  # only safetensors has it

    @property
    def ordered(self) -> bool:
        """Whether the keys are in the order in which they were given. Safetensors sorts them."""
        return self.metadata is None

    @property
    def origin(self) -> str:
        """The framework that wrote it, which decides how its matrices lie."""
        return _ORIGINS.get(str((self.metadata or {}).get("format")), "torch")


def read_file(folder: Folder, name: str) -> Loaded:
    """A file of either kind, whatever its name says."""
    loaded = recognise(folder, name)
    if loaded is None:
        raise _neither(folder, name)
    return loaded


def _neither(folder: Folder, name: str) -> CorruptCheckpointError:
    return damaged(folder.where(name), "it is neither safetensors nor a file from torch.save")


def recognise(folder: Folder, name: str) -> Loaded | None:
    """None for a file that neither is nor claims to be one of tensors."""
    path = folder.path(name)
    with opened(folder.store, path) as reader:
        head = read_range(reader, 0, min(32, reader.size))
    if is_torch_file(head):
        return Loaded(read_torch(folder.store, path))
    if head[6:9] == b"\0\0{":
        pieces, metadata = read_header(folder.store, path)
        tensors = {}
        for key, piece in pieces.items():
            shape, size = piece.box.shape, piece.box.size * DTYPES[piece.dtype].size
            storage = Storage(path, size, piece.offset.__int__)
            tensors[key] = LazyTensor.of(View(storage, piece.dtype, 0, shape, row_major(shape)))
        return Loaded(tensors, metadata)
    if head.startswith(b"version https://git-lfs"):
        raise CorruptCheckpointError(
            f"{printable(folder.where(name))} is a Git LFS pointer. Fetch it with: git lfs pull"
        )
    if name.endswith(_SUFFIXES):
        raise _neither(folder, name)
    return None


def read_shards(folder: Folder, tool: str, index: Index) -> dict[str, Loaded]:
    names = list(dict.fromkeys(index.weight_map.values()))
    folder.require(tool, names)
    return dict(zip(names, folder.each(lambda n: read_file(folder, n), names), strict=True))


def read_indexed(folder: Folder, tool: str, index: Index) -> Loaded:
    """Every tensor that the index names."""
    shards = read_shards(folder, tool, index)
    for key, name in index.weight_map.items():
        if key not in shards[name].value:
            raise damaged(folder.where(name), f"it lacks {key}, which the index places there")
    # Indexes are often sorted, so the order comes from the shards.
    tensors = {
        key: value
        for name in sorted(shards)
        for key, value in shards[name].value.items()
        if index.weight_map.get(key) == name
    }
    return Loaded(tensors, next((s.metadata for s in shards.values() if not s.ordered), None))
