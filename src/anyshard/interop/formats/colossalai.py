"""ColossalAI's folders: one for the model, and one for the optimizer."""

import json
import re
from collections import defaultdict
from functools import partial
from typing import Any

from anyshard.errors import CheckpointError, printable, some
from anyshard.format.schema import damaged
from anyshard.interop.contents import ForeignState, step_in
from anyshard.interop.files import Folder, read_text
from anyshard.interop.formats.huggingface import read_model
from anyshard.interop.pickles.unpickle import unpickle
from anyshard.interop.shards import Index, Loaded, read_file, read_shards
from anyshard.interop.source import small_tensor

NAME = "ColossalAI"

_INDEX = re.compile(r".*optim.*\.index\.json")
_PART = re.compile(r".*pytorch_optim.*|optimizer.*-\d{5}\.safetensors")
_FLAT_KEY = re.compile(r"state[.-](.+)[.-](\w+)")
_MODELS = ("model", "modeling")


def is_optimizer_index(name: str) -> bool:
    return bool(_INDEX.fullmatch(name))


def read_optimizer_index(folder: Folder, name: str) -> ForeignState:
    index = folder.json(name, Index)
    groups = (index.metadata or {}).get("param_groups")
    if not isinstance(groups, str):
        raise damaged(folder.where(name), "it does not name the file of the parameter groups")
    folder.require(NAME, [groups, *index.weight_map.values()])
    state: dict[Any, Any] = {}
    for shard, loaded in read_shards(folder, NAME, index).items():
        for id_, fields in _states(folder, shard, loaded).items():
            if index.weight_map.get(str(id_)) == shard:
                state[id_] = fields
    if lacking := sorted(index.weight_map.keys() - map(str, state)):
        raise damaged(folder.where(name), f"no file has the state of parameter {some(lacking)}")
    optimizer = {"state": state, "param_groups": read_file(folder, groups).value}
    return ForeignState(NAME, {"optimizer": optimizer}, keyed=False)


def _states(folder: Folder, name: str, loaded: Loaded) -> dict[Any, Any]:
    """Asynchronous saves flatten the state into safetensors, and pickle what is no tensor."""
    if loaded.metadata is None:
        return dict(loaded.value)
    pickled = json.loads(loaded.metadata.get("non_tensor_keys", "[]"))
    states: dict[Any, dict[str, Any]] = defaultdict(dict)
    for key, value in loaded.value.items():
        if not (found := _FLAT_KEY.fullmatch(key)):
            raise ValueError(f"{key} is no parameter's state")
        if key in pickled:
            value = unpickle(small_tensor(folder, value), folder.where(name))
        states[int(found[1]) if found[1].isdecimal() else found[1]][found[2]] = value
    return states


def _read_optimizer(folder: Folder) -> ForeignState | None:
    if not any(map(_PART.fullmatch, folder.files)):
        return None
    if name := next(filter(is_optimizer_index, folder.files), None):
        return read_optimizer_index(folder, name)
    raise folder.incomplete(NAME, ["pytorch_optim.bin.index.json"])


def read_optimizer_folder(folder: Folder) -> ForeignState | None:
    """The model's files may be in the same folder."""
    optimizer = _read_optimizer(folder)
    if optimizer is None or not any("model" in name for name in folder.files):
        return optimizer
    return _together(read_model(folder), optimizer)


def read_parent(folder: Folder) -> ForeignState | None:
    """The subfolders' names are the user's choice, so it goes by what is in them."""
    if len(folder.folders) > 8:
        return None
    children = {name: folder.child(name) for name in folder.folders}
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
        raise children["optimizer"].incomplete(NAME, ["pytorch_optim.bin.index.json"])
    contents = _together(next(iter(models.values()), None), next(iter(optimizers.values()), None))
    for name in models:
        contents.assets = partial(_descriptions, children[name])
    if "lr_scheduler" in folder.files:
        contents.tree["scheduler"] = read_file(folder, "lr_scheduler").value
    if "running_states.json" in folder.files:
        contents.step = step_in(folder.json("running_states.json", dict[str, Any]))
    return contents


def _descriptions(folder: Folder) -> dict[str, bytes]:
    names = [name for name in ("config.json", "generation_config.json") if name in folder.files]
    return {name: read_text(folder.store, folder.path(name)).encode() for name in names}


def _together(model: ForeignState | None, optimizer: ForeignState | None) -> ForeignState:
    contents = model or ForeignState(NAME, {}, keyed=False)
    if optimizer is not None:
        contents.format = NAME
        contents.tree |= optimizer.tree
    return contents
