"""Matches saved optimizer state to live parameters, by name."""

from collections import defaultdict
from collections.abc import Iterator

from anyshard.errors import printable, some
from anyshard.format import values
from anyshard.format.dtypes import VALUE
from anyshard.format.names import ENGINE, EXTRA, GROUP, SHARD, unescape
from anyshard.format.records import GroupRecord, Settings, record_name
from anyshard.state import registry
from anyshard.state.frontend.modules import ModuleTensor
from anyshard.state.frontend.optimizers import OptimizerView
from anyshard.state.restore.plan import RestorePlan, Thunk
from anyshard.state.tree import StateTree


def plan_optimizer(plan: RestorePlan, tree: StateTree, prefix: str) -> None:
    """Plan to load the optimizer named `prefix`, in all its stages."""
    records = plan.saved.records(GroupRecord, f"{prefix}/{GROUP}")
    if not records:
        plan.missing.append(prefix)
        return
    groups: dict[str, list[GroupRecord]] = defaultdict(list)  # that had each parameter
    for record in records:
        for name in plan.saved.renamed(record.params):
            groups[name].append(record)
    empty = (record for record in records if not record.params)  # matched in their order
    for view in tree.optimizers[prefix]:
        plan.after_read.append(_plan_stage(plan, tree, prefix, view, groups, empty))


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
    for group in view.groups():
        found: dict[int, tuple[str, GroupRecord]] = {}
        for names, member in tree.parameters(group, prefix):
            known = [n for n in dict.fromkeys(map(saved.stored_as, names)) if n in groups]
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
            states[member] = _fields(plan, parent, view, member) if view.keeps(member) else {}
            for copy in copies:
                for entry in saved.names.below(copy):
                    saved.use(entry)
        if not group.parameters and (unnamed := next(empty, None)):
            found[id(unnamed)] = "an empty group", unnamed
        settings.append(_settings(plan, prefix, view, list(found.values())))

    extra = record_name(prefix, EXTRA, everything)
    rebuilt, has_others = None, saved.names.children(f"{prefix}/{EXTRA}")
    if view.extra is not None and extra in saved:
        rebuilt = plan.rebuild(extra, view.extra.state_dict())
    elif view.extra is not None and has_others and view.extra.state_dict():
        plan.missing.append(extra)

    # Either side may lack it, which is how a run moves to or from an engine such as DeepSpeed.
    engine = plan.rebuild(f"{prefix}/{ENGINE}") if f"{prefix}/{ENGINE}" in saved else None

    def install() -> None:
        if view.engine is not None and engine is not None:
            view.engine.load_state_dict(engine())
        if view.extra is not None and rebuilt is not None:
            view.extra.load_state_dict(rebuilt())
        ready = {m: {key: get() for key, get in fields.items()} for m, fields in states.items()}
        view.install(ready, settings)

    return install


def _settings(
    plan: RestorePlan, prefix: str, view: OptimizerView, found: list[tuple[str, GroupRecord]]
) -> Settings | None:
    """The one set of settings that a live group's parameters were saved with."""
    if not found:
        return None
    distinct = {}
    for name, record in found:
        if (algorithm := record.algorithm) and algorithm != view.algorithm:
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
    result: Settings = values.decode(next(iter(distinct)), prefix, unpack=registry.unpack)
    return result


def _shown(algorithm: str) -> str:
    return "Adam(W)" if algorithm == "Adam" else printable(algorithm)


def _fields(
    plan: RestorePlan, parent: str, view: OptimizerView, member: ModuleTensor
) -> dict[str, Thunk]:
    """Plan to load one parameter's state, which is saved under the name `parent`."""
    saved, shard = plan.saved, f"{parent}/{SHARD}"
    names = [name for name in saved.names.children(parent) if name != shard]
    if shard in saved:
        mine = saved.is_mine(shard) and saved.encoded(shard, saved.rank)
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
        room = view.allocate(member, field, dtype, shape, shard in saved and rank is not None)
        if room is None:
            plan.problems.append(_cannot_cut(name, member))
            continue
        saved.use(name)
        plan.fill(name, room.local, rank)
        fields[field] = lambda value=room.value: value  # type: ignore[misc]
    return fields


def _cannot_cut(name: str, member: ModuleTensor) -> str:
    return (
        f"{printable(name)} is not shaped like its parameter, {member.local.layout.shape}, so it "
        "cannot be cut to fit this layout (resume under the layout that saved it, or leave the "
        "optimizer out)"
    )
