"""What the Trainers of transformers, PaddleNLP and PaddleFormers have in common.

All three keep `checkpoint-STEP` folders in `args.output_dir`, and have much the same `args`,
`state` and callbacks.
"""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from anyshard import load
from anyshard.errors import log, printable
from anyshard.run.resume import finished_checkpoints
from anyshard.run.retention import over_limit
from anyshard.run.trainers import PathSaver, is_foreign, set_aside, step_path

TRAINER_STATE = "trainer_state.json"

# Loggers with an `on_save` that reads the checkpoint only when this setting is on.
_UPLOAD_SETTINGS = {
    "WandbCallback": "_log_model",
    "MLflowCallback": "_log_artifacts",
    "ClearMLCallback": "_log_model",
    "DVCLiveCallback": "_log_model",
    "SwanLabCallback": "_log_model",
}


def resume_candidates(resume: Any, root: str, *state_files: str) -> list[str]:
    """Collective: the paths that `resume_from_checkpoint` stands for, in the order to try them."""
    if resume is not True:
        return [os.fspath(resume)] if resume else []
    if paths := finished_checkpoints(root, TRAINER_STATE, *state_files):
        return paths
    raise ValueError(f"No valid checkpoint found in output directory ({printable(root)})")


def saved_keys(path: str) -> list[str]:
    """Collective: the keys of the state that `save_step` saved at this path."""
    state: dict[str, Any] = {"contents": []}
    load(path, state)
    return list(state["contents"])


def prepare_saves(
    trainer: Any, saver: PathSaver, state: Mapping[str, Any], only: Callable[[str], bool] | None
) -> None:
    """Collective, before the first step: make the first save as quick as later ones."""
    strategy = trainer.args.save_strategy
    if getattr(strategy, "value", strategy) != "no":
        saver.prepare(_with_contents(state), only)


def _with_contents(state: Mapping[str, Any]) -> dict[str, Any]:
    return {**state, "contents": list(state)}


def save_step(
    trainer: Any,
    saver: PathSaver,
    root: str,
    state: Mapping[str, Any],
    *,
    only: Callable[[str], bool] | None,
    assets: Mapping[str, bytes],
) -> None:
    """Collective: start to save the trainer's current step, under its `save_total_limit`."""
    step = trainer.state.global_step
    path = step_path(root, step)
    replaced = set_aside(path) if trainer.args.should_save and is_foreign(path) else None
    best = os.path.basename(trainer.state.best_model_checkpoint or "")
    retention = partial(over_limit, trainer.args.save_total_limit, best)
    saver.save(path, step, _with_contents(state), only=only, assets=assets, retention=retention)
    if replaced is not None:
        saver.delete(replaced, is_first_rank=True)


def state_file(trainer: Any) -> dict[str, bytes]:
    fields = dataclasses.asdict(trainer.state)
    text = json.dumps(fields, indent=2, sort_keys=True, default=float) + "\n"
    return {TRAINER_STATE: text.encode()}


def arguments_file(trainer: Any) -> dict[str, bytes]:
    text = json.dumps(trainer.args.to_dict(), indent=2, default=str)
    return {"training_args.json": text.encode()}


def needs_the_files_now(trainer: Any, callback_base: Any) -> bool:
    """Whether the save that has just begun must be durable before the trainer goes on."""
    if trainer.control.should_training_stop or not trainer.is_in_train:
        return True
    return any(_reads(callback, callback_base) for callback in trainer.callback_handler.callbacks)


def _reads(callback: Any, base: Any) -> bool:
    """Whether a callback may expect the checkpoint to be on disk when it hears of a save."""
    hook = getattr(callback.on_save, "__func__", callback.on_save)
    if hook is base.on_save:
        return False
    owner = getattr(hook, "__qualname__", "").partition(".")[0]
    setting = getattr(callback, _UPLOAD_SETTINGS.get(owner, ""), True)
    return setting != "false" and bool(getattr(setting, "is_enabled", setting))


def warn_of_another_batch_size() -> None:
    log.warning(
        "the total batch size changed, so the Trainer skips or repeats samples of this "
        "epoch. Adjust gradient_accumulation_steps to keep it as it was"
    )
