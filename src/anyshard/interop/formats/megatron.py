"""Megatron-Core's `torch_dist` folders: DCP's files, a `common.pt` and a `metadata.json`.

The entries keep Megatron's keys and shapes, so a model's layers are stacked on axis 0. They are
the same that `integrations.megatron` saves, with the contents of `common.pt` besides.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from anyshard.engine.read.source import StateOutline
from anyshard.errors import CheckpointError, StateMismatchError, printable, some
from anyshard.format.foreign import DCP_METADATA
from anyshard.format.names import join
from anyshard.format.schema import digest
from anyshard.format.values import Packed
from anyshard.interop.contents import step_in
from anyshard.interop.files import Folder, MalformedError
from anyshard.interop.formats import dcp
from anyshard.interop.formats.base import Format
from anyshard.interop.formats.megatron_layers import as_in_modules
from anyshard.interop.pickles.refused import Refused
from anyshard.interop.pickles.torchfile import TORCH_NAMES, read_torch
from anyshard.interop.pickles.unpickle import stand_ins
from anyshard.interop.source import ForeignSource
from anyshard.interop.tensors import LazyTensor
from anyshard.layout import Shape
from anyshard.state.categories import skeleton
from anyshard.state.instances import StoredInstance

NAME = "Megatron"
CONFIG_FILE, COMMON_FILE = "metadata.json", "common.pt"
TORCH_DIST, BACKEND, VERSION = "torch_dist", "anyshard", 1  # as `CONFIG_FILE` has them
MODEL, OPTIMIZER, OBJECTS, COMMON = "model", "optimizer", "objects", "common"  # top-level keys
# Beside optimizer buckets: how the model was split over the ranks, as text by what it describes.
LAYOUT = "bucket_layout"

_OPTIMIZER_KEY = re.compile(r"(chained_\d+\.)*optimizer\.")
_BUCKET_KEY = re.compile(r"optimizer\.distributed\.dp_group_idx_\d+\.")
_ENUMS = (
    "megatron.core.enums.ModelType",
    "megatron.core.enums.Fp4Recipe",
    "megatron.core.enums.Fp8Recipe",
    "megatron.core.rerun_state_machine.RerunDiagnostic",
    "megatron.core.rerun_state_machine.RerunMode",
    "megatron.core.rerun_state_machine.RerunState",
    "megatron.core.transformer.enums.AttnBackend",
    "megatron.core.transformer.enums.AttnMaskType",
    "megatron.core.transformer.enums.CudaGraphScope",
    "megatron.core.transformer.enums.ModelType",
    "signal.Signals",
)


def _enum_of(name: str) -> Callable[[object], Packed]:
    return lambda value: StoredInstance("enum", name, value).packed()


_VALUE_NAMES = TORCH_NAMES | {name: _enum_of(name) for name in _ENUMS}
# Megatron keeps all ranks' save plans in the index. Before 0.16 it has subclasses of its own.
_INDEX_NAMES = stand_ins(
    "torch.distributed.checkpoint.planner.SavePlan",
    "torch.distributed.checkpoint.planner.WriteItem",
    "torch.distributed.checkpoint.planner.WriteItemType",
    "torch.distributed.checkpoint.planner.TensorWriteData",
    "torch.distributed.checkpoint.planner.BytesIOWriteData",
    "torch.distributed.checkpoint.filesystem._StoragePrefix",
    "megatron.core.dist_checkpointing.strategies.torch.MCoreMetadata",
    "megatron.core.dist_checkpointing.strategies.torch.MCoreSavePlan",
)


def group_of(key: str) -> str:
    """The top-level key under which a `ShardedTensor` of this key is."""
    return OPTIMIZER if _OPTIMIZER_KEY.match(key) else MODEL


def is_bucket(key: str) -> bool:
    """Whether it is a key of optimizer state that is laid out by rank, and names no parameter."""
    return _BUCKET_KEY.search(key) is not None


def extras_for(common: bytes | None) -> dict[str, bytes]:
    """The files with which Megatron takes a checkpoint of ours for one of its own.

    Megatron writes `CONFIG_FILE` again after a save, so these must be its very bytes. It also
    overwrites `COMMON_FILE` before a save, so that has a copy whose name no other contents get.
    """
    config = {
        "sharded_backend": BACKEND,
        "sharded_backend_version": VERSION,
        "common_backend": "torch",
        "common_backend_version": 1,
    }
    files = {} if common is None else {COMMON_FILE: common, f"common-{digest(common)}.pt": common}
    return files | {CONFIG_FILE: json.dumps(config).encode()}


def is_among(assets: Mapping[str, bytes]) -> bool:
    """Whether these are the assets of a Megatron checkpoint, in its format or in ours."""
    return assets.get(CONFIG_FILE) == extras_for(None)[CONFIG_FILE]


def common_copy(extras: Iterable[str]) -> str | None:
    """Which of a checkpoint's extras is the copy of `COMMON_FILE`."""
    return next((name for name in extras if re.fullmatch(r"common-[0-9a-f]+\.pt", name)), None)


def read_common(folder: Folder) -> dict[Any, Any]:
    """What was not sharded, such as the iteration and the arguments."""
    common = read_torch(folder, COMMON_FILE, _VALUE_NAMES, lenient=True)
    if not isinstance(common, dict):
        raise MalformedError(f"{COMMON_FILE} holds no dict")
    return common


def read_folder(folder: Folder) -> ForeignSource | None:
    if not _is_torch_dist(folder):
        return None
    folder.require(NAME, [DCP_METADATA, COMMON_FILE])
    index = dcp.read_index(folder, _INDEX_NAMES)
    state, common = dcp.state_of(folder, index, _VALUE_NAMES), read_common(folder)
    assert state.flat is not None
    groups = _grouped(dict(state.flat) | _flattened(folder, index.state))
    return _source(folder, groups, common, state.world_size)


class _Config(msgspec.Struct):
    sharded_backend: str


def _is_torch_dist(folder: Folder) -> bool:
    """Megatron writes `COMMON_FILE` first and `CONFIG_FILE` last. Others use those names too."""
    if not folder.first(COMMON_FILE, DCP_METADATA):
        return False
    is_small = 0 < folder.files.get(CONFIG_FILE, 0) < 4096
    if not (is_small and b'"sharded_backend"' in folder.read(CONFIG_FILE)):
        has_both = COMMON_FILE in folder.files and DCP_METADATA in folder.files
        if has_both and b"all_local_plans" in folder.read(DCP_METADATA):
            raise folder.incomplete(NAME, [CONFIG_FILE])
        return False
    backend = folder.json(CONFIG_FILE, _Config).sharded_backend
    if backend not in (BACKEND, TORCH_DIST):
        raise CheckpointError(
            f"{printable(folder.where())} was saved by Megatron's {printable(backend)} backend. "
            f"Load it with Megatron, and save it again as {TORCH_DIST}"
        )
    return backend == TORCH_DIST


def _flattened(folder: Folder, index: Mapping[str, Any]) -> dict[str, Refused]:
    """The tensors that older versions stored as a row for each rank, and not in their shape."""
    notes = msgspec.convert(index.get("mcore_data") or {}, dict[str, dict[str, Any]])
    error = CheckpointError(
        f"{printable(folder.where())} has it in Megatron's former flattened form. Load it with "
        "the Megatron that saved it, and save it again as fully_reshardable"
    )
    keys = (key for key, note in notes.items() if "nd_reformulated_orig_global_shape" in note)
    return dict.fromkeys(keys, Refused(error))


def _grouped(items: Mapping[Any, Any]) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {MODEL: {}, OPTIMIZER: {}, OBJECTS: {}}
    for key, item in items.items():
        if isinstance(item, Refused) and "/shard_" in str(key):
            groups[OBJECTS][key] = item
        elif isinstance(item, LazyTensor | Refused):
            groups[group_of(str(key))][key] = item
        elif isinstance(item, list) and item:  # of the replicas on the rank that wrote it
            groups[OBJECTS][key] = item[0]
        else:
            raise MalformedError(f"{key} is neither a tensor nor a sharded object")
    return {name: group for name, group in groups.items() if group}


def _source(
    folder: Folder,
    groups: Mapping[str, dict[str, Any]],
    common: dict[Any, Any],
    world_size: int,
    live: Sequence[StateOutline] = (),
) -> ForeignSource:
    source = ForeignSource(NAME, folder)
    source.step, source.world_size = step_in(common), world_size
    source.weights = MODEL if MODEL in groups else None
    source.assets = lambda: extras_for(folder.read(COMMON_FILE))
    source.refit = partial(_source, folder, groups, common, world_size)
    if any(outline.groups for outline in live) and OPTIMIZER in groups:
        raise _no_plain_optimizer(folder, groups[OPTIMIZER])
    for name, group in groups.items():
        if name == MODEL:
            group = as_in_modules(group, {n for outline in live for n in outline.shapes}, MODEL)
        else:
            source.add_value(name, skeleton(group))
        for key, item in group.items():
            source.add(join(name, key), item, "torch", "parameter" if name == MODEL else "state")
    source.add(COMMON, common, "torch")
    if any(map(is_bucket, [*groups.get(OPTIMIZER, ()), *groups.get(OBJECTS, ())])):
        source.add_value(LAYOUT, _shard_shapes(groups.get(MODEL, {})))
    return source


def _shard_shapes(weights: Mapping[str, Any]) -> dict[str, str]:
    """The folder records no parallel sizes, but the weights' shards show how they were cut."""
    tensors = {key: one for key, one in weights.items() if isinstance(one, LazyTensor)}
    return layout_of({key: [one.box.shape for one in t.shards] for key, t in tensors.items()})


def layout_of(shard_shapes: Mapping[str, Iterable[Shape]]) -> dict[str, str]:
    """What `LAYOUT` says of the weights whose shards all have one shape."""
    distinct = {key: set(shapes) for key, shapes in shard_shapes.items()}
    return {
        f"the shard shape of {key}": str(shapes.pop())
        for key, shapes in distinct.items()
        if len(shapes) == 1 and group_of(key) == MODEL
    }


def _no_plain_optimizer(folder: Folder, saved: Mapping[str, Any]) -> StateMismatchError:
    what = "flat buckets that name no parameter" if any(map(is_bucket, saved)) else "state"
    return StateMismatchError(
        f"{printable(folder.where())} has the {what} of Megatron's optimizer ({some(saved, 2)}), "
        "and only that optimizer can take them. Load its sharded_state_dict() with "
        "anyshard.integrations.megatron.LoadStrategy, or leave the optimizer out of the state"
    )


FORMAT = Format(NAME, read_folder)
