"""Plans to build a saved plain value, with the classes of the live value that it replaces."""

import dataclasses
from argparse import Namespace
from collections import defaultdict, namedtuple
from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, Protocol

from anyshard.errors import printable
from anyshard.format import values
from anyshard.format.jsontext import Encoded
from anyshard.format.names import escape, join
from anyshard.format.values import PYTHON, Packed, Ref
from anyshard.state import building, instances, registry
from anyshard.state.categories import is_container, items_of
from anyshard.state.instances import StoredInstance
from anyshard.state.restore.classes import LiveClasses, is_class_for

Thunk = Callable[[], Any]  # gives a value once the tensors have been read

_STAND_INS = (dict, tuple, str, int)  # what a program may once have saved in place of an instance


class Mismatches(Protocol):
    """Where a decoder notes what does not fit. `RestorePlan` describes the members."""

    missing: list[str]
    unexpected: list[str]
    problems: list[str]
    classes: LiveClasses

    def warn(self, sentence: str, name: str) -> None: ...


def parse(encoded: Encoded, name: str) -> Any:
    """A saved value, with `Ref`, `Packed` and `StoredInstance` for what is still to be built."""

    def keep(packed: Packed) -> object:
        if packed.framework != PYTHON:
            registry.framework(packed.framework)  # raises now if it is not installed
            return packed
        return (
            registry.unpack(packed)
            if packed.kind == "bytesio"
            else StoredInstance.of_packed(packed)
        )

    return values.decode(encoded, name, unpack=keep)


def parsed_children(parsed: Any, build_key: Callable[[Any], Any]) -> dict[str, Any]:
    """The children of a result of `parse`, by their segments. Only a container has any.

    A key's segment is made of its `repr`, so the key must be built first.
    """
    if type(parsed) is StoredInstance:
        named = (parsed.fields | parsed.attributes).items()
        children = {parsed.segment(name): child for name, child in named}
        return parsed_children(parsed.value, build_key) | children
    if type(parsed) not in instances.MAPPINGS:
        return _children(parsed)
    return {
        child.segment if type(child) is Ref else escape(build_key(key)): child
        for key, child in parsed.items()
    }


class Decoder:
    """Walks a parsed value beside the live one. All is checked now, and built by a thunk later."""

    def __init__(self, mismatches: Mismatches, child: Callable[[Ref, object], Thunk]) -> None:
        """`child` plans an entry that the value refers to, given the live value in its place."""
        self._mismatches, self._child = mismatches, child

    def plan(self, saved: Any, live: object, name: str) -> Thunk:
        kind = type(saved)
        if kind is Ref:
            return self._child(saved, live)
        if kind is StoredInstance:
            return self._instance(saved, live, name)
        if kind in _STAND_INS and _is_data_class(type(live)):
            sentence = f"a saved {kind.__name__} takes the place of the live {type(live).__name__}"
            self._mismatches.warn(sentence, name)
        return self._builtin(saved, live, name)

    def _builtin(self, saved: Any, live: object, name: str) -> Thunk:
        kind = type(saved)
        if kind is defaultdict and saved.default_factory is None and isinstance(live, defaultdict):
            saved.default_factory = live.default_factory  # a function of the user's is not stored
        if kind is Packed:
            content = self.plan(saved.content, None, name)
            return lambda: values.checked(name, registry.unpack, saved._replace(content=content()))
        if kind is Namespace:
            attributes = self.plan(vars(saved), vars(live) if type(live) is kind else None, name)
            return lambda: Namespace(**attributes())
        if kind in instances.MAPPINGS:
            return self._mapping(saved, _children(live), name)
        if kind in instances.SEQUENCES or kind in (set, frozenset):
            return self._collection(saved, _children(live), name)
        return lambda: saved

    def _mapping(self, saved: Any, live: dict[str, object], name: str) -> Thunk:
        pairs = []
        for parsed_key, child in saved.items():
            key = parsed_key if type(parsed_key) is str else self.plan(parsed_key, None, name)()
            segment = child.segment if type(child) is Ref else escape(key)
            pairs.append((key, self.plan(child, live.get(segment), f"{name}/{segment}")))
        return lambda: instances.builtin_like(saved, [(key, get()) for key, get in pairs])

    def _collection(self, saved: Any, live: dict[str, object], name: str) -> Thunk:
        items = list(saved)
        thunks = {
            i: self.plan(item, live.get(str(i)), f"{name}/{i}")
            for i, item in enumerate(items)
            if type(item) not in (int, float, str)  # a long list of them needs no thunk for each
        }
        return lambda: instances.builtin_like(
            saved, [thunks[i]() if i in thunks else item for i, item in enumerate(items)]
        )

    def _instance(self, saved: StoredInstance, live: object, name: str) -> Thunk:
        cls = self._class_for(saved, live, name)
        if saved.kind == "enum":
            member = None if cls is None else building.member_of(cls, saved)
            if cls is not None and member is None:
                shown = saved.fields.get("name", saved.value)
                self._mismatches.problems.append(
                    f"{printable(name)} was saved as {printable(shown)}, which "
                    f"{cls.__name__} no longer has (add that member, or an alias of that name)"
                )
            return lambda: member
        known = _children(live)
        value = self._builtin(saved.value, live, name)
        fields = {
            field: self.plan(child, known.get(escape(field)), join(name, field))
            for field, child in saved.fields.items()
        }
        attributes = {
            key: self.plan(child, known.get(saved.segment(key)), f"{name}/{saved.segment(key)}")
            for key, child in saved.attributes.items()
        }
        if cls is None:
            return value
        self._match_fields(cls, fields, attributes, live if type(live) is cls else None, name)
        return lambda: building.build(
            cls,
            dataclasses.replace(
                saved,
                value=value(),
                fields={field: get() for field, get in fields.items()},
                attributes={key: get() for key, get in attributes.items()},
            ),
        )

    def _match_fields(
        self,
        cls: type,
        fields: dict[str, Thunk],
        attributes: dict[str, Thunk],
        live: object,
        name: str,
    ) -> None:
        """Make the saved fields those of the class, which may have changed since the save."""
        mismatches, wanted = self._mismatches, instances.field_names(cls)
        for key in [key for key in attributes if not building.can_hold(cls, key)]:
            mismatches.unexpected.append(join(name, key))
            del attributes[key]
        for field in [field for field in fields if field not in wanted]:
            mismatches.unexpected.append(join(name, field))
            del fields[field]
        if not (absent := [field for field in wanted if field not in fields]):
            return
        current = building.defaults(cls) if live is None else instances.take_apart(live).fields
        for field in absent:
            if field in current:
                mismatches.missing.append(join(name, field))
                fields[field] = lambda kept=current[field]: kept  # type: ignore[misc]
            elif field in building.required_fields(cls):
                mismatches.problems.append(
                    f"the checkpoint lacks {printable(join(name, field))} (give that field of "
                    f"{cls.__name__} a default)"
                )

    def _class_for(self, saved: StoredInstance, live: object, name: str) -> type | None:
        """The class to build. None means the built-in base, unless this notes a problem."""
        mismatches, here = self._mismatches, type(live)
        fits = is_class_for(here, saved)
        if fits and instances.class_name(here) == saved.name:
            return here
        if saved.name == instances.class_name(SimpleNamespace):
            return SimpleNamespace
        is_scalar = isinstance(saved.value, str | int | float | bytes)
        if saved.kind == "subclass" and is_scalar and not saved.attributes:
            if here is type(saved.value):  # as for `torch.__version__`; that saves the search
                return None
        if (found := mismatches.classes.find(saved)) is not None:
            return found
        shown = printable(saved.short_name)
        if fits:
            if here.__name__ != saved.short_name:
                mismatches.warn(f"what was saved as a {shown} is now a {here.__name__}", name)
            return here
        if saved.kind == "subclass" and not saved.attributes:
            if not is_scalar:
                base = type(saved.value).__name__
                mismatches.warn(f"the state shows no class {shown}, so a {base} stands in", name)
            return None
        if saved.kind == "namedtuple" and (stand_in := _named_tuple(saved)) is not None:
            mismatches.warn(f"the state shows no class {shown}, so a named tuple stands in", name)
            return stand_in
        mismatches.problems.append(
            f"{printable(name)} was saved as a {printable(saved.name)}, and the state shows no "
            f"such class (before the load, put any {shown} in that place or in an attribute of an "
            f"object in the state, or annotate one in its class, as in `last: {shown} | None`)"
        )
        return None


def _is_data_class(cls: type) -> bool:
    return registry.is_instance(cls) and instances.instance_kind(cls) != "subclass"


def _children(live: object) -> dict[str, object]:
    """By the segments of their names."""
    return {segment: child for _, segment, child in items_of(live)} if is_container(live) else {}


def _named_tuple(saved: StoredInstance) -> type | None:
    """A new class with the saved fields. `namedtuple` takes nothing but identifiers."""
    try:
        return None if saved.attributes else _new_named_tuple(saved.short_name, *saved.fields)
    except ValueError:
        return None


@lru_cache(maxsize=64)
def _new_named_tuple(name: str, *fields: str) -> type:
    return namedtuple(name, fields)
