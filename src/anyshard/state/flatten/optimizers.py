"""The write items of optimizers and schedulers."""

from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from msgspec.structs import replace

from anyshard.engine.shards import EntrySpec, LocalShard
from anyshard.errors import printable, refuse
from anyshard.format import adam, values
from anyshard.format.names import ENGINE, EXTRA, GROUP, SHARD, join, master_name
from anyshard.format.records import (
    METADATA,
    GroupRecord,
    ScheduleRecord,
    empty_group_name,
    record_name,
)
from anyshard.state import registry
from anyshard.state.categories import category_of, items_of
from anyshard.state.flatten.cache import DescriptionCache
from anyshard.state.flatten.collector import Collector
from anyshard.state.flatten.stepped import check_optimizer
from anyshard.state.frontend.modules import ModuleTensor
from anyshard.state.frontend.optimizers import Extras, OptimizerCode, OptimizerView, ParamGroup
from anyshard.state.schedules import has_objects, numbered, plain_state
from anyshard.state.tree import StateTree


class _Parameters(NamedTuple):
    """What describing the state of an optimizer's parameters gives besides its items."""

    records: list[tuple[str | None, GroupRecord]]  # without settings; an empty group has no name
    lossy: set[str]
    are_members: bool  # all parameters belong to modules of the state


def add_optimizer(collector: Collector, prefix: str, cache: DescriptionCache | None) -> None:
    empty_names = (empty_group_name(prefix, number) for number in count())
    views = list(_stages(collector.tree.optimizers[prefix]))
    if len(views) > 1:
        _check_overlap(collector.tree, prefix, views)
    for stage, view in enumerate(views):
        if view.as_object is not None and not view.groups():
            state_dict = collector.add_object(prefix, view.as_object)
            if not collector.rehearsal:
                check_optimizer(collector.tree, prefix, view.as_object, state_dict)
            continue
        extras = Extras("attributes", {}, {})
        if (code := view.own_code()) is not None and not collector.rehearsal:
            extras = code.save(partial(check_optimizer, collector.tree, prefix))
        elif isinstance(view.extra, OptimizerCode):
            extras = Extras("state dict", {}, {})  # a guess, for the records' lengths
        if extras.metadata:
            collector.request.transformed = True
        describe = partial(_add_parameters, collector, prefix, view, extras)
        if cache is None or extras.metadata or (fingerprint := view.fingerprint()) is None:
            described = describe()
        else:
            groups = [group.parameters for group in view.groups()]
            described = cache.add_part(
                collector,
                key=(prefix, stage),
                fingerprints=[fingerprint],
                facts=(view.algorithm, groups),
                describe=describe,
                keep=lambda new: new.are_members,
                follow_scalars=True,
            )
        collector.request.lossy |= described.lossy
        for group, (name, record) in zip(view.groups(), described.records, strict=True):
            record = replace(
                record,
                settings=group.settings,
                kernel=group.kernel,
                saved_from=extras.saved_from,
            )
            collector.add_value(name or next(empty_names), record.to_value())
        if extras.rest:
            everything = [name for _, record in described.records for name in record.params]
            name = record_name(prefix, EXTRA, everything)
            collector.add_data(name, extras.rest)
            if metadata := extras.metadata.get(None):
                collector.add_value(f"{name}/{METADATA}", metadata)
        if view.engine is not None:
            collector.add_value(f"{prefix}/{ENGINE}", view.engine.state_dict())


def _add_parameters(
    collector: Collector, prefix: str, view: OptimizerView, extras: Extras
) -> _Parameters:
    """Add the state and the master of each of a view's parameters."""
    tree, records, lossy = collector.tree, [], set[str]()
    for position, group in enumerate(view.groups()):
        found = tree.parameters(group, prefix)
        names = [collector.stored.get(member.identity, tied[0]) for tied, member in found]
        record = GroupRecord.of(names, {}, algorithm=view.algorithm, position=position)
        records.append((record_name(prefix, GROUP, record.params) if names else None, record))
        for name, (_, member) in zip(names, found, strict=True):
            if view.keeps(member):
                add_parameter_state(collector, f"{prefix}/{name}", member, view, lossy)
                if extras.metadata and (metadata := extras.metadata.get(member.identity)):
                    collector.add_value(f"{prefix}/{name}/{METADATA}", metadata)
            if member.master is not None:
                add_master(collector, name, member.master)
    are_members = all(key in tree.names for group in view.groups() for key in group.parameters)
    return _Parameters(records, lossy, are_members)


def _stages(views: Iterable[OptimizerView]) -> Iterator[OptimizerView]:
    """A container of optimizers is saved as its parts, if it has no state of its own."""
    for view in views:
        yield from _stages(view.parts) if view.parts and not view.has_own_state else [view]


def _check_overlap(tree: StateTree, prefix: str, views: list[OptimizerView]) -> None:
    """Under one key, a parameter has one algorithm and one set of settings."""
    first: dict[Hashable, tuple[str, bytes]] = {}
    for algorithm, group in ((v.algorithm, g) for v in views for g in v.groups()):
        settings = dict(sorted(group.settings.items()))
        how = algorithm, values.encode(settings, prefix, registry.pack)
        if shared := [key for key in group.parameters if first.setdefault(key, how) != how]:
            names, _ = tree.parameters(ParamGroup({}, shared), prefix)[0]
            reason = f"two different optimizers in it step {printable(names[0])}"
            raise refuse(prefix, f"{reason}. Give them keys of their own")


def add_master(collector: Collector, weight: str, master: LocalShard) -> None:
    if collector.options.omit == "masters":
        collector.request.lossy.add("master weights left out")
    else:
        collector.add_item(EntrySpec(master_name(weight), master.dtype, "parameter"), master)


def add_parameter_state(
    collector: Collector, prefix: str, member: ModuleTensor, view: OptimizerView, lossy: set[str]
) -> None:
    options, per_rank = collector.options, False
    quantize = options.compress in ("int8", "int4") and "Adam" in view.algorithm
    for field, value in view.state(member).items():
        name = join(prefix, field)
        if type(value) is LocalShard:
            later = options.overlap and not member.volatile
            local = collector.copied_later(name, value) if later else value
            moment = adam.MOMENTS.get(field) if quantize else None
            if moment is not None:
                lossy.add(f"Adam's moments in {options.compress}")
            collector.add_item(EntrySpec(name, value.dtype, "moment", moment=moment), local)
        elif not _has_extent(value) or view.shard(member) is None:
            collector.add_data(name, value)
        else:  # nothing says how this relates to the other shards' state
            collector.add_data(name, value, "own")
            per_rank = True
    if per_rank:
        collector.add_value(f"{prefix}/{SHARD}", view.shard(member), "own")


def add_scheduler(collector: Collector, prefix: str) -> None:
    # Under all their names, so that a tie can be made or undone before the load.
    for view, groups, number in numbered(collector.tree, prefix):
        state = plain_state(view.scheduler.state_dict())
        collector.request.transformed |= has_objects(state)
        record = ScheduleRecord(groups=groups, state=state, number=number)
        if view.pacing is not None:
            record = replace(record, pace=view.pacing.pace, arguments=view.pacing.arguments())
        collector.add_value(record.name(prefix), record.to_value())


def _has_extent(value: Any) -> bool:
    """Whether there is a tensor in it that is not a scalar."""
    category = category_of(value)
    if category == "branch":
        return any(_has_extent(child) for _, _, child in items_of(value))
    if category == "tensor":
        return len(value.shape) > 0
    return (packed := registry.pack(value)) is not None and _has_extent(packed.content)
