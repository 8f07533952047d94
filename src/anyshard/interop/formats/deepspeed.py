"""DeepSpeed's folders. ZeRO keeps each group's masters and moments flat, cut among the ranks."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from math import prod
from typing import Any

from anyshard.errors import CheckpointError, printable, some
from anyshard.interop.contents import ForeignState, is_optimizer
from anyshard.interop.files import Folder, read_text
from anyshard.interop.pickles.torchfile import dims, read_torch
from anyshard.interop.pickles.unpickle import Record, records
from anyshard.interop.tensors import LazyTensor, Run, from_runs
from anyshard.layout import Shape

NAME = "DeepSpeed"
WEIGHTS = "mp_rank_00_model_states.pt"

_MODEL = re.compile(r"(zero_pp_rank_\d+_)?mp_rank_(\d+)_model_states\.pt")
_OPTIMIZER = re.compile(r"((?:\w+_)?zero_pp_rank_)\d+_mp_rank_(\d+)_optim_states\.pt")
_SPLIT = re.compile(r"(layer_\d+|expp_rank_\d+|expert_\d+)[-_].*_states\.pt")
_TAG = re.compile(r"global_step\d+")
_ALLOWED = records(
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
) | {"builtins.getattr": lambda *args: Record("getattr", args)}  # how some Pythons pickle an enum
# Whatever else is in the model's file is the user's `client_state`.
_OWN = {
    *("module", "buffer_names", "optimizer", "param_shapes", "shared_params", "lr_scheduler"),
    *("frozen_param_shapes", "frozen_param_fragments", "data_sampler", "random_ltd"),
    *("sparse_tensor_module_names", "csr_tensor_module_names", "skipped_steps", "global_steps"),
    *("global_samples", "dp_world_size", "mp_world_size", "ds_config", "ds_version"),
    *("checkpoint_parallel_dimensions", "universal_checkpoint_info"),
}

Flats = Sequence[LazyTensor]  # a group's partitions, by rank
Cut = Callable[[Flats], LazyTensor]  # takes one parameter out of them


def is_part(name: str) -> bool:
    return bool(_MODEL.fullmatch(name) or _OPTIMIZER.fullmatch(name))


def read_deepspeed(folder: Folder, optional: bool) -> ForeignState | None:
    """A tag's folder, or the one above it with the file `latest`.

    `optional` says that the folder has weights of its own, so that the tag may have been deleted.
    """
    if any(map(is_part, folder.files)):
        return _read_tag(folder)
    if "latest" in folder.files:
        tag = read_text(folder.store, folder.path("latest")).strip()
        if any(map(is_part, folder.child(tag).files)):
            return _read_tag(folder.child(tag))
        if not optional:
            raise folder.incomplete(NAME, [f"the files of {tag}, which `latest` names"])
    elif not optional and (tags := list(filter(_TAG.fullmatch, folder.folders))):
        raise folder.incomplete(NAME, [f"`latest` (or give the path of {tags[-1]})"])
    return None


def read_weights(folder: Folder) -> ForeignState:
    """Below ZeRO-3 the model's file is whole without the optimizer's."""
    return _read_tag(folder, with_optimizer=False)


def _unsupported(folder: Folder, what: str) -> CheckpointError:
    return CheckpointError(
        f"{printable(folder.where())} was saved by DeepSpeed with {what}, which anyshard cannot "
        "read. Load it with DeepSpeed, and save the engine with anyshard or without that feature"
    )


def _read_tag(folder: Folder, with_optimizer: bool = True) -> ForeignState:
    def read(name: str) -> Any:
        return read_torch(folder.store, folder.path(name), _ALLOWED)

    models = [found for name in folder.files if (found := _MODEL.fullmatch(name))]
    parts = [found for name in folder.files if (found := _OPTIMIZER.fullmatch(name))]
    split = [m[0] for m in (*models, *parts) if int(m[2])] + [
        *filter(_SPLIT.fullmatch, folder.files)
    ]
    if split:
        raise _unsupported(folder, f"tensor, pipeline or expert parallelism ({some(split, 1)})")
    stage3 = any(found[1] for found in models)
    first = f"zero_pp_rank_0_{WEIGHTS}" if stage3 else WEIGHTS
    folder.require(NAME, [first])
    model = read(first)
    if model.get("mp_world_size", 1) != 1:
        raise _unsupported(folder, "tensor or pipeline parallelism")
    weights, world = dict(model["module"]), dims([model["dp_world_size"]])[0]
    tree = {key: value for key, value in model.items() if key not in _OWN} | {"model": weights}
    if model.get("lr_scheduler") is not None:
        tree["scheduler"] = model["lr_scheduler"]
    contents = ForeignState(NAME, tree, keyed=False, step=dims([model["global_steps"]])[0])
    contents.world_size, contents.buffers = world, model.get("buffer_names") or ()
    if not 0 < world <= 1 << 20:
        raise ValueError(f"it claims {world} ranks")
    if not stage3 and not (with_optimizer and model.get("param_shapes")):
        if is_optimizer(model.get("optimizer")):
            tree["optimizer"] = model["optimizer"]
        return contents

    masters: dict[str, LazyTensor] = {}
    if model.get("param_shapes"):
        stem = parts[0][1] if parts else "zero_pp_rank_"
        names = [f"{stem}{rank}_mp_rank_00_optim_states.pt" for rank in range(world)]
        folder.require(NAME, names)
        ranks = [part["optimizer_state_dict"] for part in folder.each(read, names)]
        masters, tree["optimizer"] = _unflatten(folder, model["param_shapes"], ranks, stage3)
        stage = getattr(ranks[0].get("zero_stage"), "args", [ranks[0].get("zero_stage", 1)])[-1]
        contents.layout = f"ZeRO-{3 if stage3 else 2 if stage in (2, 'gradients') else 1}"
    if stage3:
        others = [f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in range(1, world)]
        folder.require(NAME, others)
        frozen = model.get("frozen_param_shapes")
        everyone = [model, *(folder.each(read, others) if frozen else ())]
        tree["model"] = weights = _gathered(everyone, masters)
    contents.masters = {
        name: master
        for name, master in masters.items()
        if name in weights and weights[name].dtype != master.dtype
    }
    return contents


def _gathered(ranks: list[Any], masters: dict[str, LazyTensor]) -> dict[str, Any]:
    """ZeRO-3 saves empty stand-ins. The weights are their masters, rounded as in training."""
    model = ranks[0]
    saved, buffers = model["module"], set(model.get("buffer_names") or ())
    whole = {
        name: master.cast(saved[name].dtype) for name, master in masters.items() if name in saved
    }
    for name, shape in (model.get("frozen_param_shapes") or {}).items():
        fragments = [rank["frozen_param_fragments"][name] for rank in ranks]
        runs = [Run(fragment, 0, prod(fragment.shape)) for fragment in fragments]
        whole[name] = from_runs(fragments[0].dtype, dims(shape), runs)
    shared = model.get("shared_params") or {}
    for name, first in shared.items() if isinstance(shared, dict) else shared:
        if (tensor := whole.get(first) or whole.get(name)) is not None:
            whole[name] = whole[first] = tensor
    # A parameter that is neither frozen nor in a group is not in the files at all.
    return {
        name: whole.get(name, value)
        for name, value in saved.items()
        if name in whole or name in buffers or getattr(value, "shape", None) != (0,)
    }


def _unflatten(
    folder: Folder, shapes: list[dict[str, Any]], ranks: list[Any], stage3: bool
) -> tuple[dict[str, LazyTensor], dict[str, Any]]:
    """The masters, and the optimizer's state dict by name."""
    counts = ranks[0]["partition_count"]
    counts = set(counts) if isinstance(counts, list) else {counts}
    if len(counts) != 1 or not 0 < (count := counts.pop()) <= len(ranks):
        raise _unsupported(folder, "groups that are partitioned differently")
    ranks = ranks[:count]  # any further ranks hold replicas
    inner = [rank["optimizer_state_dict" if stage3 else "base_optimizer_state"] for rank in ranks]
    if not all(map(is_optimizer, inner)):
        raise _unsupported(folder, "elastic_checkpoint, or a nested optimizer")
    flats = [
        rank["fp32_flat_groups" if stage3 else "single_partition_of_fp32_groups"] for rank in ranks
    ]
    if (
        any(not isinstance(flat, LazyTensor) for flat in flats[0])
        or "offloaded_tensors" in folder.folders
    ):
        raise _unsupported(folder, "its optimizer on NVMe")
    paddings = ranks[0].get("param_alignment_paddings")
    # To the optimizer, each flat partition is one parameter. ZeRO-3 may make several of a group.
    groups = [{**group, "params": []} for group in inner[0]["param_groups"]]
    ids = [(id_, groups[i]) for i, g in enumerate(inner[0]["param_groups"]) for id_ in g["params"]]
    masters, state = {}, {}
    for index, ((id_, group), named) in enumerate(zip(ids, shapes, strict=True)):
        partitions = [of_rank[index] for of_rank in flats]
        fields = [one["state"].get(id_, {}) for one in inner]
        own = [dims(shape) for shape in named.values()]
        sizes = [prod(partition.shape) for partition in partitions]
        cuts = _sliced(own, sizes) if stage3 else _joined(own, sizes, paddings and paddings[index])
        for name, cut in zip(named, cuts, strict=True):
            group["params"].append(name)
            masters[name] = cut(partitions)
            state[name] = {
                field: cut([one[field] for one in fields]) if _is_flat(field, value) else value
                for field, value in fields[0].items()
            }
    return masters, {"state": state, "param_groups": groups}


def _is_flat(field: str, value: Any) -> bool:
    return isinstance(value, LazyTensor) and bool(value.shape) and field != "step"


def _cut(shape: Shape, spans: list[tuple[int, int, int]]) -> Cut:
    """`spans` are a rank, a start in its partition and a count."""
    return lambda flats: from_runs(
        flats[0].dtype, shape, [Run(flats[rank], start, count) for rank, start, count in spans]
    )


def _sliced(shapes: list[Shape], sizes: list[int]) -> Iterator[Cut]:
    """ZeRO-3: every rank has an equal, padded slice of every parameter."""
    shares = [-(-prod(shape) // len(sizes)) for shape in shapes]
    if set(sizes) != {sum(shares)}:
        raise ValueError(f"partitions of {some(set(sizes))} elements should have {sum(shares)}")
    for shape, at, share in zip(shapes, accumulate(shares, initial=0), shares, strict=False):
        yield _cut(shape, [(rank, at, share) for rank in range(len(sizes))])


def _joined(shapes: list[Shape], sizes: list[int], paddings: list[int] | None) -> Iterator[Cut]:
    """ZeRO-1 and 2: the parameters lie end to end, and each rank has a stretch of that."""
    padded = [prod(s) + pad for s, pad in zip(shapes, paddings or [0] * len(shapes), strict=True)]
    if not 0 <= sum(sizes) - sum(padded) < 2 * len(sizes):
        raise ValueError(f"partitions of {sum(sizes)} elements in all should have {sum(padded)}")
    stretches = list(enumerate(zip(accumulate(sizes, initial=0), sizes, strict=False)))
    for shape, low in zip(shapes, accumulate(padded, initial=0), strict=False):
        high = low + prod(shape)
        spans = [
            (rank, max(low, at) - at, min(high, at + size) - max(low, at))
            for rank, (at, size) in stretches
            if at < high and low < at + size
        ]
        yield _cut(shape, spans)
