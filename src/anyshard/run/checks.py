"""Checks of the numbers that options take."""

import operator
from typing import Any


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < least:
        raise ValueError(f"`{name}` must be a whole number from {least}, not {value!r}")
    return operator.index(value)


def check_seconds(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"`{name}` must be a positive number of seconds, not {value!r}")
    return min(value, 10**8)
