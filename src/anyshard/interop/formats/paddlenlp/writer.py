"""Writes a unified checkpoint, from which PaddleNLP's Trainer resumes."""

import pickle
from typing import Any

from anyshard.errors import CheckpointError, printable
from anyshard.format.dtypes import VALUE
from anyshard.format.foreign import CONFIG, TRAINER_STATE
from anyshard.format.names import GROUP, SCHEDULE, unescape
from anyshard.format.records import GroupRecord, ScheduleRecord, Settings
from anyshard.interop.formats.paddlenlp.files import FIELDS, INDEX, SCHEDULER
from anyshard.interop.formats.tensorfiles import write_safetensors
from anyshard.interop.translate.configs import encode_json, parse_config
from anyshard.interop.translate.converting import as_paddlenlp
from anyshard.interop.writing.job import Job, Output

_THEIR_FIELDS = {ours: theirs for theirs, ours in FIELDS.items()}
_VERSION = "3.0.0b4"  # whose format this is


def write(job: Job) -> None:
    job.require_weights()
    job = job.translated(as_paddlenlp)
    assets, index = job.assets(), job.scanner.index
    keys = {
        name: unescape(name.rpartition("/")[2])
        for name, entry in index.entries.items()
        if name.rpartition("/")[0] == job.weights and entry.dtype != VALUE
    }
    weights = {key: job.output(name) for name, key in keys.items()}
    # It files the state of a tied parameter under the last of its names, which is the head's.
    filed = {index.stored_name(name): key for name, key in keys.items()}
    filed |= {index.stored_name(n): k for n, k in keys.items() if k == "lm_head.weight"}
    state, masters, settings = _optimizer(job, filed, weights)
    job.expect([*weights.values(), *state.values(), *masters.values()])
    if state:
        _write_family(job, "optimizer", state, master_weights=bool(masters))
        _write_progress(job, settings)
    else:
        job.note("there is no optimizer state, so resume with ignore_load_lr_and_optim")
    if masters:
        _write_family(job, "master_weights", masters)
    if CONFIG in assets:
        assets[CONFIG] = encode_json({"paddlenlp_version": _VERSION} | parse_config(assets[CONFIG]))
    for name, data in assets.items():
        if name != TRAINER_STATE:
            job.folder.put(name, data)
    if "lora_config.json" in assets:
        _write_family(job, "peft_model", weights, type="lora")
    else:
        _write_family(job, "model", weights)


def _write_family(job: Job, stem: str, outputs: dict[str, Output], **more: Any) -> None:
    """In one file, since PaddleNLP's loader for one card reads only the first of each family."""
    name = f"{stem}-00001-of-00001.safetensors"
    write_safetensors(job, {name: outputs}, "np")
    size = sum(output.nbytes for output in outputs.values())
    index = {"metadata": {"total_size": size}, "weight_map": dict.fromkeys(outputs, name), **more}
    job.folder.put(stem + INDEX, encode_json(index))


def _optimizer(
    job: Job, keys: dict[str, str], weights: dict[str, Output]
) -> tuple[dict[str, Output], dict[str, Output], Settings]:
    """The weights' optimizer state and masters, and the settings of one group.

    `keys` gives each stored weight the key that its state is filed under.
    """
    index = job.scanner.index
    filed = {n: keys[index.stored_name(n)] for n in index.entries if index.stored_name(n) in keys}
    records = (job.record(name, GroupRecord) for name in sorted(index.records(GROUP)))
    groups = [r.settings for r in records if any(name in filed for name in r.params)]
    if len({_rate(group) for group in groups if "schedule" not in group}) > 1:
        raise CheckpointError(
            f"the optimizer's groups in {printable(job.source.path)} have different learning "
            "rates, and PaddleNLP's Trainer resumes with one. Load it into a Paddle optimizer "
            "whose groups have `learning_rate` factors, save that, and convert the result"
        )
    state, masters = {}, {}
    for name, entry in index.entries.items():
        found = index.state_field(name)
        if found is None or found.parameter not in filed:
            continue
        if entry.dtype == VALUE or entry.ranks is not None:
            raise CheckpointError(
                f"{printable(name)} is not one tensor, so a unified checkpoint cannot hold it"
            )
        key, parameter = filed[found.parameter], index.stored_name(found.parameter)
        dtype = "float64" if entry.dtype == "float64" else "float32"
        field = _THEIR_FIELDS.get(found.field, f"{found.field}_0")
        state[f"{key}/{field}"] = job.output(name)._replace(dtype=dtype)
        if weights[key].dtype in ("bfloat16", "float16"):
            wide = index.master_of(parameter) or parameter
            masters[key] = Output(wide, "float32", weights[key].shape)
    return state, masters, next(filter(None, groups), {})


def _rate(settings: Settings) -> float | None:
    """Paddle's groups multiply one base rate."""
    rate = settings.get("base_lr", settings.get("lr"))
    return rate if isinstance(rate, int | float) else None


def _write_progress(job: Job, settings: Settings) -> None:
    """The Trainer refuses a checkpoint that has no schedule."""
    records = [job.record(n, ScheduleRecord) for n in sorted(job.scanner.index.records(SCHEDULE))]
    saved = records[0].state if records else {}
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
    job.folder.put(SCHEDULER, pickle.dumps(schedule, protocol=4))
    job.folder.put(TRAINER_STATE, encode_json({"global_step": step}))
