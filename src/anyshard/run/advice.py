"""Warnings for states that are allowed, and are seldom what was meant."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from anyshard.errors import log, printable


def _is_copy(value: object) -> bool:
    """Whether a module's or an optimizer's `state_dict` made it."""
    return isinstance(value, dict) and (
        hasattr(value, "_metadata") or value.keys() == {"state", "param_groups"}
    )


def _doubts(state: Mapping[Any, Any], weights: str | None) -> Iterator[str]:
    if _is_copy(state):
        yield "the state is the result of state_dict(). Give the objects: {'model': model, ...}"
    for key, value in state.items():
        if _is_copy(value):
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
