"""One `save_state_dict`: a pickled index, ID.metadata, and a file for each rank, RANK_ID.distcp.

The index gives the boxes of each tensor. A rank may have stored only a flat range of its box.
"""

import re
import threading
from collections import defaultdict
from functools import partial
from math import prod
from typing import Generic, TypeVar

import msgspec

from anyshard.engine.read.source import StoredShard
from anyshard.format.dtypes import DTYPES, VALUE
from anyshard.format.schema import damaged, plausible
from anyshard.interop.files import Bounded, BoundedShape, Folder, MalformedError, required
from anyshard.interop.formats.tensorfiles import read_header
from anyshard.interop.pickles.paddlefile import PaddleFile, read_paddle
from anyshard.interop.pickles.unpickle import numpy_scalar, stand_ins, unpickle
from anyshard.interop.tensors import LazyShard, LazyTensor, Storage, StorageView, row_major
from anyshard.layout import Box, Shape, run_boxes

T = TypeVar("T")

NAME = "Paddle flex"
METADATA = re.compile(r"(\d{1,18})\.metadata")

_DATA = re.compile(r"(\d{1,7})_(\d{1,18})\.(distcp|safetensors)")
_ALLOWED = stand_ins(
    *(
        f"paddle.distributed.{package}.metadata.{name}"
        for package in ("flex_checkpoint.dcp", "checkpoint")  # the second until Paddle 3.1
        for name in ("Metadata", "LocalTensorMetadata", "LocalTensorIndex")
    )
)
# Sharding optimizers compute their ranges with NumPy.
_ALLOWED |= {
    f"numpy.{core}.multiarray.scalar": lambda *parts: numpy_scalar(*parts).item()
    for core in ("core", "_core")
}
# The integers that hold the bits of dtypes which NumPy lacks.
_STORED_AS = {"bfloat16": "uint16", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}

_Range = tuple[Bounded, Bounded] | None


class _Object(msgspec.Struct, Generic[T], frozen=True):
    """An instance of one of Paddle's classes, as the unpickler leaves it."""

    state: T


class _LocalTensor(msgspec.Struct):
    """Paddle's `LocalTensorMetadata`: a box, or a flat range of one."""

    global_offset: BoundedShape
    local_shape: BoundedShape
    dtype: str
    global_shape: BoundedShape | None = None
    flattened_range: _Range = None


class _LocalKey(msgspec.Struct, frozen=True):
    """Paddle's `LocalTensorIndex`."""

    tensor_key: str
    global_offset: BoundedShape
    flattened_range: _Range = None
    replica_id: int | None = None


class _FlexMetadata(msgspec.Struct):
    """The index. `flat_mapping` has the path that each key had before the state was flattened."""

    state_dict_metadata: dict[str, list[_Object[_LocalTensor]]]
    storage_metadata: dict[_Object[_LocalKey], str]
    flat_mapping: dict[str, tuple[str, ...]] | None = None


def newest_index(folder: Folder) -> str | None:
    """A folder may hold several saves, each with a higher number. None if it holds none."""
    numbers = [int(found[1]) for found in folder.matching(METADATA)]
    data = folder.matching(_DATA)
    if not numbers and not any(found[3] == "distcp" for found in data):
        return None
    return f"{max(numbers + [int(found[2]) for found in data])}.metadata"


class FlexSave:
    """The tensors that an index lists. A rank's file is opened when one of its shards is needed.

    Attributes:
        tensors: By their flat keys.
        paths: For each flat key, the keys of the nested dicts that led to it.
    """

    def __init__(self, folder: Folder, name: str) -> None:
        folder.require(NAME, [name])
        pickled = unpickle(folder.read(name), folder.where(name), _ALLOWED)
        index = msgspec.convert(pickled, _Object[_FlexMetadata], from_attributes=True).state
        self._folder, self._index = folder, name
        self._places = _places(folder, index)
        folder.require(NAME, self._places.values())
        self._files: dict[str, PaddleFile] = {}
        self._locks = {file: threading.Lock() for file in self._places.values()}
        self._room = {file: folder.size(file) for file in self._locks}  # bytes not yet claimed
        self.world_size = 1 + max((int(file[1]) for file in folder.matching(_DATA)), default=0)
        self.tensors = {
            key: self._tensor(key, [local.state for local in found])
            for key, found in index.state_dict_metadata.items()
        }
        self.paths = {key: (index.flat_mapping or {}).get(key) or (key,) for key in self.tensors}

    def own_names(self) -> dict[str, str]:
        """Paddle's own name for each key, as far as the files have them. It opens them all."""
        files = self._folder.each(self._file, self._locks)
        return {key: name for file in files for key, name in file.names.items()}

    def _tensor(self, key: str, parts: list[_LocalTensor]) -> LazyTensor:
        if not parts or parts[0].dtype not in DTYPES.keys() - {VALUE}:
            raise MalformedError(f"{key} has no shards of a known dtype")
        dtype, shape = parts[0].dtype, _whole_shape(key, parts)
        if any(part.dtype != dtype for part in parts):
            raise MalformedError(f"the shards of {key} differ in dtype")
        distinct = {(p.global_offset, p.local_shape, p.flattened_range): p for p in parts}
        return LazyTensor(
            dtype, shape, (s for p in distinct.values() for s in self._shards(key, p))
        )

    def _shards(self, key: str, part: _LocalTensor) -> list[LazyShard]:
        start, stop = part.flattened_range or (0, prod(part.local_shape))
        if not start <= stop <= prod(part.local_shape):
            raise MalformedError(f"a flat range of {key} lies outside its box")
        if start == stop:
            return []
        file = required(self._places, (key, part.global_offset, part.flattened_range))
        self._room[file] -= (stop - start) * DTYPES[part.dtype].size
        if self._room[file] < 0:
            where = self._folder.where(file)
            raise damaged(where, f"it is too small for the shapes that {self._index} gives")

        def find(shape: Shape, skipped: int) -> list[StoredShard]:
            view = self._file(file).arrays.get(key)
            if view is None or not _holds(view, part.dtype, part.local_shape, stop - start):
                where = self._folder.where(file)
                raise damaged(where, f"it does not hold {key} as {self._index} describes it")
            if view.contiguous:
                view = view._replace(offset=skipped, shape=shape, strides=row_major(shape))
            return view._replace(dtype=part.dtype).stored()

        shards, at = [], 0
        for box in run_boxes(part.local_shape, start, stop):
            placed = box.shift(part.global_offset)
            shards.append(LazyShard.filling(placed, partial(find, box.shape, at)))
            at += box.size
        return shards

    def _file(self, name: str) -> PaddleFile:
        with self._locks[name]:
            if name not in self._files:
                read = _read_safetensors if name.endswith(".safetensors") else read_paddle
                self._files[name] = read(self._folder, name)
            return self._files[name]


def _places(folder: Folder, index: _FlexMetadata) -> dict[tuple[str, Shape, _Range], str]:
    """The file of each shard. With `save_replicas` there are several, of which one may be here."""
    files = defaultdict(list)
    for local, file in index.storage_metadata.items():
        key = local.state
        files[key.tensor_key, key.global_offset, key.flattened_range].append(file)
    return {shard: folder.first(*names) or names[0] for shard, names in files.items()}


def _whole_shape(key: str, parts: list[_LocalTensor]) -> Shape:
    """Older indexes do not give it, and then it is as far as the boxes reach."""
    boxes = [Box(part.global_offset, part.local_shape) for part in parts]
    shapes = {part.global_shape for part in parts if part.global_shape is not None}
    if len(shapes) > 1 or len({len(side) for side in (*shapes, *sum(boxes, ()))}) > 1:
        raise MalformedError(f"the shards of {key} disagree on its shape")
    ends = zip(*(map(sum, zip(*box, strict=True)) for box in boxes), strict=True)
    shape = shapes.pop() if shapes else tuple(map(max, ends))
    if not plausible(shape):
        raise MalformedError(f"the shape of {key} is impossible")
    return shape


def _holds(view: StorageView, dtype: str, shape: Shape, count: int) -> bool:
    """Whether an array is `count` elements of a box with this shape."""
    if view.dtype not in (dtype, _STORED_AS.get(dtype)) or prod(view.shape) != count:
        return False
    return view.shape == shape or (view.contiguous and (len(view.shape) < 2 or count == 1))


def _read_safetensors(folder: Folder, name: str) -> PaddleFile:
    def view(shard: StoredShard) -> StorageView:
        size, shape = shard.box.size * DTYPES[shard.dtype].size, shard.box.shape
        storage = Storage(shard.path, size, lambda: shard.offset)
        return StorageView(storage, shard.dtype, 0, shape, row_major(shape))

    return PaddleFile({key: view(s) for key, s in read_header(folder, name)[0].items()}, names={})
