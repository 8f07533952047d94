"""The `checkpoint_options` that every integration takes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

from anyshard.errors import printable
from anyshard.format.codecs import Compress
from anyshard.run.checks import check_count, check_seconds, check_size
from anyshard.run.reports import OnSave, check_on_save
from anyshard.run.tiers import FastTier, check_tier
from anyshard.state.options import Omit, SaveOptions


@dataclass(frozen=True, kw_only=True)
class TrainerOptions:
    """Those of `Checkpointer`'s arguments that a trainer does not decide itself."""

    fast: FastTier | None = None
    replicas: int = 1
    omit: Omit = None
    compress: Compress | None = None
    overlap: bool = False
    memory: int | None = None
    timeout: float = 600
    on_save: OnSave | None = None


def trainer_options(
    given: Mapping[str, Any] | None, own: Collection[str] = (), unfit: Mapping[str, str] = {}
) -> TrainerOptions:
    """Check a user's `checkpoint_options`.

    Args:
        given: The options by name.
        own: Further names that the integration reads itself.
        unfit: The options that it cannot honour, each with the reason.
    """
    if not isinstance(given, Mapping | None):
        raise TypeError(f"`checkpoint_options` is a dict, not a {type(given).__name__}")
    values = {name: value for name, value in (given or {}).items() if name not in own}
    defaults = {field.name: field.default for field in fields(TrainerOptions)}
    for name, value in values.items():
        if name not in defaults:
            known = ", ".join(sorted({*defaults, *own} - {*unfit}))
            raise ValueError(
                f"`checkpoint_options` has no option {printable(repr(name))}. It takes {known}. "
                "The trainer's own settings say when to save and what to keep"
            )
        if name in unfit and value != defaults[name]:
            raise ValueError(f"remove `{name}` from `checkpoint_options`: {unfit[name]}")
    raw = TrainerOptions(**values)
    SaveOptions(omit=raw.omit, compress=raw.compress)
    return TrainerOptions(
        fast=check_tier(raw.fast),
        replicas=check_count("replicas", raw.replicas),
        omit=raw.omit,
        compress=raw.compress,
        overlap=bool(raw.overlap),
        memory=None if raw.memory is None else check_size("memory", raw.memory),
        timeout=check_seconds("timeout", raw.timeout),
        on_save=check_on_save(raw.on_save),
    )


def state_dict_options(
    given: Mapping[str, Any] | None, unfit: Mapping[str, str] = {}
) -> TrainerOptions:
    """`trainer_options` for an integration that gets tensors, and not a model and an optimizer."""
    reasons = {
        "overlap": "a state dict has no optimizer whose step could wait for the copy",
        "omit": "a state dict does not say which tensors are master weights",
        "fast": "the program names the folder that it loads, so it would not look in the tier",
    }
    options = trainer_options(given, unfit={**reasons, **unfit})
    if options.compress not in (None, "lossless"):
        raise ValueError(
            f"a state dict does not say which tensors are Adam's moments, so `compress` cannot be "
            f"{options.compress!r}. Give 'lossless'"
        )
    return options
