"""What a front end hands out for generators, and for state that has no view."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Generator(NamedTuple):
    """Access to a random number generator, whose state is given and taken as a plain value."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]


class Stateful(NamedTuple):
    """A pair of functions that stands in for an object with these two methods."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]
