"""What stands for a pickled object that cannot be built without running code."""

from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from anyshard.errors import CheckpointError


class Refused:
    """A value that cannot be read, which matters only to those who ask for it.

    Attributes:
        error: What they are told.
        name: That of its class, if it is known.
    """

    def __init__(self, error: CheckpointError, name: str = "") -> None:
        self.error, self.name = error, name

    # A pickle calls a class, and then adds the items of a list, a dict or a set to the result.
    def __call__(self, *args: object) -> "Refused":
        return self

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def extend(self, items: object) -> None:
        pass

    append = add = extend


def contents(value: object) -> Iterable[Any] | None:
    """All that a container holds, keys included. None for anything else."""
    if isinstance(value, Namespace):
        value = vars(value)
    if isinstance(value, dict):
        return (*value, *value.values())
    return value if isinstance(value, list | tuple | set | frozenset | deque) else None


def first_refused(value: object) -> Refused | None:
    """One that is in `value`, at any depth."""
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, Refused):
            return item
        if id(item) not in seen and (items := contents(item)) is not None:
            seen.add(id(item))
            pending += items
    return None


def confined(value: Any, replaced: Mapping[int, Refused], at_top: bool = True) -> Any:
    """`value`, with a `Refused` only where a name can lead to it: in a dict's or a list's items.

    Any other container that holds one is refused as a whole, and so is a dict with such a key. At
    the top, where that would spoil the file, the class's name stands for the key. `replaced` has
    the objects, by identity, that proved unreadable only after they were made.
    """
    if id(value) in replaced:
        return replaced[id(value)]
    if isinstance(value, dict):
        for key in list(value):
            if (refused := first_refused(key)) is None:
                value[key] = confined(value[key], replaced, at_top=False)
            elif at_top:
                del value[key]
                value[f"<{refused.name}>"] = refused
            else:
                return refused
        return value
    if (items := contents(value)) is None:
        return value
    inner = [confined(item, replaced, at_top=False) for item in items]
    if type(value) in (list, tuple):
        return type(value)(inner)
    return first_refused(inner) or value
