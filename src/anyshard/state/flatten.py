"""The saving direction: turns the live state into this rank's save request."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from anyshard.engine.shards import EntrySpec, Kind, LocalShard, SaveRequest, Timing, WriteItem
from anyshard.errors import CheckpointError, StateMismatchError, printable
from anyshard.format import adam, values
from anyshard.format.dtypes import VALUE
from anyshard.format.names import ENGINE, EXTRA, GROUP, SCHEDULE, SHARD, escape, join, master_name
from anyshard.format.records import GroupRecord, ScheduleRecord, empty_group_name, record_name
from anyshard.ranks.team import Team
from anyshard.state import registry
from anyshard.state.categories import category_of, front_end_of, items_of, shard_of, skeleton
from anyshard.state.frontend import Export, ModuleTensor, ModuleView, OptimizerView, Stateful
from anyshard.state.options import SaveOptions, selector
from anyshard.state.schedules import group_names
from anyshard.state.tree import Branch, GeneratorNode, Leaf, Node, StatefulNode, StateTree, ViewNode


def flatten(tree: StateTree, options: SaveOptions, *, rehearsal: bool = False) -> SaveRequest:
    """This rank's write items. They refer to the live tensors, and copy none of them.

    This is not collective itself, but it calls the `state_dict` of the user's objects, which may
    be, or may have effects. A `rehearsal` does not call those, and only guesses at their entries.
    """
    flattener = _Flattener(tree, options, rehearsal)
    for prefix, views in tree.modules.items():  # first, since they decide the names of ties
        for view in views:
            flattener.add_module(prefix, view)
    for node in tree.nodes.values():
        flattener.add_node(node)
    request, versions = flattener.request, flattener.versions
    request.items = list(flattener.items.values())
    labels = {label for views in tree.modules.values() for v in views for label in v.labels}
    labels.update(v.label for views in tree.optimizers.values() for v in views if v.label)
    request.layout = " + ".join(sorted(labels))
    request.checks.append(lambda: next((n for n, now, then in versions if now() != then), None))
    return request


def check_selection(team: Team, request: SaveRequest) -> None:
    """Collective: raise unless `only` has left some rank a parameter to save."""
    masters = master_name("")  # how their names start
    stored = (spec for spec, _ in request.items if spec.alias is None and spec.kind == "parameter")
    selected = any(not spec.name.startswith(masters) for spec in stored)

    def require_any(everyone: list[bool]) -> None:
        if not any(everyone):
            raise CheckpointError(
                "`only` selects no parameter, so nothing was saved. It is matched against names "
                "such as 'model/layers.0.mlp.weight'"
            )

    team.all_reduce(selected, bool, require_any, None)


class _Flattener:
    """Collects the write items of one save. Each `add_` method takes one kind of state."""

    def __init__(self, tree: StateTree, options: SaveOptions, rehearsal: bool) -> None:
        self.request = SaveRequest()
        self.items: dict[str, WriteItem] = {}
        # For each tensor that is copied later: its name, a way to get its version, and that now.
        self.versions: list[tuple[str, Callable[[], Hashable], Hashable]] = []
        self._tree, self._options, self._rehearsal = tree, options, rehearsal
        self._weights = None if options.weights is None else escape(options.weights)
        self._select = selector(options.only)
        self._stored: dict[Hashable, str] = {}  # the name that each member is stored under
        self._stepped: set[Hashable] = set()  # parameters whose optimizer will wait for the copy
        if options.overlap:
            groups = (g for views in tree.optimizers.values() for v in views for g in v.groups())
            self._stepped.update(*(group.parameters for group in groups))

    def add_node(self, node: Node) -> None:
        """Add the entries of one value in the state. Modules are skipped: they come first."""
        match node:
            case ViewNode(name, "optimizer"):
                self.add_optimizer(name)
            case ViewNode(name, "scheduler"):
                self.add_scheduler(name)
            case GeneratorNode():
                for name, generator in node.generators().items():
                    self.add_value(name, generator.get())
            case StatefulNode(name, target):
                self.add_object(name, target)
            case Branch(name, container, children):
                self.add_value(name, skeleton(container))
                for child in children.values():
                    self.add_node(child)
            case Leaf(name, value):
                self.add_data(name, value)

    def add_item(self, spec: EntrySpec, local: LocalShard) -> None:
        item = WriteItem(spec, local)
        if self.items.setdefault(spec.name, item) is not item:
            raise StateMismatchError(
                f"two different things in the state are both named {printable(spec.name)}. "
                "Give them keys of their own"
            )

    def add_value(self, name: str, value: object, kind: Kind = "state") -> None:
        encoded = values.encode(value, name, registry.pack)
        self.add_item(EntrySpec(name, VALUE, kind), LocalShard.of_value(encoded))

    def add_object(self, name: str, stateful: Stateful) -> None:
        self.add_data(name, None if self._rehearsal else stateful.state_dict())

    def add_data(self, name: str, value: Any, kind: Kind = "state") -> None:
        """Tensors and plain values, nested in any way."""
        category = category_of(value)
        if category in ("tensor", "piece"):
            tensor, kind = (value.tensor, "piece") if category == "piece" else (value, kind)
            local = shard_of(value, name)
            origin = front_end_of(tensor).origin(tensor)
            self.add_item(EntrySpec(name, local.dtype, kind, origin), local)
        elif category == "branch":
            self.add_value(name, skeleton(value))
            for _, segment, child in items_of(value):
                self.add_data(f"{name}/{segment}", child, kind)
        elif (packed := registry.pack(value)) and category_of(packed.content) == "branch":
            self.add_value(name, packed._replace(content=values.Ref(EXTRA)))
            self.add_data(f"{name}/{EXTRA}", packed.content, kind)
        else:
            self.add_value(name, value)

    def add_module(self, prefix: str, view: ModuleView) -> None:
        """One stage of a module."""
        export, members, request = None, view.members, self.request
        if prefix == self._weights:
            export = view.export()
            request.weights, request.format_tag = prefix, export.format_tag
            request.single_file = request.single_file or export.single_file
            request.model_extras = request.model_extras or export.files
            request.requires |= export.requires
            if tied := export.tied:  # the name that its library keeps must be the one stored
                members = sorted(members, key=lambda member: member.path in tied)
        # A module that no optimizer steps, such as an average, may change at any time.
        stepped = any(member.identity in self._stepped for member in members)
        for member in members:
            name = join(prefix, member.path)
            if self._tree.members[name] is member and self._select(name, member):
                self.add_member(name, member, export, stepped)
        for path, stateful in view.objects.items():
            self.add_object(join(prefix, path), stateful)

    def add_member(
        self, name: str, member: ModuleTensor, export: Export | None, stepped: bool
    ) -> None:
        local, key = member.local, export.key(member.path) if export else None
        kind: Kind = "parameter" if member.is_parameter else "buffer"
        origin = front_end_of(member.tensor).origin(member.tensor)
        first = self._stored.setdefault(member.identity, name)
        # A reader that does not know of a tie needs both names in the model files.
        known = export is None or not key or export.tied is None or member.path in export.tied
        if first != name and known:
            self.add_item(EntrySpec(name, local.dtype, kind, origin, alias=first), local)
            return
        if stepped and member.is_parameter and not member.volatile:
            if member.identity in self._stepped or not member.trainable:
                local = self._copied_later(name, local)
        frozen = member.is_parameter and not member.trainable
        self.add_item(EntrySpec(name, local.dtype, kind, origin, key=key, frozen=frozen), local)

    def add_optimizer(self, prefix: str) -> None:
        empty = 0
        for view in self._tree.optimizers[prefix]:
            everything = []
            for position, group in enumerate(view.groups()):
                found = self._tree.parameters(group, prefix)
                names = [self._stored.get(member.identity, tied[0]) for tied, member in found]
                record = GroupRecord.of(
                    names, group.settings, algorithm=view.algorithm, position=position
                )
                if names:
                    self.add_value(record_name(prefix, GROUP, record.params), record.to_value())
                else:
                    self.add_value(empty_group_name(prefix, empty), record.to_value())
                    empty += 1
                everything += record.params
                for name, (_, member) in zip(names, found, strict=True):
                    if view.keeps(member):
                        self.add_parameter_state(f"{prefix}/{name}", member, view)
                    if member.master is not None:
                        self.add_master(name, member.master)
            if view.extra is not None and not self._rehearsal:
                if extra := view.extra.state_dict():
                    self.add_data(record_name(prefix, EXTRA, everything), extra)
            if view.engine is not None:
                self.add_value(f"{prefix}/{ENGINE}", view.engine.state_dict())

    def add_master(self, weight: str, master: LocalShard) -> None:
        if self._options.omit == "masters":
            self.request.lossy.add("master weights left out")
        else:
            self.add_item(EntrySpec(master_name(weight), master.dtype, "parameter"), master)

    def add_parameter_state(self, prefix: str, member: ModuleTensor, view: OptimizerView) -> None:
        options, per_rank = self._options, False
        quantize = options.compress in ("int8", "int4") and "Adam" in view.algorithm
        for field, value in view.state(member).items():
            name = join(prefix, field)
            if type(value) is LocalShard:
                later = options.overlap and not member.volatile
                local = self._copied_later(name, value) if later else value
                moment = adam.MOMENTS.get(field) if quantize else None
                if moment is not None:
                    self.request.lossy.add(f"Adam's moments in {options.compress}")
                self.add_item(EntrySpec(name, value.dtype, "moment", moment=moment), local)
            elif not _has_extent(value) or view.shard(member) is None:
                self.add_data(name, value)
            else:  # nothing says how this relates to the other shards' state
                self.add_data(name, value, "own")
                per_rank = True
        if per_rank:
            self.add_value(f"{prefix}/{SHARD}", view.shard(member), "own")

    def add_scheduler(self, prefix: str) -> None:
        for view in self._tree.schedulers[prefix]:
            # Under all their names, so that a tie can be made or undone before the load.
            groups = group_names(self._tree, view, prefix)
            record = ScheduleRecord(groups=groups, state=view.scheduler.state_dict())
            self.add_value(record_name(prefix, SCHEDULE, record.params), record.to_value())

    def _copied_later(self, name: str, local: LocalShard) -> LocalShard:
        """Put the copy off, and remember enough to notice a change."""
        if local.timing is not Timing.NOW:
            return local
        if (tensor := local.owner) is not None:
            now = partial(front_end_of(tensor).version, tensor)
            self.versions.append((name, now, now()))
        # Not `_replace`, which is slow, and this runs for every tensor.
        return LocalShard(local.data, local.dtype, local.layout, local.device, Timing.LATER, tensor)


def _has_extent(value: Any) -> bool:
    """Whether there is a tensor in it that is not a scalar."""
    category = category_of(value)
    if category == "branch":
        return any(_has_extent(child) for _, _, child in items_of(value))
    if category == "tensor":
        return len(value.shape) > 0
    return (packed := registry.pack(value)) is not None and _has_extent(packed.content)
