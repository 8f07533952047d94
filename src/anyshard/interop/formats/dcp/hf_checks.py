"""Looks for the signs that a rank's file is missing from DCP's Hugging Face shards.

Without the last rank's file, the others look like those of a smaller model from fewer ranks. Only
a `config.json` or the live model shows that, so whoever reads them without a model is warned.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from anyshard.engine.read.source import Source
from anyshard.errors import CorruptCheckpointError, StateMismatchError, printable
from anyshard.interop.files import Folder, MalformedError
from anyshard.interop.formats.dcp.chunk_files import Chunk
from anyshard.interop.tensors import LazyTensor
from anyshard.layout import Shape, tiles

NAME = "Hugging Face (DCP shards)"

_EMBEDDING = "model.embed_tokens.weight"
_FIRST_MLP = "model.layers.0.mlp.down_proj.weight"
# By FQN, the keys of config.json that give a tensor's shape.
_CONFIGURED = {
    _EMBEDDING: ("vocab_size", "hidden_size"),
    "lm_head.weight": ("vocab_size", "hidden_size"),
    _FIRST_MLP: ("hidden_size", "intermediate_size"),
}
_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")


class RankFile(NamedTuple):
    """The file `shard-<shard>-model-<part>-of-<parts>.safetensors`. All count from 1.

    `shard` stands for the rank, and `part` is the index that `fqn_to_index_mapping` gave.
    """

    shard: int
    part: int
    parts: int
    chunks: dict[str, Chunk]


def _file_name(shard: int | None, part: int | None, parts: int) -> str:
    first, second = ("*" if number is None else f"{number:05d}" for number in (shard, part))
    return f"shard-{first}-model-{second}-of-{parts:05d}.safetensors"


def require_numbers(folder: Folder, files: Sequence[RankFile]) -> None:
    """There must be a file of each rank below the last, and of each part."""
    parts = files[0].parts
    if any(file.parts != parts for file in files):
        raise MalformedError("it has the files of several saves")
    shards, present = {file.shard for file in files}, {file.part for file in files}
    missing = [_file_name(n, None, parts) for n in range(1, max(shards)) if n not in shards]
    missing += [_file_name(None, n, parts) for n in range(1, parts + 1) if n not in present]
    if missing:
        raise folder.incomplete(NAME, missing)


def require_whole_tensors(
    folder: Folder, tensors: Mapping[str, LazyTensor], config: Mapping[str, Any]
) -> None:
    """The chunks must fill each tensor, and be as much as the config describes."""
    for fqn, tensor in tensors.items():
        if not tiles([shard.box for shard in tensor.shards], tensor.shape):
            raise CorruptCheckpointError(
                f"the ranks' parts of {printable(fqn)} in {printable(folder.where())} leave a gap "
                "or overlap. Bring back the rank's file that is missing, or remove the files of "
                "another save"
            )
    if _EMBEDDING not in tensors:
        return
    shape = tensors[_EMBEDDING].shape
    if _is_smaller(shape, [config.get(key) for key in _CONFIGURED[_EMBEDDING]]):
        reason = f"{_EMBEDDING} is only {shape}, smaller than config.json says"
        raise folder.incomplete(NAME, [f"a later rank's file: {reason}"])
    layers = _count_layers(tensors)
    if layers and _is_smaller([layers], [config.get("num_hidden_layers")]):
        reason = f"there are {layers} layers, fewer than config.json says"
        raise folder.incomplete(NAME, [f"a later rank's file: {reason}"])


def _count_layers(tensors: Mapping[str, LazyTensor]) -> int:
    return len({int(found[1]) for fqn in tensors if (found := _LAYER.match(fqn))})


def _is_smaller(shape: Sequence[int], expected: Sequence[object]) -> bool:
    """Whether it could be the beginning of a tensor of the `expected` shape, and not all of it."""
    sizes = [size for size in expected if type(size) is int]
    if len(sizes) != len(shape) or sizes == list(shape):
        return False
    return all(ours <= theirs for ours, theirs in zip(shape, sizes, strict=True))


class Doubt(NamedTuple):
    """Why the tensors may be cut short. `is_likely` if a save seldom leaves just these files."""

    message: str
    is_likely: bool


def find_doubt(
    folder: Folder,
    files: Sequence[RankFile],
    tensors: Mapping[str, LazyTensor],
    config: Mapping[str, Any],
) -> Doubt:
    start = (
        f"{printable(folder.where())} may hold only parts of its tensors, since DCP records "
        "neither the number of ranks nor a tensor's whole shape"
    )
    whole = {
        fqn
        for fqn, keys in _CONFIGURED.items()
        if fqn in tensors and tensors[fqn].shape == tuple(map(config.get, keys))
    }
    # FSDP would split the embedding, tensor parallelism the MLP, and a pipeline the layers.
    has_layers = _count_layers(tensors) == config.get("num_hidden_layers")
    is_as_configured = {_EMBEDDING, _FIRST_MLP} <= whole and has_layers
    ranks = max(file.shard for file in files)
    if ranks == 1 and not is_as_configured:
        reason = "It has only the first rank's files"
    elif lacking := _lacking_part(files, whole):
        reason = f"It lacks {lacking}, which that rank's peers have"
    else:
        last = _file_name(ranks, None, files[0].parts)
        return Doubt(f"{start}. Check that {last} is the last rank's", is_likely=False)
    cure = (
        "Bring back what is missing. If nothing is, load it into the model with anyshard.load, "
        "which checks the shapes, and save that"
    )
    return Doubt(f"{start}. {reason}. {cure}", is_likely=True)


def _lacking_part(files: Sequence[RankFile], whole: Collection[str]) -> str | None:
    """Ranks that split any tensor among them usually split some in every part."""
    holders: dict[str, set[int]] = defaultdict(set)
    finished = set(whole)
    for file in files:
        for fqn, chunk in file.chunks.items():
            holders[fqn].add(file.shard)
            if not chunk.box.shape or not chunk.box.size:  # an empty chunk lies past the end
                finished.add(fqn)
    parts: dict[int, set[str]] = defaultdict(set)
    writers: dict[int, set[int]] = defaultdict(set)  # by part
    for file in files:
        parts[file.part] |= file.chunks.keys() - finished
        writers[file.part].add(file.shard)
    for peers in {frozenset(shards) for shards in holders.values()}:
        for part, fqns in parts.items():
            # Where ranks have replicas, as under HSDP, another rank may have written a chunk.
            counts = [len(holders[fqn]) for fqn in fqns if holders[fqn] & peers]
            if counts and max(counts) < len(peers) and (absent := peers - writers[part]):
                return _file_name(min(absent), part, files[0].parts)
    return None


def require_live_shapes(source: Source, live: Mapping[str, Shape]) -> None:
    """The usual error for another shape would advise leaving the tensor out."""
    for name, shape in live.items():
        entry = source.entries.get(name)
        if entry is not None and _is_smaller(entry.shape, shape):
            raise StateMismatchError(
                f"the files in {printable(source.path)} have only {entry.shape} of "
                f"{printable(name)}, which is {shape} here. If this is the model that was saved, "
                "a later rank's file is missing: bring it back"
            )
