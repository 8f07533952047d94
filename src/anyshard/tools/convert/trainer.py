"""`--to trainer`: the folder that transformers' own `Trainer` would have saved at that step."""

from collections.abc import Mapping
from typing import Any

from anyshard.format.dtypes import VALUE
from anyshard.format.foreign import ADAPTER_FILE, CONFIG, MODEL_FILE, TRAINER_STATE
from anyshard.format.names import natural
from anyshard.interop.formats import huggingface
from anyshard.interop.translate.configs import parse_config
from anyshard.interop.writing.job import Job
from anyshard.interop.writing.model import ModelFiles, model_of, outputs_of, paths_of
from anyshard.interop.writing.torchfile import save_file
from anyshard.tools.convert.stock import WEIGHTS_ALONE, StockState, refusal, require_exact

_ARGUMENTS = "training_args.json"
_ACCELERATORS = ("cuda", "npu", "hpu", "mlu", "musa")  # whose generators the Trainer restores


def write(job: Job) -> None:
    state = StockState(job)
    _require_trainers(job, state)
    require_exact(job)
    model = model_of(job)
    if _ARGUMENTS in model.assets:
        optim = parse_config(model.assets[_ARGUMENTS]).get("optim")
        state.assumed = {"fused": True} if optim == "adamw_torch_fused" else {}
    files = {
        "optimizer.pt": state.optimizer("optimizer"),
        "scheduler.pt": state.scheduler("scheduler"),
    }
    if state.has("scaler"):
        files["scaler.pt"] = state.of_rank("scaler")
    ranks = job.source.world_size
    for rank in range(ranks):
        name = f"rng_state_{rank}.pth" if ranks > 1 else "rng_state.pth"
        files[name] = _generators(state.of_rank("rng", rank), distributed=ranks > 1)
    state.report_notes()
    for name, value in files.items():
        save_file(job, name, value)
    huggingface.put_assets(job, model.assets)
    _write_weights(job, model)
    job.folder.put(TRAINER_STATE, model.assets[TRAINER_STATE])  # no resume starts without it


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
        if paths.keys() <= {*model.keys, *model.ties}:
            return
        # Such as a second adapter. The Trainer prefers this file, and loads it into any model.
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
