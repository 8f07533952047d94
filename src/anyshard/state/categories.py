"""Tells what a value in a state is, and takes containers and tensors apart."""

from collections import deque
from collections.abc import Collection, Hashable, Iterable, Mapping
from inspect import getattr_static, isfunction
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from anyshard.engine.shards import LocalShard
from anyshard.errors import CheckpointError, printable
from anyshard.format.values import MAX_DEPTH, Ref
from anyshard.state import building, instances
from anyshard.state.fqns import OwnEntry
from anyshard.state.frontend.framework import Category, Framework
from anyshard.state.markers import RNG, Piece
from anyshard.state.registry import classify, is_instance
from anyshard.storage.pages import address

_BUILTINS = frozenset((*instances.MAPPINGS, *instances.SEQUENCES))
_PLAIN = {type(None), bool, int, float, str, bytes}
_MANY = 256  # from this many children on, the plain ones stay in their container's entry


class _TooDeepError(Exception):
    """Its arguments are the containers that it has passed through, innermost first."""


def category_of(value: Any) -> Category | Literal["piece", "stateful", "branch", "plain", "own"]:
    """What a value is to us. A container is a branch if there is more than plain values in it."""
    if is_container(value):
        try:
            return "branch" if _is_branch(value, 0) else "plain"
        except _TooDeepError as error:
            steps = pairwise(error.args[:-10:-1])
            path = [next(s for _, s, v in items_of(outer) if v is inner) for outer, inner in steps]
            raise CheckpointError(
                f"the state contains itself or is nested more than {MAX_DEPTH} deep, at "
                f".../{printable('/'.join(path))}/...; flatten it"
            ) from None
    kind = type(value)
    if kind is OwnEntry:
        return "own"
    front_end, category = classify(kind)
    if front_end is not None and category == "tensor" and not front_end.is_dense(value):
        return "plain"
    if category is not None:
        return category
    if kind in (RNG, Piece):
        return "generator" if kind is RNG else "piece"
    if isinstance(value, type) and isfunction(getattr_static(value, "state_dict", None)):
        return "plain"  # such as `nn.ReLU` in a config, which the encoder refuses by name
    stateful = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return "stateful" if stateful else "plain"


def _is_branch(container: Any, depth: int) -> bool:
    if depth > MAX_DEPTH:
        raise _TooDeepError(container)
    if type(container) in _BUILTINS:
        items = container.values() if isinstance(container, dict) else container
    else:
        items = (child for _, _, child in items_of(container))
    try:
        return any(
            _is_branch(item, depth + 1) if is_container(item) else category_of(item) != "plain"
            for item in items
            if type(item) not in _PLAIN
        )
    except _TooDeepError as error:
        raise _TooDeepError(*error.args, container) from None


def is_container(value: object) -> bool:
    """Whether `items_of` applies: to a dict, a list, a tuple, a dataclass, and their like."""
    if type(value) in _BUILTINS:
        return True
    if not is_instance(type(value)):
        return False
    own = instances.own_dict(value)  # a namespace of two functions is an object with a state
    return not (callable(own.get("state_dict")) and callable(own.get("load_state_dict")))


def items_of(container: Any) -> Iterable[instances.Child]:
    """Each child's key, the segment of its name, and its value."""
    if is_instance(type(container)):
        return instances.take_apart(container).children()
    return instances.builtin_children(container)


def is_long(container: Any) -> bool:
    return isinstance(container, dict | list | tuple | deque) and len(container) >= _MANY


def inline_keys(container: Any) -> Collection[Hashable]:
    """The children that need no entries of their own. A long list would have too many."""
    if not is_long(container):
        return ()
    return {
        key
        for key, _, child in items_of(container)
        if classify(type(child))[1] is None and category_of(child) == "plain"
    }


def skeleton(container: Any, inline: Collection[Hashable] = ()) -> object:
    """The container to store, with a reference in place of each child that is not `inline`."""
    refs = {key: Ref(segment) for key, segment, _ in items_of(container) if key not in inline}
    if is_instance(type(container)):
        return instances.take_apart(container).with_children(refs).packed()
    return instances.builtin_with_children(container, refs)


def with_children(container: Any, new: Mapping[Hashable, Any]) -> Any:
    """The container with some children replaced: itself if it is mutable, and else a copy."""
    kind = type(container)
    if kind is tuple:
        return instances.builtin_with_children(container, new)
    if kind in _BUILTINS:
        for key, child in new.items():
            container[key] = child
        return container
    instance = instances.take_apart(container)
    if all(new.get(key, old) is old for key, _, old in instance.children()):
        return container
    if not building.is_mutable(kind):
        return building.build(kind, instance.with_children(new))
    building.fill(container, instance.with_children(new))
    return container


def front_end_of(value: object) -> Framework:
    front_end, _ = classify(type(value))
    assert front_end is not None
    return front_end


def tensor_of(value: object) -> object:
    """The framework's tensor in a `Piece`, or a tensor itself."""
    return value.tensor if type(value) is Piece else value


def shard_of(value: object, name: str) -> LocalShard:
    """This rank's shard of a tensor or a `Piece`."""
    return value._local(name) if type(value) is Piece else front_end_of(value).local(value, name)


def address_of(local: LocalShard) -> int:
    data = local.data
    return address(data) if isinstance(data, np.ndarray) else int(data.data_ptr())


def memory_of(local: LocalShard) -> Hashable:
    """Equal for two shards that view the same memory in the same way, as tied tensors do."""
    data = local.data
    strides = data.stride() if hasattr(data, "stride") else data.strides
    return local.device, address_of(local), local.dtype, local.layout, strides
