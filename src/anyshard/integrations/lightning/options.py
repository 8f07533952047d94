"""The Trainer's `checkpoint_options`."""

from collections.abc import Mapping
from typing import Any

from anyshard.integrations.lightning import callbacks
from anyshard.run.trainer_options import TrainerOptions, trainer_options


def checked(given: Any) -> TrainerOptions:
    if isinstance(given, Mapping) and "root" in given:
        raise ValueError(
            "remove `root` from `checkpoint_options`, and give that folder or URL to "
            "ModelCheckpoint(dirpath=...)"
        )
    return trainer_options(given)


def root_of(trainer: Any) -> str | None:
    """The folder that a fast tier stands in front of. Saves to any other go straight there."""
    folders = (saver.dirpath for saver in callbacks.resumable_savers(trainer))
    return next((str(folder) for folder in folders if folder is not None), None)


def require_fit(options: TrainerOptions, trainer: Any) -> None:
    if options.overlap and (changer := callbacks.changer_of_weights(trainer)):
        raise ValueError(
            f"remove `overlap` from `checkpoint_options`: {changer} changes the weights outside "
            "the optimizer's step, while a save may still be copying them"
        )
