"""ColossalAI's folders: one for the model, and one for the optimizer."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import msgspec

from anyshard.engine.read.source import StateOutline
from anyshard.errors import CheckpointError, printable, some
from anyshard.format.adam import STEP
from anyshard.format.foreign import CONFIG
from anyshard.format.manifest import MANIFEST
from anyshard.format.schema import damaged
from anyshard.interop.contents import ForeignState, step_in
from anyshard.interop.files import Folder, MalformedError, expecting, parse_json, required
from anyshard.interop.formats.base import Format
from anyshard.interop.formats.huggingface import read_model
from anyshard.interop.formats.tensorfiles import FileIndex, TensorFile, read_listed, read_tensors
from anyshard.interop.pickles.unpickle import unpickle
from anyshard.interop.source import ForeignSource, small_tensor, source_of
from anyshard.interop.tensors import LazyTensor, unflatten
from anyshard.interop.translate.fitting import merged
from anyshard.layout import Shape

NAME = "ColossalAI"

_INDEX = re.compile(r".*optim.*\.index(\..+)?\.json")  # a `prefix` goes before ".json"
_USUAL_INDEX = "pytorch_optim.bin.index.json"
_PART = re.compile(r".*pytorch_optim.*|optimizer.*-\d{5}\.safetensors")
_FLAT_KEY = re.compile(r"state[.-](.+)[.-](\w+)")
_MODELS = ("model", "modeling")


def read_folder(folder: Folder) -> ForeignSource | None:
    """An optimizer's folder. The model's files may be in it too."""
    if (optimizer := _read_optimizer(folder)) is None:
        return None
    model = read_model(folder) if any("model" in name for name in folder.files) else None
    return _source(folder, _together(model, optimizer))


def _source(
    folder: Folder, state: ForeignState, file: str | None = None, live: Sequence[StateOutline] = ()
) -> ForeignSource:
    shaped = state
    if live and "optimizer" in state.tree:
        with expecting(NAME, folder.where(file)):
            optimizer = _unflattened(state.tree["optimizer"], live)
        shaped = replace(state, tree={**state.tree, "optimizer": optimizer})
    source = source_of(folder, shaped, file, live)
    source.refit = partial(_source, folder, state, file)
    return source


def _unflattened(optimizer: dict[str, Any], live: Sequence[StateOutline]) -> dict[str, Any]:
    """Under ZeRO, the state of an expert that only one rank has is saved flat. Give it its shape.

    That takes a live optimizer with the saved one's groups. Any misfit is reported later.
    """
    if len(live[0].groups) != 1:
        return optimizer
    (groups,), shapes = live[0].groups.values(), merged(live).shapes
    saved = [required(group, "params", list) for group in optimizer["param_groups"]]
    state = dict(optimizer["state"])
    for ids, group in zip(saved, groups, strict=False):
        names = [name for name, _ in group]
        if len(ids) != len(names):  # only one of the two has its frozen parameters
            ids = [id_ for id_ in ids if type(id_) is int and state.get(id_)]
            names = [name for name, trainable in group if trainable]
        for id_, name in zip(ids, names, strict=False):
            if type(id_) is int and isinstance(state.get(id_), dict) and name in shapes:
                state[id_] = {k: _shaped(k, v, shapes[name]) for k, v in state[id_].items()}
    return {**optimizer, "state": state}


def _shaped(field: str, value: Any, shape: Shape) -> Any:
    if not isinstance(value, LazyTensor) or value.view is None:
        return value
    if field == STEP and value.shape == shape and prod(shape) == 1:  # Gemini reshapes it
        return unflatten((), [(value, 0, 1)], value.dtype)
    if field != STEP and len(shape) > 1 and value.shape == (prod(shape),):
        return unflatten(shape, [(value, 0, prod(shape))], value.dtype)
    return value


def read_file(folder: Folder, name: str) -> ForeignSource | None:
    """An optimizer's index, or the one file that an asynchronous save without shards makes."""
    if _INDEX.fullmatch(name):
        return _source(folder, _read_index(folder, name), name)
    if not name.endswith(".safetensors"):
        return None
    file = read_tensors(folder, name)
    if "non_tensor_keys" not in (file.metadata or {}) or "param_groups" not in file.value:
        return None
    states = dict(file.value)
    groups = unpickle(small_tensor(folder, states.pop("param_groups")), folder.where(name))
    state = _states(folder, name, TensorFile(states, file.metadata))
    tree = {"optimizer": {"state": dict(state), "param_groups": groups}}
    return source_of(folder, ForeignState(NAME, tree, keyed=False), name)


def _read_index(folder: Folder, name: str) -> ForeignState:
    index = folder.json(name, FileIndex)
    groups = (index.metadata or {}).get("param_groups")
    if not isinstance(groups, str):
        raise damaged(folder.where(name), "it does not name the file of the parameter groups")
    folder.require(NAME, [groups, *index.weight_map.values()])
    state: dict[Any, Any] = {}
    for file_name, file in read_listed(folder, NAME, index).items():
        for id_, fields in _states(folder, file_name, file).items():
            if index.weight_map.get(str(id_)) == file_name:
                state[id_] = fields
    if lacking := sorted(index.weight_map.keys() - map(str, state)):
        raise damaged(folder.where(name), f"no file has the state of parameter {some(lacking)}")
    optimizer = {"state": state, "param_groups": read_tensors(folder, groups).value}
    return ForeignState(NAME, {"optimizer": optimizer}, keyed=False)


def _states(folder: Folder, name: str, file: TensorFile) -> dict[Any, Any]:
    """Asynchronous saves flatten the state into safetensors, and pickle what is no tensor."""
    if file.metadata is None:
        return dict(file.value)
    listed = msgspec.convert(file.metadata.get("non_tensor_keys", "[]"), str)
    pickled = parse_json(listed, list[str], folder.where(name))
    states: dict[Any, dict[str, Any]] = defaultdict(dict)
    for key, value in file.value.items():
        if not (found := _FLAT_KEY.fullmatch(key)):
            raise MalformedError(f"{key} is no parameter's state")
        if key in pickled:
            value = unpickle(small_tensor(folder, value), folder.where(name))
        states[int(found[1]) if found[1].isdecimal() else found[1]][found[2]] = value
    return states


def _read_optimizer(folder: Folder) -> ForeignState | None:
    if not folder.matching(_PART):
        return None
    indexes = [found.string for found in folder.matching(_INDEX)]
    if not indexes:
        raise folder.incomplete(NAME, [_USUAL_INDEX])
    if len(indexes) > 1:
        raise CheckpointError(
            f"{printable(folder.where())} holds several optimizers. Give the path of one of "
            f"their indexes: {some(indexes)}"
        )
    return _read_index(folder, indexes[0])


def read_parent(folder: Folder) -> ForeignSource | None:
    """The folder above the two. Their names are the user's choice, so their files decide."""
    if len(folder.folders) > 8:
        return None
    children = {name: folder.child(name) for name in folder.folders}
    if "optimizer" in children and MANIFEST in children["optimizer"].files:
        raise CheckpointError(
            f"{printable(folder.where())} holds separate checkpoints ({some(children)}). Load "
            "their folders one by one"
        )
    optimizers = {n: found for n, child in children.items() if (found := _read_optimizer(child))}
    usual = [name for name in _MODELS if name in children]
    others = usual or [name for name in children if optimizers and name not in optimizers]
    models = {name: found for name in others if (found := read_model(children[name]))}
    if len(models) > 1 or len(optimizers) > 1:
        raise CheckpointError(
            f"{printable(folder.where())} holds several models or optimizers "
            f"({some([*models, *optimizers])}). Load their folders one by one"
        )
    if not models and not optimizers:
        return None
    if usual and not models:
        raise children[usual[0]].incomplete(NAME, ["the model's index and shards"])
    if "optimizer" in children and not optimizers:
        raise children["optimizer"].incomplete(NAME, [_USUAL_INDEX])
    state = _together(next(iter(models.values()), None), next(iter(optimizers.values()), None))
    for name in models:
        state.assets = partial(_descriptions, children[name])
    if "lr_scheduler" in folder.files:
        state.tree["scheduler"] = read_tensors(folder, "lr_scheduler").value
    if "running_states.json" in folder.files:
        state.step = step_in(folder.json("running_states.json", dict[str, Any]))
    return _source(folder, state)


def _descriptions(folder: Folder) -> dict[str, bytes]:
    names = [name for name in (CONFIG, "generation_config.json") if name in folder.files]
    return {name: folder.text(name).encode() for name in names}


def _together(model: ForeignState | None, optimizer: ForeignState | None) -> ForeignState:
    state = model or ForeignState(NAME, {}, keyed=False)
    if optimizer is not None:
        state.format = NAME
        state.tree |= optimizer.tree
    return state


FORMAT = Format(NAME, read_folder, read_file)
PARENT_FORMAT = Format(NAME, read_parent)
