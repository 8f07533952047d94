"""The write items of a module."""

from anyshard.engine.shards import EntrySpec, Kind
from anyshard.format import values
from anyshard.format.manifest import EXPORTED
from anyshard.format.names import join
from anyshard.state import registry
from anyshard.state.categories import front_end_of
from anyshard.state.flatten.collector import Collector
from anyshard.state.flatten.optimizers import add_master
from anyshard.state.frontend.export import Export
from anyshard.state.frontend.modules import ModuleTensor, ModuleView, OpaqueMember


def add_module(collector: Collector, prefix: str, view: ModuleView) -> None:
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
        request.weights, request.format_tag = prefix, export.format_tag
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
