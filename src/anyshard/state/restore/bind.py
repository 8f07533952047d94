"""The loading direction: decides what each live value gets, and changes nothing until `finish`."""

from collections.abc import Callable, Collection, Iterator, MutableMapping
from functools import partial
from typing import Any

from anyshard.engine.read.plan import ReadRequest
from anyshard.errors import printable, some
from anyshard.format import values
from anyshard.format.dtypes import VALUE, widens
from anyshard.format.names import MASTER, SCHEDULE, join
from anyshard.format.schema import checksum, digest
from anyshard.state import registry
from anyshard.state.frontend import Generator, ModuleTensor, Stateful
from anyshard.state.options import Only, selector
from anyshard.state.restore.binding import Binding, Thunk, written
from anyshard.state.restore.optimizers import bind_optimizers
from anyshard.state.schedules import regroup
from anyshard.state.tree import Node, StateTree, front_end_of

_DIVIDE = "load_rank_state_dicts"


def _walk(nodes: Collection[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        yield from _walk(node.children.values())


def dividers(live: StateTree) -> list[str]:
    """The objects that can take every saved rank's state."""
    nodes = _walk(live.nodes.values())
    return [node.name for node in nodes if node.sort == "stateful" and hasattr(node.value, _DIVIDE)]


def _counts_batches(loader: object) -> bool:
    """torchdata's state is alike on all ranks, yet means other samples on another number."""
    return any(kind.__module__.startswith("torchdata.") for kind in type(loader).__mro__)


def _unlike(saved: Any, live: Any) -> list[str] | None:
    """The saved settings of a scheduler of another kind. Versions of one kind only gain some."""
    theirs, ours = ({str(key) for key in state if str(key)[:1] != "_"} for state in (saved, live))
    inner = saved.get("_schedulers", ()), live.get("_schedulers", ())
    if (theirs - ours and ours - theirs) or len(inner[0]) != len(inner[1]):
        return sorted(theirs - ours) or [f"{len(inner[0])} inner schedulers"]
    return next(filter(None, map(_unlike, *inner)), None)


def _generators(node: Node) -> dict[str, Generator]:
    if node.sort == "generator":
        return {node.name: front_end_of(node.value).generator(node.value)}
    found = (front_end.generators() for front_end in registry.in_use() if node.sort == "rng")
    return {join(node.name, key): g for generators in found for key, g in generators.items()}


def generator_prints(live: StateTree) -> dict[str, str]:
    return {
        name: digest(values.encode(generator.get(), name))
        for node in _walk(live.nodes.values())
        for name, generator in _generators(node).items()
    }


class Binder:
    def __init__(
        self, live: StateTree, binding: Binding, only: Only, apart: Collection[str]
    ) -> None:
        """`apart` are the generators that ought to differ between ranks, though saved alike."""
        self.live, self.binding, self.saved = live, binding, binding.saved
        self._select, self._apart = selector(only), apart
        self._first: list[Thunk] = []
        self._objects: list[Thunk] = []
        self._last: list[Thunk] = []  # generators, since loading anything else may draw from them
        self._refilled: set[int] = set()
        for names in live.names.values():
            self._member(names)
        self._values = {key: self._node(node) for key, node in live.nodes.items()}

    def finish(self, state: MutableMapping[Any, Any]) -> None:
        for action in (*self._first, *self._objects):
            action()
        for key, thunk in self._values.items():
            if thunk is not None and (value := thunk()) is not state[key]:
                state[key] = value
        for action in self._last:
            action()

    def _node(self, node: Node) -> Thunk | None:
        """The thunk gives what belongs in the node's place. None leaves it as it is."""
        name, sort, value, _ = node
        binding, saved = self.binding, self.saved
        if sort == "module":
            for view in value:
                self._first.append(view.loaded)
                for path, stateful in view.objects.items():
                    self._stateful(join(name, path), stateful)
        elif sort == "optimizer":
            self._first += bind_optimizers(binding, self.live, name, value)
        elif sort == "scheduler":
            self._schedulers(node)
        elif sort in ("rng", "generator"):
            self._rng(node)
        elif sort == "stateful":
            self._stateful(name, value)
        elif sort == "branch":
            return self._branch(node)
        elif name not in saved:
            binding.missing.append(name)
        elif sort == "plain":
            rebuilt = binding.rebuild(name)
            return lambda: self._refill(value, rebuilt())
        else:
            tensor = value.tensor if sort == "piece" else value
            local = (
                value._local(name) if sort == "piece" else front_end_of(value).local(value, name)
            )
            binding.fill(name, local, saved.copy(name))
            binding.touched.add(name)
            self._first.append(partial(written, tensor))
        return None

    def _branch(self, node: Node) -> Thunk:
        if node.name in self.saved and self.saved.entry(node.name).dtype == VALUE:
            self.saved.use(node.name)
        thunks = {key: self._node(child) for key, child in node.children.items()}

        def build() -> Any:
            new = {key: thunk() for key, thunk in thunks.items() if thunk is not None}
            if type(node.value) is tuple:
                return tuple(new.get(i, old) for i, old in enumerate(node.value))
            for key, value in new.items():
                node.value[key] = value
            return node.value

        return build

    def _refill(self, old: Any, new: Any) -> Any:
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

    def _member(self, names: list[str]) -> None:
        """One tensor of a module, under all the names that are tied to it."""
        binding, saved, member = self.binding, self.saved, self.live.members[names[0]]
        present = [name for name in names if name in saved]
        if not present:
            binding.missing += [name for name in names if self._select(name, member)]
            return
        stored = {saved.use(name): name for name in reversed(present)}
        name = present[0]
        rank = self._copy(name, member)
        masters = [f"{MASTER}/{saved.stored_as(n)}" for n in present]
        master = next((m for m in masters if m in saved and not saved.entry(m).ranks), None)
        if member.master is not None:
            binding.fill(master or name, member.master, None if master else rank)
        # The masters have what a narrower model lost; a master takes what a wider one would lose.
        dtype, source = member.local.dtype, name
        if master and dtype != saved.entry(name).dtype and widens(saved.entry(master).dtype, dtype):
            source, rank = master, None
        kept = member.master is not None and widens(saved.entry(name).dtype, member.master.dtype)
        binding.fill(source, member.local, rank, lossless=kept)
        binding.touched.update(names)
        if len(stored) > 1:
            if len({saved.entry(n).shape for n in present}) > 1:
                binding.problems.append(f"{printable(name)} is tied to a tensor of another shape")
            wants = [ReadRequest(old, [], self._copy(new, member)) for old, new in stored.items()]
            binding.ties.append((member.local, wants))

    def _copy(self, name: str, member: ModuleTensor) -> int | None:
        ranks = self.saved.entry(name).ranks
        if ranks is None or member.is_parameter or self.saved.is_mine(name):
            return self.saved.copy(name)
        self.binding.warn("buffers that differed between ranks take the lowest rank's copy", name)
        return ranks[0]

    def _stateful(self, name: str, target: Stateful) -> None:
        binding, saved = self.binding, self.saved
        divide: Callable[[list[Any]], object] | None = getattr(target, _DIVIDE, None)
        if name not in saved:
            binding.missing.append(name)
        elif divide is not None and not saved.same_world:
            ranks = saved.entry(name).ranks or range(saved.source.world_size)
            states = [binding.rebuild(name, as_rank=rank) for rank in ranks]
            self._objects.append(lambda: divide([state() for state in states]))
        elif not saved.same_world and _counts_batches(target):
            binding.problems.append(
                f"{printable(name)} counts the batches of one of {saved.source.world_size} ranks "
                "(resume on as many ranks, leave it out of the state, or use anyshard.Sampler)"
            )
        else:
            state = binding.rebuild(name, target.state_dict())
            binding.touched.add(name)
            self._objects.append(lambda: target.load_state_dict(state()))
        if name in saved and saved.same_world:
            # What only other ranks' states contained is not this rank's to account for.
            saved.used.update(saved.old[entry] for entry in saved.below(name))

    def _schedulers(self, node: Node) -> None:
        records = self.saved.records(node.name, SCHEDULE)
        for view in node.value:
            if not records and node.name in self.saved:  # saved as an ordinary object
                self._stateful(node.name, view.scheduler)
                continue
            state = regroup(self.live, view, records, node.name)
            if state is None:
                self.binding.missing.append(node.name)
                continue
            if (keys := _unlike(state, view.scheduler.state_dict())) is not None:
                self.binding.problems.append(
                    f"{printable(node.name)} is another kind of scheduler in the checkpoint, with "
                    f"{some(keys)} (leave it out of the state to start it afresh)"
                )
            encoded = values.encode(state, node.name, registry.pack)
            state = values.decode(encoded, node.name, unpack=registry.unpack)
            self._objects.append(partial(view.scheduler.load_state_dict, state))

    def _rng(self, node: Node) -> None:
        saved, generators = self.saved, _generators(node)
        if not any(name in saved for name in generators):
            self.binding.missing.append(node.name)
            return
        for name in {*generators, *saved.children(node.name)}:
            if name not in saved or name not in generators:  # another framework or device
                self.binding.warn("generators that only one of the two runs has are left", name)
                saved.used.update(saved.old[entry] for entry in saved.below(name))
            elif saved.is_mine(name) and name not in self._apart:
                state = values.decode(saved.raw_value(name, saved.copy(name)), name)
                self._last.append(partial(generators[name].set, state))
            else:
                ranks = saved.entry(name).ranks
                lowest = saved.raw_value(name, None if ranks is None else ranks[0])
                # Consecutive, because some generators take only 32 bits and hashes could collide.
                seed = (checksum(lowest) + saved.rank) % (1 << 32)
                self._last.append(partial(generators[name].seed, seed))
                self.binding.warn("the number of ranks changed, so generators get new seeds", name)
