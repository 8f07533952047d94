"""Has Lightning's own readers name the cure when they are given one of our folders."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

from lightning.fabric.plugins.io import torch_io
from lightning.pytorch.core import saving
from lightning.pytorch.strategies import model_parallel

from anyshard.errors import printable
from anyshard.run.trainers import is_committed

_CURE = (
    "anyshard wrote this checkpoint, and Lightning's own classes cannot read it. Give them the "
    "result of `anyshard convert RUN OUT --to lightning`, or use "
    "anyshard.integrations.lightning.Trainer"
)


def explain_failures() -> None:
    """For `load_from_checkpoint` and the stock Trainer. Only what fails is affected."""
    for module, name in (
        (saving, "pl_load"),
        (torch_io, "pl_load"),
        (model_parallel, "_load_checkpoint"),
    ):
        if hasattr(module, name):  # if it has moved, they fail all the same
            setattr(module, name, _explaining(getattr(module, name)))


def _explaining(load: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(load)
    def explained(*args: Any, **kwargs: Any) -> Any:
        try:
            return load(*args, **kwargs)
        except (IsADirectoryError, FileNotFoundError, EOFError, ValueError) as error:
            path = args[0] if args else kwargs.get("path")
            if not _is_ours(path):
                raise
            # The same class, since a program may catch it. A bucket gives no file, or no bytes.
            raise type(error)(f"{printable(os.fspath(path or ''))}: {_CURE}") from None

    return explained


def _is_ours(path: Any) -> bool:
    with suppress(Exception):  # it may be an open file, or a URL that only fsspec knows
        return is_committed(os.fspath(path))
    return False
