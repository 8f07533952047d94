"""The tensor files of a unified checkpoint: a family each for weights, masters and optimizer."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import msgspec

from anyshard.engine.read.source import StoredShard
from anyshard.errors import CheckpointError, printable
from anyshard.format import adam
from anyshard.format.foreign import CONFIG
from anyshard.format.schema import damaged
from anyshard.interop.files import Folder
from anyshard.interop.formats.tensorfiles import read_header

NAME = "PaddleNLP"
INDEX = ".safetensors.index.json"
SCHEDULER = "scheduler.pdparams"
AXES = {"tp": "tensor", "pp": "pipeline", "shard": "sharding", "moe": "data"}  # by their tags

_OWN_FILE = re.compile(
    r"(peft_model|optimizer|master_weights)(-\d{5}-of-\d{5}|\.(tp|pp|shard|moe)\d\w*)\.safetensors"
)
# Our names for the fields of optimizer state. The others differ only by the "_0".
FIELDS = {f"{theirs}_0": ours for theirs, ours in adam.FROM_PADDLE.items()}

# For each key, its whole tensor, or its shards in the order of the tensor-parallel ranks.
Tensors = dict[str, list[StoredShard]]


def is_unified(folder: Folder) -> bool:
    if folder.first(f"optimizer{INDEX}", f"peft_model{INDEX}", f"master_weights{INDEX}"):
        return True
    weights = folder.matching(r"model(-.*)?\.safetensors")
    if CONFIG not in folder.files or not weights:
        return bool(folder.matching(_OWN_FILE))
    # A config may outlive a conversion, so the files have the last word.
    return "paddlenlp_version" in folder.json(CONFIG, dict[str, Any]) and (
        read_header(folder, weights[0].string)[1].get("format") != "pt"
    )


def _headers(folder: Folder, names: list[str]) -> list[dict[str, StoredShard]]:
    """NumPy has no bfloat16, so PaddleNLP writes its bits as uint16."""
    folder.require(NAME, names)
    return [
        {k: replace(t, dtype="bfloat16") if t.dtype == "uint16" else t for k, t in found.items()}
        for found, _ in folder.each(lambda name: read_header(folder, name), names)
    ]


def read_all(
    folder: Folder, degrees: Mapping[str, int]
) -> tuple[Tensors, Tensors | None, Tensors | None]:
    """The weights, the masters and the optimizer's state. `degrees` counts ranks, by axis."""
    stem = "peft_model" if folder.matching("peft_model.*") else "model"
    model, _ = _read_family(folder, stem, degrees)
    optimizer, index = _read_family(folder, "optimizer", degrees)
    masters, _ = _read_family(folder, "master_weights", degrees)
    weights = masters if model is None else model  # skip_save_model_weight leaves only masters
    if weights is None:
        raise folder.incomplete(NAME, [f"model{INDEX}"])
    if index.get("master_weights") and masters is None:
        if any(shards[0].dtype != "float32" for shards in weights.values()):
            raise folder.incomplete(NAME, [f"master_weights{INDEX}"])
    return weights, masters, optimizer


def _read_family(
    folder: Folder, stem: str, degrees: Mapping[str, int]
) -> tuple[Tensors | None, dict[str, Any]]:
    """The tensors of the files that share a stem, if there are any, and their index."""
    index = folder.json(stem + INDEX, dict[str, Any]) if stem + INDEX in folder.files else {}
    if "weight_map" not in index:
        if folder.matching(rf"{stem}-.*\.safetensors.*"):
            raise folder.incomplete(NAME, [stem + INDEX])
        unmerged = _unmerged(folder, stem, degrees)
        if index and unmerged is None:
            raise folder.incomplete(NAME, [f"the {stem} files"])
        return unmerged, index
    listed = msgspec.convert(index["weight_map"], dict[str, str])
    names = sorted(set(listed.values()))
    files = dict(zip(names, _headers(folder, names), strict=True))
    for key, name in listed.items():
        # Four-bit first moments are listed, but lie within the second ones.
        if key not in files[name] and f"{key}@scales" not in files[name]:
            raise damaged(folder.where(name), f"it lacks {key}, which the index places there")
    return {
        key: [tensor]
        for name, tensors in files.items()
        for key, tensor in tensors.items()
        if listed.get(key.partition("@")[0]) == name
    }, index


def _unmerged(folder: Folder, stem: str, degrees: Mapping[str, int]) -> Tensors | None:
    """A file for each rank, such as optimizer.tp01_shard02.safetensors."""
    places = {}
    for file in folder.matching(rf"{stem}(\.(_?(tp|pp|shard|moe)\d{{1,6}})+)?\.safetensors"):
        found = re.findall(r"(tp|pp|shard|moe)(\d+)", file.string)
        places[file.string] = {axis: int(number) for axis, number in found}
    if not places:
        return None
    axes = [axis for axis in AXES if any(axis in place for place in places.values())]
    counts = [max(degrees[a], *(place.get(a, 0) + 1 for place in places.values())) for a in axes]
    present = {tuple(place.get(axis) for axis in axes) for place in places.values()}
    for wanted in product(*map(range, counts)):
        if wanted not in present:
            suffix = "_".join(f"{axis}{n:02d}" for axis, n in zip(axes, wanted, strict=True))
            raise folder.incomplete(NAME, [f"{stem}.{suffix}.safetensors"])
    shards: dict[str, dict[int, StoredShard]] = {}
    experts: dict[str, int] = {}
    for place, tensors in zip(places.values(), _headers(folder, list(places)), strict=True):
        for key, tensor in tensors.items():
            if experts.setdefault(key, place.get("moe", 0)) != place.get("moe", 0):
                raise CheckpointError(
                    f"several ranks' experts are named {printable(key)} in {folder.where()}, and "
                    "nothing records their global numbers. Resume in PaddleNLP, declare the "
                    "experts, and save with anyshard"
                )
            # Pipeline stages that share a parameter each keep the same state for it.
            shards.setdefault(key, {}).setdefault(place.get("tp", 0), tensor)
    return {key: [by_rank[rank] for rank in sorted(by_rank)] for key, by_rank in shards.items()}
