"""A user's state dict with views of its modules and optimizers, and names for its parameters."""

import gc
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from anyshard.engine.read.source import StateOutline
from anyshard.errors import StateMismatchError, printable
from anyshard.format.names import join
from anyshard.state.categories import front_end_of, shard_of, tensor_of
from anyshard.state.fqns import StateDicts
from anyshard.state.frontend.framework import Category
from anyshard.state.frontend.modules import ModuleTensor, ModuleView
from anyshard.state.frontend.optimizers import OptimizerView, ParamGroup, SchedulerView
from anyshard.state.live_keys import live_keys
from anyshard.state.markers import Piece
from anyshard.state.nodes import Leaf, Node, StatefulNode, ViewNode, all_nodes, nodes_of
from anyshard.state.order import CallOrder, in_order
from anyshard.state.registry import classify
from anyshard.state.separate import NamesOnly, WithMasters


@dataclass(kw_only=True)
class StateTree:
    """A user's state dict as this rank holds it, for one save or load. `build_tree` makes it.

    In a tree from `find_nodes`, the views and `members` are made when they are first asked for, and
    `names` is empty until then. A save that knows the modules from the last one sets it itself.

    Attributes:
        nodes: The top-level values, by their keys in the state.
        module_objects: Each module's stages, by its name.
        names: All the entry names of each member, by its identity. A tie has more than one.
        leaves: The tensors and `Piece`s outside any module, by identity.
        objects: The other objects with a `state_dict`, at any depth.
        naming: A module that only names an optimizer's parameters.
        state_dicts: Those that a save by DCP's rules has in place of `nodes`.
        with_masters: Whether masters are saved with their modules, for lack of an optimizer.
        has_loaders: Whether, in this load, a module `needs_loader` on any rank.
    """

    nodes: dict[Hashable, Node] = field(default_factory=dict)
    module_objects: dict[str, list[Any]] = field(default_factory=dict)
    names: dict[Hashable, list[str]] = field(default_factory=dict)
    leaves: dict[Hashable, Leaf] = field(default_factory=dict)
    objects: list[StatefulNode] = field(default_factory=list)
    naming: NamesOnly | None = None
    state_dicts: StateDicts | None = None
    with_masters: bool = False
    has_loaders: bool = False
    _members: dict[str, ModuleTensor] | None = None

    @cached_property
    def modules(self) -> dict[str, list[ModuleView]]:
        """Each module's views, by its name. Likewise `optimizers` and `schedulers`."""
        return {
            name: [front_end_of(stage).module(stage, name) for stage in stages]
            for name, stages in self.module_objects.items()
        }

    @cached_property
    def optimizers(self) -> dict[str, list[OptimizerView]]:
        found = self._stages("optimizer")
        return {name: [front_end_of(s).optimizer(s) for s in stages] for name, stages in found}

    @cached_property
    def schedulers(self) -> dict[str, list[SchedulerView]]:
        found = self._stages("scheduler")
        return {name: [front_end_of(s).scheduler(s) for s in stages] for name, stages in found}

    @cached_property
    def members(self) -> dict[str, ModuleTensor]:
        """The modules' parameters and buffers, by entry name."""
        return self.make_views()

    def make_views(self) -> dict[str, ModuleTensor]:
        """View all modules, optimizers and schedulers, unless that is done. Returns `members`."""
        if self._members is not None:
            return self._members
        members: dict[str, ModuleTensor] = {}
        self.names = defaultdict(list)
        for name, views in self.modules.items():
            for member in (member for view in views for member in view.members):
                _add_member(members, self.names, join(name, member.path), member)
        # After all modules, since an engine tells what has become of its optimizer's groups.
        optimizers, _ = self.optimizers, self.schedulers
        firsts = {identity: members[names[0]] for identity, names in self.names.items()}
        for optimizer in (view for stages in optimizers.values() for view in stages):
            optimizer.adopt(firsts)
        self._members = members
        return members

    def _stages(self, category: Category) -> list[tuple[str, list[Any]]]:
        nodes = (node for node in all_nodes(self.nodes) if isinstance(node, ViewNode))
        return [(node.name, node.stages) for node in nodes if node.category == category]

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

    def parameter_names(self, group: ParamGroup, owner: str) -> list[list[str]]:
        """The same without the members, which then need not be made."""
        if all(map(self.names.__contains__, group.parameters)):
            return list(map(self.names.__getitem__, group.parameters))
        return [names for names, _ in self.parameters(group, owner)]

    def outline(self) -> StateOutline:
        outline = StateOutline(
            keys=self.keys,
            find_keys=lambda: live_keys(self.nodes),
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


def build_tree(
    state: Mapping[Any, Any], weights: str | None = None, order: CallOrder | None = None
) -> StateTree:
    """Walk `state`, and make a view of each module, optimizer and scheduler in it.

    This is not collective, but it has effects: a sharded module drops its gathered weights, and an
    offloaded optimizer allocates the masters that it lacks. The tree has the state's own order, or
    the `order` that the ranks agreed on. But the key `weights` comes first, so that tensors that
    are tied across keys are named after it.
    """
    tree = find_nodes(state, weights, order)
    tree.make_views()
    return tree


def find_nodes(
    state: Mapping[Any, Any], weights: str | None = None, order: CallOrder | None = None
) -> StateTree:
    """The first half of `build_tree`, which makes no view and has no effects."""
    nodes = nodes_of(state) if order is None else in_order(nodes_of(state), order)
    tree = StateTree(nodes={key: nodes[key] for key in sorted(nodes, key=lambda k: k != weights)})
    for value in state.values():
        if type(value) is NamesOnly:
            tree.naming = value
        if type(value) is StateDicts:
            tree.state_dicts = value
        tree.with_masters |= type(value) is WithMasters
    for node in all_nodes(tree.nodes):
        _add_node(tree, node)
    return tree


def _add_node(tree: StateTree, node: Node) -> None:
    """Enter a module, another object or a tensor in the tree's tables."""
    match node:
        case ViewNode(name, "module", stages):
            tree.module_objects[name] = stages
        case StatefulNode(name, target):
            if (front_end := classify(type(target))[0]) is not None:
                front_end.check_object(target, name)
            tree.objects.append(node)
        case Leaf(value=value, is_plain=False):
            tree.leaves.setdefault(id(tensor_of(value)), node)


def _add_member(
    members: dict[str, ModuleTensor],
    names: dict[Hashable, list[str]],
    name: str,
    member: ModuleTensor,
) -> None:
    other = members.setdefault(name, member)
    if other is member:
        tied = names[member.identity]
        if tied and members[tied[0]].declared != member.declared:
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
