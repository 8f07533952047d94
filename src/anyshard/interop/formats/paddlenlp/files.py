"""The tensor files of a unified checkpoint: a family each for weights, masters and optimizer."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import msgspec

from anyshard.engine.read.source import StoredShard
from anyshard.errors import CheckpointError, printable, some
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
_NUMBERED = re.compile(r"(\w+)-\d{5}-of-(\d{5})\.safetensors")
_NUMBER = re.compile(r"(?<![^.])\d+\.")  # in a path
# Our names for the fields of optimizer state. The others differ only by the "_0".
FIELDS = {f"{theirs}_0": ours for theirs, ours in adam.FROM_PADDLE.items()}

# For each key, its whole tensor, or its shards in the order of the tensor-parallel ranks.
Tensors = dict[str, list[StoredShard]]
# The same for each expert-parallel rank that saved the key. Without experts that is rank 0.
ByRank = dict[str, dict[int, list[StoredShard]]]


def is_unified(folder: Folder) -> bool:
    if "pytorch_optim_group.bin" in folder.files:  # ColossalAI's, whose index is named alike
        return False
    if folder.first(f"optimizer{INDEX}", f"peft_model{INDEX}", f"master_weights{INDEX}"):
        return True
    weights = folder.matching(r"model(-.*)?\.safetensors")
    if CONFIG not in folder.files or not weights:
        return bool(folder.matching(_OWN_FILE))
    # A config may outlive a conversion, so the files have the last word.
    return "paddlenlp_version" in folder.json(CONFIG, dict[str, Any]) and (
        read_header(folder, weights[0].string)[1].get("format") != "pt"
    )


def refuse_parent(folder: Folder) -> None:
    """Raise for the folder above, whose optimizer files a later reader would take for its own."""
    if len(folder.folders) <= 8:
        if names := [name for name in folder.folders if folder.child(name).matching(_OWN_FILE)]:
            raise CheckpointError(
                f"{printable(folder.where())} is no checkpoint itself, but holds {NAME}'s. Give "
                f"the path of one: {some(names)}"
            )


def _headers(folder: Folder, names: list[str]) -> list[dict[str, StoredShard]]:
    """NumPy has no bfloat16, so PaddleNLP writes its bits as uint16."""
    folder.require(NAME, names)
    return [
        {k: replace(t, dtype="bfloat16") if t.dtype == "uint16" else t for k, t in found.items()}
        for found, _ in folder.each(lambda name: read_header(folder, name), names)
    ]


def read_all(
    folder: Folder, degrees: Mapping[str, int], expert_parallel: bool | None
) -> tuple[ByRank, ByRank | None, ByRank | None]:
    """The weights, the masters and the optimizer's state. `degrees` counts ranks, by axis.

    `expert_parallel` is None if the training arguments are not there to say.
    """
    stem = "peft_model" if folder.matching("peft_model.*") else "model"
    families = _Families(folder, degrees, expert_parallel)
    model, _ = families.read(stem)
    optimizer, index = families.read("optimizer")
    masters, _ = families.read("master_weights")
    weights = masters if model is None else model  # skip_save_model_weight leaves only masters
    if weights is None:
        raise folder.incomplete(NAME, [f"model{INDEX}"])
    if index.get("master_weights") and masters is None:
        if any(s[0].dtype != "float32" for ranks in weights.values() for s in ranks.values()):
            raise folder.incomplete(NAME, [f"master_weights{INDEX}"])
    return weights, masters, optimizer


class _Families:
    """Reads the files that share a stem. The weights come first, since they show the experts."""

    def __init__(
        self, folder: Folder, degrees: Mapping[str, int], expert_parallel: bool | None
    ) -> None:
        self._folder, self._degrees, self._expert_parallel = folder, degrees, expert_parallel
        self._expert_ranks = degrees["moe"] if expert_parallel else 1

    def read(self, stem: str) -> tuple[ByRank | None, dict[str, Any]]:
        """The family's tensors, if there are any, and its index."""
        folder = self._folder
        index = folder.json(stem + INDEX, dict[str, Any]) if stem + INDEX in folder.files else {}
        if "weight_map" in index:
            return self._merged(msgspec.convert(index["weight_map"], dict[str, str])), index
        if folder.matching(rf"{stem}-.*\.safetensors.*"):
            raise folder.incomplete(NAME, [stem + INDEX])
        unmerged = _unmerged(folder, stem, self._degrees)
        if index and unmerged is None:
            raise folder.incomplete(NAME, [f"the {stem} files"])
        return unmerged, index

    def _merged(self, listed: dict[str, str]) -> ByRank:
        """The index names one file for each key, even if several ranks' experts share the key."""
        series = [] if self._expert_parallel is False else _series(listed.values())
        if not self._expert_parallel or self._expert_ranks == 1:
            series = [name for name in series if name in self._folder.files]
        names = sorted({*listed.values(), *series})
        files = dict(zip(names, _headers(self._folder, names), strict=True))
        for key, name in listed.items():
            # Four-bit first moments are listed, but lie within the second ones.
            if key not in files[name] and f"{key}@scales" not in files[name]:
                where = self._folder.where(name)
                raise damaged(where, f"it lacks {key}, which the index places there")
        if self._expert_parallel is not False and self._expert_ranks == 1:
            # Pipeline stages may share an embedding too, but that has no number.
            copies = Counter(k for name in series for k in files[name] if _NUMBER.search(k))
            self._expert_ranks = max(copies.values(), default=1)
        # The files are in the order of the ranks, in which the experts' axis is the slowest.
        ranks = {name: i * self._expert_ranks // len(series) for i, name in enumerate(series)}
        family: ByRank = {}
        for name, tensors in files.items():
            for key, tensor in tensors.items():
                rank, home = ranks.get(name, 0), listed.get(key.partition("@")[0])
                if home == name or (home is not None and ranks.get(home, 0) != rank):
                    family.setdefault(key, {}).setdefault(rank, [tensor])
        return family


def _series(names: Iterable[str]) -> list[str]:
    """All the files "model-0000i-of-0000N.safetensors", of which these are some."""
    found = {_NUMBERED.fullmatch(name) for name in names}
    kinds = {match and (match[1], int(match[2])) for match in found}
    if len(kinds) != 1 or (kind := kinds.pop()) is None:
        return []
    stem, count = kind
    return [f"{stem}-{i:05d}-of-{count:05d}.safetensors" for i in range(1, count + 1)]


def _unmerged(folder: Folder, stem: str, degrees: Mapping[str, int]) -> ByRank | None:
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
    shards: dict[tuple[str, int], dict[int, StoredShard]] = {}
    for place, tensors in zip(places.values(), _headers(folder, list(places)), strict=True):
        for key, tensor in tensors.items():
            # Pipeline stages that share a parameter each keep the same state for it.
            shards.setdefault((key, place.get("moe", 0)), {}).setdefault(place.get("tp", 0), tensor)
    family: ByRank = {}
    for (key, rank), slices in shards.items():
        family.setdefault(key, {})[rank] = [slices[at] for at in sorted(slices)]
    return family
