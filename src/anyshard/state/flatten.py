"""The saving direction: live state as the engine's holdings."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from anyshard.engine.shards import EntrySpec, Kind, LocalShard, SaveRequest, Timing, WriteItem
from anyshard.errors import CheckpointError, StateMismatchError, printable
from anyshard.format import values
from anyshard.format.names import ENGINE, EXTRA, GROUP, MASTER, SCHEDULE, SHARD, escape, join, top
from anyshard.format.records import record_name
from anyshard.ranks.team import Team
from anyshard.state import registry
from anyshard.state.frontend import (
    Export,
    ModuleTensor,
    ModuleView,
    OptimizerView,
    SchedulerView,
    Stateful,
)
from anyshard.state.options import SaveOptions, selector
from anyshard.state.schedules import group_names
from anyshard.state.tree import Node, StateTree, front_end_of, items_of, sort_of

_MOMENTS = {"exp_avg": "first", "exp_avg_sq": "second", "max_exp_avg_sq": "second"}


class Collector:
    def __init__(self, live: StateTree, contents: SaveOptions, rehearsal: bool = False) -> None:
        """A rehearsal calls no object's `state_dict`, which could have effects, and guesses."""
        weights, only, overlap = contents.weights, contents.only, contents.overlap
        self._contents, self._rehearsal = contents, rehearsal
        self.live = live
        self.holdings = SaveRequest()
        self.selected = 0  # parameters
        self._weights = None if weights is None else escape(weights)
        self._select, self._overlap = selector(only), overlap
        self._items: dict[str, WriteItem] = {}
        self._versions: list[tuple[str, Callable[[], Hashable], Hashable]] = []
        self._stepped: set[Hashable] = {
            identity
            for views in (live.optimizers.values() if overlap else ())
            for view in views
            for group in view.groups()
            for identity in group.parameters
        }
        self._stored: dict[Hashable, str] = {}
        for prefix, views in live.modules.items():  # first, since they decide the names of ties
            self._modules(prefix, views)
        for node in live.nodes.values():
            self._node(node)
        self.holdings.items = list(self._items.values())
        labels = {label for views in live.modules.values() for v in views for label in v.labels}
        labels.update(v.label for views in live.optimizers.values() for v in views if v.label)
        self.holdings.layout = " + ".join(sorted(labels))
        versions = self._versions
        self.holdings.checks.append(
            lambda: next((name for name, now, then in versions if now() != then), None)
        )

    def _hold(self, spec: EntrySpec, local: LocalShard) -> None:
        held = WriteItem(spec, local)
        if self._items.setdefault(spec.name, held) is not held:
            raise StateMismatchError(
                f"two different things in the state are both named {printable(spec.name)}. "
                "Give them keys of their own"
            )

    def _lossy(self, choice: str) -> None:
        if choice not in self.holdings.lossy:
            self.holdings.lossy.append(choice)

    def _value(self, name: str, value: Any, kind: Kind = "state") -> None:
        encoded = values.encode(value, name, registry.pack)
        self._hold(EntrySpec(name, "value", kind), LocalShard.of_value(encoded))

    def _later(self, name: str, local: LocalShard) -> LocalShard:
        """Put the copy off, and remember enough to notice a change."""
        if local.timing is not Timing.NOW:
            return local
        if (tensor := local.owner) is not None:
            now = partial(front_end_of(tensor).version, tensor)
            self._versions.append((name, now, now()))
        return LocalShard(local.data, local.dtype, local.layout, local.device, Timing.LATER, tensor)

    def _node(self, node: Node) -> None:
        name, sort, value, children = node
        if sort == "optimizer":
            self._optimizers(name, value)
        elif sort == "scheduler":
            self._schedulers(name, value)
        elif sort == "generator":
            self._value(name, front_end_of(value).generator(value).get())
        elif sort == "rng":
            for front_end in registry.in_use():
                for key, generator in front_end.generators().items():
                    self._value(join(name, key), generator.get())
        elif sort == "stateful":
            self._object(name, value)
        elif sort == "branch":
            self._value(name, _skeleton(value))
            for child in children.values():
                self._node(child)
        elif sort != "module":
            self._data(name, value)

    def _object(self, name: str, stateful: Stateful) -> None:
        self._data(name, None if self._rehearsal else stateful.state_dict())

    def _data(self, name: str, value: Any, kind: Kind = "state") -> None:
        """Tensors and plain values, nested in any way."""
        sort = sort_of(value)
        if sort == "tensor":
            front_end = front_end_of(value)
            local = front_end.local(value, name)
            self._hold(EntrySpec(name, local.dtype, kind, front_end.origin(value)), local)
        elif sort == "piece":
            local, origin = value._local(name), front_end_of(value.tensor).origin(value.tensor)
            self._hold(EntrySpec(name, local.dtype, "piece", origin), local)
        elif sort == "branch":
            self._value(name, _skeleton(value))
            for _, segment, child in items_of(value):
                self._data(f"{name}/{segment}", child, kind)
        elif (packed := registry.pack(value)) and sort_of(packed.content) == "branch":
            self._value(name, packed._replace(content=values.Ref(EXTRA)))
            self._data(f"{name}/{EXTRA}", packed.content, kind)
        else:
            self._value(name, value)

    def _modules(self, prefix: str, views: list[ModuleView]) -> None:
        for view in views:
            export = view.export() if prefix == self._weights else None
            if export is not None:
                self._export(prefix, export)
            # A module that no optimizer steps, such as an average, may change at any time.
            stepped = any(member.identity in self._stepped for member in view.members)
            tied = export.tied if export and export.tied else {}
            for member in (
                sorted(view.members, key=lambda m: m.path in tied) if tied else view.members
            ):
                name = join(prefix, member.path)
                if self.live.members[name] is member and self._select(name, member):
                    self._member(name, member, export, stepped)
            for path, stateful in view.objects.items():
                self._object(join(prefix, path), stateful)

    def _export(self, prefix: str, export: Export) -> None:
        holdings = self.holdings
        holdings.weights, holdings.format_tag = prefix, export.format_tag
        holdings.single_file = holdings.single_file or export.single_file
        holdings.model_extras = holdings.model_extras or export.files
        holdings.requires |= export.requires

    def _member(
        self, name: str, member: ModuleTensor, export: Export | None, stepped: bool
    ) -> None:
        local, key = member.local, export.key(member.path) if export else None
        kind: Kind = "parameter" if member.is_parameter else "buffer"
        origin = front_end_of(member.tensor).origin(member.tensor)
        first = self._stored.setdefault(member.identity, name)
        # A reader that does not know of a tie needs both names in the model files.
        known = export is None or not key or export.tied is None or member.path in export.tied
        if first != name and known:
            self._hold(EntrySpec(name, local.dtype, kind, origin, alias=first), local)
            return
        if stepped and member.is_parameter and not member.volatile:
            if member.identity in self._stepped or not member.trainable:
                local = self._later(name, local)
        self.selected += member.is_parameter
        frozen = member.is_parameter and not member.trainable
        self._hold(EntrySpec(name, local.dtype, kind, origin, key, frozen), local)

    def _optimizers(self, prefix: str, views: list[OptimizerView]) -> None:
        empty = 0
        for view in views:
            everything = []
            for position, group in enumerate(view.groups()):
                found = self.live.parameters(group, prefix)
                named = [(self._stored.get(m.identity, names[0]), m) for names, m in found]
                names = sorted(name for name, _ in named)
                record: dict[str, Any] = {
                    "algorithm": view.algorithm,
                    "params": names,
                    "settings": group.settings,
                }
                # Only for exporting to formats that go by position.
                place = {name: i for i, name in enumerate(names)}
                record |= {"position": position, "order": [place[name] for name, _ in named]}
                if names:
                    self._value(record_name(prefix, GROUP, names), record)
                else:
                    self._value(f"{prefix}/{GROUP}/empty-{empty:04d}", record)
                    empty += 1
                everything += names
                for name, member in named:
                    if view.keeps(member):
                        self._slot(f"{prefix}/{name}", member, view)
                    if member.master is not None and self._contents.omit == "masters":
                        self._lossy("master weights left out")
                    elif member.master is not None:
                        master = member.master
                        self._hold(EntrySpec(f"{MASTER}/{name}", master.dtype, "parameter"), master)
            if (
                view.extra is not None
                and not self._rehearsal
                and (extra := view.extra.state_dict())
            ):
                self._data(record_name(prefix, EXTRA, sorted(everything)), extra)
            if view.engine is not None:
                self._value(f"{prefix}/{ENGINE}", view.engine.state_dict())

    def _slot(self, prefix: str, member: ModuleTensor, view: OptimizerView) -> None:
        own = False
        quantize = self._contents.compress in ("int8", "int4") and "Adam" in view.algorithm
        for field, value in view.state(member).items():
            name = join(prefix, field)
            if type(value) is LocalShard:
                later = self._overlap and not member.volatile
                local = self._later(name, value) if later else value
                moment = _MOMENTS.get(field) if quantize else None
                if moment is not None:
                    self._lossy(f"Adam's moments in {self._contents.compress}")
                self._hold(EntrySpec(name, value.dtype, "moment", moment=moment), local)
            elif not _has_extent(value) or view.shard(member) is None:
                self._data(name, value)
            else:  # nothing says how this relates to the other shards' state
                self._data(name, value, "own")
                own = True
        if own:
            self._value(f"{prefix}/{SHARD}", view.shard(member), "own")

    def _schedulers(self, prefix: str, views: list[SchedulerView]) -> None:
        for view in views:
            # Under all their names, so that a tie can be made or undone before the load.
            groups = [
                sorted(name for names in group for name in names)
                for group in group_names(self.live, view, prefix)
            ]
            name = record_name(prefix, SCHEDULE, sorted(n for group in groups for n in group))
            self._value(name, {"groups": groups, "state": view.scheduler.state_dict()})


def _has_extent(value: Any) -> bool:
    """Whether there is a tensor in it that is not a scalar."""
    sort = sort_of(value)
    if sort == "branch":
        return any(_has_extent(child) for _, _, child in items_of(value))
    if sort == "tensor":
        return len(value.shape) > 0
    return (packed := registry.pack(value)) is not None and _has_extent(packed.content)


def _skeleton(container: Any) -> Any:
    """A container of the same type, with a reference in place of each child."""
    refs = {key: values.Ref(segment) for key, segment, _ in items_of(container)}
    if type(container) is defaultdict:
        return defaultdict(container.default_factory, refs)
    if type(container) is deque:
        return deque(refs.values(), container.maxlen)
    return type(container)(refs if isinstance(container, dict) else refs.values())


def require_selection(counts: Sequence[int]) -> None:
    if not any(counts):
        raise CheckpointError(
            "`only` selects no parameter, so nothing was saved. It is matched against names such "
            "as 'model/layers.0.mlp.weight'"
        )


def flatten(tree: StateTree, options: SaveOptions, *, rehearsal: bool = False) -> SaveRequest:
    return Collector(tree, options, rehearsal).holdings


def check_selection(team: Team, request: SaveRequest) -> None:
    """Collective: raise unless `only` has left some rank a parameter to save."""
    stored = (spec for spec, _ in request.items if spec.alias is None)
    count = sum(spec.kind == "parameter" and top(spec.name) != MASTER for spec in stored)
    team.all_reduce(count, int, require_selection, None)
