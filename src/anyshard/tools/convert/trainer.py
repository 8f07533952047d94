"""`--to trainer` and `trainer-fsdp`: what transformers' own `Trainer` would have saved."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from anyshard.format.dtypes import VALUE
from anyshard.format.foreign import ADAPTER_FILE, CONFIG, MODEL_FILE, TRAINER_STATE
from anyshard.format.names import natural
from anyshard.interop.formats import huggingface
from anyshard.interop.translate.configs import parse_config
from anyshard.interop.writing.dcpfolder import save_folder
from anyshard.interop.writing.job import Job
from anyshard.interop.writing.model import ModelFiles, model_of, outputs_of, paths_of
from anyshard.interop.writing.torchfile import save_file
from anyshard.tools.convert.stock import (
    WEIGHTS_ALONE,
    StockState,
    refusal,
    require_exact,
    require_unshrunk,
)

_ARGUMENTS = "training_args.json"
_OF_PEFT_MODEL = ("base_model.model.", "prompt_encoder.")
_ACCELERATORS = ("cuda", "npu", "hpu", "mlu", "musa")  # whose generators the Trainer restores


def write(job: Job, for_fsdp: bool) -> None:
    """The Trainer reads other files under FSDP, and without it refuses a folder that has those."""
    require_unshrunk(job)
    state = StockState(job, by_name=for_fsdp)
    _require_trainers(job, state)
    require_exact(job)
    model = model_of(job)
    if _ARGUMENTS in model.assets:
        optim = parse_config(model.assets[_ARGUMENTS]).get("optim")
        state.assumed = {"fused": True} if optim == "adamw_torch_fused" else {}
    optimizer, files = state.optimizer("optimizer"), _small_files(job, state)
    state.report_notes()
    _note_layout(job, for_fsdp)
    for name, value in files.items():
        save_file(job, name, value)
    huggingface.put_assets(job, model.assets)
    if for_fsdp:
        sharded, full = _weights_for_fsdp(job, state, model)
        _write_for_fsdp(job, "pytorch_model_fsdp", "model", sharded, full)
        _write_for_fsdp(job, "optimizer", "optimizer", optimizer, optimizer)
    else:
        save_file(job, "optimizer.pt", optimizer)
        _write_weights(job, model)
    job.folder.put(TRAINER_STATE, model.assets[TRAINER_STATE])  # no resume starts without it


def _note_layout(job: Job, for_fsdp: bool) -> None:
    if "FSDP" in job.source.layout and not for_fsdp:
        job.note("the result resumes without FSDP. To go on under FSDP, use --to trainer-fsdp")
    if "DeepSpeed" in job.source.layout:
        job.note("the result resumes without DeepSpeed, which reads only files of its own")


def _small_files(job: Job, state: StockState) -> dict[str, Any]:
    files = {"scheduler.pt": state.scheduler("scheduler")}
    if state.has("scaler"):
        files["scaler.pt"] = state.of_rank("scaler")
    ranks = job.source.world_size
    for rank in range(ranks):
        name = f"rng_state_{rank}.pth" if ranks > 1 else "rng_state.pth"
        files[name] = _generators(state.of_rank("rng", rank), distributed=ranks > 1)
    return files


def _write_for_fsdp(job: Job, stem: str, key: str, sharded: Any, full: Any) -> None:
    """For both values of `state_dict_type`, which the launcher of the next job may choose."""
    save_folder(replace(job, folder=job.folder.child(f"{stem}_0")), {key: sharded})
    save_file(job, f"{stem}.bin", full)


def _weights_for_fsdp(job: Job, state: StockState, model: ModelFiles) -> tuple[Any, Any]:
    """The sharded state dict and the full one. Only FSDP2's full one has an adapter's own paths."""
    if model.single_file != ADAPTER_FILE:
        weights = state.of_rank("model")
        return weights, weights
    if not _is_all_in_files(job, model):
        reason = "has weights besides one adapter's, and under FSDP the Trainer loads only those"
        raise refusal(job, reason, "Use --to trainer")
    keys, paths = model.keys | model.ties, paths_of(job.source, job.weights)
    by_key = {key: state.of_rank(name) for name, key in keys.items()}
    by_path = {paths[name]: state.of_rank(name) for name in keys}
    return by_key, by_key if "FSDP1" in job.source.layout else by_path


def _is_all_in_files(job: Job, model: ModelFiles) -> bool:
    return paths_of(job.source, job.weights).keys() <= {*model.keys, *model.ties}


def _require_trainers(job: Job, state: StockState) -> None:
    manifest = job.source.manifest
    is_paddle = any(entry.origin == "paddle" for entry in job.source.entries.values())
    if manifest is None or is_paddle or TRAINER_STATE not in manifest.extras:
        other = "--to lightning" if state.has("lightning") else "--to hf or --to torch"
        raise refusal(job, "was not saved by anyshard's transformers Trainer", f"Use {other}")
    if absent := [key for key in ("optimizer", "scheduler", "rng") if not state.has(key)]:
        reason = f"has no {absent[0]}, so the Trainer would start that afresh without a word"
        raise refusal(job, reason, WEIGHTS_ALONE)
    entries = job.source.entries
    if plain := [n for n in entries if n.startswith("model/") and entries[n].dtype == VALUE]:
        reason = f"has plain values in its model, such as {plain[0]!r}, which safetensors lacks"
        raise refusal(job, reason, "Use --to torch")


def _write_weights(job: Job, model: ModelFiles) -> None:
    """Under their names in memory: a resume does not undo the renames of `save_pretrained`."""
    paths = paths_of(job.source, job.weights)
    if model.single_file == ADAPTER_FILE:
        huggingface.write_weights(job, outputs_of(job, model), ADAPTER_FILE, model.keys)
        is_peft_model = all(path.startswith(_OF_PEFT_MODEL) for path in paths.values())
        if is_peft_model and _is_all_in_files(job, model):
            return
        # For a second adapter, or one that `add_adapter` put into a transformers model: the
        # Trainer prefers the next file, and loads it into any model.
    elif CONFIG in model.assets:
        paths = {name: path for name, path in paths.items() if name not in model.ties}
    outputs = {paths[name]: job.output(name) for name in sorted(paths, key=natural)}
    huggingface.write_weights(job, outputs, MODEL_FILE if model.single_file else None, paths)


def _generators(saved: Mapping[str, Any], distributed: bool) -> dict[str, Any]:
    """One rank's, as `Trainer._save_rng_state` has them."""
    states = {"python": saved["python"], "numpy": saved["numpy"], "cpu": saved["torch"]}
    for kind in saved.keys() & _ACCELERATORS:
        # It sets the generators of all the node's devices, and any of them may be the rank's.
        devices = sum(key.partition("+")[0] == kind for key in saved)
        states[kind] = [saved[kind]] * devices if distributed else saved[kind]
    return states
