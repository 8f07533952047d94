"""What a trainer's callbacks mean for its saves."""

import os
import re
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.callbacks import (
    ModelCheckpoint,
    ModelPruning,
    OnExceptionCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.loggers import Logger
from lightning.pytorch.trainer.states import TrainerStatus

_CHANGING_WEIGHTS = (WeightAveraging, StochasticWeightAveraging, ModelPruning)


def model_checkpoints(trainer: Any) -> list[Any]:
    return [c for c in trainer.checkpoint_callbacks if isinstance(c, ModelCheckpoint)]


def resumable_savers(trainer: Any) -> list[Any]:
    """The ModelCheckpoints that save more than the weights."""
    savers = model_checkpoints(trainer)
    return [c for c in savers if (c.save_top_k or c.save_last) and not c.save_weights_only]


def folders_of(saver: Any) -> list[str]:
    """A ModelCheckpoint's `dirpath`, after those in it that slashes in its `filename` have made."""
    root = str(saver.dirpath)
    if "/" not in (saver.filename or ""):
        return [root]
    # A field is written as `name=value`, so a metric such as "val/loss" has a slash too.
    field = r"\1*" if saver.auto_insert_metric_name else "*"
    pattern = re.sub(r"\*+", "*", re.sub(r"\{([^:}]*)[^}]*\}", field, saver.filename))
    fs, folders = get_filesystem(root), [root]
    for part in pattern.split("/")[:-1]:
        inside = (
            (folder, os.path.basename(item["name"].rstrip("/")))
            for folder in filter(fs.isdir, folders)
            for item in fs.ls(folder, detail=True)
            if item["type"] == "directory"
        )
        matches = re.compile(".*".join(map(re.escape, part.split("*")))).fullmatch
        folders = [
            os.path.join(folder, name)
            for folder, name in inside
            if matches(name) and not name.endswith(saver.FILE_EXTENSION)
        ]
    # Deletions leave the folders above a checkpoint behind.
    return [*sorted(filter(fs.ls, folders)), root]


def saves_on_exception(trainer: Any) -> bool:
    """Lightning also turns SIGTERM into an exception, at the end of the batch."""
    return any(
        isinstance(callback, OnExceptionCheckpoint) or getattr(callback, "save_on_exception", False)
        for callback in trainer.checkpoint_callbacks
    )


def may_lag(trainer: Any, path: str) -> bool:
    """Whether a ModelCheckpoint asked for this save, and nothing is about to use the folder."""
    savers = model_checkpoints(trainer)
    uploads = any(
        type(logger).after_save_checkpoint is not Logger.after_save_checkpoint
        and getattr(logger, "_log_model", True)
        for logger in trainer.loggers
    )
    return (
        trainer.state.status == TrainerStatus.RUNNING
        and any(path in (c.best_model_path, c.last_model_path, *c.best_k_models) for c in savers)
        and not any(c.save_last == "link" for c in savers)
        and not uploads
    )


def changer_of_weights(trainer: Any) -> str | None:
    """Which of Lightning's own parts would change the weights between two optimizer steps."""
    for callback in trainer.callbacks:
        if isinstance(callback, _CHANGING_WEIGHTS):
            return type(callback).__name__
    module = trainer.lightning_module
    if not getattr(module, "automatic_optimization", True) and hasattr(module, "saved_models"):
        return "ModelCheckpoint, which loads the module's `saved_models` around each save,"
    return None


def by_its_link(trainer: Any, path: str) -> str:
    """`last.ckpt`, if that is a link to the checkpoint.

    ModelCheckpoint never deletes the path that a run has resumed from, so each restart would leave
    a checkpoint behind.
    """
    links = (c.format_checkpoint_name({}, c.CHECKPOINT_NAME_LAST) for c in _linking(trainer))
    link = next((link for link in links if os.path.realpath(link) == path), path)
    return str(trainer.strategy.broadcast(link))


def catch_up(trainer: Any) -> None:
    """After a resume, tell each ModelCheckpoint what has happened in its folder since the save."""
    for saver in _linking(trainer):
        link = saver.format_checkpoint_name({}, saver.CHECKPOINT_NAME_LAST)
        if not saver.last_model_path and link == trainer.ckpt_path:
            saver.last_model_path = link  # made after the first save; else `last-v1.ckpt` follows
    for saver in model_checkpoints(trainer):
        # A pruned checkpoint would keep its place among the top k.
        others = [path for path in saver.best_k_models if path != saver.best_model_path]
        gone = [p for p in others if "://" not in p and not os.path.exists(p)]
        for path in trainer.strategy.broadcast(gone):
            saver.best_k_models.pop(path, None)


def forget_listings(trainer: Any) -> None:
    """ModelCheckpoint asks fsspec whether a name is free, and fsspec does not see our writes."""
    for saver in model_checkpoints(trainer):
        get_filesystem(saver.dirpath or "").invalidate_cache()


def _linking(trainer: Any) -> list[Any]:
    return [saver for saver in model_checkpoints(trainer) if saver.save_last == "link"]
