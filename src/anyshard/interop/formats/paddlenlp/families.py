"""The files of a unified checkpoint: one family each for weights, optimizer state and masters."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from anyshard.engine.read.source import StoredShard
from anyshard.errors import CheckpointError, printable
from anyshard.format.schema import damaged
from anyshard.interop.files import Folder, read_header, read_safetensors

NAME = "PaddleNLP"
INDEX = ".safetensors.index.json"
_OWN_FILE = re.compile(
    r"(peft_model|optimizer|master_weights)(-\d{5}-of-\d{5}|\.(tp|pp|shard|moe)\d\w*)\.safetensors"
)
_AXES = {"tp": "tensor", "pp": "pipeline", "shard": "sharding", "moe": "data"}


class Family(NamedTuple):
    """For each key, its whole tensor or its slices in the order of the tensor-parallel ranks."""

    slices: dict[str, list[StoredShard]]
    settings: dict[str, Any]  # its index file


def is_unified(folder: Folder) -> bool:
    if folder.first(f"optimizer{INDEX}", f"peft_model{INDEX}", f"master_weights{INDEX}"):
        return True
    weights = [n for n in folder.files if re.fullmatch(r"model(-.*)?\.safetensors", n)]
    if "config.json" not in folder.files or not weights:
        return any(map(_OWN_FILE.fullmatch, folder.files))
    # A config may outlive a conversion, so the files have the last word.
    return "paddlenlp_version" in folder.json("config.json", dict[str, Any]) and (
        read_header(folder.store, folder.path(weights[0]))[1].get("format") != "pt"
    )


def _headers(folder: Folder, names: list[str]) -> list[dict[str, StoredShard]]:
    """NumPy has no bfloat16, so PaddleNLP writes its bits as uint16."""
    folder.require(NAME, names)
    return [
        {k: replace(t, dtype="bfloat16") if t.dtype == "uint16" else t for k, t in found.items()}
        for found in folder.each(lambda n: read_safetensors(folder.store, folder.path(n)), names)
    ]


def read_family(folder: Folder, stem: str, arguments: Mapping[str, Any]) -> Family | None:
    index = folder.json(stem + INDEX, dict[str, Any]) if stem + INDEX in folder.files else {}
    if "weight_map" not in index:
        if any(name.startswith(f"{stem}-") and ".safetensors" in name for name in folder.files):
            raise folder.incomplete(NAME, [stem + INDEX])
        slices = _unmerged(folder, stem, arguments)
        if index and slices is None:
            raise folder.incomplete(NAME, [f"the {stem} files"])
        return None if slices is None else Family(slices, index)
    names = sorted(set(index["weight_map"].values()))
    files = dict(zip(names, _headers(folder, names), strict=True))
    for key, name in index["weight_map"].items():
        # Four-bit first moments are listed, but lie within the second ones.
        if key not in files[name] and f"{key}@scales" not in files[name]:
            raise damaged(folder.where(name), f"it lacks {key}, which the index places there")
    listed = index["weight_map"]
    slices = {
        key: [tensor]
        for name, tensors in files.items()
        for key, tensor in tensors.items()
        if listed.get(key.partition("@")[0]) == name
    }
    return Family(slices, index)


def _unmerged(
    folder: Folder, stem: str, arguments: Mapping[str, Any]
) -> dict[str, list[StoredShard]] | None:
    """A file for each rank, such as optimizer.tp01_shard02.safetensors."""
    places = {}
    for name in folder.files:
        if re.fullmatch(rf"{stem}(\.(_?(tp|pp|shard|moe)\d{{1,6}})+)?\.safetensors", name):
            found = re.findall(r"(tp|pp|shard|moe)(\d+)", name)
            places[name] = {axis: int(number) for axis, number in found}
    if not places:
        return None
    axes = [axis for axis in _AXES if any(axis in place for place in places.values())]
    counts = [
        max(
            int(arguments.get(f"{_AXES[axis]}_parallel_degree", 0)),
            *(place.get(axis, 0) + 1 for place in places.values()),
        )
        for axis in axes
    ]
    present = {tuple(place.get(axis) for axis in axes) for place in places.values()}
    for wanted in product(*map(range, counts)):
        if wanted not in present:
            suffix = "_".join(f"{axis}{n:02d}" for axis, n in zip(axes, wanted, strict=True))
            raise folder.incomplete(NAME, [f"{stem}.{suffix}.safetensors"])
    slices: dict[str, dict[int, StoredShard]] = {}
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
            slices.setdefault(key, {}).setdefault(place.get("tp", 0), tensor)
    return {key: [by_rank[rank] for rank in sorted(by_rank)] for key, by_rank in slices.items()}
