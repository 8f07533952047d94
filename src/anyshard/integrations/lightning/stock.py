"""Has Lightning's own readers name the cure when they are given one of our folders."""

import errno
import os
from collections.abc import Callable
from functools import wraps
from typing import Any

from lightning.fabric.plugins.io import torch_io
from lightning.pytorch.core import saving

from anyshard.run.trainers import is_committed


def explain_failures() -> None:
    """For `load_from_checkpoint` and the stock Trainer. Only the text of their error changes."""
    readers: list[Any] = [saving, torch_io]
    for module in readers:
        if hasattr(module, "pl_load"):  # if it has moved, they fail all the same
            module.pl_load = _explaining(module.pl_load)


def _explaining(load: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(load)
    def explained(path_or_url: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return load(path_or_url, *args, **kwargs)
        except IsADirectoryError:
            path = os.fspath(path_or_url)
            if not is_committed(path):
                raise
        raise IsADirectoryError(
            errno.EISDIR,
            "anyshard wrote this checkpoint, and Lightning's own classes cannot read it. Give them "
            "the result of `anyshard convert RUN OUT --to lightning`, or use "
            "anyshard.integrations.lightning.Trainer",
            path,
        )

    return explained
