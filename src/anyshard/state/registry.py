"""Finds a value's front end, without importing a framework that the program does not use."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from anyshard.errors import CheckpointError, printable
from anyshard.format.values import PYTHON, Packed, UnstorableError
from anyshard.ranks.communicator import Communicator
from anyshard.state import instances
from anyshard.state.frontend.framework import Category, Framework, per_class
from anyshard.state.frontend.objects import Generator

# The front end for each package. Each also knows its `Framework.libraries`.
_PACKAGES = {"torch": "torch", "paddle": "paddle", "numpy": "numpy", "random": "numpy"}
_FRONT_ENDS = sorted(set(_PACKAGES.values()))


@cache
def framework(name: str) -> Framework:
    """The front end of that name, which imports its framework."""
    if name not in _FRONT_ENDS:
        raise CheckpointError(f"the checkpoint holds objects of {printable(name)}, unknown here")
    try:
        found: Framework = import_module(f"anyshard.frameworks.{name}").FRAMEWORK
    except ModuleNotFoundError as error:
        raise CheckpointError(
            f"this state needs {name}; install it with: pip install 'anyshard[{name}]'"
        ) from error
    return found


@per_class
def classify(kind: type) -> tuple[Framework | None, Category | None]:
    """The front end that knows a class, and what it takes the class for. Either may be None."""
    packages = [str(base.__module__).partition(".")[0] for base in kind.__mro__]
    for package in packages:
        if name := _PACKAGES.get(package):
            return framework(name), framework(name).category(kind)
    for front_end in in_use():
        if front_end.libraries.intersection(packages) or front_end.recognises(kind):
            return front_end, front_end.category(kind)
    return None, None


def in_use() -> list[Framework]:
    """The front ends of the frameworks that the program has imported."""
    return [framework(name) for name in _FRONT_ENDS if name in sys.modules]


def global_generators() -> dict[str, Generator]:
    """The global random generators of the frameworks in use, by the names they are saved under."""
    return {key: g for front_end in in_use() for key, g in front_end.generators().items()}


@contextmanager
def generators_kept() -> Iterator[None]:
    """Put the global generators back afterwards, so that training notices no draw from them."""
    kept = [(generator, generator.get()) for generator in global_generators().values()]
    try:
        yield
    finally:
        for generator, state in kept:
            generator.set(state)


def communicator(group: Any) -> Communicator | None:
    """A way to reach the other ranks of the group, or None if this is a single process."""
    for front_end in in_use():
        if (found := front_end.communicator(group)) is not None:
            return found
    if group is not None:
        raise CheckpointError("`group` was given, but no process group is initialized")
    return None


def pack_framework(value: object) -> Packed | None:
    """A framework's object as plain values and dense tensors, or None for anything else."""
    front_end, _ = classify(type(value))
    return None if front_end is None else front_end.pack(value)


def pack(value: object) -> Packed | None:
    """The same, but also for a `BytesIO` and for what `instances` takes apart."""
    if (packed := pack_framework(value)) is not None:
        return packed
    if type(value) is io.BytesIO:
        if value.closed:
            raise UnstorableError(value, "is a closed BytesIO. Leave it open, or keep its bytes")
        return Packed(PYTHON, "bytesio", {"value": value.getvalue(), "position": value.tell()})
    return instances.take_apart(value).packed() if is_instance(type(value)) else None


@per_class
def is_instance(kind: type) -> bool:
    """Whether `instances` takes it apart. Some frameworks' own types derive from built-in ones."""
    if instances.instance_kind(kind) is None or issubclass(kind, np.generic):
        return False
    front_end, category = classify(kind)
    if front_end is not None and (category is not None or front_end.packs(kind)):
        return False
    return not (hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"))


def unpack(packed: Packed) -> Any:
    """Undo `pack`, where no class of the user's is needed. `RestorePlan.decode` finds those."""
    if packed.framework != PYTHON:
        return framework(packed.framework).unpack(packed)
    if packed.kind == "bytesio":
        stream = io.BytesIO(packed.content["value"])
        stream.seek(packed.content["position"])
        return stream
    instance = instances.StoredInstance.of_packed(packed)
    if instance.kind == "subclass" and not instance.attributes:
        return instance.value
    raise CheckpointError(f"a {printable(instance.name)} cannot be rebuilt in this place")


def unpack_plain(packed: Packed) -> Any:
    """`unpack` for another tool's format: an instance becomes the nearest built-in value."""
    if packed.framework != PYTHON or packed.kind == "bytesio":
        return unpack(packed)
    instance = instances.StoredInstance.of_packed(packed)
    if instance.kind == "namedtuple":
        return tuple(instance.fields.values())
    if instance.kind in ("subclass", "enum"):
        return instance.fields.get("name") if instance.value is None else instance.value
    return instance.fields | instance.attributes
