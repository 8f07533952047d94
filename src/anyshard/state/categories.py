"""Tells what a value in a state is, and takes containers and tensors apart."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Literal

from anyshard.engine.shards import LocalShard
from anyshard.errors import CheckpointError
from anyshard.format.names import escape
from anyshard.format.values import MAX_DEPTH, Ref
from anyshard.state.frontend.framework import Category, Framework
from anyshard.state.markers import RNG, Piece
from anyshard.state.registry import classify

_MAPPINGS = (dict, OrderedDict, defaultdict, Counter)
_SEQUENCES = (list, tuple, deque)
_PLAIN = {type(None), bool, int, float, str, bytes}


def category_of(
    value: Any, depth: int = 0
) -> Category | Literal["piece", "stateful", "branch", "plain"]:
    """What a value is to us. A container is a branch if there is more than plain values in it."""
    kind = type(value)
    if kind in _MAPPINGS or kind in _SEQUENCES:
        items = value.values() if kind in _MAPPINGS else value
        if depth > MAX_DEPTH:
            raise CheckpointError(
                f"the state contains itself or is nested more than {MAX_DEPTH} deep; flatten it"
            )
        inner = (category_of(item, depth + 1) for item in items if type(item) not in _PLAIN)
        return "branch" if any(category != "plain" for category in inner) else "plain"
    front_end, category = classify(kind)
    if front_end is not None and category == "tensor" and not front_end.is_dense(value):
        return "plain"
    if category is not None:
        return category
    if kind in (RNG, Piece):
        return "generator" if kind is RNG else "piece"
    stateful = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return "stateful" if stateful else "plain"


def items_of(container: Any) -> Iterable[tuple[Hashable, str, object]]:
    """Each child's key, the segment of its name, and its value."""
    if isinstance(container, Mapping):
        return ((key, escape(key), value) for key, value in container.items())
    return ((i, str(i), value) for i, value in enumerate(container))


def skeleton(container: Any) -> object:
    """A container of the same type, with a reference in place of each child."""
    refs = {key: Ref(segment) for key, segment, _ in items_of(container)}
    if isinstance(container, defaultdict):
        return defaultdict(container.default_factory, refs)
    if isinstance(container, deque):
        return deque(refs.values(), container.maxlen)
    return type(container)(refs if isinstance(container, dict) else refs.values())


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
