"""Folders of `torch.distributed.checkpoint`: a pickled index, and a `torch.save` for each piece."""

import re
from collections import Counter, defaultdict
from functools import partial
from typing import Any

from anyshard.engine.read.source import StoredShard
from anyshard.errors import CheckpointError, CorruptCheckpointError, printable
from anyshard.format.schema import damaged, plausible
from anyshard.format.values import MAX_DEPTH
from anyshard.interop.contents import ForeignState, Refused, step_in
from anyshard.interop.files import Folder, opened, read_small
from anyshard.interop.pickles.torchfile import TORCH_NAMES, dims, dtype_name, read_torch_range
from anyshard.interop.pickles.unpickle import records, unpickle
from anyshard.interop.tensors import LazyTensor, Slab
from anyshard.layout import Box

NAME = "DCP"
METADATA = ".metadata"

_CLASSES = (
    *("metadata.Metadata", "metadata.MetadataIndex", "metadata.StorageMeta"),
    *("metadata.TensorStorageMetadata", "metadata.BytesStorageMetadata"),
    *("metadata.ChunkStorageMetadata", "metadata.TensorProperties"),
    *("metadata._MEM_FORMAT_ENCODING", "filesystem._StorageInfo"),
)
_ALLOWED = TORCH_NAMES | records(*(f"torch.distributed.checkpoint.{name}" for name in _CLASSES))
_DATA = re.compile(r"__(\d{1,7})_\d+\.distcp")
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")

Place = dict[str, Any]  # relative_path, offset and length


def read_dcp(folder: Folder) -> ForeignState | None:
    ranks = {int(found[1]) for name in folder.files if (found := _DATA.fullmatch(name))}
    if METADATA not in folder.files:
        if f"__0{METADATA}" in folder.files:
            raise CheckpointError(
                f"{printable(folder.where())} was saved by DCP with use_collectives=False, which "
                "leaves no index of the whole. Load it with DCP, and save it again"
            )
        if ranks:
            raise folder.incomplete(NAME, [METADATA])
        return None
    data = read_small(folder.store, folder.path(METADATA))
    metadata = unpickle(data, folder.where(METADATA), _ALLOWED).state
    places = {
        (index.state["fqn"], tuple(index.state.get("offset") or ())): info.state
        for index, info in metadata["storage_data"].items()
    }
    _check_files(folder, list(places.values()))
    items = metadata["state_dict_metadata"]
    flat = {
        key: _tensor(folder, key, item.state, places)
        for key, item in items.items()
        if item.kind == "TensorStorageMetadata"
    }
    others = [key for key in items if key not in flat]
    flat |= zip(
        others, folder.each(lambda key: _value(folder, places[key, ()]), others), strict=True
    )
    paths = metadata.get("planner_data") or {}
    tree = _nest([(tuple(paths.get(key, (key,))), flat[key]) for key in items])
    return ForeignState(NAME, tree, step=step_in(tree), world_size=max(ranks, default=0) + 1)


def _check_files(folder: Folder, places: list[Place]) -> None:
    ends: dict[str, int] = defaultdict(int)
    for place in places:
        if place.get("transform_descriptors"):
            raise CheckpointError(
                f"{printable(folder.where())} was saved with a DCP extension, such as compression. "
                "Load it with DCP, and save it again without"
            )
        name = place["relative_path"]
        ends[name] = max(ends[name], sum(dims([place["offset"], place["length"]])))
    folder.require(NAME, ends)
    for name, end in ends.items():
        if folder.files.get(name, end) < end:
            raise damaged(folder.where(name), "it is cut short")


def _read(folder: Folder, place: Place) -> Any:
    path = folder.path(place["relative_path"])
    with opened(folder.store, path) as reader:
        return read_torch_range(folder.store, path, reader, place["offset"], place["length"])


def _value(folder: Folder, place: Place) -> Any:
    """Each value is a pickle of its own, so one that is refused need not spoil the others."""
    try:
        return _read(folder, place)
    except CorruptCheckpointError:
        raise
    except CheckpointError as error:
        return Refused(error)


def _tensor(folder: Folder, key: str, item: Any, places: dict[Any, Place]) -> LazyTensor:
    properties, shape = item["properties"].state, dims(item["size"])
    dtype = dtype_name(properties["dtype"] if isinstance(properties, dict) else properties[0])
    boxes = [Box(dims(c.state["offsets"]), dims(c.state["sizes"])) for c in item["chunks"]]
    if not plausible(shape) or any(len(side) != len(shape) for box in boxes for side in box):
        raise ValueError(f"the shape of {key} or of a piece is impossible")

    def find(box: Box, place: Place) -> list[StoredShard]:
        piece = _read(folder, place)
        if not isinstance(piece, LazyTensor) or (piece.dtype, piece.shape) != (dtype, box.shape):
            where = folder.where(place["relative_path"])
            raise damaged(where, f"it does not hold {key} as {METADATA} describes it")
        return [stored for slab in piece.slabs for stored in slab.pieces()]

    slabs = [Slab(box, partial(find, box, places[key, box.offset])) for box in boxes if box.size]
    return LazyTensor(dtype, shape, slabs)


def _nest(leaves: list[tuple[tuple[Any, ...], Any]]) -> dict[Any, Any]:
    """DCP flattens dicts and lists. It turns keys into strings, and drops empty dicts."""

    def build(items: list[tuple[tuple[Any, ...], Any]], depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        if len(items) == 1 and len(items[0][0]) == depth:
            return items[0][1]
        below = defaultdict(list)
        for item in items:
            below[item[0][depth]].append(item)
        children = {key: build(found, depth + 1) for key, found in below.items()}
        if all(type(key) is int for key in children) and depth:
            if max(children) > len(leaves) + 4096:
                raise ValueError("a list is impossibly long")
            return [children.get(i, {}) for i in range(max(children) + 1)]
        if all(_INTEGER.fullmatch(key) for key in children) and depth:
            numbered = {int(key): child for key, child in children.items()}
            return Counter(numbered) if items[0][0][depth - 1] == "milestones" else numbered
        return _regrouped(children) or children

    tree: dict[Any, Any] = build(leaves, 0)
    return tree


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
