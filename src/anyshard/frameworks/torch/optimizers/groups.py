"""Gives an optimizer's groups their loaded settings, in place."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from anyshard.state.frontend.optimizers import LoadedSettings
from anyshard.state.optimizer_dicts import settings_of


def update_settings(groups: Sequence[dict[str, Any]], settings: LoadedSettings) -> None:
    for group, saved in zip(groups, settings, strict=True):
        for key, value in settings_of(saved or {}).items():
            _assign(group, key, value)


def _assign(group: dict[str, Any], key: str, value: Any) -> None:
    current = group.get(key)
    if isinstance(current, Tensor) and isinstance(value, Tensor | int | float):
        new = torch.as_tensor(value, dtype=current.dtype)
        if not new.dim() or new.shape == current.shape:
            current.detach().copy_(new)  # a compiled step or a CUDA graph refers to it
            return
    group[key] = value


@contextmanager
def groups_kept(optimizers: Sequence[Any]) -> Iterator[None]:
    """Torch's loader makes new groups, which would cut off the wrappers that hold the old ones."""
    before = [(one, groups) for one in optimizers if (groups := vars(one).get("param_groups"))]
    yield
    for optimizer, groups in before:
        if len(groups) == len(optimizer.param_groups):
            for old, new in zip(groups, optimizer.param_groups, strict=True):
                for key, value in list(new.items()):
                    _assign(old, key, value)
            optimizer.param_groups = groups
