"""Finds the optimizers and the tensors that an object holds in its attributes."""

from collections.abc import Iterator
from inspect import getattr_static, isroutine
from types import MemberDescriptorType, ModuleType
from typing import Any

from anyshard.state.optimizer_dicts import children, leaves
from anyshard.state.registry import classify

# Where optimizers keep their parameters: PyTorch's, and Paddle's.
_GROUPS = ("param_groups", "_param_groups", "_parameter_list")
LONG = 64  # a longer container is taken for data, unless its first item has a `step`


def category(value: object) -> str | None:
    return classify(type(value))[1]


def is_optimizer(value: object) -> bool:
    return category(value) == "optimizer"


def is_object(value: object) -> bool:
    """Whether it is an optimizer or an instance of an unknown class."""
    if type(value).__module__ == "builtins" or category(value) not in (None, "optimizer"):
        return False
    return not isinstance(value, type | ModuleType) and not isroutine(value)


def has_step(value: object) -> bool:
    return any(callable(getattr_static(value, name, None)) for name in ("step", "minimize"))


def tensors_in(value: object) -> list[Any]:
    return [leaf for _, leaf in leaves(value) if category(leaf) == "tensor"]


def parameters(optimizer: object) -> Iterator[Any]:
    for attribute in _GROUPS:
        for _, item in children(getattr(optimizer, attribute, None)):
            members = item.get("params", ()) if isinstance(item, dict) else [item]
            yield from (member for member in members if category(member) == "tensor")


def attributes(value: object) -> dict[str, Any]:
    """Slots included, but not an optimizer's groups and state."""
    found = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind):
            slots = (
                name for name, slot in vars(kind).items() if type(slot) is MemberDescriptorType
            )
            found |= {name: getattr(value, name, None) for name in slots}
    for name in (*_GROUPS, "state") if is_optimizer(value) else _GROUPS:
        found.pop(name, None)
    return found


def held_by(target: object, through_any: bool = False) -> list[Any]:
    """The objects with a `step` that it holds, that those hold, and so on. None is a module.

    With `through_any`, also the other objects that any of these holds.
    """
    found = {id(target): target}
    pending = [target]
    while pending:
        holder = pending.pop()
        takes_any = through_any and (holder is target or has_step(holder))
        for value in (v for attribute in attributes(holder).values() for v in _objects(attribute)):
            if id(value) not in found and (takes_any or has_step(value)):
                found[id(value)] = value
                pending.append(value)
    return list(found.values())[1:]


def inner_optimizers(target: object) -> list[Any]:
    return list(filter(is_optimizer, held_by(target)))


def _objects(value: Any, depth: int = 3) -> Iterator[Any]:
    """Optimizers and objects of unknown classes, within any containers."""
    if isinstance(value, dict) or type(value) in (list, tuple):
        items = value.values() if isinstance(value, dict) else value
        if depth and (len(value) <= LONG or has_step(next(iter(items)))):
            for item in items:
                yield from _objects(item, depth - 1)
    elif is_object(value):
        yield value
