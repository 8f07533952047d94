"""One walk over a user's state dict, which tells what each value is and names the parameters."""

import gc
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anyshard.engine.read.source import StateOutline
from anyshard.errors import CheckpointError, StateMismatchError, printable
from anyshard.format.names import MASTER, escape, join
from anyshard.state.categories import category_of, front_end_of, items_of, shard_of, tensor_of
from anyshard.state.frontend.framework import Category
from anyshard.state.frontend.modules import ModuleTensor, ModuleView
from anyshard.state.frontend.objects import Generator, Stateful
from anyshard.state.frontend.optimizers import OptimizerView, ParamGroup, SchedulerView
from anyshard.state.markers import RNG, Piece
from anyshard.state.registry import classify, global_generators
from anyshard.state.separate import NamesOnly, WithMasters

_VIEWED = ("module", "optimizer", "scheduler")  # a list of one of these is a pipeline's stages


class ViewNode(NamedTuple):
    """A module, an optimizer or a scheduler. The tree has its views, one a pipeline stage."""

    name: str
    category: Category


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
_Postponed = list[tuple[ViewNode, list[object]]]  # optimizers and schedulers, with their stages


@dataclass(kw_only=True)
class StateTree:
    """A user's state dict as this rank holds it, for one save or load. `build_tree` makes it.

    Attributes:
        nodes: The top-level values, by their keys in the state.
        modules: Each module's views, by its name. Likewise `optimizers` and `schedulers`.
        module_objects: The modules themselves, likewise.
        members: The modules' parameters and buffers, by entry name.
        names: All the entry names of each member, by its identity. A tie has more than one.
        leaves: The tensors and `Piece`s outside any module, by identity.
        objects: The other objects with a `state_dict`, at any depth. Likewise `generators`.
        naming: A module that only names an optimizer's parameters.
        with_masters: Whether masters are saved with their modules, for lack of an optimizer.
        has_loaders: Whether, in this load, a module `needs_loader` on any rank.
    """

    nodes: dict[Hashable, Node] = field(default_factory=dict)
    modules: dict[str, list[ModuleView]] = field(default_factory=dict)
    module_objects: dict[str, list[Any]] = field(default_factory=dict)
    optimizers: dict[str, list[OptimizerView]] = field(default_factory=dict)
    schedulers: dict[str, list[SchedulerView]] = field(default_factory=dict)
    members: dict[str, ModuleTensor] = field(default_factory=dict)
    names: dict[Hashable, list[str]] = field(default_factory=lambda: defaultdict(list))
    leaves: dict[Hashable, Leaf] = field(default_factory=dict)
    objects: list[StatefulNode] = field(default_factory=list)
    generators: list[GeneratorNode] = field(default_factory=list)
    naming: NamesOnly | None = None
    with_masters: bool = False
    has_loaders: bool = False

    @property
    def keys(self) -> list[str]:
        """The top-level keys, as they appear in names."""
        return [node.name for node in self.nodes.values()]

    def parameters(self, group: ParamGroup, owner: str) -> list[tuple[list[str], ModuleTensor]]:
        """The names and the member of each parameter in a group of the optimizer `owner`."""
        found = []
        for identity in group.parameters:
            if identity in self.names:
                names = self.names[identity]
                found.append((names, self.members[names[0]]))
            elif self.naming is not None and identity in self.naming.parameters:
                found.append(self.naming.parameters[identity])
            elif identity in self.leaves:
                leaf = self.leaves[identity]
                found.append(([leaf.name], _as_member(leaf, identity)))
            else:
                raise StateMismatchError(
                    f"{printable(owner)} works on a parameter that is nowhere in the state, so it "
                    "has no name. Put its module in the state too, and build the optimizer after "
                    "wrapping or sharding the module"
                )
        return found

    def outline(self) -> StateOutline:
        outline = StateOutline(
            keys=self.keys,
            modules=list(self.modules),
            schedulers=list(self.schedulers),
            has_code=any(view.code for views in self.modules.values() for view in views),
            shapes={name: member.local.layout.shape for name, member in self.members.items()},
            groups={
                key: [
                    [(names[0], member.trainable) for names, member in self.parameters(group, key)]
                    for view in views
                    for group in view.groups()
                ]
                for key, views in self.optimizers.items()
            },
        )
        return outline if self.naming is None else self.naming.add_to(outline)


def build_tree(state: Mapping[Any, Any], weights: str | None = None) -> StateTree:
    """Walk `state`, and make a view of each module, optimizer and scheduler in it.

    This is not collective, but it has effects: a sharded module drops its gathered weights, and an
    offloaded optimizer allocates the masters that it lacks. Tensors that are tied across keys are
    named after the key `weights`.
    """
    if not isinstance(state, Mapping):
        raise CheckpointError(
            f"the state must be a dict such as {{'model': model}}, not {type(state).__name__}"
        )
    if MASTER in state:
        raise CheckpointError(
            f"the key {MASTER!r} is where a checkpoint keeps master weights. Use another one"
        )
    tree = StateTree()
    later: _Postponed = []
    for key in sorted(state, key=lambda key: key != weights):
        if type(value := state[key]) is NamesOnly:
            tree.naming = value
            continue
        if type(value) is WithMasters:
            tree.with_masters, value = True, value.module
        tree.nodes[key] = _walk(tree, escape(key), value, later)
    # After all modules, since an engine tells what has become of its optimizer's groups.
    for (name, category), stages in later:
        if category == "optimizer":
            tree.optimizers[name] = [front_end_of(s).optimizer(s) for s in stages]
        else:
            tree.schedulers[name] = [front_end_of(s).scheduler(s) for s in stages]
    firsts = {identity: tree.members[names[0]] for identity, names in tree.names.items()}
    for views in tree.optimizers.values():
        for view in views:
            view.adopt(firsts)
    return tree


def _walk(tree: StateTree, name: str, value: Any, later: _Postponed) -> Node:
    """Make the node for a value and for everything in it, and enter them in the tree's tables.

    Optimizers and schedulers are put in `later`, to get their views once all modules have theirs.
    """
    category, stages = category_of(value), [value]
    if category == "branch" and type(value) in (list, tuple):
        inner = set(map(category_of, value))
        if len(inner) == 1 and inner.issubset(_VIEWED):
            category, stages = inner.pop(), list(value)
    match category:
        case "module":
            tree.modules[name] = [front_end_of(stage).module(stage, name) for stage in stages]
            tree.module_objects[name] = stages
            for view in tree.modules[name]:
                for member in view.members:
                    _add_member(tree, join(name, member.path), member)
            return ViewNode(name, category)
        case "optimizer" | "scheduler":
            later.append((ViewNode(name, category), stages))
            return ViewNode(name, category)
        case "branch":
            children = {k: _walk(tree, f"{name}/{s}", v, later) for k, s, v in items_of(value)}
            return Branch(name, value, children)
        case "stateful":
            if (front_end := classify(type(value))[0]) is not None:
                front_end.check_object(value, name)
            tree.objects.append(StatefulNode(name, value))
            return tree.objects[-1]
        case "generator":
            tree.generators.append(GeneratorNode(name, value))
            return tree.generators[-1]
    leaf = Leaf(name, value, is_plain=category == "plain")
    if not leaf.is_plain:
        tree.leaves.setdefault(id(tensor_of(value)), leaf)
    return leaf


def _add_member(tree: StateTree, name: str, member: ModuleTensor) -> None:
    other = tree.members.setdefault(name, member)
    if other is member:
        tied = tree.names[member.identity]
        if tied and tree.members[tied[0]].declared != member.declared:
            raise StateMismatchError(
                f"{printable(tied[0])} and {printable(name)} are tied but declared "
                "differently. Declare the same layout on both modules"
            )
        tied.append(name)
    elif other.identity != member.identity:
        raise StateMismatchError(
            f"two stages have different tensors named {printable(name)}. Keep each layer's "
            "global name, or put unrelated modules under keys of their own"
        )


def _as_member(leaf: Leaf, identity: Hashable) -> ModuleTensor:
    """A parameter that an optimizer works on, and that is in the state outside any module."""
    return ModuleTensor(
        path=leaf.name,
        identity=identity,
        tensor=tensor_of(leaf.value),
        local=shard_of(leaf.value, leaf.name),
        is_parameter=True,
        trainable=True,
        declared=leaf.value._layout if isinstance(leaf.value, Piece) else None,
        volatile=True,
    )


@contextmanager
def gc_paused() -> Iterator[None]:
    """Turn the collector off for a block.

    Describing a state makes many short-lived objects and no cycles. Each full collection that
    they would set off walks the framework's whole heap, which takes longer than the save blocks.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
