"""Describes the live state's dicts for a format that stores only flattened keys, as DCP's does."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Iterator, Mapping

from anyshard.engine.read.source import LiveKey
from anyshard.format.values import MAX_DEPTH
from anyshard.state.nodes import Branch, Leaf, Node, StatefulNode, all_nodes

_KINDS = (OrderedDict, Counter, defaultdict, list)


def live_keys(nodes: Mapping[Hashable, Node]) -> list[LiveKey]:
    """The keys that flattening would not keep as they are, and the first key of each dict.

    It calls the objects' `state_dict`, in the order of the nodes.
    """
    states = {
        id(node.target): node.target.state_dict()
        for node in all_nodes(nodes)
        if isinstance(node, StatefulNode) and not hasattr(node.target, "load_rank_state_dicts")
    }

    def value_of(node: Node) -> object:
        match node:
            case Branch(container=value) | Leaf(value=value) | StatefulNode(target=value):
                return value
        return None

    def walk(container: object, path: tuple[str, ...]) -> Iterator[LiveKey]:
        for position, (key, value) in enumerate(_children(container)):
            value, here = states.get(id(value), value), (*path, str(key))
            kind = next((kind.__name__ for kind in _KINDS if isinstance(value, kind)), "")
            is_odd = type(key) is not str or key.lstrip("-").isdecimal()
            is_empty = _is_empty(value, len(here))
            if kind or is_empty or (isinstance(container, Mapping) and (is_odd or not position)):
                yield LiveKey(here, repr(key), kind, is_empty)
            if len(here) < MAX_DEPTH and _has_dict(value, len(here)):
                yield from walk(value, here)

    return list(walk({key: value_of(node) for key, node in nodes.items()}, ()))


def _children(value: object) -> list[tuple[object, object]]:
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) else []


def _has_dict(value: object, depth: int) -> bool:
    """Other lists have no keys to describe, and may be long."""
    if isinstance(value, list) and depth < MAX_DEPTH:
        return any(_has_dict(child, depth + 1) for child in value)
    return isinstance(value, Mapping)


def _is_empty(value: object, depth: int) -> bool:
    """Whether flattening leaves nothing of it. An empty list is kept, as a value."""
    if depth >= MAX_DEPTH or not (isinstance(value, Mapping) or _children(value)):
        return False
    return all(_is_empty(child, depth + 1) for _, child in _children(value))
