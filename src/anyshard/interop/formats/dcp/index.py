"""DCP's pickled index, `.metadata`: which items there are, and where each chunk lies."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

import msgspec

from anyshard.errors import CheckpointError, printable, some
from anyshard.format.foreign import DCP_METADATA
from anyshard.format.schema import damaged, plausible
from anyshard.interop.files import Bounded, BoundedShape, Folder, MalformedError, required
from anyshard.interop.pickles.torchfile import TORCH_NAMES, dtype_name
from anyshard.interop.pickles.unpickle import stand_ins, unpickle
from anyshard.layout import Box, Shape

T = TypeVar("T")

NAME = "DCP"

_CLASSES = (
    *("metadata.Metadata", "metadata.MetadataIndex", "metadata.StorageMeta"),
    *("metadata.TensorStorageMetadata", "metadata.BytesStorageMetadata"),
    *("metadata.ChunkStorageMetadata", "metadata.TensorProperties"),
    *("metadata._MEM_FORMAT_ENCODING", "filesystem._StorageInfo"),
)
_ALLOWED = TORCH_NAMES | stand_ins(*(f"torch.distributed.checkpoint.{name}" for name in _CLASSES))
_ZSTD = ["stream.zstd/1"]

Fqn = str | int  # a number only if DCP did not flatten the state
Path = tuple[str | int, ...]  # keys of dicts and positions in lists, from the top down


class _Pickled(msgspec.Struct, Generic[T], frozen=True):
    """An instance of one of DCP's classes, as the unpickler leaves it."""

    kind: str
    state: T


class _ItemKey(msgspec.Struct, frozen=True):
    """DCP's `MetadataIndex`: a value, or the chunk of a tensor at an offset."""

    fqn: Fqn
    offset: BoundedShape | None = None


class Place(msgspec.Struct):
    """DCP's `_StorageInfo`: where a value or a chunk is."""

    relative_path: str
    offset: Bounded
    length: Bounded
    transform_descriptors: list[str] | None = None

    @property
    def is_compressed(self) -> bool:
        return self.transform_descriptors == _ZSTD


class _Chunk(msgspec.Struct):
    """DCP's `ChunkStorageMetadata`: a box."""

    offsets: BoundedShape
    sizes: BoundedShape


class _TensorMetadata(msgspec.Struct):
    """DCP's `TensorStorageMetadata`. Its properties are a tuple, or a dict in old versions."""

    properties: _Pickled[Annotated[list[Any], msgspec.Meta(min_length=1)] | dict[str, Any]]
    size: BoundedShape
    chunks: list[_Pickled[_Chunk]]


class _Metadata(msgspec.Struct):
    """The index. `planner_data` has the path that each key had before DCP flattened the state."""

    state_dict_metadata: dict[Fqn, _Pickled[Any]]
    storage_data: dict[_Pickled[_ItemKey], _Pickled[Place]]
    planner_data: Any = None


class TensorItem(NamedTuple):
    """A tensor in the index. Its empty chunks are left out."""

    dtype: str
    shape: Shape
    chunks: list[tuple[Box, Place]]


class Index(NamedTuple):
    """One index, checked against the sizes of the files.

    Attributes:
        items: By FQN: a tensor, or the place of any other value.
        paths: By FQN: where the item was in the state before DCP flattened that.
    """

    items: dict[Fqn, TensorItem | Place]
    paths: dict[Fqn, Path]


def read_index(folder: Folder, allowed: Mapping[str, Any] = {}, name: str = DCP_METADATA) -> Any:
    """The unpickled index. `allowed` has the classes that a tool built on DCP adds."""
    return unpickle(folder.read(name), folder.where(name), {**_ALLOWED, **allowed})


def check_index(folder: Folder, pickled: object) -> Index:
    """What we need of the result of `read_index`."""
    metadata = msgspec.convert(pickled, _Pickled[_Metadata], from_attributes=True).state
    stored = metadata.storage_data.items()
    places = {(key.state.fqn, key.state.offset or ()): place.state for key, place in stored}
    _check_files(folder, list(places.values()))
    items: dict[Fqn, TensorItem | Place] = {}
    for fqn, item in metadata.state_dict_metadata.items():
        if item.kind == "TensorStorageMetadata":
            items[fqn] = _tensor_item(fqn, item.state, places)
        else:
            items[fqn] = required(places, (fqn, ()))
    planned = msgspec.convert(metadata.planner_data or {}, dict)
    paths = msgspec.convert([planned.get(fqn, (fqn,)) for fqn in items], list[Path])
    return Index(items, dict(zip(items, paths, strict=True)))


def _check_files(folder: Folder, places: list[Place]) -> None:
    ends: dict[str, int] = defaultdict(int)
    totals: dict[str, int] = defaultdict(int)
    for place in places:
        if place.transform_descriptors and not place.is_compressed:
            raise CheckpointError(
                f"{printable(folder.where())} was saved with the DCP extension "
                f"{some(place.transform_descriptors)}. Load it with DCP, and save it again without"
            )
        ends[place.relative_path] = max(ends[place.relative_path], place.offset + place.length)
        totals[place.relative_path] += place.length
    folder.require(NAME, ends)
    for name, end in ends.items():
        size = folder.size(name)
        if size < end:
            raise damaged(folder.where(name), "it is cut short")
        if size < totals[name]:
            raise MalformedError(f"the items in {name} overlap, or it is cut short")


def _tensor_item(fqn: Fqn, pickled: object, places: dict[Any, Place]) -> TensorItem:
    item = msgspec.convert(pickled, _TensorMetadata, from_attributes=True)
    properties, shape = item.properties.state, item.size
    dtype = dtype_name(properties.get("dtype") if isinstance(properties, dict) else properties[0])
    boxes = [Box(chunk.state.offsets, chunk.state.sizes) for chunk in item.chunks]
    if not plausible(shape) or any(len(side) != len(shape) for box in boxes for side in box):
        raise MalformedError(f"the shape of {fqn} or of a piece is impossible")
    chunks = [(box, required(places, (fqn, box.offset))) for box in boxes if box.size]
    return TensorItem(dtype, shape, chunks)
