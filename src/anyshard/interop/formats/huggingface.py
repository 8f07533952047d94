"""Hugging Face's model folders, and the checkpoints of its Trainer and of Accelerate."""

import re
from collections.abc import Iterable, Mapping
from functools import cache, partial
from math import prod
from typing import Any

import msgspec

from anyshard.errors import CheckpointError, printable, some
from anyshard.format import foreign
from anyshard.format.dtypes import VALUE
from anyshard.format.foreign import CONFIG, INDEX_SUFFIX, TRAINER_STATE
from anyshard.format.names import CUSTOM_STATE
from anyshard.format.schema import Count
from anyshard.interop.contents import ForeignState, PerRank
from anyshard.interop.files import Folder, required
from anyshard.interop.formats import dcp, megatron, tensorfiles
from anyshard.interop.formats.base import Format, FormatWriter
from anyshard.interop.source import ForeignSource, small_tensor, source_of
from anyshard.interop.tensors import LazyTensor
from anyshard.interop.translate import configs, converting
from anyshard.interop.translate.pretrained import NAME, PretrainedFolder
from anyshard.interop.writing.job import Job, Output
from anyshard.interop.writing.model import model_of, outputs_of

MODELS = [
    name + suffix
    for name in (
        *("model.safetensors", "pytorch_model.bin", "pytorch_model_fsdp.bin"),
        *("adapter_model.safetensors", "adapter_model.bin"),
        *("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
    )
    for suffix in ("", INDEX_SUFFIX)
]
_NUMBERED = re.compile(r"(.+?)(-stage-\d+-shard)?-\d{5}(-of-\d{5})?\.(safetensors|bin)")
_VARIANT = re.compile(r"(.+)\.([^.]+)\.(safetensors|bin|json)")
_TRAINING = re.compile(r"trainer_state\.json|.*\.(bin|pt|pth|pkl)")  # no part of a model
_BESIDE = {
    "optimizer": ("optimizer.pt", "optimizer.bin"),
    "scheduler": ("scheduler.pt", "scheduler.bin"),
    "scaler": ("scaler.pt",),
}
_FSDP = {"model": "pytorch_model_fsdp_0", "optimizer": "optimizer_0"}


class _TrainerState(msgspec.Struct):
    """What we need of trainer_state.json."""

    global_step: Count


def read_folder(folder: Folder) -> ForeignSource | None:
    """A model, with whatever a training run left beside it."""
    if state := _read_fsdp(folder) or read_model(folder):
        return source_of(folder, with_training(folder, state))
    if folder.first(CONFIG, foreign.ADAPTER_CONFIG, TRAINER_STATE, *_BESIDE["scheduler"]):
        raise folder.incomplete(NAME, ["the weights (model.safetensors or pytorch_model.bin)"])
    return None


def read_file(folder: Folder, name: str) -> ForeignSource | None:
    """The weights alone."""
    if name in MODELS or _is_index(name) or (_variant(name) and name.endswith(".safetensors")):
        return source_of(folder, _read_weights(folder, name), name)
    return None


def _is_index(name: str) -> bool:
    return name.endswith(INDEX_SUFFIX) or bool(_variant(name) and name.endswith(".json"))


def _variant(name: str) -> str | None:
    """The "fp16" of model.fp16.safetensors, or of model.safetensors.index.fp16.json."""
    found = _VARIANT.fullmatch(name)
    if found and f"{found[1]}.{found[3]}" in MODELS and not _NUMBERED.fullmatch(name):
        return found[2]
    return None


def _read_weights(folder: Folder, name: str) -> ForeignState:
    """The weights in a file, or in the files of an index."""
    tool = NAME
    if _is_index(name):
        index = folder.json(name, tensorfiles.FileIndex)
        if type((index.metadata or {}).get("total_size")) is float:  # it counts in MiB
            tool = "ColossalAI"
        file = tensorfiles.read_indexed(folder, tool, index)
    else:
        file = tensorfiles.read_tensors(folder, name)
    state = ForeignState(tool, {"model": file.value}, keyed=False, ordered=file.ordered)
    if tool == NAME and not name.startswith("pytorch_model_fsdp"):  # those hold plain state dicts
        state = PretrainedFolder(**vars(state), store=folder.store)
    state.origin, state.adapter = file.origin, name.startswith("adapter_model.")
    if not state.adapter and folder.has(CONFIG):
        state.config = folder.json(CONFIG, dict[str, Any])
    return state


def read_model(folder: Folder) -> ForeignState | None:
    """The weights in a folder, under a usual name, as its one variant, or in numbered files."""
    if name := folder.first(*MODELS):
        return _read_weights(folder, name)
    if variants := [name for name in folder.files if _variant(name)]:
        if len(set(map(_variant, variants))) > 1:
            raise CheckpointError(
                f"{printable(folder.where())} has several variants of the weights. Give the path "
                f"of one of them: {some(variants)}"
            )
        return _read_weights(folder, min(variants, key=lambda name: ".safetensors" not in name))
    if numbered := folder.matching(_NUMBERED):
        name = f"{numbered[0][1]}.{numbered[0][4]}{INDEX_SUFFIX}"
        if name in folder.files:
            return _read_weights(folder, name)
        raise folder.incomplete(NAME if numbered[0][3] else "ColossalAI", [name])
    return None


def with_training(folder: Folder, state: ForeignState) -> ForeignState:
    """Adds the optimizer, the scheduler and the rest, if the Trainer or Accelerate left them."""
    for key, names in _BESIDE.items():
        if (
            key not in state.tree
            and (name := folder.first(*names))
            and not _is_notice(folder, name)
        ):
            state.tree[key] = tensorfiles.read_tensors(folder, name).value
    if TRAINER_STATE in folder.files:
        state.step = folder.json(TRAINER_STATE, _TrainerState).global_step
        state.format = f"{NAME} Trainer"
        _add_generators(folder, state)
    elif "training_args.bin" in folder.files and "optimizer" in state.tree:
        raise folder.incomplete(f"{NAME} Trainer", [TRAINER_STATE])  # which it writes last
    return state


def _is_notice(folder: Folder, name: str) -> bool:
    """Whether the file is our own stand-in, in a folder that has lost its manifest."""
    notice = foreign.NOTICES_TO_TRAINER.get(name)
    return notice is not None and folder.size(name) == len(notice) and folder.read(name) == notice


def _read_fsdp(folder: Folder) -> ForeignState | None:
    """Under FSDP, Accelerate writes a DCP folder for the model and one for the optimizer."""
    if _FSDP["model"] not in folder.folders:
        return None
    state = ForeignState("Accelerate", {}, keyed=False)
    for key, name in _FSDP.items():
        if name in folder.folders:
            part = dcp.read_state(folder.child(name))
            if part is None:
                raise folder.child(name).incomplete(dcp.NAME, [foreign.DCP_METADATA])
            state.tree[key], state.world_size = required(part.tree, key), part.world_size
    return state


def _add_generators(folder: Folder, state: ForeignState) -> None:
    count = len(folder.matching(r"rng_state_\d+\.pth"))
    names = [f"rng_state_{rank}.pth" for rank in range(count)] or ["rng_state.pth"]
    if not all(name in folder.files for name in names) or state.world_size not in (1, count):
        return  # each node kept its own ranks' files

    @cache
    def states(rank: int) -> dict[Any, Any]:
        return msgspec.convert(tensorfiles.read_tensors(folder, names[rank]).value, dict)

    def generator(key: str, rank: int) -> Any:
        value = required(states(rank), key)
        if key not in ("cpu", "cuda"):
            return value
        if key == "cuda" and isinstance(value, list) and value:  # one for each device of the node
            value = value[rank % len(value)]
        return small_tensor(folder, msgspec.convert(value, LazyTensor))

    ours = {"python": "python", "numpy": "numpy", "cpu": "torch", "cuda": "cuda"}
    state.world_size = len(names)
    state.tree["rng"] = {
        name: PerRank(partial(generator, key)) for key, name in ours.items() if key in states(0)
    }


def write(job: Job) -> None:
    """The weights alone, as `save_pretrained` writes them."""
    job = job.translated(converting.as_transformers)
    job.require_weights()
    entries = job.source.entries
    model = model_of(job)
    keys, assets, single = model.keys, model.assets, model.single_file
    config = configs.parse_config(assets[CONFIG]) if CONFIG in assets else None
    if megatron.is_among(assets):
        assets = {path: data for path, data in assets.items() if path != megatron.CONFIG_FILE}
        job.note(
            "these weights keep Megatron's keys and shapes, so transformers cannot load them, even "
            "with a config.json. To get a transformers model, use Megatron-Bridge's export"
        )
    elif single is None and config is None:
        job.note(_why_no_config(keys.values()))
    # Nothing would tell a reader of these ties: there is no config, or they were made by hand.
    untied = config is None or (config.get("tie_word_embeddings") is False and not model.renamed)
    if single is None and untied:
        stored = job.scanner.index.stored_name
        keys = keys | {
            name: key
            for name, key in model.ties.items()
            if not _is_tied_by_submodel(config or {}, key, keys.get(stored(name), ""))
        }
    if own := [name for name in keys if job.scanner.index.ranks(name)]:
        job.note(f"buffers that differed between ranks take the lowest rank's copy: {some(own)}")
    below = (name for name in entries if name.startswith(f"{job.weights}/"))
    if plain := [name for name in below if entries[name].dtype == VALUE]:
        shown = (name.replace(CUSTOM_STATE, "<any plain values>") for name in plain)
        job.note(f"left out, since safetensors holds only tensors: {some(shown)}")
    outputs = outputs_of(job, model._replace(keys=keys))
    put_assets(job, assets)
    write_weights(job, outputs, single, keys)


def put_assets(job: Job, assets: Mapping[str, bytes]) -> None:
    """Those that belong to a model, and not to its training."""
    for path, data in assets.items():
        if not _TRAINING.fullmatch(path):
            job.folder.put(path, data)


def write_weights(
    job: Job, outputs: dict[str, Output], single: str | None, names: Iterable[str]
) -> None:
    """Write the entries `names` as these tensors: to the file `single`, or split as usual."""
    entries = job.source.entries
    parameters = sum(prod(entries[n].shape) for n in names if entries[n].role == "parameter")
    job.expect(outputs.values())
    files = {single: outputs} if single else _split(outputs, job.max_shard_size)
    tensorfiles.write_safetensors(job, files, "pt")
    if len(files) > 1:
        weight_map = {key: path for path, file in files.items() for key in file}
        size = sum(output.nbytes for output in outputs.values())
        metadata = {"total_parameters": parameters, "total_size": size}
        index = {"metadata": metadata, "weight_map": weight_map}
        job.folder.put(foreign.MODEL_INDEX, configs.encode_json(index))


def _why_no_config(keys: Iterable[str]) -> str:
    if any(key.startswith("base_model.model.") for key in keys):
        return (
            "there is no config.json for these weights, which have a PEFT model's names. With one "
            "added, from_pretrained would ignore them all. Load the source into the PEFT model, "
            "and call its save_pretrained"
        )
    return "there is no config.json for these weights; from_pretrained needs one added"


def _is_tied_by_submodel(config: Mapping[str, Any], key: str, other: str) -> bool:
    """Whether both keys lie in a submodel, such as `decoder`, whose own config ties embeddings."""
    submodel = key.partition(".")[0]
    own = config.get(submodel)
    ties = isinstance(own, dict) and own.get("tie_word_embeddings") is True
    return ties and other.startswith(f"{submodel}.")


def _split(outputs: dict[str, Output], limit: int) -> dict[str, dict[str, Output]]:
    """Fills files in the order given. A tensor larger than the limit has a file of its own."""
    files, size = [dict[str, Output]()], 0
    for key, output in outputs.items():
        if files[-1] and size + output.nbytes > limit:
            files.append({})
            size = 0
        files[-1][key] = output
        size += output.nbytes
    if len(files) == 1:
        return {foreign.MODEL_FILE: outputs}
    return {f"model-{i:05d}-of-{len(files):05d}.safetensors": f for i, f in enumerate(files, 1)}


FORMAT = Format(NAME, read_folder, read_file, writer=FormatWriter("hf", write, sharded=True))
