"""The loading direction: decides what each live value gets from the checkpoint."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from msgspec.structs import replace

from anyshard.engine.read.plan import ReadRequest
from anyshard.errors import printable, some
from anyshard.format import values
from anyshard.format.dtypes import VALUE, widens
from anyshard.format.names import SCHEDULE, join
from anyshard.format.records import ScheduleRecord
from anyshard.format.schema import checksum, digest
from anyshard.ranks.team import Team
from anyshard.state import registry
from anyshard.state.categories import shard_of, tensor_of
from anyshard.state.frontend import Stateful
from anyshard.state.options import Only, selector
from anyshard.state.restore.optimizers import plan_optimizer
from anyshard.state.restore.plan import RestorePlan, Thunk, written
from anyshard.state.restore.view import CheckpointView
from anyshard.state.schedules import regroup, unknown_settings
from anyshard.state.tree import Branch, GeneratorNode, Leaf, Node, StatefulNode, StateTree, ViewNode

_DIVIDE = "load_rank_state_dicts"


def reshardable_objects(tree: StateTree) -> list[str]:
    """The names of the objects that can take every saved rank's state, and divide it anew."""
    return [name for name, target in tree.objects if hasattr(target, _DIVIDE)]


def generators_to_reseed(team: Team, tree: StateTree, saved_ranks: int) -> list[str]:
    """Collective: the generators that were saved by one rank, and ought to differ between these.

    One rank cannot show whether ranks are meant to share a stream. This job's seeds can.
    """
    if saved_ranks != 1 or team.size == 1:
        return []

    def differing(everyone: list[dict[str, str]]) -> list[str]:
        seen: dict[str, str] = {}
        return sorted({n for one in everyone for n, h in one.items() if seen.setdefault(n, h) != h})

    generators = (item for node in tree.generators for item in node.generators().items())
    hashes = {name: digest(values.encode(generator.get(), name)) for name, generator in generators}
    return team.all_reduce(hashes, dict[str, str], differing, list[str])


def plan_restore(
    tree: StateTree, saved: CheckpointView, *, only: Only, cast: bool, reseed: Collection[str]
) -> RestorePlan:
    """Match the live state to the checkpoint by name. `reseed` is from `generators_to_reseed`.

    This changes no live value. It does allocate what the state lacks, such as an optimizer's
    moments, and calls the `state_dict` of the user's objects to see where their tensors are.
    """
    plan, select = RestorePlan(saved, cast), selector(only)
    planner = _RestorePlanner(tree, plan, reseed)
    for names in tree.names.values():
        if present := [name for name in names if name in saved]:
            planner.member(names, present)
        else:
            plan.missing += [name for name in names if select(name, tree.members[names[0]])]
    for key, node in tree.nodes.items():
        if (thunk := planner.node(node)) is not None:
            plan.new_values[key] = thunk
    return plan


def _counts_batches(loader: object) -> bool:
    """torchdata's state is alike on all ranks, yet means other samples on another number."""
    return any(kind.__module__.startswith("torchdata.") for kind in type(loader).__mro__)


class _RestorePlanner:
    """Adds to a plan. It has a method for each kind of state."""

    def __init__(self, tree: StateTree, plan: RestorePlan, reseed: Collection[str]) -> None:
        self.tree, self.plan, self.saved, self._reseed = tree, plan, plan.saved, reseed
        self._refilled: set[int] = set()

    def node(self, node: Node) -> Thunk | None:
        """The thunk gives what belongs in the node's place. None leaves the object there."""
        plan, saved = self.plan, self.saved
        match node:
            case ViewNode(name, "module"):
                for view in self.tree.modules[name]:
                    plan.after_read.append(view.loaded)
                    for path, stateful in view.objects.items():
                        self._stateful(join(name, path), stateful)
            case ViewNode(name, "optimizer"):
                plan_optimizer(plan, self.tree, name)
            case ViewNode(name, "scheduler"):
                self._scheduler(name)
            case GeneratorNode():
                self._generators(node)
            case StatefulNode(name, target):
                self._stateful(name, target)
            case Branch():
                return self._branch(node)
            case Leaf(name) if name not in saved:
                plan.missing.append(name)
            case Leaf(name, value, is_plain=True):
                rebuilt = plan.rebuild(name)
                return lambda: self._refill(value, rebuilt())
            case Leaf(name, value):
                plan.fill(name, shard_of(value, name), saved.whose_copy(name))
                plan.touched.add(name)
                plan.after_read.append(partial(written, tensor_of(value)))
        return None

    def _branch(self, node: Branch) -> Thunk:
        if node.name in self.saved and self.saved.entry(node.name).dtype == VALUE:
            self.saved.use(node.name)
        thunks = {key: self.node(child) for key, child in node.children.items()}

        def build() -> object:
            new = {key: thunk() for key, thunk in thunks.items() if thunk is not None}
            if type(node.container) is tuple:
                return tuple(new.get(i, old) for i, old in enumerate(node.container))
            for key, value in new.items():
                node.container[key] = value
            return node.container

        return build

    def _refill(self, old: Any, new: Any) -> object:
        """Keep a dict or a list that the program may also know under another name."""
        if type(old) is not type(new) or id(old) in self._refilled:
            return new
        if isinstance(old, dict):
            self._refilled.add(id(old))
            items = [(key, self._refill(old.get(key), value)) for key, value in new.items()]
            old.clear()
            for key, value in items:
                old[key] = value
            return old
        if isinstance(old, list):
            self._refilled.add(id(old))
            old[:] = new
            return old
        return new

    def member(self, names: list[str], present: list[str]) -> None:
        """One tensor of a module, with all its `names` and those that the checkpoint has too."""
        plan, saved, member = self.plan, self.saved, self.tree.members[names[0]]
        stored = {saved.use(name): name for name in reversed(present)}
        name = present[0]
        rank = self._whose_copy(name, member.is_parameter)
        master = next(filter(None, map(saved.master_of, present)), None)
        if member.master is not None:
            plan.fill(master or name, member.master, None if master else rank)
        # The masters have what a narrower model lost; a master takes what a wider one would lose.
        dtype, source = member.local.dtype, name
        if master and dtype != saved.entry(name).dtype and widens(saved.entry(master).dtype, dtype):
            source, rank = master, None
        kept = member.master is not None and widens(saved.entry(name).dtype, member.master.dtype)
        plan.fill(source, member.local, rank, lossless=kept)
        plan.touched.update(names)
        if len(stored) > 1:
            if len({saved.entry(n).shape for n in present}) > 1:
                plan.problems.append(f"{printable(name)} is tied to a tensor of another shape")
            ranks = {old: self._whose_copy(new, member.is_parameter) for old, new in stored.items()}
            plan.ties.append((member.local, [ReadRequest(n, [], r) for n, r in ranks.items()]))

    def _whose_copy(self, name: str, is_parameter: bool) -> int | None:
        ranks = self.saved.entry(name).ranks
        if ranks is None or is_parameter or self.saved.is_mine(name):
            return self.saved.whose_copy(name)
        self.plan.warn("buffers that differed between ranks take the lowest rank's copy", name)
        return ranks[0]

    def _stateful(self, name: str, target: Stateful) -> None:
        plan, saved = self.plan, self.saved
        divide: Callable[[list[object]], object] | None = getattr(target, _DIVIDE, None)
        if name not in saved:
            plan.missing.append(name)
        elif divide is not None and not saved.same_world:
            ranks = saved.entry(name).ranks or range(saved.source.world_size)
            states = [plan.rebuild(name, as_rank=rank) for rank in ranks]
            plan.load_objects.append(lambda: divide([state() for state in states]))
        elif not saved.same_world and _counts_batches(target):
            plan.problems.append(
                f"{printable(name)} counts the batches of one of {saved.source.world_size} ranks "
                "(resume on as many ranks, leave it out of the state, or use anyshard.Sampler)"
            )
        else:
            state = plan.rebuild(name, target.state_dict())
            plan.touched.add(name)
            plan.load_objects.append(lambda: target.load_state_dict(state()))
        if name in saved and saved.same_world:
            # What only other ranks' states contained is not this rank's to account for.
            saved.pass_over(name)

    def _scheduler(self, name: str) -> None:
        records = [
            replace(record, groups=list(map(self.saved.renamed, record.groups)))
            for record in self.saved.records(ScheduleRecord, f"{name}/{SCHEDULE}")
        ]
        for view in self.tree.schedulers[name]:
            if not records and name in self.saved:  # saved as an ordinary object
                self._stateful(name, view.scheduler)
                continue
            state = regroup(self.tree, view, records, name)
            if state is None:
                self.plan.missing.append(name)
                continue
            if (keys := unknown_settings(state, view.scheduler.state_dict())) is not None:
                self.plan.problems.append(
                    f"{printable(name)} is another kind of scheduler in the checkpoint, with "
                    f"{some(keys)} (leave it out of the state to start it afresh)"
                )
            encoded = values.encode(state, name, registry.pack)
            state = values.decode(encoded, name, unpack=registry.unpack)
            self.plan.load_objects.append(partial(view.scheduler.load_state_dict, state))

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
