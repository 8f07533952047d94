"""The loading direction: decides what each live value gets from the checkpoint."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from anyshard.engine.read.source import Expect
from anyshard.format import values
from anyshard.format.dtypes import VALUE
from anyshard.format.schema import checksum
from anyshard.state.categories import shard_of, tensor_of, with_children
from anyshard.state.nodes import Branch, GeneratorNode, Leaf, Node, StatefulNode, ViewNode
from anyshard.state.options import Only
from anyshard.state.restore.classes import LiveClasses
from anyshard.state.restore.decoding import parse, parsed_children
from anyshard.state.restore.modules import plan_members, plan_module
from anyshard.state.restore.objects import plan_object
from anyshard.state.restore.optimizers import plan_optimizer
from anyshard.state.restore.plan import RestorePlan, Thunk, written
from anyshard.state.restore.refill import Refiller
from anyshard.state.restore.removed import removed_keys
from anyshard.state.restore.schedulers import plan_scheduler
from anyshard.state.restore.streams import check_copy
from anyshard.state.restore.view import CheckpointView
from anyshard.state.tree import StateTree


def plan_restore(
    state: Mapping[Any, Any],
    tree: StateTree,
    saved: CheckpointView,
    *,
    only: Only,
    cast: bool,
    reseed: Collection[str],
    expect: Expect,
) -> RestorePlan:
    """Match the live state to the checkpoint by name. `reseed` is from `agree_on_choices`.

    This changes no live value. It does allocate what the state lacks, such as an optimizer's
    moments, and calls the `state_dict` of the user's objects to see where their tensors are.
    """
    plan = RestorePlan(saved, cast, LiveClasses(state), expect)
    planner = _RestorePlanner(tree, plan, reseed)
    plan_members(plan, tree, only)
    for key, node in tree.nodes.items():
        if (thunk := planner.node(node)) is not None:
            plan.new_values[key] = thunk
    return plan


class _RestorePlanner:
    """Adds to a plan. It has a method for each kind of state."""

    def __init__(self, tree: StateTree, plan: RestorePlan, reseed: Collection[str]) -> None:
        self.tree, self.plan, self.saved, self._reseed = tree, plan, plan.saved, reseed
        self._refiller = Refiller()

    def node(self, node: Node) -> Thunk | None:
        """The thunk gives what belongs in the node's place. None leaves the object there."""
        plan, saved = self.plan, self.saved
        match node:
            case ViewNode(name, "module"):
                plan_module(plan, self.tree, name)
                if name in saved and saved.names.children(name):  # it was saved as a state dict
                    plan.unexpected += self._inline_children(name)
            case ViewNode(name, "optimizer"):
                plan_optimizer(plan, self.tree, name)
            case ViewNode(name, "scheduler"):
                plan_scheduler(plan, self.tree, name)
            case GeneratorNode():
                self._generators(node)
            case StatefulNode(name, target):
                plan_object(plan, name, target)
            case Branch():
                return self._branch(node)
            case Leaf(name) if name not in saved:
                plan.missing.append(name)
            case Leaf(name, value, is_plain=True):
                rank = saved.whose_copy(name)
                if saved.form(name, rank)[0] != VALUE:
                    return plan.rebuild(name)
                return self._plain(node, parse(saved.encoded(name, rank), name))
            case Leaf(name, value):
                plan.fill(name, shard_of(value, name), saved.whose_copy(name))
                plan.touched.add(name)
                plan.after_read.append(partial(written, tensor_of(value)))
        return None

    def _plain(self, leaf: Leaf, parsed: object) -> Thunk:
        self.plan.removed += removed_keys(self.plan, leaf.value, parsed, leaf.name)
        if not self.saved.same_world:
            check_copy(self.plan, leaf, parsed)
        rebuilt = self.plan.rebuild_parsed(parsed, leaf.name, leaf.value)
        return lambda: self._refiller.refill(leaf.value, rebuilt())

    def _branch(self, node: Branch) -> Thunk:
        inline, thunks = self._inline_children(node.name), {}
        for key, child in node.children.items():
            if type(child) is Leaf and child.is_plain and child.name in inline:
                self.saved.whose_copy(node.name)  # raises if it is another rank's
                thunks[key] = self._plain(child, inline.pop(child.name))
            elif (thunk := self.node(child)) is not None:
                thunks[key] = thunk
        if inline and self.saved.is_mine(node.name):
            self.plan.unexpected += inline
        return lambda: with_children(node.container, {key: get() for key, get in thunks.items()})

    def _inline_children(self, name: str) -> dict[str, object]:
        """By name, the saved container's children that have no entries of their own, parsed."""
        saved = self.saved
        if name not in saved:
            return {}
        rank = saved.nearest_copy(name)
        if saved.form(name, rank)[0] != VALUE:
            return {}
        parsed = parse(saved.encoded(name, rank), name)
        children = parsed_children(parsed, partial(self.plan.build_key, name))
        return {f"{name}/{s}": v for s, v in children.items() if type(v) is not values.Ref}

    def _generators(self, node: GeneratorNode) -> None:
        """Restore random generators, or give them new seeds if the number of ranks has changed."""
        plan, saved, generators = self.plan, self.saved, node.generators()
        if not any(name in saved for name in generators):
            plan.missing.append(node.name)
            return
        for name in {*generators, *saved.names.children(node.name)}:
            if name not in saved or name not in generators:  # another framework or device
                plan.warn("generators that only one of the two runs has are left", name)
                saved.pass_over(name)
            elif saved.is_mine(name) and name not in self._reseed:
                state = values.decode(saved.encoded(name, saved.whose_copy(name)), name)
                plan.set_generators.append(partial(generators[name].set, state))
            else:
                lowest = saved.encoded(name, saved.index.lowest_rank(saved.old[name]))
                # Consecutive, because some generators take only 32 bits and hashes could collide.
                seed = (checksum(lowest) + saved.rank) % (1 << 32)
                plan.set_generators.append(partial(generators[name].seed, seed))
                plan.warn("the number of ranks changed, so generators get new seeds", name)
