"""Takes instances of the user's data classes apart. `building` puts them together again.

These are dataclasses, named tuples, enums, namespaces and subclasses of the built-in types. A
checkpoint records the name of the class, but only to tell the live program's classes apart.
"""

import dataclasses
import inspect
import operator
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from enum import Enum
from functools import cached_property
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, Literal, NamedTuple, get_args

from anyshard.format.names import escape
from anyshard.format.values import PYTHON, Packed, Ref
from anyshard.state.frontend.framework import per_class

InstanceKind = Literal["dataclass", "namedtuple", "enum", "namespace", "subclass"]
Child = tuple[Hashable, str, Any]  # its key, the segment of its name, and its value

MAPPINGS = (OrderedDict, defaultdict, Counter, dict)
SEQUENCES = (list, tuple, deque)
# How to copy the built-in part of an instance, without what its class overrides.
_SCALARS: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: bytes.__bytes__,
}
_BASES: tuple[type, ...] = (*MAPPINGS, *SEQUENCES, set, frozenset, *_SCALARS)
_UNSET = object()


class Attribute(NamedTuple):
    """The key of a child that is an attribute, in an instance that has items too."""

    name: str


@dataclasses.dataclass(frozen=True, eq=False)
class StoredInstance:
    """An instance without its class: what is stored of it.

    Attributes:
        name: The module and the qualified name of its class.
        value: For a subclass, the instance as its built-in base. For an enum, the member's value,
            if that is a number or a string.
        fields: Those of a dataclass or a named tuple. For an enum, the member's `name`.
        attributes: Its other attributes.
        mirrored: For a dict, the keys that are also attributes. True if it is its own `__dict__`.
    """

    kind: InstanceKind
    name: str
    value: Any = None
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    mirrored: list[str] | bool = False

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]

    def packed(self) -> Packed:
        parts = {"fields": self.fields, "attributes": self.attributes, "mirrored": self.mirrored}
        content = {"class": self.name} | {key: part for key, part in parts.items() if part}
        if self.value is not None:
            content["value"] = self.value
        return Packed(PYTHON, self.kind, content)

    @staticmethod
    def of_packed(packed: Packed) -> "StoredInstance":
        """Raises TypeError, ValueError or KeyError for what `packed` cannot have made."""
        parts = dict(packed.content)
        kind: Any = packed.kind
        instance = StoredInstance(kind, parts.pop("class"), **parts)
        names = [instance.name, *instance.fields.keys(), *instance.attributes.keys()]
        if kind not in get_args(InstanceKind) or any(type(name) is not str for name in names):
            raise ValueError(f"an impossible {kind}")
        if kind == "subclass" and type(instance.value) not in _BASES:
            raise ValueError("a subclass of no built-in type")
        if instance.mirrored not in (True, False):
            operator.itemgetter(*instance.mirrored)(instance.value)  # type: ignore[misc]
        return instance

    def segment(self, attribute: str) -> str:
        """The last part of an attribute's name. A prefix keeps it apart from a subclass's items."""
        return f"@.{escape(attribute)}" if self.kind == "subclass" else escape(attribute)

    def children(self) -> Iterator[Child]:
        if self.kind == "subclass":
            if type(self.value) in MAPPINGS or type(self.value) in SEQUENCES:
                yield from builtin_children(self.value)
            for name, child in self.attributes.items():
                yield Attribute(name), self.segment(name), child
        elif self.kind != "enum":
            for name, child in (self.fields | self.attributes).items():
                yield name, self.segment(name), child

    def with_children(self, new: Mapping[Hashable, Any]) -> "StoredInstance":
        """A copy in which the children with these keys are replaced."""
        if self.kind != "subclass":
            fields = {name: new.get(name, old) for name, old in self.fields.items()}
            attributes = {name: new.get(name, old) for name, old in self.attributes.items()}
            return dataclasses.replace(self, fields=fields, attributes=attributes)
        value = self.value
        if type(value) in MAPPINGS or type(value) in SEQUENCES:
            value = builtin_with_children(value, new)
        attributes = {name: new.get(Attribute(name), old) for name, old in self.attributes.items()}
        return dataclasses.replace(self, value=value, attributes=attributes)


def builtin_children(container: Any) -> Iterator[Child]:
    if isinstance(container, Mapping):
        return ((key, escape(key), value) for key, value in container.items())
    return ((i, str(i), value) for i, value in enumerate(container))


def builtin_with_children(container: Any, new: Mapping[Hashable, Any]) -> Any:
    if isinstance(container, Mapping):
        return builtin_like(container, [(k, new.get(k, old)) for k, old in container.items()])
    return builtin_like(container, [new.get(i, old) for i, old in enumerate(container)])


def builtin_like(container: Any, items: list[Any]) -> Any:
    """A container of the same built-in type, with these items, or these pairs if it is a dict."""
    if isinstance(container, defaultdict):
        return defaultdict(container.default_factory, items)
    if isinstance(container, deque):
        return deque(items, container.maxlen)
    return type(container)(dict(items) if isinstance(container, dict) else items)


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


@per_class
def instance_kind(cls: type) -> InstanceKind | None:
    """None if this module cannot take the class's instances apart."""
    if cls in _BASES or cls in (bool, Namespace, Ref, Packed):
        return None
    if issubclass(cls, Enum):
        return "enum"
    if is_struct_sequence(cls):
        return "namedtuple"
    if hasattr(cls, "__del__"):  # it owns more than data
        return None
    kind: InstanceKind
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        kind = "namedtuple"
    elif base_of(cls) in _BASES:
        kind = "subclass"
    elif dataclasses.is_dataclass(cls):
        kind = "dataclass"
    elif issubclass(cls, SimpleNamespace | Namespace):
        kind = "namespace"
    else:
        return None
    try:
        base_of(cls).__new__(cls)
    except TypeError:  # an extension type, whose state is not in its attributes
        return None
    return kind


@per_class
def base_of(cls: type) -> Any:
    """The built-in type that allocates the class's instances."""
    return next((base for base in (*_BASES, SimpleNamespace) if issubclass(cls, base)), object)


def is_struct_sequence(cls: Any) -> bool:
    """Whether it is a named tuple written in C, such as the result of `torch.topk`."""
    names = getattr(cls, "__match_args__", ())
    return issubclass(cls, tuple) and getattr(cls, "n_fields", None) == len(names)


def field_names(cls: Any) -> list[str]:
    """A dataclass's field that is a property is left out. What it sets is among the attributes."""
    if issubclass(cls, tuple):
        return list(getattr(cls, "_fields", None) or getattr(cls, "__match_args__", ()))
    return _stored_fields(cls) if instance_kind(cls) == "dataclass" else []


@per_class
def _stored_fields(cls: Any) -> list[str]:
    return [
        field.name
        for field in dataclasses.fields(cls)
        if field.name in slots_of(cls)
        or not inspect.isdatadescriptor(inspect.getattr_static(cls, field.name, None))
    ]


@per_class
def slots_of(cls: type) -> dict[str, Any]:
    owners = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return {n: d for own in owners for n, d in own.items() if type(d) is MemberDescriptorType}


def _attributes(value: Any) -> dict[str, Any]:
    """All that is set on the instance itself, but for what a `cached_property` has kept."""
    cls, found = type(value), {}
    for name, slot in slots_of(cls).items():
        try:
            found[name] = slot.__get__(value)
        except AttributeError:
            continue
    for name, child in own_dict(value).items():
        is_cached = isinstance(getattr(cls, str(name), None), cached_property)
        if not is_cached and name != "__orig_class__":  # which `Box[int](...)` sets
            found[str(name)] = child
    return found


def own_dict(value: object) -> dict[str, Any]:
    try:
        own: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return own


def take_apart(value: Any) -> StoredInstance:
    """The children are the instance's own, not copies."""
    cls = type(value)
    kind, name = instance_kind(cls), class_name(cls)
    assert kind is not None
    if kind == "enum":
        shown = value.value if type(value.value) in (int, float, str) else None
        return StoredInstance(kind, name, shown, fields={"name": value.name})
    if kind == "subclass":
        return _take_subclass_apart(value)
    attributes = _attributes(value)
    if kind == "namedtuple":
        fields = dict(zip(field_names(cls), tuple.__iter__(value), strict=True))
        return StoredInstance(kind, name, fields=fields, attributes=attributes)
    fields = {}
    for field in field_names(cls):
        # `init=False` leaves the default on the class.
        default = _UNSET if field in slots_of(cls) else getattr(cls, field, _UNSET)
        if (child := attributes.pop(field, default)) is not _UNSET:
            fields[field] = child
    return StoredInstance(kind, name, fields=fields, attributes=attributes)


def _take_subclass_apart(value: Any) -> StoredInstance:
    base, name = base_of(type(value)), class_name(type(value))
    if base in _SCALARS:
        return StoredInstance(
            "subclass", name, _SCALARS[base](value), attributes=_attributes(value)
        )
    if base not in MAPPINGS:
        items = list(base.__iter__(value))
        plain = deque(items, value.maxlen) if base is deque else base(items)
        return StoredInstance("subclass", name, plain, attributes=_attributes(value))
    pairs = {key: dict.__getitem__(value, key) for key in base.__iter__(value)}
    plain = defaultdict(value.default_factory, pairs) if base is defaultdict else base(pairs)
    if own_dict(value) is value:
        return StoredInstance("subclass", name, plain, mirrored=True)
    attributes = _attributes(value)
    mirrored = [key for key, child in attributes.items() if pairs.get(key, _UNSET) is child]
    attributes = {key: child for key, child in attributes.items() if key not in mirrored}
    return StoredInstance(
        "subclass", name, plain, attributes=attributes, mirrored=mirrored or False
    )
