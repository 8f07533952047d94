"""Looks for the signs that a rank's file is missing from DCP's Hugging Face shards.

Without the last rank's file, the others look like those of a smaller model from fewer ranks. Only
a `config.json` or the live model shows that.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from anyshard.engine.read.source import Source
from anyshard.errors import CorruptCheckpointError, StateMismatchError, printable
from anyshard.interop.files import Folder, MalformedError
from anyshard.interop.formats.dcp.chunk_files import Chunk
from anyshard.interop.tensors import LazyTensor
from anyshard.layout import Shape, tiles

NAME = "Hugging Face (DCP shards)"

_EMBEDDING = "model.embed_tokens.weight"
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
    if _is_smaller(shape, [config.get("vocab_size"), config.get("hidden_size")]):
        reason = f"{_EMBEDDING} is only {shape}, smaller than config.json says"
        raise folder.incomplete(NAME, [f"a later rank's file: {reason}"])
    layers = {int(found[1]) for fqn in tensors if (found := _LAYER.match(fqn))}
    if layers and _is_smaller([len(layers)], [config.get("num_hidden_layers")]):
        reason = f"there are {len(layers)} layers, fewer than config.json says"
        raise folder.incomplete(NAME, [f"a later rank's file: {reason}"])


def _is_smaller(shape: Sequence[int], expected: Sequence[object]) -> bool:
    """Whether it could be the beginning of a tensor of the `expected` shape, and not all of it."""
    sizes = [size for size in expected if type(size) is int]
    if len(sizes) != len(shape) or sizes == list(shape):
        return False
    return all(ours <= theirs for ours, theirs in zip(shape, sizes, strict=True))


def find_doubt(folder: Folder, files: Sequence[RankFile]) -> str:
    """Why a file is probably missing, though a save might leave just these. Empty if none is."""
    if all(file.shard == 1 for file in files):
        reason = "it has only the first rank's files"
    elif lacking := _lacking_part(files):
        reason = f"it lacks {lacking}, which that rank's peers have"
    else:
        return ""
    return (
        f"{printable(folder.where())} may hold only parts of its tensors: {reason}, and DCP "
        "records neither the number of ranks nor a tensor's whole shape. Bring back what is "
        "missing. If nothing is, load it into the model, which checks the shapes, and save that"
    )


def _lacking_part(files: Sequence[RankFile]) -> str | None:
    """Ranks that split any tensor among them usually split some in every part."""
    holders: dict[str, set[int]] = defaultdict(set)
    writers: dict[int, set[int]] = defaultdict(set)  # by part
    unfinished: dict[int, set[str]] = defaultdict(set)  # by part: tensors that may go on
    for file in files:
        writers[file.part].add(file.shard)
        for fqn, chunk in file.chunks.items():
            holders[fqn].add(file.shard)
            if chunk.box.shape:
                unfinished[file.part].add(fqn)
    for file in files:  # an empty chunk lies past the end of its tensor
        unfinished[file.part] -= {fqn for fqn, chunk in file.chunks.items() if not chunk.box.size}
    for peers in {frozenset(shards) for shards in holders.values()}:
        for part, shards in writers.items():
            if unfinished[part] and peers & shards and peers - shards:
                return _file_name(min(peers - shards), part, files[0].parts)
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
