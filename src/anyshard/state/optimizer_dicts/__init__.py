"""Takes an optimizer's state dict apart by parameter. `joining` undoes that.

A state dict may be arranged in any way. The dicts and lists in it that have an item for each of
some parameters are its per-parameter collections; the usual one is the "state" beside a
"param_groups". Their items become fields of the parameters, and so follow names and shards. The
rest is saved as it is, with a list of the places that the items were taken from.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from anyshard.format.records import Settings
from anyshard.layout import Shape

KERNEL_SETTINGS = ("foreach", "fused", "capturable", "differentiable")
# A group's keys that are not loaded: its parameters, and how this machine computes the step.
NOT_SETTINGS = ("params", "param_names", *KERNEL_SETTINGS)
_FLAGS = (bool, type(None))
NESTED = " / "  # between the keys that lead to a field within an item
# Keys of the rest, unless the state dict is a usual one. Then the rest is that, less its groups.
COLLECTIONS, REST = "per-parameter collections", "rest of the state dict"
LEFT_OUT = "state left out"  # shared keys of `optimizer.state` that its `state_dict` lacks
LEFT_OUT_FIELD = LEFT_OUT + NESTED  # starts the name of a parameter's field that it lacks
WHOLE_ITEM = (
    "whole state"  # the field for an item of the usual collection that is no dict of fields
)
USUAL_COLLECTION: dict[str, Any] = {"path": [], "keys": "optimizer", "field": "", "groups": None}

Path = tuple[Any, ...]
Fields = dict[str, Any]


class Parameters(NamedTuple):
    """An optimizer's parameters, under any keys, and how to know them within a state dict."""

    groups: Sequence[Sequence[Hashable]]
    shapes: Mapping[Hashable, Shape]
    shape_of: Callable[[object], Shape | None]  # None for anything but a tensor
    key_of: Callable[[object], Hashable | None]  # for a tensor that is one of the parameters


@dataclass
class SplitDict:
    """A state dict, taken apart.

    Attributes:
        fields: Each parameter's items.
        settings: Each group's, or None if the state dict does not have them in the usual way.
        rest: All else. It is empty for the state dict of an ordinary optimizer.
        labels: Each parameter's key in the collections that have keys of their own, by collection.
    """

    fields: dict[Hashable, Fields]
    settings: list[Settings | None]
    rest: dict[str, Any] = field(default_factory=dict)
    labels: dict[Hashable, dict[str, Any]] = field(default_factory=dict)


def settings_of(group: Mapping[str, Any]) -> Settings:
    return {key: value for key, value in group.items() if key not in NOT_SETTINGS}


def kernel_of(group: Mapping[str, Any]) -> Settings:
    """How a group's step is computed. A load leaves that to the live optimizer."""
    return {key: group[key] for key in KERNEL_SETTINGS if type(group.get(key, 0)) in _FLAGS}


def pop_left_out(fields: Fields) -> Fields:
    """Take out the fields that were not in the state dict."""
    names = [name for name in fields if name.startswith(LEFT_OUT_FIELD)]
    return {name.removeprefix(LEFT_OUT_FIELD): fields.pop(name) for name in names}


def children(value: Any) -> Sequence[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if type(value) in (list, tuple) else ()


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """All that is no dict, list or tuple within a value, with the keys that lead to it."""
    if isinstance(value, dict) or type(value) in (list, tuple):
        for key, child in children(value):
            yield from leaves(child, (*path, key))
    else:
        yield path, value


def string_keys(value: Any) -> set[str]:
    """The strings among the keys that lead to its leaves."""
    return {key for path, _ in leaves(value) for key in path if isinstance(key, str)}


def replaced(root: Any, path: Sequence[Any], change: Callable[[Any], Any]) -> Any:
    """`root` with one value changed. Dicts and lists on the way are changed in place."""
    if not path:
        return change(root)
    container = list(root) if type(root) is tuple else root
    container[path[0]] = replaced(root[path[0]], path[1:], change)
    return tuple(container) if type(root) is tuple else container


def split(state_dict: Any, parameters: Parameters, unnest: bool) -> SplitDict:
    """Changes nothing in `state_dict`. `unnest`: also make fields of tensors within an item."""
    splitter = _Splitter(parameters, unnest)
    rest, result, collections = splitter.walk(state_dict, ()), splitter.result, splitter.collections
    if collections != [USUAL_COLLECTION] or splitter.has_whole_items:
        result.rest = {COLLECTIONS: collections, REST: rest}
    elif rest != {"state": {}}:
        result.rest = rest
    return result


class _Splitter:
    """Walks a state dict, and copies all of it but the items of its collections."""

    def __init__(self, parameters: Parameters, unnest: bool) -> None:
        self.parameters, self.unnest = parameters, unnest
        self.result = SplitDict(defaultdict(dict), [None] * len(parameters.groups))
        self.collections: list[dict[str, Any]] = []
        self.has_whole_items = False
        self._order = list(chain(*parameters.groups))
        self._next_group = 0  # the first whose settings have not been found

    def walk(self, value: Any, path: Path) -> Any:
        if type(value) in (list, tuple):
            if self._fits_in_order(value):
                self._add_collection(path, "list", dict(zip(self._order, value, strict=True)))
                return type(value)()
            return type(value)(self.walk(item, (*path, i)) for i, item in enumerate(value))
        if not isinstance(value, dict):
            return value
        if (start := self._first_group(value)) is not None:
            value = self._without_optimizer(value, path, start)
        else:
            value = self._without_items(value, path)
        rest = copy(value)  # of the same type, such as a defaultdict
        for key, item in value.items():
            rest[key] = self.walk(item, (*path, key))
        return rest

    def _first_group(self, value: dict[Any, Any]) -> int | None:
        """If this is the usual state dict of some of the groups: the position of the first."""
        groups = value.get("param_groups")
        if not isinstance(value.get("state"), dict) or not isinstance(groups, list):
            return None
        if not all(isinstance(g, dict) and isinstance(g.get("params"), list) for g in groups):
            return None
        sizes, ours = [len(g["params"]) for g in groups], list(map(len, self.parameters.groups))
        return next((at for at in (self._next_group, 0) if ours[at:][: len(sizes)] == sizes), None)

    def _without_optimizer(self, value: dict[Any, Any], path: Path, start: int) -> dict[Any, Any]:
        """The first state dict of a group gives its settings, and fields under their own names."""
        groups, state = value["param_groups"], dict(value["state"])
        stop, is_first = start + len(groups), start == self._next_group
        settings, ids = list(map(settings_of, groups)), [i for g in groups for i in g["params"]]
        owners = dict(zip(chain(*self.parameters.groups[start:stop]), ids, strict=True))
        items = {key: state.pop(id_) for key, id_ in owners.items() if id_ in state}
        collection = self._add_collection(path, "optimizer", items, named=not is_first)
        collection["groups"] = (
            None if stop - start == len(self.parameters.groups) else [start, stop]
        )
        if ids != list(range(len(ids))):
            self._add_labels(collection, owners)
        if is_first:
            self.result.settings[start:stop], self._next_group = settings, stop
        elif not _same(settings, self.result.settings[start:stop]):
            collection["settings"] = settings
        return {key: v for key, v in value.items() if key != "param_groups"} | {"state": state}

    def _without_items(self, value: dict[Any, Any], path: Path) -> dict[Any, Any]:
        known = self.parameters
        # Keys that can only be parameters, and then keys that may have another meaning.
        ways: dict[str, Callable[[Any], Hashable | None]] = {
            "parameter": known.key_of,
            "id": lambda key: key if type(key) is int and key in known.shapes else None,
            "position": lambda key: _item(self._order, key),
            "pair": lambda key: _item(_item(known.groups, key[0]), key[1]) if _pair(key) else None,
        }
        for keys, owner in ways.items():
            owners = {key: found for key in value if (found := owner(key)) is not None}
            items = {found: value[key] for key, found in owners.items()}
            if items and (keys != "position" or any(map(self._fits, items, items.values()))):
                self._add_collection(path, keys, items)
                return _without(value, owners)
        if path and len(value) > 1 and self._fits_in_order(list(value.values())):
            items = dict(zip(self._order, value.values(), strict=True))
            labels = dict(zip(self._order, value, strict=True))
            self._add_labels(self._add_collection(path, "label", items), labels)
            return _without(value, labels.values())
        return value

    def _fits(self, key: Hashable, value: object) -> bool:
        """Whether it holds a tensor that is shaped like the parameter."""
        shape = self.parameters.shapes.get(key)
        found = (self.parameters.shape_of(leaf) for _, leaf in leaves(value))
        return shape is not None and shape in found

    def _fits_in_order(self, items: Sequence[Any]) -> bool:
        """Whether each is an item for the parameter at its position."""
        if not items or len(items) != len(self._order):
            return False
        if any(isinstance(item, dict) and "param_groups" in item for item in items):
            return False
        return all(map(self._fits, self._order, items))

    def _add_collection(
        self, path: Path, keys: str, items: Mapping[Hashable, Any], named: bool = True
    ) -> dict[str, Any]:
        name = f"in {'.'.join(map(str, path)) or 'state dict'}" if named else ""
        for key, item in items.items():
            if not named and isinstance(item, dict) and all(map(_is_plain_key, item)):
                for own, value in item.items():
                    self._add_field(key, own, value, self.unnest)
            else:
                self.has_whole_items = True
                self._add_field(key, name or WHOLE_ITEM, item, unnest=True)
        self.collections.append({"path": list(path), "keys": keys, "field": name})
        return self.collections[-1]

    def _add_labels(self, collection: dict[str, Any], labels: Mapping[Hashable, Any]) -> None:
        for key, label in labels.items():
            self.result.labels.setdefault(key, {})[collection["field"]] = label

    def _add_field(self, key: Hashable, name: str, value: Any, unnest: bool) -> None:
        """Only a field of its own can be sharded like its parameter."""
        parts = _segments(value) if unnest else None
        if parts and self._fits(key, value):
            for segment, child in parts.items():
                self._add_field(key, f"{name}{NESTED}{segment}", child, unnest)
        else:
            self.result.fields[key][name] = value


def _without(collection: dict[Any, Any], keys: Iterable[Any]) -> dict[Any, Any]:
    rest = copy(collection)
    for key in keys:
        del rest[key]
    return rest


def _item(items: Any, index: object) -> Any:
    return items[index] if items and type(index) is int and 0 <= index < len(items) else None


def _pair(key: object) -> bool:
    return type(key) is tuple and len(key) == 2


def _same(one: object, other: object) -> bool:
    """Whether two settings are the very same values. This compares no tensor's elements."""
    ours, theirs = dict(leaves(one)), dict(leaves(other))
    return ours.keys() == theirs.keys() and all(
        value is theirs[path] or (isinstance(value, int | float | str) and value == theirs[path])
        for path, value in ours.items()
    )


def _is_plain_key(key: object) -> bool:
    return type(key) is str and NESTED not in key and key[:1] not in "[("


def _segments(value: Any) -> dict[str, Any] | None:
    """A container's children, under names that tell its type."""
    if type(value) is dict:
        return value if all(map(_is_plain_key, value)) else None
    if type(value) not in (list, tuple):
        return None
    brackets = "[{}]" if type(value) is list else "({})"
    return {brackets.format(i): item for i, item in enumerate(value)}
