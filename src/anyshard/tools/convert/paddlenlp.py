"""Writes a unified checkpoint, from which PaddleNLP's Trainer resumes."""

import json
import pickle
import sys
from dataclasses import replace
from typing import Any

from anyshard.errors import CheckpointError, printable
from anyshard.format.dtypes import VALUE
from anyshard.format.names import GROUP, MASTER, SCHEDULE, unescape
from anyshard.interop.formats.paddlenlp.families import INDEX
from anyshard.interop.formats.paddlenlp.source import FIELDS
from anyshard.interop.translate import as_paddlenlp
from anyshard.interop.writing.job import Job, Output
from anyshard.tools.convert.shards import write_shards

_KEYS = {ours: theirs for theirs, ours in FIELDS.items()}
_VERSION = "3.0.0b4"  # whose format this is


def write(job: Job) -> None:
    job.require_weights()
    source, files = as_paddlenlp(job.source, job.transpose, job.weights)
    assets = {**job.assets(), **(files or {})}
    # PaddleNLP's loader for one card reads only the first file of each family.
    job = replace(job, source=source, replaced=assets, max_shard_size=sys.maxsize)
    assets = job.assets()
    keys = {
        name: unescape(name.rpartition("/")[2])
        for name, entry in source.entries.items()
        if name.rpartition("/")[0] == job.weights and entry.dtype != VALUE
    }
    weights = {key: job.output(name) for name, key in keys.items()}
    # It files the state of a tied parameter under the last of its names, which is the head's.
    filed = {source.entries[name].alias or name: key for name, key in keys.items()}
    filed |= {source.entries[n].alias or n: k for n, k in keys.items() if k == "lm_head.weight"}
    state, masters, settings = _optimizer(job, filed, weights)
    job.expect([*weights.values(), *state.values(), *masters.values()])
    if state:
        _family(job, "optimizer", state, master_weights=bool(masters))
        _progress(job, settings)
    else:
        job.note("there is no optimizer state, so resume with ignore_load_lr_and_optim")
    if masters:
        _family(job, "master_weights", masters)
    if "config.json" in assets:
        config = {"paddlenlp_version": _VERSION} | json.loads(assets["config.json"])
        assets["config.json"] = _json(config)
    for name, data in assets.items():
        if name != "trainer_state.json":
            job.folder.put(name, data)
    if "lora_config.json" in assets:
        _family(job, "peft_model", weights, type="lora")
    else:
        _family(job, "model", weights)


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=2, sort_keys=True).encode() + b"\n"


def _family(job: Job, stem: str, outputs: dict[str, Output], **more: Any) -> None:
    files = write_shards(job, outputs, lambda i, n: f"{stem}-{i:05d}-of-{n:05d}.safetensors", "np")
    size = sum(output.nbytes for output in outputs.values())
    index = {"metadata": {"total_size": size}, "weight_map": files, **more}
    job.folder.put(stem + INDEX, _json(index))


def _records(job: Job, kind: str) -> dict[str, dict[str, Any]]:
    names = sorted(name for name in job.source.entries if f"/{kind}/" in name)
    return {name: job.scanner.record(job.scanner.copies(name)[0], kind) for name in names}


def _optimizer(
    job: Job, keys: dict[str, str], weights: dict[str, Output]
) -> tuple[dict[str, Output], dict[str, Output], dict[str, Any]]:
    """The weights' optimizer state and masters, and the settings of one group."""
    entries, slots, groups = job.source.entries, {}, {}
    for name, record in _records(job, GROUP).items():
        for parameter in record["params"]:
            stored = parameter in entries and (entries[parameter].alias or parameter)
            if stored in keys:
                slots[f"{name.partition(f'/{GROUP}/')[0]}/{parameter}"] = str(stored)
                groups[name] = record["settings"]
    if len({_rate(group) for group in groups.values() if "schedule" not in group}) > 1:
        raise CheckpointError(
            f"the optimizer's groups in {printable(job.source.path)} have different learning "
            "rates, and PaddleNLP's Trainer resumes with one. Load it into a Paddle optimizer "
            "whose groups have `learning_rate` factors, save that, and convert the result"
        )
    state, masters = {}, {}
    for name, entry in entries.items():
        slot, _, field = name.rpartition("/")
        if slot not in slots:
            continue
        if entry.dtype == VALUE or entry.ranks is not None:
            raise CheckpointError(
                f"{printable(name)} is not one tensor, so a unified checkpoint cannot hold it"
            )
        key, parameter = keys[slots[slot]], slots[slot]
        dtype = "float64" if entry.dtype == "float64" else "float32"
        state[f"{key}/{_KEYS.get(field, f'{field}_0')}"] = job.output(name)._replace(dtype=dtype)
        if weights[key].dtype in ("bfloat16", "float16"):
            wide = f"{MASTER}/{parameter}" if f"{MASTER}/{parameter}" in entries else parameter
            masters[key] = Output(wide, "float32", weights[key].shape)
    return state, masters, next(filter(None, groups.values()), {})


def _rate(settings: dict[str, Any]) -> float | None:
    """Paddle's groups multiply one base rate."""
    rate = settings.get("base_lr", settings.get("lr"))
    return rate if isinstance(rate, int | float) else None


def _progress(job: Job, settings: dict[str, Any]) -> None:
    """The Trainer refuses a checkpoint that has no schedule."""
    saved = next(iter(_records(job, SCHEDULE).values()), {}).get("state") or {}
    schedule = saved if "last_lr" in saved else settings.get("schedule")
    step = job.source.step or int((schedule or saved).get("last_epoch", 0))
    if not step:
        job.note("the checkpoint records no step, so the Trainer will count from 0")
    if schedule is None:
        if (rate := _rate(settings)) is None:
            raise CheckpointError(
                f"{printable(job.source.path)} records no learning rate, which PaddleNLP needs to "
                "resume. Load it into a live optimizer, save that, and convert the result"
            )
        schedule = {"last_epoch": int(saved.get("last_epoch", step)), "last_lr": rate}
    job.folder.put("scheduler.pdparams", pickle.dumps(schedule, protocol=4))
    job.folder.put("trainer_state.json", _json({"global_step": step}))
