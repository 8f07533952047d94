"""Checks that another tool's files have the structure that the tool gives them.

A reader validates what it has decoded before it relies on it: with `msgspec.convert` for a whole
structure, or with the helpers here for one item. `expecting` reports a failed check as damage.
Any other exception in a reader is a bug of ours, and is left to show as one.
"""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, TypeVar

import msgspec

from anyshard.format.schema import damaged

T = TypeVar("T")
U = TypeVar("U")

# Small enough for sums of them to fit in 64 bits.
Bounded = Annotated[int, msgspec.Meta(ge=0, lt=1 << 48)]
BoundedShape = Annotated[tuple[Bounded, ...], msgspec.Meta(max_length=32)]


class MalformedError(ValueError):
    """A file's contents are not as its tool writes them. `expecting` adds which file and tool."""


@contextmanager
def expecting(tool: str, where: str) -> Iterator[None]:
    """Reports the checks that fail in here as damage to `where`."""
    try:
        yield
    except (MalformedError, msgspec.ValidationError) as error:
        raise damaged(where, f"it is not laid out as {tool} writes it: {error}") from error


def required(mapping: object, key: object, kind: type = object) -> Any:
    """`mapping[key]`, which a file must have, and as an instance of `kind`."""
    if not isinstance(mapping, dict) or key not in mapping:
        raise MalformedError(f"it lacks {key!r}")
    if not isinstance(mapping[key], kind):
        raise MalformedError(f"its {key!r} is a {type(mapping[key]).__name__}")
    return mapping[key]


def paired(left: Collection[T], right: Collection[U], what: str) -> Iterator[tuple[T, U]]:
    """Zips two lists from a file that must be equally long."""
    if len(left) != len(right):
        raise MalformedError(f"{what} differ in number: {len(left)} and {len(right)}")
    return zip(left, right, strict=True)


def parse_json(data: bytes | str, kind: type[T], where: str) -> T:
    """JSON in Python's dialect, since configs and training logs hold NaN and Infinity."""
    try:
        return msgspec.convert(json.loads(data), kind)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise damaged(where, f"it is not the JSON expected ({error})") from None
