"""Checks of what users pass: errors for bad numbers, warnings for states that are seldom meant."""

import math
import operator
import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import cache
from typing import Any

from anyshard.errors import CheckpointError, log, printable

_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,99})?) *(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < least:
        raise ValueError(f"`{name}` must be a whole number from {least}, not {value!r}")
    return operator.index(value)


def check_size(name: str, value: Any, least: int = 0) -> int:
    """A number of bytes, given as such or as text. As in `transformers`, GB is 10**9, GiB 2**30."""
    size = None
    if isinstance(value, str) and (found := _SIZE.fullmatch(value.strip())):
        number, prefix, binary = found.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = int(Fraction(number) * (1024 if binary else 1000) ** power)
    elif hasattr(value, "__index__") and not isinstance(value, bool):
        size = operator.index(value)
    if size is None or size < least:
        raise ValueError(
            f"`{name}` takes a size such as 5GB, 500MB or 2GiB, or a whole number of bytes from "
            f"{least}; not {printable(repr(value))[:60]}"
        )
    return size


def check_seconds(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"`{name}` must be a positive number of seconds, not {value!r}")
    return min(value, 10**8)


def check_step(step: Any) -> int:
    whole = hasattr(step, "__index__") and not isinstance(step, bool)
    if not whole or not 0 <= operator.index(step) < 1 << 63:
        raise CheckpointError(
            f"a step is a whole number from 0, not {printable(repr(step))[:60]}; "
            "the call is save(step, state)"
        )
    return operator.index(step)


def check_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float | None]:
    """A value that is not finite is recorded as None, and so is never the best."""
    numbers: dict[str, float | None] = {}
    try:
        for key, value in (metrics or {}).items():
            if not isinstance(key, str):
                raise TypeError(f"the name {key!r} is not a string")
            number = float(value.item() if hasattr(value, "item") else value)
            numbers[str.__str__(key)] = number if math.isfinite(number) else None  # no subclass
    except (TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"`metrics` must map names to numbers: {printable(error)}") from error
    return numbers


def _is_copy(value: object) -> bool:
    """Whether a module's or an optimizer's `state_dict` made it."""
    return isinstance(value, dict) and (
        hasattr(value, "_metadata") or value.keys() == {"state", "param_groups"}
    )


def _doubts(state: Mapping[Any, Any], weights: str | None) -> Iterator[str]:
    if _is_copy(state):
        yield "the state is the result of state_dict(). Give the objects: {'model': model, ...}"
    for key, value in state.items():
        if key != weights and _is_copy(value):
            yield (
                f"state[{printable(repr(key))}] is the result of state_dict(), so it neither "
                "follows its owner nor restores it. Put the module or optimizer itself in the state"
            )
    if weights not in (None, "model") and weights not in state:
        yield f"the state has no key {printable(repr(weights))}, so no model files are written"


@cache
def _warn_once(doubt: str) -> None:
    log.warning("%s", doubt)


def advise(rank: int, state: object, weights: str | None = None) -> None:
    """On rank 0, warn once of each likely mistake in a state that is to be saved or loaded."""
    if rank == 0 and isinstance(state, Mapping):
        for doubt in _doubts(state, weights):
            _warn_once(doubt)
