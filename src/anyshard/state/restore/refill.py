"""Loads a plain value into the live one, which the program may also know under another name."""

import io
from collections.abc import Sequence
from typing import Any

from anyshard.errors import CheckpointError
from anyshard.format import values
from anyshard.state import building, instances
from anyshard.state.categories import items_of
from anyshard.state.registry import is_instance, pack


class Refiller:
    """Loads into dicts, lists, streams and mutable instances, in place.

    A live value that is in two places stays in both if the same was saved for both. Otherwise it
    gets what was saved for the first.
    """

    def __init__(self) -> None:
        self._refilled: set[int] = set()

    def refill(self, old: Any, new: Any) -> object:
        """A value that equals `new`, and is `old` if that can change."""
        kind = type(old)
        if kind is not type(new):
            return new
        if id(old) in self._refilled:
            return old if _are_equal(old, new) else new
        if is_instance(kind) and instances.instance_kind(kind) != "enum":
            return self._instance(old, new)
        if kind in instances.MAPPINGS:
            self._refilled.add(id(old))
            items = [(key, self.refill(old.get(key), value)) for key, value in new.items()]
            old.clear()
            for key, value in items:
                old[key] = value
        elif kind is list:
            self._refilled.add(id(old))
            old[:] = self._items(old, new)
        elif kind is tuple:
            return tuple(self._items(old, new))
        elif kind is io.BytesIO and not old.closed:
            self._refilled.add(id(old))
            old.__init__(new.getvalue())
            old.seek(new.tell())
        else:
            return new
        return old

    def _items(self, old: Sequence[Any], new: Sequence[Any]) -> list[Any]:
        """Only instances are kept by position. A history's plain records are replaced."""
        return [
            self.refill(before, item) if is_instance(type(before)) else item
            for before, item in zip(old, new, strict=False)
        ] + list(new[len(old) :])

    def _instance(self, old: Any, new: Any) -> object:
        before, loaded = {key: child for key, _, child in items_of(old)}, instances.take_apart(new)
        children = {key: self.refill(before.get(key), child) for key, _, child in loaded.children()}
        if not building.is_mutable(type(old)):
            return building.build(type(old), loaded.with_children(children))
        self._refilled.add(id(old))
        building.fill(old, loaded.with_children(children))
        return old


def _are_equal(one: object, other: object) -> bool:
    """By their encodings, since `==` fails on arrays and ignores types."""
    try:
        return values.encode(one, "", pack) == values.encode(other, "", pack)
    except CheckpointError:
        return False
