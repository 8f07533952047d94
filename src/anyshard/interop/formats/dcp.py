"""Folders of `torch.distributed.checkpoint`: a pickled index, and a `torch.save` for each shard."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Generic, TypeVar

import msgspec

from anyshard.engine.read.source import StoredShard
from anyshard.errors import CheckpointError, CorruptCheckpointError, printable
from anyshard.format.dtypes import DTYPES
from anyshard.format.foreign import DCP_METADATA as METADATA
from anyshard.format.schema import damaged, plausible
from anyshard.format.values import MAX_DEPTH
from anyshard.interop.contents import ForeignState, step_in
from anyshard.interop.files import Bounded, BoundedShape, Folder, MalformedError, required
from anyshard.interop.formats.base import Format, FormatWriter
from anyshard.interop.pickles.refused import Refused
from anyshard.interop.pickles.torchfile import TORCH_NAMES, dtype_name, read_torch
from anyshard.interop.pickles.unpickle import stand_ins, unpickle
from anyshard.interop.source import ForeignSource, source_of
from anyshard.interop.tensors import LazyShard, LazyTensor
from anyshard.interop.writing.job import Job
from anyshard.layout import Box

T = TypeVar("T")

NAME = "DCP"

_CLASSES = (
    *("metadata.Metadata", "metadata.MetadataIndex", "metadata.StorageMeta"),
    *("metadata.TensorStorageMetadata", "metadata.BytesStorageMetadata"),
    *("metadata.ChunkStorageMetadata", "metadata.TensorProperties"),
    *("metadata._MEM_FORMAT_ENCODING", "filesystem._StorageInfo"),
)
_TOO_LARGE = (
    "its shape is too large for its place in the file. If it is a quantized tensor, load it with "
    "DCP, and save it again as a plain one"
)
_ALLOWED = TORCH_NAMES | stand_ins(*(f"torch.distributed.checkpoint.{name}" for name in _CLASSES))
_DATA = re.compile(r"__(\d{1,7})_\d+\.distcp")
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")

Path = tuple[str | int, ...]  # keys of dicts and positions in lists, from the top down


class _Pickled(msgspec.Struct, Generic[T], frozen=True):
    """An instance of one of DCP's classes, as the unpickler leaves it."""

    kind: str
    state: T


class _ItemKey(msgspec.Struct, frozen=True):
    """DCP's `MetadataIndex`: a value, or the shard of a tensor at an offset."""

    fqn: str | int
    offset: BoundedShape | None = None


class _Place(msgspec.Struct):
    """DCP's `_StorageInfo`: where an item is."""

    relative_path: str
    offset: Bounded
    length: Bounded
    transform_descriptors: Any = None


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

    state_dict_metadata: dict[str | int, _Pickled[Any]]
    storage_data: dict[_Pickled[_ItemKey], _Pickled[_Place]]
    planner_data: Any = None


def read_folder(folder: Folder) -> ForeignSource | None:
    state = read_state(folder)
    return None if state is None else source_of(folder, state)


def read_state(folder: Folder) -> ForeignState | None:
    if METADATA not in folder.files:
        if f"__0{METADATA}" in folder.files:
            raise CheckpointError(
                f"{printable(folder.where())} was saved by DCP with use_collectives=False, which "
                "leaves no index of the whole. Load it with DCP, and save it again"
            )
        if folder.matching(_DATA):
            raise folder.incomplete(NAME, [METADATA])
        return None
    return state_of(folder, read_index(folder))


def read_index(folder: Folder, allowed: Mapping[str, Any] = {}) -> Any:
    """The unpickled `.metadata`. `allowed` has the classes that a tool built on DCP adds."""
    return unpickle(folder.read(METADATA), folder.where(METADATA), {**_ALLOWED, **allowed})


def state_of(folder: Folder, index: Any, allowed: Mapping[str, Any] = TORCH_NAMES) -> ForeignState:
    """The items of that index. `allowed` says what the names in pickled values stand for."""
    ranks = {int(found[1]) for found in folder.matching(_DATA)}
    metadata = msgspec.convert(index, _Pickled[_Metadata], from_attributes=True).state
    items, stored = metadata.state_dict_metadata, metadata.storage_data.items()
    places = {(key.state.fqn, key.state.offset or ()): place.state for key, place in stored}
    _check_files(folder, list(places.values()))
    keys = [key for key, item in items.items() if item.kind != "TensorStorageMetadata"]
    values = folder.each(lambda key: _value(folder, required(places, (key, ())), allowed), keys)
    flat = dict(zip(keys, values, strict=True))
    flat |= {k: _tensor(folder, k, items[k].state, places) for k in items if k not in flat}
    planned = msgspec.convert(metadata.planner_data or {}, dict)
    paths = msgspec.convert([planned.get(key, (key,)) for key in items], list[Path])
    tree = _nest([(path, flat[key]) for path, key in zip(paths, items, strict=True)])
    world_size = max(ranks, default=0) + 1
    return ForeignState(NAME, tree, flat=flat, step=step_in(tree), world_size=world_size)


def _check_files(folder: Folder, places: list[_Place]) -> None:
    ends: dict[str, int] = defaultdict(int)
    totals: dict[str, int] = defaultdict(int)
    for place in places:
        if place.transform_descriptors:
            raise CheckpointError(
                f"{printable(folder.where())} was saved with a DCP extension, such as compression. "
                "Load it with DCP, and save it again without"
            )
        ends[place.relative_path] = max(ends[place.relative_path], place.offset + place.length)
        totals[place.relative_path] += place.length
    folder.require(NAME, ends)
    for name, end in ends.items():
        if folder.size(name) < end:
            raise damaged(folder.where(name), "it is cut short")
        if totals[name] > end:
            raise MalformedError(f"the items in {name} overlap")


def _read(folder: Folder, place: _Place, allowed: Mapping[str, Any] = TORCH_NAMES) -> Any:
    return read_torch(folder, place.relative_path, allowed, span=(place.offset, place.length))


def _value(folder: Folder, place: _Place, allowed: Mapping[str, Any]) -> Any:
    """Each value is a pickle of its own, so one that is refused need not spoil the others."""
    try:
        return _read(folder, place, allowed)
    except CorruptCheckpointError:
        raise
    except CheckpointError as error:
        return Refused(error)


def _tensor(folder: Folder, key: object, pickled: object, places: dict[Any, _Place]) -> LazyTensor:
    item = msgspec.convert(pickled, _TensorMetadata, from_attributes=True)
    properties, shape = item.properties.state, item.size
    dtype = dtype_name(properties.get("dtype") if isinstance(properties, dict) else properties[0])
    boxes = [Box(chunk.state.offsets, chunk.state.sizes) for chunk in item.chunks]
    if not plausible(shape) or any(len(side) != len(shape) for box in boxes for side in box):
        raise MalformedError(f"the shape of {key} or of a piece is impossible")

    def find(box: Box, place: _Place) -> list[StoredShard]:
        found = _read(folder, place)
        if not isinstance(found, LazyTensor) or (found.dtype, found.shape) != (dtype, box.shape):
            where = folder.where(place.relative_path)
            raise damaged(where, f"it does not hold {key} as {METADATA} describes it")
        return found.stored()

    def shard(box: Box) -> LazyShard:
        place = required(places, (key, box.offset))
        fits = box.size * DTYPES[dtype].size <= place.length
        return LazyShard.filling(box, partial(find, box, place), "" if fits else _TOO_LARGE)

    return LazyTensor(dtype, shape, [shard(box) for box in boxes if box.size])


def _nest(leaves: list[tuple[Path, Any]]) -> Any:
    """DCP flattens dicts and lists. It turns keys into strings, and drops empty dicts."""

    def build(items: list[tuple[Path, Any]], depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise MalformedError(f"it is nested more than {MAX_DEPTH} deep")
        if len(items) == 1 and len(items[0][0]) == depth:
            return items[0][1]
        below: dict[Any, list[tuple[Path, Any]]] = defaultdict(list)
        for path, value in items:
            if len(path) == depth:
                raise MalformedError(f"{path} is both a value and a container")
            below[path[depth]].append((path, value))
        children = {key: build(found, depth + 1) for key, found in below.items()}
        if depth and all(type(key) is int for key in children):
            if max(children) > len(leaves) + 4096:
                raise MalformedError("a list is impossibly long")
            return [children.get(i, {}) for i in range(max(children) + 1)]
        if any(type(key) is int for key in children):
            return children  # a state that DCP did not flatten keeps its keys
        if depth and all(_INTEGER.fullmatch(key) for key in children):
            numbered = {int(key): child for key, child in children.items()}
            return Counter(numbered) if items[0][0][depth - 1] == "milestones" else numbered
        return _regrouped(children) or children

    return build(leaves, 0)


def _regrouped(flat: dict[str, Any]) -> dict[str, Any] | None:
    """The optimizer that `flatten_optimizer_state_dict=True` made this of, if it did."""
    if not all(key.startswith(("state.", "param_groups.")) for key in flat):
        return None
    parts: dict[str, dict[str, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    for key, value in flat.items():
        kind, _, rest = key.partition(".")
        name, _, field = rest.rpartition(".")
        parts[kind][name][field] = value
    groups: dict[str, dict[str, Any]] = {}
    for name, settings in parts["param_groups"].items():
        settings.pop("param_names", None)
        groups.setdefault(repr(settings), {**settings, "params": []})["params"].append(name)
    return {"state": dict(parts["state"]), "param_groups": [*groups.values()]} if groups else None


def write(job: Job) -> None:
    """PyTorch writes the files itself, from a state that is all in memory."""
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.state_dict_saver import save

    from anyshard.interop.writing.torchstate import build_state

    job.note_positional()
    state = build_state(job, by_name=True)
    with job.local_folder() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # that this is one process
        try:
            save(state, checkpoint_id=folder, no_dist=True)
        except CheckpointException as error:  # which is no `Exception`
            cause = next(iter(error.failures.values()))[0]
            if not isinstance(cause, Exception):
                raise cause from None
            raise CheckpointError(f"DCP could not save this state: {printable(cause)}") from cause


_WRITER = FormatWriter("dcp", write, needs_torch=True)
FORMAT = Format(NAME, read_folder, stands_for_folder=lambda name: name == METADATA, writer=_WRITER)
