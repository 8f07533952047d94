"""Finds the tensors that a method can reach, by following the attributes that its code names."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from inspect import getattr_static, isroutine
from itertools import islice
from typing import Any

from anyshard.state.bytecode import names_in, names_in_method, patches_of
from anyshard.state.flatten.stepped.holders import LONG, attributes, category, has_step, is_object

_Path = tuple[object, ...]
_Found = Iterator[tuple[_Path, Any]]
_ANY = None  # in a path, stands for every key of a container
_DEPTH = 6
_MOST = 1 << 14  # items of one container, so that a replay buffer does not hold up a save


def reached_by(holder: object, method: str) -> list[list[Any]]:
    """The tensors in sets of one role each, such as `self.records[...].master`.

    Other objects with a `step` are not entered.
    """
    sets: dict[_Path, list[Any]] = {}
    for path, tensor in _Search(holder, method).run():
        sets.setdefault(path, []).append(tensor)
    return list(sets.values())


class _Search:
    """Yields each tensor with the attribute names and keys that lead to it."""

    def __init__(self, holder: object, method: str) -> None:
        self._holder, self._patches = holder, patches_of(holder, method)
        self._names = names_in_method(type(holder), method)
        self._names.update(name for patch in self._patches for name in names_in(patch) or ())
        self._kinds = {type(holder)}  # whose methods have been read
        self._entered: dict[int, object] = {}  # records may refer back to their holder

    def run(self) -> _Found:
        yield from self._in_object(self._holder, ())
        for patch in self._patches:
            for name, cell in zip(patch.__code__.co_freevars, patch.__closure__ or (), strict=True):
                with suppress(ValueError):  # the variable has no value yet
                    yield from self._in_value(cell.cell_contents, (patch, name))

    def _in_object(self, holder: object, path: _Path) -> _Found:
        if id(holder) in self._entered:
            return
        self._entered[id(holder)] = holder
        if (kind := type(holder)) not in self._kinds:
            self._kinds.add(kind)
            for name in list(self._names):
                if isroutine(getattr_static(kind, name, None)):
                    self._names |= names_in_method(kind, name)
        for name, value in attributes(holder).items():
            if name in self._names:
                yield from self._in_value(value, (*path, name))

    def _in_value(self, value: Any, path: _Path) -> _Found:
        if category(value) == "tensor":
            yield path, value
        elif len(path) >= _DEPTH:
            return
        elif category(value) == "module":
            for parameter in getattr(value, "parameters", list)():
                if getattr(parameter, "requires_grad", True):  # else it may be a teacher's
                    yield path, parameter
        elif isinstance(value, Mapping | list | tuple):
            yield from self._in_container(value, path)
        elif is_object(value) and not has_step(value):
            yield from self._in_object(value, path)

    def _in_container(self, container: Any, path: _Path) -> _Found:
        items: Iterable[tuple[Any, Any]]
        items = container.items() if isinstance(container, Mapping) else enumerate(container)
        for key, item in islice(items, _MOST):
            # Within another container, this is one parameter's record. Each field has its own role.
            is_field = path[-1] is _ANY and (isinstance(container, tuple) or isinstance(key, str))
            found = list(self._in_value(item, (*path, key if is_field else _ANY)))
            if not found and len(container) > LONG:
                return
            yield from found
