"""Finds a value's front end, without importing a framework that the program does not use."""

import sys
from functools import cache
from importlib import import_module
from typing import Any

from anyshard.errors import CheckpointError, printable
from anyshard.format.values import Packed
from anyshard.ranks.communicator import Communicator
from anyshard.state.frontend import Category, Framework
from anyshard.state.memo import per_class

# The packages whose classes each front end knows.
_PACKAGES = {
    "torch": "torch",
    "deepspeed": "torch",
    "accelerate": "torch",
    "paddle": "paddle",
    "numpy": "numpy",
    "random": "numpy",
}
_FRONT_ENDS = sorted(set(_PACKAGES.values()))


@cache
def framework(name: str) -> Framework:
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
    for base in kind.__mro__:
        name = _PACKAGES.get(str(base.__module__).partition(".")[0])
        if name is not None:
            return framework(name), framework(name).category(kind)
    return None, None


def in_use() -> list[Framework]:
    return [framework(name) for name in _FRONT_ENDS if name in sys.modules]


def communicator(group: Any) -> Communicator | None:
    for front_end in in_use():
        if (found := front_end.communicator(group)) is not None:
            return found
    if group is not None:
        raise CheckpointError("`group` was given, but no process group is initialized")
    return None


def pack(value: Any) -> Packed | None:
    front_end, _ = classify(type(value))
    return None if front_end is None else front_end.pack(value)


def unpack(packed: Packed) -> Any:
    return framework(packed.framework).unpack(packed)
