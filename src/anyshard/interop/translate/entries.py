"""Gives foreign state dicts the entries that a checkpoint of ours would have for them."""

from collections.abc import Sequence
from functools import partial

from anyshard.engine.read.source import Entry, StateOutline
from anyshard.format.manifest import Role
from anyshard.format.names import GROUP, SCHEDULE, join, master_name
from anyshard.format.records import GroupRecord, empty_group_name, record_name
from anyshard.interop.contents import ForeignState
from anyshard.interop.files import Folder, expecting
from anyshard.interop.source import ForeignSource
from anyshard.interop.translate.fitting import Fit
from anyshard.interop.translate.optimizers import NamedGroup, schedule_record, with_names
from anyshard.interop.translate.weights import NamedWeights, weights_of
from anyshard.state.categories import skeleton


def source_of(
    folder: Folder, state: ForeignState, file: str | None = None, live: Sequence[StateOutline] = ()
) -> ForeignSource:
    """The source for what a reader found in a folder, or in one file of it."""
    source = ForeignSource(state.format, folder, file)
    source.step, source.world_size, source.layout = state.step, state.world_size, state.layout
    source.assets, source.refit = state.assets, partial(source_of, folder, state, file)
    with expecting(source.format, source.path):
        _add_parts(source, Fit(state, live))
    return source


def _add_parts(source: ForeignSource, fit: Fit) -> None:
    """Modules come first, since optimizers need their names, and schedulers need the groups'."""
    parts, origin = list(fit.parts()), fit.contents.origin
    models = {name: weights_of(name, value, fit) for name, kind, value in parts if kind == "module"}
    source.weights = fit.main if fit.main in models else next(iter(models), None)
    for weights in models.values():
        _add_weights(source, weights, origin)
    optimizers = []
    for name, kind, value in parts:
        if kind != "optimizer":
            continue
        groups = with_names(name, value, list(models.values()), fit, source.path)
        if groups is None:
            source.positional = [*source.positional, name]
            source.add(name, value, origin)
        else:
            _add_groups(source, name, groups, origin)
            optimizers.append(groups)
    for name, kind, value in parts:
        if kind == "scheduler" and (record := schedule_record(name, value, optimizers)):
            source.add_value(record_name(name, SCHEDULE, record.params), record.to_value())
        elif kind == "branch":
            source.add_value(name, skeleton(value))
        elif kind == "rng":
            for key, generator in value.items():
                source.add_value(join(name, key), generator)
        elif kind not in ("module", "optimizer"):
            source.add(name, value, origin)


def _add_weights(source: ForeignSource, weights: NamedWeights, origin: str) -> None:
    for name, value in weights.tensors.items():
        role: Role = "buffer" if name in weights.buffers else "parameter"
        if first := weights.ties.get(name):
            source.add_entry(name, Entry(value.dtype, value.shape, role, origin, alias=first))
        else:
            source.add(name, value, origin, role)
    for name, master in weights.masters.items():
        source.add(master_name(name), master, origin, "parameter")


def _add_groups(source: ForeignSource, owner: str, groups: list[NamedGroup], origin: str) -> None:
    empty_names = (empty_group_name(owner, number) for number in range(len(groups)))
    for position, (algorithm, settings, states, _) in enumerate(groups):
        record = GroupRecord.of(list(states), settings, algorithm=algorithm, position=position)
        name = record_name(owner, GROUP, states) if states else next(empty_names)
        source.add_value(name, record.to_value())
        for parameter, fields in states.items():
            for field, value in fields.items():
                source.add(join(f"{owner}/{parameter}", field), value, origin)
