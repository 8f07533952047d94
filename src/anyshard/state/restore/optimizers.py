"""Matches saved optimizer state to live parameters, by name."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from anyshard.errors import printable, some
from anyshard.format import values
from anyshard.format.dtypes import VALUE, widens
from anyshard.format.names import ENGINE, EXTRA, GROUP, SHARD, unescape
from anyshard.format.records import (
    METADATA,
    UNUSUAL,
    GroupRecord,
    SavedFrom,
    Settings,
    algorithm_of,
    record_name,
)
from anyshard.state.frontend.modules import ModuleTensor
from anyshard.state.frontend.optimizers import Extras, OptimizerView, ParamGroup
from anyshard.state.restore.objects import plan_object
from anyshard.state.restore.plan import RestorePlan, Thunk
from anyshard.state.tree import StateTree

# How a key that is a tensor appears in a name. Only state saved from "attributes" has one.
_TENSOR_KEY = re.compile(r"/@(Parameter containing:|tensor\()")


def plan_optimizer(plan: RestorePlan, tree: StateTree, prefix: str) -> None:
    """Plan to load the optimizer named `prefix`, in all its stages."""
    records = plan.saved.records(GroupRecord, f"{prefix}/{GROUP}")
    if not records:
        view, *others = tree.optimizers[prefix]
        if view.as_object is not None and not others:
            plan_object(plan, prefix, view.as_object)
        else:
            plan.missing.append(prefix)
        return
    groups: dict[str, list[GroupRecord]] = defaultdict(list)  # that had each parameter
    for record in records:
        for name in plan.saved.renamed(record.params):
            groups[name].append(record)
    empty = (record for record in records if not record.params)  # matched in their order
    for view in _stages(plan, prefix, tree.optimizers[prefix], records):
        plan.after_read.append(_plan_stage(plan, tree, prefix, view, groups, empty))


def _stages(
    plan: RestorePlan, prefix: str, views: Iterable[OptimizerView], records: list[GroupRecord]
) -> Iterator[OptimizerView]:
    """A container's parts load their own state, unless it was saved as the container gave it."""
    for view in views:
        is_whole = any(record.algorithm == view.algorithm for record in records)
        if view.parts and records[0].saved_from == "imported":
            everything = [name for record in records for name in record.params]
            is_whole = record_name(prefix, EXTRA, everything) in plan.saved
        if view.parts and not is_whole:
            yield from _stages(plan, prefix, view.parts, records)
        else:
            yield view


def _plan_stage(
    plan: RestorePlan,
    tree: StateTree,
    prefix: str,
    view: OptimizerView,
    groups: dict[str, list[GroupRecord]],
    empty: Iterator[GroupRecord],
) -> Thunk:
    """Returns the function that installs the state, once that has been read."""
    saved = plan.saved
    states: dict[ModuleTensor, dict[str, Thunk]] = {}
    settings: list[Settings | None] = []
    everything = []
    used: dict[int, GroupRecord] = {}
    metadata: dict[Hashable, Thunk] = {}
    for group in view.groups():
        found: dict[int, tuple[str, GroupRecord]] = {}
        for names, member in tree.parameters(group, prefix):
            # Parameters that share memory are stored as a tie, but each has its own state.
            stored = (name if name in groups else saved.stored_as(name) for name in names)
            known = [name for name in dict.fromkeys(stored) if name in groups]
            if not known:
                if member.trainable:  # some engines leave frozen parameters out of their groups
                    plan.missing.append(f"{prefix}/{names[0]}")
                continue
            everything.append(known[0])
            plan.touched.add(f"{prefix}/{names[0]}")
            for record in groups[known[0]]:
                found.setdefault(id(record), (known[0], record))
            # Stages that each held a copy of a tied parameter each kept its state.
            parents = [f"{prefix}/{name}" for name in known]
            parent, *copies = list(filter(saved.names.children, parents)) or parents
            states[member] = {}
            if view.keeps(member):
                states[member] = _fields(plan, prefix, parent, view, member)
                has_metadata = f"{parent}/{METADATA}" in saved.old
                metadata[member.identity] = _metadata(plan, parent) if has_metadata else dict
            for copy in copies:
                for entry in saved.names.below(copy):
                    saved.use(entry)
        if not group.parameters and (unnamed := next(empty, None)):
            found[id(unnamed)] = "an empty group", unnamed
        settings.append(_settings(plan, prefix, view, group, list(found.values())))
        used |= {key: record for key, (_, record) in found.items()}

    saved_from = _saved_from(plan, prefix, list(used.values()))
    if saved_from == "imported" and view.cannot_import:
        plan.problems.append(f"{printable(prefix)} cannot be read: {view.cannot_import}")
    rest: Thunk = dict
    if (code := view.own_code()) is not None:
        if name := _rest_name(plan, prefix, everything, list(used.values())):
            if any(_TENSOR_KEY.search(entry) for entry in saved.names.below(name)):
                plan.problems.append(
                    f"{printable(prefix)} was saved with a dict that is keyed by tensors, and the "
                    "checkpoint does not tell which (leave it out of the state to start it afresh)"
                )
            has_tensors = any(saved.entry(entry).shape for entry in saved.names.below(name))
            rest = plan.rebuild(name, code.template(saved_from, has_tensors))
            metadata[None] = _metadata(plan, name)

    # Either side may lack it, which is how a run moves to or from an engine such as DeepSpeed.
    engine = plan.rebuild(f"{prefix}/{ENGINE}") if f"{prefix}/{ENGINE}" in saved else None

    def install() -> None:
        if view.engine is not None and engine is not None:
            view.engine.load_state_dict(engine())
        if code is not None:
            code.load(Extras(saved_from, rest(), {key: get() for key, get in metadata.items()}))
        ready = {m: {key: get() for key, get in fields.items()} for m, fields in states.items()}
        view.install(ready, settings)

    return install


def _metadata(plan: RestorePlan, parent: str) -> Thunk:
    name = f"{parent}/{METADATA}"
    if name not in plan.saved.old:
        return dict
    if not plan.saved.is_mine(name):  # it is about other ranks' shards
        plan.saved.pass_over(name)
        return dict
    return plan.rebuild(name)


def _saved_from(plan: RestorePlan, prefix: str, records: list[GroupRecord]) -> SavedFrom:
    found = {record.saved_from for record in records}
    if "custom" in found and len(found) > 1:
        plan.problems.append(
            f"{printable(prefix)} has parameters of several saved optimizers, and only some of "
            "those had a state_dict of their own (give them optimizers of their own, as before)"
        )
    return min(found, default="attributes")


def _rest_name(
    plan: RestorePlan, prefix: str, parameters: list[str], records: list[GroupRecord]
) -> str | None:
    """The entry with the state of no parameter. It is named after all the optimizer's."""
    saved, before = plan.saved, [name for record in records for name in record.params]
    if not saved.names.children(f"{prefix}/{EXTRA}"):
        return None
    # Its name hashes the names from before `rename`.
    is_all = len(saved.renamed(before)) == len(parameters)
    for names in (parameters, before) if is_all else (parameters,):
        if (name := record_name(prefix, EXTRA, names)) in saved:
            return name
    positions = sorted(record.position or 0 for record in records)
    if not is_all or positions != list(range(len(records))):
        plan.problems.append(
            f"{printable(prefix)} has state that belongs to no parameter, and was saved for "
            "another set of parameters (build it as it was, or leave it out of the state)"
        )
    return None


def _settings(
    plan: RestorePlan,
    prefix: str,
    view: OptimizerView,
    group: ParamGroup,
    found: list[tuple[str, GroupRecord]],
) -> Settings | None:
    """The one set of settings that a live group's parameters were saved with."""
    if not found:
        return None
    distinct = {}
    for name, record in found:
        # Another tool's file has only the settings to tell its algorithm by.
        is_alike = (
            record.saved_from == "imported" and algorithm_of(group.settings) == record.algorithm
        )
        if record.algorithm == UNUSUAL:
            is_alike = (code := view.own_code()) is not None and code.has_loader()
        if (algorithm := record.algorithm) and algorithm != view.algorithm and not is_alike:
            plan.problems.append(
                f"{printable(prefix)} is {_shown(view.algorithm)} here and {_shown(algorithm)} in "
                "the checkpoint (leave it out of the state to start it afresh)"
            )
        distinct[values.encode(dict(sorted(record.settings.items())), prefix)] = name
    if len(distinct) > 1:
        plan.problems.append(
            f"one group of {printable(prefix)} holds {some(distinct.values())}, which were saved "
            "with different settings (give them groups of their own)"
        )
    result: Settings = plan.decode(next(iter(distinct)), prefix, live=group.settings)
    return result


def _shown(algorithm: str) -> str:
    return "Adam(W)" if algorithm == "Adam" else printable(algorithm)


def _fields(
    plan: RestorePlan, prefix: str, parent: str, view: OptimizerView, member: ModuleTensor
) -> dict[str, Thunk]:
    """Plan to load one parameter's state, which is saved under the name `parent`."""
    saved, shard = plan.saved, f"{parent}/{SHARD}"
    metadata = f"{parent}/{METADATA}"
    names = [name for name in saved.names.children(parent) if name not in (shard, metadata)]
    if shard in saved:
        mine = saved.is_mine(shard) and bytes(saved.encoded(shard, saved.rank))
        if mine != values.encode(view.shard(member), shard):
            own = [n for n in names if any(saved.entry(e).ranks for e in saved.names.below(n))]
            plan.problems.append(
                f"{some(own)} was kept for one shard of its parameter, in a form that cannot be "
                "resharded (resume under the layout that saved it, or leave the optimizer out)"
            )
            return {}
    fields: dict[str, Thunk] = {}
    for name in names:
        field, rank = unescape(name.rpartition("/")[2]), saved.whose_copy(name)
        dtype, shape = saved.form(name, rank)
        if dtype == VALUE:
            sharded = shard not in saved and view.shard(member) is not None
            if sharded and any(saved.entry(entry).shape for entry in saved.names.below(name)):
                plan.problems.append(_cannot_cut(name, member))
            fields[field] = plan.rebuild(name)
            continue
        if shape and dtype != member.local.dtype:
            weight = parent.removeprefix(f"{prefix}/")
            if weight in saved and saved.form(weight, None) == (dtype, shape):
                dtype = _cast_with_weight(dtype, view, member)
        if shape != member.local.layout.shape:
            saved.require_stored(name)
        room = view.allocate(member, field, dtype, shape, shard in saved and rank is not None)
        if room is None:
            plan.problems.append(_cannot_cut(name, member))
            continue
        plan.fill(name, room.local, rank)
        fields[field] = lambda value=room.value: value  # type: ignore[misc]
    return fields


def _cast_with_weight(dtype: str, view: OptimizerView, member: ModuleTensor) -> str:
    """The dtype for state that was saved in its weight's, now that the weight has another."""
    narrows = view.narrows_state and member.master is None
    return member.local.dtype if narrows or widens(dtype, member.local.dtype) else dtype


def _cannot_cut(name: str, member: ModuleTensor) -> str:
    return (
        f"{printable(name)} is not shaped like its parameter, {member.local.layout.shape}, so it "
        "cannot be cut to fit this layout (resume under the layout that saved it, or leave the "
        "optimizer out)"
    )
