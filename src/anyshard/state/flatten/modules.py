"""The write items of a module."""

from anyshard.engine.shards import EntrySpec, Kind
from anyshard.format.names import join
from anyshard.state.categories import front_end_of
from anyshard.state.flatten.collector import Collector
from anyshard.state.flatten.optimizers import add_master
from anyshard.state.frontend.export import Export
from anyshard.state.frontend.modules import ModuleTensor, ModuleView


def add_module(collector: Collector, prefix: str, view: ModuleView) -> None:
    """One stage of a module."""
    export, members, request = None, view.members, collector.request
    if prefix == collector.weights:
        export = view.export()
        request.weights, request.format_tag = prefix, export.format_tag
        request.single_file = request.single_file or export.single_file
        request.model_extras = request.model_extras or export.files
        request.requires |= export.requires
        if tied := export.tied:  # the name that its library keeps must be the one stored
            members = sorted(members, key=lambda member: member.path in tied)
    # A module that no optimizer steps, such as an average, may change at any time.
    stepped = any(member.identity in collector.stepped for member in members)
    for member in members:
        name = join(prefix, member.path)
        if collector.tree.members[name] is member and collector.select(name, member):
            add_member(collector, name, member, export, stepped)
    for path, stateful in view.objects.items():
        collector.add_object(join(prefix, path), stateful)


def add_member(
    collector: Collector, name: str, member: ModuleTensor, export: Export | None, stepped: bool
) -> None:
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
