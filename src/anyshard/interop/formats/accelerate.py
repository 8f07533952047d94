"""Folders of `accelerator.save_state`: a file for each model, optimizer and scheduler.

The files are numbered in the order of `accelerator.prepare`. The first of each kind gets the usual
key, and the others "model_1", "optimizer_1" and so on.
"""

from functools import cache, partial
from typing import Any

import msgspec

from anyshard.errors import CheckpointError, CorruptCheckpointError
from anyshard.format.foreign import DCP_METADATA, TRAINER_STATE
from anyshard.interop.contents import ForeignState, PerRank
from anyshard.interop.files import Folder, required
from anyshard.interop.formats import dcp, huggingface, tensorfiles
from anyshard.interop.formats.base import Format
from anyshard.interop.pickles.refused import Refused
from anyshard.interop.source import ForeignSource, small_tensor, source_of
from anyshard.interop.tensors import LazyTensor
from anyshard.interop.translate.numbered import numbered_key

NAME = "Accelerate"

_NUMBER = r"(?:_(\d{1,4}))?"
# By kind. Where a part has several files, the last pattern wins, as in Accelerate.
_FILES = {
    "model": (rf"pytorch_model(?:_fsdp)?{_NUMBER}\.bin", rf"model{_NUMBER}\.safetensors"),
    "optimizer": (rf"optimizer{_NUMBER}\.bin",),
    "scheduler": (rf"scheduler{_NUMBER}\.bin",),
}
_FSDP_FOLDERS = {"model": "pytorch_model_fsdp_", "optimizer": "optimizer_"}
_GENERATORS = {
    "python": "random_state",
    "numpy": "numpy_random_seed",
    "torch": "torch_manual_seed",
    "cuda": "torch_cuda_manual_seed",
}


def read_folder(folder: Folder) -> ForeignSource | None:
    places = {kind: _places(folder, kind) for kind in _FILES}
    ranks = len(folder.matching(r"random_states_\d+\.pkl"))
    several = any(number for found in places.values() for number in found)
    if TRAINER_STATE in folder.files or not places["model"] or not (ranks or several):
        return None
    state = ForeignState(NAME, {}, keyed=False)
    if places["model"].get(0) in folder.files:
        state = huggingface.read_model(folder) or state
    state.format, state.numbered = NAME, True
    for kind, found in places.items():
        if lacking := set(range(len(found))) - found.keys():
            raise folder.incomplete(NAME, [f"the file of {numbered_key(kind, min(lacking))}"])
        for number, name in sorted(found.items()):
            if numbered_key(kind, number) not in state.tree:
                state.tree[numbered_key(kind, number)] = _read_part(folder, name, kind, state)
    for file in folder.matching(r"(scaler)\.pt|(custom_checkpoint_\d+)\.pkl"):
        state.tree[file[1] or file[2]] = _read_value(folder, file.string)
    _add_generators(folder, state, ranks)
    return source_of(folder, state)


def _places(folder: Folder, kind: str) -> dict[int, str]:
    """The file or the folder of each part of a kind, by its number."""
    files = (found for pattern in _FILES[kind] for found in folder.matching(pattern))
    places = {int(found[1] or 0): found.string for found in files}
    if prefix := _FSDP_FOLDERS.get(kind):
        for name in folder.folders:
            if name.startswith(prefix) and (number := name.removeprefix(prefix)).isdecimal():
                places[int(number)] = name
    return places


def _read_part(folder: Folder, name: str, kind: str, state: ForeignState) -> Any:
    if name in folder.files:
        state.ordered = state.ordered and not name.endswith(".safetensors")
        return _read_value(folder, name)
    part = dcp.read_state(folder.child(name))
    if part is None:
        raise folder.child(name).incomplete(dcp.NAME, [DCP_METADATA])
    state.world_size = part.world_size
    return required(part.tree, kind)


def _read_value(folder: Folder, name: str) -> Any:
    """A file that holds an object of an unknown class spoils only its own key."""
    try:
        return tensorfiles.read_tensors(folder, name).value
    except CorruptCheckpointError:
        raise
    except CheckpointError as error:
        return Refused(error)


def _add_generators(folder: Folder, state: ForeignState, ranks: int) -> None:
    names = [f"random_states_{rank}.pkl" for rank in range(ranks)]
    if not names or not folder.files.keys() >= set(names) or state.world_size not in (1, ranks):
        return  # each node kept its own ranks' files

    @cache
    def states(rank: int) -> dict[Any, Any]:
        return msgspec.convert(tensorfiles.read_tensors(folder, names[rank]).value, dict)

    def generator(name: str, rank: int) -> Any:
        value = required(states(rank), _GENERATORS[name])
        if name in ("python", "numpy"):
            return value
        if isinstance(value, list) and value:  # one for each device of the node
            value = value[rank % len(value)]
        return small_tensor(folder, msgspec.convert(value, LazyTensor))

    try:
        saved = [name for name, key in _GENERATORS.items() if key in states(0)]
    except CheckpointError:
        return  # Accelerate does without them too. A state that has "rng" is told of its absence.
    state.world_size = ranks
    state.tree["rng"] = {name: PerRank(partial(generator, name)) for name in saved}


FORMAT = Format(NAME, read_folder)
