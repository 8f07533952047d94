"""The write items of modules."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from anyshard.engine.shards import EntrySpec, Kind, SaveRequest
from anyshard.format import values
from anyshard.format.manifest import EXPORTED
from anyshard.format.names import join
from anyshard.state import registry
from anyshard.state.categories import front_end_of
from anyshard.state.flatten.cache import DescriptionCache
from anyshard.state.flatten.collector import Collector
from anyshard.state.flatten.optimizers import add_master
from anyshard.state.frontend.export import Export
from anyshard.state.frontend.fingerprint import Fingerprint
from anyshard.state.frontend.modules import ModuleTensor, ModuleView, OpaqueMember
from anyshard.state.options import SaveOptions


@dataclass
class Modules:
    """What describing the modules gives besides their items. It refers to no module or tensor.

    Attributes:
        request: The request so far, without items.
        names: As in the tree.
        stored: As in the collector. Likewise `stepped`.
        selected: What a function given as `only` has answered for each name.
        is_plain: Whether all the modules' views are, and have fingerprints.
    """

    request: SaveRequest
    names: dict[Hashable, list[str]]
    stored: dict[Hashable, str]
    stepped: set[Hashable]
    selected: dict[str, bool]
    labels: set[str]
    is_plain: bool


def add_modules(collector: Collector, cache: DescriptionCache | None) -> Modules:
    """All modules of the state. They come first, since they decide the names of ties."""
    tree, options, only = collector.tree, collector.options, collector.options.only
    if cache is None:
        return _describe(collector)
    cache.begin()
    if (fingerprints := _fingerprints(collector)) is None:
        return replace(_describe(collector), is_plain=False)

    def describe() -> Modules:
        cache.clear()  # the optimizers' items follow from the members
        return _describe(collector)

    def holds(last: Modules) -> bool:
        if callable(only) and any(bool(only(n)) != was for n, was in last.selected.items()):
            return False
        return collector.stepped == last.stepped

    stages = [(name, len(stages)) for name, stages in tree.module_objects.items()]
    modules = cache.add_part(
        collector,
        key="modules",
        fingerprints=fingerprints,
        facts=(stages, _frozen(options)),
        describe=describe,
        keep=lambda new: new.is_plain,
        holds=holds,
    )
    collector.request = _copy_of(modules.request, checks=collector.request.checks)
    collector.stored, tree.names = modules.stored, modules.names
    return modules


def _frozen(options: SaveOptions) -> object:
    """The options as they are now, without a function, which may refer to the model."""
    only = options.only
    if callable(only):
        return replace(options, only=None), "a function"
    return options if only is None or isinstance(only, str) else replace(options, only=tuple(only))


def _fingerprints(collector: Collector) -> list[Fingerprint] | None:
    if collector.tree.with_masters:
        return None
    found = []
    for name, stages in collector.tree.module_objects.items():
        for stage in stages:
            fingerprint = front_end_of(stage).fingerprint(stage, name, name == collector.weights)
            if fingerprint is None:
                return None
            found.append(fingerprint)
    return found


def _copy_of(request: SaveRequest, checks: list[Callable[[], str | None]]) -> SaveRequest:
    """A request that the rest of the state can be added to, without changing the given one."""
    return replace(request, lossy=set(request.lossy), checks=checks)


def _describe(collector: Collector) -> Modules:
    tree = collector.tree
    tree.make_views()
    for prefix, views in tree.modules.items():
        for view in views:
            _add_module(collector, prefix, view)
    views = [view for views in tree.modules.values() for view in views]
    return Modules(
        request=_copy_of(collector.request, checks=[]),
        names=tree.names,
        stored=collector.stored,
        stepped=collector.stepped,
        selected=collector.selected,
        labels={label for view in views for label in view.labels},
        is_plain=all(view.is_plain for view in views),
    )


def _add_module(collector: Collector, prefix: str, view: ModuleView) -> None:
    """One stage of a module."""
    export, request = None, collector.request
    members, metadata, objects = view.members, view.metadata, view.objects
    if view.code is not None and view.code.saves and not collector.rehearsal:
        saved = view.code.state_dict(lambda m: collector.select(join(prefix, m.path), m))
        members, metadata, objects = saved.tensors, saved.metadata, {}
        request.transformed |= saved.transformed
        for key, value in saved.values.items():
            collector.add_data(join(prefix, key), value)
    if prefix == collector.weights:
        export = view.export() if members is view.members else view.export_saved(members)
        request.format_tag = export.format_tag
        request.single_file = request.single_file or export.single_file
        request.model_extras = request.model_extras or export.files
        request.requires |= export.requires
        if export.files:
            request.model_files = EXPORTED
    selected = members is not view.members
    if export is not None and (tied := export.tied):
        # The name that its library keeps must be the one stored.
        members = sorted(members, key=lambda member: member.path in tied)
    # A module that no optimizer steps, such as an average, may change at any time.
    stepped = not collector.stepped.isdisjoint([member.identity for member in members])
    for member in members:
        name = join(prefix, member.path)
        if selected:
            if not _shared_with_earlier_stage(collector, name, member):
                add_member(collector, name, member, export, stepped)
        elif collector.tree.members[name] is member and collector.select(name, member):
            add_member(collector, name, member, export, stepped)
    if selected and collector.tree.with_masters:
        _add_other_masters(collector, prefix, view)
    for path, stateful in objects.items():
        collector.add_object(join(prefix, path), stateful)
    assert request.modules is not None
    for path, own in metadata.items():
        name = join(prefix, path)
        request.modules[name] = values.encode(own, name, registry.pack).decode()


def _shared_with_earlier_stage(collector: Collector, name: str, member: ModuleTensor) -> bool:
    return name in collector.items and member.identity in collector.stored


def _add_other_masters(collector: Collector, prefix: str, view: ModuleView) -> None:
    """Those of the members that the module's saving code has renamed or changed."""
    for member in view.members:
        name = join(prefix, member.path)
        if member.master is not None and member.identity not in collector.stored:
            if collector.tree.names[member.identity][0] == name and collector.select(name, member):
                add_master(collector, name, member.master)


def _add_opaque(
    collector: Collector, name: str, member: OpaqueMember, export: Export | None, stepped: bool
) -> None:
    if member.refusal is not None:
        raise member.refusal
    collector.stored.setdefault(member.identity, name)
    if member.value is not None:
        collector.add_data(name, member.tensor)
    for part in member.parts:
        add_member(collector, join(name.rpartition("/")[0], part.path), part, export, stepped)


def add_member(
    collector: Collector, name: str, member: ModuleTensor, export: Export | None, stepped: bool
) -> None:
    if type(member) is OpaqueMember:
        _add_opaque(collector, name, member, export, stepped)
        return
    local, key = member.local, export.key(member.path) if export else None
    kind: Kind = "parameter" if member.is_parameter else "buffer"
    origin = front_end_of(member.tensor).origin(member.tensor)
    first = collector.stored.setdefault(member.identity, name)
    # A reader that does not know of a tie needs both names in the model files.
    known = export is None or not key or export.tied is None or member.path in export.tied
    if first != name and known:
        collector.add_item(EntrySpec(name, local.dtype, kind, origin, alias=first), local)
        return
    if member.master is not None and collector.tree.with_masters and first == name:
        add_master(collector, name, member.master)
    if stepped and member.is_parameter and not member.volatile:
        if member.identity in collector.stepped or not member.trainable:
            local = collector.copied_later(name, local)
    frozen = member.is_parameter and not member.trainable
    mapped = export.mapped.get(member.path, ()) if export else ()
    spec = EntrySpec(name, local.dtype, kind, origin, key=key, frozen=frozen, mapped=mapped)
    collector.add_item(spec, local)
