"""Tells what each value in a user's state dict is, without calling any of them."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from anyshard.errors import CheckpointError
from anyshard.format.names import MASTER, escape, join
from anyshard.state.categories import category_of, front_end_of, items_of
from anyshard.state.fqns import StateDicts
from anyshard.state.frontend.framework import Category
from anyshard.state.frontend.objects import Generator, Stateful
from anyshard.state.markers import RNG
from anyshard.state.registry import global_generators
from anyshard.state.separate import NamesOnly, WithMasters

_VIEWED = ("module", "optimizer", "scheduler")  # a list of one of these is a pipeline's stages


class ViewNode(NamedTuple):
    """A module, an optimizer or a scheduler. The tree has its views, one a pipeline stage."""

    name: str
    category: Category
    stages: list[Any]


class Branch(NamedTuple):
    """A container that holds more than plain values."""

    name: str
    container: Any
    children: Mapping[Hashable, "Node"]


class Leaf(NamedTuple):
    """A tensor, a `Piece` or a plain value."""

    name: str
    value: object
    is_plain: bool


class StatefulNode(NamedTuple):
    """Any other object with `state_dict` and `load_state_dict`."""

    name: str
    target: Stateful


class GeneratorNode(NamedTuple):
    """One random generator, or `RNG()` for all the global ones."""

    name: str
    value: object

    def generators(self) -> dict[str, Generator]:
        """By entry name."""
        if type(self.value) is not RNG:
            return {self.name: front_end_of(self.value).generator(self.value)}
        return {join(self.name, key): generator for key, generator in global_generators().items()}


Node = ViewNode | Branch | Leaf | StatefulNode | GeneratorNode


def nodes_of(state: Mapping[Any, Any]) -> dict[Hashable, Node]:
    """The node of each top-level value, by its key."""
    if not isinstance(state, Mapping):
        raise CheckpointError(
            f"the state must be a dict such as {{'model': model}}, not {type(state).__name__}"
        )
    if MASTER in state:
        raise CheckpointError(
            f"the key {MASTER!r} is where a checkpoint keeps master weights. Use another one"
        )
    return {
        key: _node(escape(key), value.module if type(value) is WithMasters else value)
        for key, value in state.items()
        if type(value) not in (NamesOnly, StateDicts)
    }


def _node(name: str, value: Any) -> Node:
    category, stages = category_of(value), [value]
    if category == "branch" and type(value) in (list, tuple):
        inner = set(map(category_of, value))
        if len(inner) == 1 and inner.issubset(_VIEWED):
            category, stages = inner.pop(), list(value)
    match category:
        case "module" | "optimizer" | "scheduler":
            return ViewNode(name, category, stages)
        case "branch":
            return Branch(name, value, {k: _node(f"{name}/{s}", v) for k, s, v in items_of(value)})
        case "stateful":
            return StatefulNode(name, value)
        case "generator":
            return GeneratorNode(name, value)
    return Leaf(name, value, is_plain=category == "plain")


def all_nodes(nodes: Mapping[Hashable, Node]) -> Iterator[Node]:
    """Each of these nodes, followed by those within it."""
    for node in nodes.values():
        yield node
        if isinstance(node, Branch):
            yield from all_nodes(node.children)
