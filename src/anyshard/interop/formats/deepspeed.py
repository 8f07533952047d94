"""DeepSpeed's folders. ZeRO keeps each group's masters and moments flat, cut among the ranks."""

import re
from collections.abc import Iterator
from itertools import accumulate
from math import prod
from typing import Annotated, Any

import msgspec

from anyshard.errors import CheckpointError, printable, some
from anyshard.interop.contents import ForeignState, is_optimizer, parameter_state
from anyshard.interop.files import Bounded, BoundedShape, Folder, MalformedError, paired, required
from anyshard.interop.formats import huggingface
from anyshard.interop.formats.base import Format
from anyshard.interop.pickles.torchfile import TORCH_NAMES, read_torch
from anyshard.interop.pickles.unpickle import Instance, stand_ins
from anyshard.interop.source import ForeignSource, source_of
from anyshard.interop.tensors import LazyTensor, unflatten
from anyshard.layout import Shape

NAME = "DeepSpeed"
_WEIGHTS = "mp_rank_00_model_states.pt"

_MODEL = re.compile(r"(zero_pp_rank_\d+_)?mp_rank_(\d+)_model_states\.pt")
_OPTIMIZER = re.compile(r"((?:\w+_)?zero_pp_rank_)\d+_mp_rank_(\d+)_optim_states\.pt")
_SPLIT = re.compile(r"(layer_\d+|expp_rank_\d+|expert_\d+)[-_].*_states\.pt")
_TAG = re.compile(r"global_step\d+")
_ALLOWED = TORCH_NAMES | stand_ins(
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
    "builtins.getattr",  # how some Pythons pickle an enum
)

Runs = list[tuple[int, int, int]]  # each a rank, a start in its partition, and a count


class _ModelFile(msgspec.Struct):
    """What we need of a model's file. Under ZeRO-3 each rank has one.

    Fields that only some stages need are checked where they are used.
    """

    module: dict[Any, Any]
    dp_world_size: Annotated[int, msgspec.Meta(gt=0, le=1 << 20)]
    global_steps: Bounded
    buffer_names: set[Any] | None = None
    lr_scheduler: Any = None
    optimizer: Any = None
    param_shapes: Any = None
    frozen_param_shapes: Any = None
    shared_params: Any = None


# Whatever else is in the model's file is the user's `client_state`.
_OWN = {
    *_ModelFile.__struct_fields__,
    *("frozen_param_fragments", "data_sampler", "random_ltd", "skipped_steps", "global_samples"),
    *("sparse_tensor_module_names", "csr_tensor_module_names", "mp_world_size", "ds_config"),
    *("ds_version", "checkpoint_parallel_dimensions", "universal_checkpoint_info"),
}


def _is_part(name: str) -> bool:
    return bool(_MODEL.fullmatch(name) or _OPTIMIZER.fullmatch(name))


def read_folder(folder: Folder) -> ForeignSource | None:
    """A tag's folder, or the one above it with the file `latest`.

    If transformers' Trainer wrote it, its files are read too, but for its copy of the weights.
    """
    if (tag := _find_tag(folder)) is None:
        return None
    return source_of(folder, huggingface.with_training(folder, _read_tag(tag)))


def read_file(folder: Folder, name: str) -> ForeignSource | None:
    """Below ZeRO-3 the model's file is whole by itself."""
    if name != _WEIGHTS:
        return None
    return source_of(folder, _read_tag(folder, with_optimizer=False), name)


def _stands_for_folder(name: str) -> bool:
    return name == "latest" or (_is_part(name) and name != _WEIGHTS)


def _find_tag(folder: Folder) -> Folder | None:
    if any(map(_is_part, folder.files)):
        return folder
    if "latest" in folder.files:
        tag = folder.text("latest").strip()
        if any(map(_is_part, (found := folder.child(tag)).files)):
            return found
        missing = [f"the files of {tag}, which `latest` names"]
    else:
        tags = list(filter(_TAG.fullmatch, folder.folders))
        missing = [f"`latest` (or give the path of {last})" for last in tags[-1:]]
    # Beside weights of its own, the tag may have been deleted on purpose.
    if missing and not folder.first(*huggingface.MODELS):
        raise folder.incomplete(NAME, missing)
    return None


def _unsupported(folder: Folder, what: str) -> CheckpointError:
    return CheckpointError(
        f"{printable(folder.where())} was saved by DeepSpeed with {what}, which anyshard cannot "
        "read. Load it with DeepSpeed, and save the engine with anyshard or without that feature"
    )


def _read_tag(folder: Folder, with_optimizer: bool = True) -> ForeignState:
    def read(name: str) -> dict[Any, Any]:
        # `client_state` lies beside the weights, and may hold anything.
        lenient = _MODEL.fullmatch(name) is not None
        return msgspec.convert(read_torch(folder, name, _ALLOWED, lenient=lenient), dict)

    models, parts = folder.matching(_MODEL), folder.matching(_OPTIMIZER)
    split = [found[0] for found in (*models, *parts) if int(found[2])]
    split += filter(_SPLIT.fullmatch, folder.files)
    if split:
        raise _unsupported(folder, f"tensor, pipeline or expert parallelism ({some(split, 1)})")
    stage3 = any(found[1] for found in models)
    first = f"zero_pp_rank_0_{_WEIGHTS}" if stage3 else _WEIGHTS
    folder.require(NAME, [first])
    saved = read(first)
    if saved.get("mp_world_size", 1) != 1:
        raise _unsupported(folder, "tensor or pipeline parallelism")
    model = msgspec.convert({key: saved[key] for key in saved.keys() & _OWN}, _ModelFile)
    weights, world = model.module, model.dp_world_size
    tree = {key: value for key, value in saved.items() if key not in _OWN} | {"model": weights}
    if model.lr_scheduler is not None:
        tree["scheduler"] = model.lr_scheduler
    state = ForeignState(NAME, tree, keyed=False, step=model.global_steps, world_size=world)
    state.buffers = model.buffer_names or ()
    if not stage3 and not (with_optimizer and model.param_shapes):
        if is_optimizer(model.optimizer):
            tree["optimizer"] = model.optimizer
        return state

    masters: dict[str, LazyTensor] = {}
    if model.param_shapes:
        stem = parts[0][1] if parts else "zero_pp_rank_"
        names = [f"{stem}{rank}_mp_rank_00_optim_states.pt" for rank in range(world)]
        folder.require(NAME, names)
        ranks = [required(part, "optimizer_state_dict", dict) for part in folder.each(read, names)]
        masters, tree["optimizer"] = _by_parameter(folder, model.param_shapes, ranks, stage3)
        state.layout = "ZeRO-3" if stage3 else _lower_stage(ranks[0].get("zero_stage"))
    if stage3:
        others = [f"zero_pp_rank_{rank}_{_WEIGHTS}" for rank in range(1, world)]
        folder.require(NAME, others)
        files = [saved, *folder.each(read, others)] if model.frozen_param_shapes else []
        tree["model"] = weights = _gathered(model, files, masters)
    state.masters = {
        name: master
        for name, master in masters.items()
        if name in weights and required(weights, name, LazyTensor).dtype != master.dtype
    }
    return state


def _lower_stage(stage: object) -> str:
    """The stage is a number, or an enum that was pickled by its value or its name."""
    spellings = stage.args[-1:] if isinstance(stage, Instance) else (stage,)
    return "ZeRO-2" if spellings in ((2,), ("gradients",)) else "ZeRO-1"


def _gathered(
    model: _ModelFile, files: list[dict[Any, Any]], masters: dict[str, LazyTensor]
) -> dict[str, Any]:
    """ZeRO-3 saves empty stand-ins. The weights are their masters, rounded as in training.

    Frozen parameters have no masters. Each rank's model file, in `files`, has a part of them.
    """
    saved, buffers = model.module, model.buffer_names or ()
    dtypes = {name: required(saved, name, LazyTensor).dtype for name in masters if name in saved}
    whole = {name: masters[name].cast(dtype) for name, dtype in dtypes.items()}
    frozen = msgspec.convert(model.frozen_param_shapes or {}, dict[str, BoundedShape])
    for name, shape in frozen.items():
        parts = [required(required(f, "frozen_param_fragments"), name, LazyTensor) for f in files]
        whole[name] = unflatten(shape, [(p, 0, prod(p.shape)) for p in parts], parts[0].dtype)
    shared = msgspec.convert(model.shared_params or {}, dict[str, str] | list[tuple[str, str]])
    for name, first in shared.items() if isinstance(shared, dict) else shared:
        if (tensor := whole.get(first) or whole.get(name)) is not None:
            whole[name] = whole[first] = tensor
    # A parameter that is neither frozen nor in a group is not in the files at all.
    return {
        name: whole.get(name, value)
        for name, value in saved.items()
        if name in whole or name in buffers or getattr(value, "shape", None) != (0,)
    }


def _by_parameter(
    folder: Folder, param_shapes: object, ranks: list[dict[str, Any]], stage3: bool
) -> tuple[dict[str, LazyTensor], dict[str, Any]]:
    """The masters, and the optimizer's state dict by name."""
    shapes = msgspec.convert(param_shapes, list[dict[str, BoundedShape]])
    counts = msgspec.convert(required(ranks[0], "partition_count"), int | list[int])
    counts = set(counts) if isinstance(counts, list) else {counts}
    if len(counts) != 1 or not 0 < (count := counts.pop()) <= len(ranks):
        raise _unsupported(folder, "groups that are partitioned differently")
    ranks = ranks[:count]  # any further ranks hold replicas
    key = "optimizer_state_dict" if stage3 else "base_optimizer_state"
    inner = [required(rank, key) for rank in ranks]
    if not all(map(is_optimizer, inner)):
        raise _unsupported(folder, "elastic_checkpoint, or a nested optimizer")
    key = "fp32_flat_groups" if stage3 else "single_partition_of_fp32_groups"
    flats = [dict(enumerate(msgspec.convert(required(rank, key), list))) for rank in ranks]
    in_files = all(isinstance(flat, LazyTensor) for flat in flats[0].values())
    if not in_files or "offloaded_tensors" in folder.folders:
        raise _unsupported(folder, "its optimizer on NVMe")
    paddings = msgspec.convert(ranks[0].get("param_alignment_paddings") or [], list)
    # To the optimizer, each flat partition is one parameter. ZeRO-3 may make several of a group.
    groups = [{**group, "params": []} for group in inner[0]["param_groups"]]
    ids = [(id_, groups[i]) for i, g in enumerate(inner[0]["param_groups"]) for id_ in g["params"]]
    masters, state = {}, {}
    for index, ((id_, group), named) in enumerate(paired(ids, shapes, "the partitioned groups")):
        partitions = [required(of_rank, index, LazyTensor) for of_rank in flats]
        fields = [parameter_state(required(one, "state"), id_) for one in inner]
        flat = {
            field: [required(of_rank, field, LazyTensor) for of_rank in fields]
            for field, value in fields[0].items()
            if isinstance(value, LazyTensor) and value.shape and field != "step"
        }
        own, sizes = list(named.values()), [prod(partition.shape) for partition in partitions]
        pads = required(dict(enumerate(paddings)), index) if paddings and not stage3 else None
        cuts = _sliced(own, sizes) if stage3 else _joined(own, sizes, pads)
        for (name, shape), runs in zip(named.items(), cuts, strict=True):
            group["params"].append(name)
            masters[name] = _cut(partitions, shape, runs)
            state[name] = fields[0] | {key: _cut(parts, shape, runs) for key, parts in flat.items()}
    return masters, {"state": state, "param_groups": groups}


def _cut(partitions: list[LazyTensor], shape: Shape, runs: Runs) -> LazyTensor:
    return unflatten(shape, [(partitions[r], at, n) for r, at, n in runs], partitions[0].dtype)


def _sliced(shapes: list[Shape], sizes: list[int]) -> Iterator[Runs]:
    """ZeRO-3: every rank has an equal, padded share of every parameter."""
    shares = [-(-prod(shape) // len(sizes)) for shape in shapes]
    if set(sizes) != {sum(shares)}:
        raise MalformedError(f"partitions of {some(set(sizes))} elements should have {sum(shares)}")
    for at, share in zip(accumulate(shares, initial=0), shares, strict=False):
        yield [(rank, at, share) for rank in range(len(sizes))]


def _joined(shapes: list[Shape], sizes: list[int], paddings: object) -> Iterator[Runs]:
    """ZeRO-1 and 2: the parameters lie end to end, and each rank has a stretch of that."""
    pads = msgspec.convert(paddings or [0] * len(shapes), list[Bounded])
    padded = [prod(shape) + pad for shape, pad in paired(shapes, pads, "parameters and paddings")]
    if not 0 <= sum(sizes) - sum(padded) < 2 * len(sizes):
        raise MalformedError(f"partitions of {sum(sizes)} elements should have {sum(padded)}")
    stretches = list(enumerate(zip(accumulate(sizes, initial=0), sizes, strict=False)))
    for shape, low in zip(shapes, accumulate(padded, initial=0), strict=False):
        high = low + prod(shape)
        yield [
            (rank, max(low, at) - at, min(high, at + size) - max(low, at))
            for rank, (at, size) in stretches
            if at < high and low < at + size
        ]


FORMAT = Format(NAME, read_folder, read_file, _stands_for_folder)
