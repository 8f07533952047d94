"""The classes that a live state shows. A saved instance can only be built as one of them."""

import dataclasses
import inspect
import sys
import typing
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property

from anyshard.state import instances
from anyshard.state.instances import StoredInstance
from anyshard.state.registry import is_instance

_SCALARS = {type(None), bool, int, float, str, bytes}
_COLLECTIONS = (list, tuple, deque, set, frozenset)
_NOT_CALLABLE = 1 << 7  # Py_TPFLAGS_DISALLOW_INSTANTIATION, as for `sys.version_info`


class LiveClasses:
    """Finds the class for a saved instance, when the live value in its place is not of that class.

    That place may be empty: a best result that starts as None, or a history that starts as `[]`.
    So this searches the whole state, with the attributes of its objects, once and only if asked.
    It knows the classes of the values that it meets, and those in their annotations. It looks in
    no module, so a checkpoint cannot choose any other class.
    """

    def __init__(self, state: Mapping[object, object]) -> None:
        self._state = state

    def find(self, saved: StoredInstance) -> type | None:
        """The class with the saved name. It may have moved to another module, if it is unique."""
        found = [c for c in self._by_name[saved.short_name] if is_class_for(c, saved)]
        exact = [cls for cls in found if instances.class_name(cls) == saved.name]
        return exact[0] if exact else found[0] if len(found) == 1 else None

    @cached_property
    def _by_name(self) -> dict[str, list[type]]:
        met = _classes_of_values(self._state.values())
        pending, known = deque(met), dict.fromkeys(met)
        while pending:
            for cls in _annotated(pending.popleft()):
                if cls not in known and is_instance(cls):
                    known[cls] = None
                    pending.append(cls)
        by_name = defaultdict(list)
        for cls in known:
            by_name[cls.__name__].append(cls)
        return by_name


def is_class_for(cls: type, saved: StoredInstance) -> bool:
    """Whether the class is of the saved one's kind, whatever their names."""
    if not is_instance(cls) or instances.instance_kind(cls) != saved.kind:
        return False
    if cls.__flags__ & _NOT_CALLABLE:
        return False
    return saved.kind != "subclass" or instances.base_of(cls) is type(saved.value)


def _is_users(cls: type) -> bool:
    standard = str(cls.__module__).partition(".")[0] in sys.stdlib_module_names
    return not standard or dataclasses.is_dataclass(cls)  # `make_dataclass` puts them in `types`


def _classes_of_values(values: Iterable[object]) -> list[type]:
    """Goes into containers, and into objects that have a `state_dict`, such as modules."""
    pending, found = deque(values), dict[type, None]()
    seen: dict[int, object] = {}  # keeps each value alive, so that its identity stays its own
    while pending:
        value = pending.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        cls = type(value)
        found[cls] = None
        inner: Iterable[object] = ()
        if is_instance(cls):
            instance = instances.take_apart(value)
            inner = (instance.value, instance.fields, instance.attributes)
        elif issubclass(cls, dict):
            inner = (*dict.keys(value), *dict.values(value))  # type: ignore[arg-type]
        elif cls in _COLLECTIONS:
            inner = value  # type: ignore[assignment]
        elif hasattr(cls, "state_dict") or cls is Namespace:
            inner = instances.own_dict(value).values()
        pending.extend(child for child in inner if type(child) not in _SCALARS)
    return list(found)


def _annotated(cls: type) -> list[type]:
    """The classes in the annotations of a class's attributes, as in `best: Result | None`."""
    hints: list[object] = []
    if _is_users(cls):
        for base in filter(_is_users, cls.__mro__):
            hints += inspect.get_annotations(base).values()
        with suppress(Exception):  # annotations that are text need not name anything that exists
            hints += typing.get_type_hints(cls).values()
    found = []
    while hints:
        hint = hints.pop()
        hints += typing.get_args(hint)
        if isinstance(origin := typing.get_origin(hint) or hint, type):
            found.append(origin)
    return found
