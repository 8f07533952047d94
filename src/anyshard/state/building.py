"""Builds an instance of one of the user's classes from what `instances` took apart.

No constructor or `__post_init__` runs: an instance gets exactly the attributes that were saved.
"""

import dataclasses
import operator
from collections import defaultdict, deque
from enum import Enum, Flag
from functools import reduce
from typing import Any

from anyshard.state.frontend.framework import per_class
from anyshard.state.instances import (
    MAPPINGS,
    StoredInstance,
    base_of,
    field_names,
    instance_kind,
    is_struct_sequence,
    own_dict,
    slots_of,
)

_IMMUTABLE = (tuple, frozenset, str, int, float, bytes)


def defaults(cls: Any) -> dict[str, Any]:
    """The values of the fields that have a default."""
    if instance_kind(cls) != "dataclass":
        return dict(getattr(cls, "_field_defaults", {}))
    found = {}
    for field in dataclasses.fields(cls):
        if field.default_factory is not dataclasses.MISSING:
            found[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            found[field.name] = field.default
    return found


def required_fields(cls: Any) -> list[str]:
    """Those that no instance can be without."""
    if instance_kind(cls) != "dataclass":
        return field_names(cls)
    return [field.name for field in dataclasses.fields(cls) if field.init]


@per_class
def is_mutable(cls: type) -> bool:
    """Whether `fill` may change an instance that is in use."""
    frozen = getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
    return not (frozen or issubclass(cls, (Enum, *_IMMUTABLE)))


def can_hold(cls: type, name: str) -> bool:
    """Whether the class's instances can have an attribute of that name."""
    return name in slots_of(cls) or cls.__dictoffset__ != 0


def member_of(cls: Any, instance: StoredInstance) -> Enum | None:
    """Members go by name, since `auto()` renumbers them. Only flags without one go by value."""
    if "name" not in instance.fields:  # from another tool's pickle, which has only the value
        return next((member for member in cls if member.value == instance.value), None)
    names = str(instance.fields.get("name")).split("|" if issubclass(cls, Flag) else "\0")
    if all(name in cls.__members__ for name in names):
        member: Enum = reduce(operator.or_, (cls.__members__[name] for name in names))
        return member
    try:
        unnamed = cls(instance.value) if issubclass(cls, Flag) else None
    except (TypeError, ValueError):
        return None
    return unnamed if unnamed is not None and unnamed.name == instance.fields.get("name") else None


def build(cls: Any, instance: StoredInstance) -> Any:
    """Undo `take_apart`."""
    if instance.kind == "enum":
        return member_of(cls, instance)
    base = base_of(cls)
    if instance.kind == "namedtuple":
        items = [instance.fields[name] for name in field_names(cls)]
        value = cls(items) if is_struct_sequence(cls) else tuple.__new__(cls, items)
    else:
        value = base.__new__(cls, instance.value) if base in _IMMUTABLE else base.__new__(cls)
    fill(value, instance)
    return value


def fill(value: Any, instance: StoredInstance) -> None:
    """Replace all of a value's attributes, and its items if they can change."""
    base, attributes = base_of(type(value)), dict(instance.attributes)
    if instance.mirrored is True:
        object.__setattr__(value, "__dict__", value)
    own_dict(value).clear()
    if instance.kind == "dataclass":
        attributes = instance.fields | attributes
    elif base in MAPPINGS:
        base.clear(value)
        for key, child in instance.value.items():
            base.__setitem__(value, key, child)
        if base is defaultdict and instance.value.default_factory is not None:
            defaultdict.__init__(value, instance.value.default_factory)
        if not isinstance(instance.mirrored, bool):
            attributes |= {key: instance.value[key] for key in instance.mirrored}
    elif base is deque:
        deque.__init__(value, instance.value, instance.value.maxlen)
    elif base in (list, set):
        base.__init__(value, instance.value)
    slots = slots_of(type(value))
    for name, child in attributes.items():
        if name in slots:
            slots[name].__set__(value, child)
        else:
            own_dict(value)[name] = child
