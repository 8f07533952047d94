"""Matches saved optimizer state to live parameters, by name."""

from collections.abc import Callable, Iterator
from typing import Any

from anyshard.errors import printable, some
from anyshard.format import values
from anyshard.format.dtypes import VALUE
from anyshard.format.names import ENGINE, EXTRA, GROUP, SHARD, unescape
from anyshard.state import registry
from anyshard.state.flatten import record_name
from anyshard.state.frontend import ModuleTensor, OptimizerView
from anyshard.state.restore.binding import Binding, Thunk
from anyshard.state.tree import StateTree

Record = dict[str, Any]


def bind_optimizers(
    binding: Binding, live: StateTree, prefix: str, views: list[OptimizerView]
) -> list[Callable[[], None]]:
    """For each optimizer, the function that installs its state once that is read."""
    records = binding.saved.records(prefix, GROUP)
    if not records:
        binding.missing.append(prefix)
        return []
    groups: dict[str, list[Record]] = {}
    for record in records:
        for name in record["params"]:
            groups.setdefault(name, []).append(record)
    empty = (record for record in records if record["empty"])
    return [_bind(binding, live, prefix, view, groups, empty) for view in views]


def _bind(
    binding: Binding,
    live: StateTree,
    prefix: str,
    view: OptimizerView,
    groups: dict[str, list[Record]],
    empty: Iterator[Record],
) -> Callable[[], None]:
    saved = binding.saved
    states: dict[ModuleTensor, dict[str, Thunk]] = {}
    settings: list[dict[str, Any] | None] = []
    everything = []
    for group in view.groups():
        found: dict[int, tuple[str, Record]] = {}
        for names, member in live.parameters(group, prefix):
            known = [n for n in dict.fromkeys(map(saved.stored_as, names)) if n in groups]
            if not known:
                if member.trainable:  # some engines leave frozen parameters out of their groups
                    binding.missing.append(f"{prefix}/{names[0]}")
                continue
            everything.append(known[0])
            binding.touched.add(f"{prefix}/{names[0]}")
            for record in groups[known[0]]:
                found.setdefault(id(record), (known[0], record))
            # Stages that each held a copy of a tied parameter each kept its state.
            with_state = [name for name in known if saved.children(f"{prefix}/{name}")] or known
            slot = f"{prefix}/{with_state[0]}"
            states[member] = _fields(binding, slot, view, member) if view.keeps(member) else {}
            for name in with_state[1:]:
                for entry in saved.below(f"{prefix}/{name}"):
                    saved.use(entry)
        if not group.parameters and (unnamed := next(empty, None)):
            found[0] = "an empty group", unnamed
        settings.append(_settings(binding, prefix, view, list(found.values())))

    extra = record_name(prefix, EXTRA, sorted(everything))
    rebuilt = None
    if view.extra is not None and extra in saved:
        rebuilt = binding.rebuild(extra, view.extra.state_dict())
    elif view.extra is not None and saved.children(f"{prefix}/{EXTRA}") and view.extra.state_dict():
        binding.missing.append(extra)

    # Either side may lack it, which is how a run moves to or from an engine such as DeepSpeed.
    engine = binding.rebuild(f"{prefix}/{ENGINE}") if f"{prefix}/{ENGINE}" in saved else None

    def install() -> None:
        if view.engine is not None and engine is not None:
            view.engine.load_state_dict(engine())
        if view.extra is not None and rebuilt is not None:
            view.extra.load_state_dict(rebuilt())
        ready = {m: {key: get() for key, get in fields.items()} for m, fields in states.items()}
        view.install(ready, settings)

    return install


def _settings(
    binding: Binding, prefix: str, view: OptimizerView, found: list[tuple[str, Record]]
) -> dict[str, Any] | None:
    """The one set of settings that a live group's parameters were saved with."""
    if not found:
        return None
    distinct = {}
    for name, record in found:
        algorithm = record.get("algorithm")
        if algorithm and algorithm != view.algorithm:
            binding.problems.append(
                f"{printable(prefix)} is {_shown(view.algorithm)} here and {_shown(algorithm)} in "
                "the checkpoint (leave it out of the state to start it afresh)"
            )
        distinct[values.encode(dict(sorted(record["settings"].items())), prefix)] = name
    if len(distinct) > 1:
        binding.problems.append(
            f"one group of {printable(prefix)} holds {some(distinct.values())}, which were saved "
            "with different settings (give them groups of their own)"
        )
    result: dict[str, Any] = values.decode(next(iter(distinct)), prefix, unpack=registry.unpack)
    return result


def _shown(algorithm: str) -> str:
    return "Adam(W)" if algorithm == "Adam" else printable(algorithm)


def _fields(
    binding: Binding, slot: str, view: OptimizerView, member: ModuleTensor
) -> dict[str, Thunk]:
    saved, shard = binding.saved, f"{slot}/{SHARD}"
    names = [name for name in saved.children(slot) if name != shard]
    if shard in saved:
        mine = saved.is_mine(shard) and saved.raw_value(shard, saved.rank)
        if mine != values.encode(view.shard(member), shard):
            own = [n for n in names if any(saved.entry(e).ranks for e in saved.below(n))]
            binding.problems.append(
                f"{some(own)} was kept for one shard of its parameter, in a form that cannot be "
                "resharded (resume under the layout that saved it, or leave the optimizer out)"
            )
            return {}
    fields: dict[str, Thunk] = {}
    for name in names:
        field, rank = unescape(name.rpartition("/")[2]), saved.copy(name)
        dtype, shape = saved.form(name, rank)
        if dtype == VALUE:
            sharded = shard not in saved and view.shard(member) is not None
            if sharded and any(saved.entry(entry).shape for entry in saved.below(name)):
                binding.problems.append(_cannot_cut(name, member))
            fields[field] = binding.rebuild(name)
            continue
        room = view.allocate(member, field, dtype, shape, shard in saved and rank is not None)
        if room is None:
            binding.problems.append(_cannot_cut(name, member))
            continue
        saved.use(name)
        if room.local is not None:
            binding.fill(name, room.local, rank)
        fields[field] = lambda value=room.value: value  # type: ignore[misc]
    return fields


def _cannot_cut(name: str, member: ModuleTensor) -> str:
    return (
        f"{printable(name)} is not shaped like its parameter, {member.local.layout.shape}, so it "
        "cannot be cut to fit this layout (resume under the layout that saved it, or leave the "
        "optimizer out)"
    )
