"""Hugging Face's model folders, and the checkpoints of its Trainer and of Accelerate."""

import re
from functools import cache, partial
from typing import Any

import msgspec

from anyshard.format.schema import Count
from anyshard.interop.contents import ForeignState, PerRank
from anyshard.interop.files import Folder
from anyshard.interop.formats.dcp import read_dcp
from anyshard.interop.formats.deepspeed import read_deepspeed
from anyshard.interop.shards import INDEX_SUFFIX, Index, read_file, read_indexed
from anyshard.interop.source import small_tensor

NAME = "Hugging Face"

MODELS = [
    name + suffix
    for name in (
        *("model.safetensors", "pytorch_model.bin", "pytorch_model_fsdp.bin"),
        *("adapter_model.safetensors", "adapter_model.bin"),
        *("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
    )
    for suffix in ("", INDEX_SUFFIX)
]
_SHARD = re.compile(r"(.+?)(-stage-\d+-shard)?-\d{5}(-of-\d{5})?\.(safetensors|bin)")
_STATE = "trainer_state.json"
_BESIDE = {
    "optimizer": ("optimizer.pt", "optimizer.bin"),
    "scheduler": ("scheduler.pt", "scheduler.bin"),
    "scaler": ("scaler.pt",),
}
_FSDP = {"model": "pytorch_model_fsdp_0", "optimizer": "optimizer_0"}


class _TrainerState(msgspec.Struct):
    global_step: Count


def read_model_file(folder: Folder, name: str) -> ForeignState:
    """The weights in a file, or in the shards of an index."""
    tool = NAME
    if name.endswith(INDEX_SUFFIX):
        index = folder.json(name, Index)
        if type((index.metadata or {}).get("total_size")) is float:  # it counts in MiB
            tool = "ColossalAI"
        loaded = read_indexed(folder, tool, index)
    else:
        loaded = read_file(folder, name)
    contents = ForeignState(tool, {"model": loaded.value}, keyed=False, ordered=loaded.ordered)
    contents.origin, contents.adapter = loaded.origin, name.startswith("adapter_model.")
    if not contents.adapter and "config.json" in folder.files:
        contents.config = folder.json("config.json", dict[str, Any])
    return contents


def read_model(folder: Folder) -> ForeignState | None:
    if name := folder.first(*MODELS):
        return read_model_file(folder, name)
    shards = [found for name in folder.files if (found := _SHARD.fullmatch(name))]
    if shards:
        name = f"{shards[0][1]}.{shards[0][4]}{INDEX_SUFFIX}"
        if name in folder.files:
            return read_model_file(folder, name)
        raise folder.incomplete(NAME if shards[0][3] else "ColossalAI", [name])
    return None


def read_huggingface(folder: Folder) -> ForeignState | None:
    """A model, with whatever a training run left beside it."""
    contents = _read_sharded(folder) or read_model(folder)
    if contents is None:
        if folder.first("config.json", "adapter_config.json", _STATE, *_BESIDE["scheduler"]):
            raise folder.incomplete(NAME, ["the weights (model.safetensors or pytorch_model.bin)"])
        return None
    return _with_training(folder, contents)


def read_around_deepspeed(folder: Folder) -> ForeignState | None:
    """DeepSpeed's files, with the Trainer's if it wrote them. Its copy of the weights is left."""
    contents = read_deepspeed(folder, optional=folder.first(*MODELS) is not None)
    return None if contents is None else _with_training(folder, contents)


def _with_training(folder: Folder, contents: ForeignState) -> ForeignState:
    for key, names in _BESIDE.items():
        if key not in contents.tree and (name := folder.first(*names)):
            contents.tree[key] = read_file(folder, name).value
    if _STATE in folder.files:
        contents.step = folder.json(_STATE, _TrainerState).global_step
        contents.format = f"{NAME} Trainer"
        _add_generators(folder, contents)
    elif "training_args.bin" in folder.files and "optimizer" in contents.tree:
        raise folder.incomplete(f"{NAME} Trainer", [_STATE])  # which it writes last
    return contents


def _read_sharded(folder: Folder) -> ForeignState | None:
    """Under FSDP, Accelerate writes a DCP folder for the model and one for the optimizer."""
    if _FSDP["model"] not in folder.folders:
        return None
    contents = ForeignState("Accelerate", {}, keyed=False)
    for key, name in _FSDP.items():
        if name in folder.folders:
            part = read_dcp(folder.child(name))
            if part is None:
                raise folder.child(name).incomplete("DCP", [".metadata"])
            contents.tree[key], contents.world_size = part.tree[key], part.world_size
    return contents


def _add_generators(folder: Folder, contents: ForeignState) -> None:
    count = sum(bool(re.fullmatch(r"rng_state_\d+\.pth", name)) for name in folder.files)
    names = [f"rng_state_{rank}.pth" for rank in range(count)] or ["rng_state.pth"]
    if not all(name in folder.files for name in names) or contents.world_size not in (1, count):
        return  # each node kept its own ranks' files

    @cache
    def states(rank: int) -> Any:
        return read_file(folder, names[rank]).value

    def state(key: str, rank: int) -> Any:
        value = states(rank)[key]
        if key == "cuda" and isinstance(value, list):  # one for each device of the node
            value = value[rank % len(value)]
        return small_tensor(folder, value) if key in ("cpu", "cuda") else value

    ours = {"python": "python", "numpy": "numpy", "cpu": "torch", "cuda": "cuda"}
    contents.world_size = len(names)
    contents.tree["rng"] = {
        name: PerRank(partial(state, key)) for key, name in ours.items() if key in states(0)
    }
