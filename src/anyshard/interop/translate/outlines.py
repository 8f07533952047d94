"""Tells each rank the names and shapes in all ranks' states."""

from typing import NamedTuple

from anyshard.engine.read.source import LiveKey, StateOutline
from anyshard.layout import Shape
from anyshard.ranks.team import Team
from anyshard.state.packing import PackedList, PartPool
from anyshard.state.unique import key_of

_Place = tuple[str, int, bool]  # a parameter's optimizer, its group there, and if it is trainable


class _PackedOutline(NamedTuple):
    """A `StateOutline` as it travels."""

    keys: PackedList
    modules: PackedList
    schedulers: PackedList
    shapes: PackedList
    parameters: PackedList
    group_counts: dict[str, int]  # by optimizer
    has_code: bool


def gather_outlines(team: Team, mine: StateOutline) -> list[StateOutline]:
    """Collective: the ranks' distinct outlines. Pipeline stages and experts make them differ."""
    pool = PartPool()
    shared = mine._asdict() | {"rename": None, "models": None, "find_keys": None}
    key = key_of(shared).hex()
    found = team.all_gather_unique([key], lambda _: _pack(mine, pool), _PackedOutline)
    pool.all_gather(team)
    outlines = (_unpack(packed, pool) for packed in found.values())
    return [one._replace(rename=mine.rename, models=mine.models) for one in outlines]


def gather_keys(team: Team, outline: StateOutline) -> list[LiveKey]:
    """Collective: the `live_keys` of all ranks.

    There are none if a rank has a `rename`, whose patterns expect the names that `open` shows.
    The ranks must agree on that, since an object's `state_dict` may hold a collective.
    """
    if team.any(outline.rename is not None):
        return []
    mine = outline.find_keys()
    found = team.all_gather_unique([key_of(mine).hex()], lambda _: mine, list[LiveKey])
    return [key for keys in found.values() for key in keys]


def _pack(outline: StateOutline, pool: PartPool) -> _PackedOutline:
    return _PackedOutline(
        keys=pool.pack_names(outline.keys),
        modules=pool.pack_names(outline.modules),
        schedulers=pool.pack_names(outline.schedulers),
        shapes=pool.pack(outline.shapes.items()),
        parameters=pool.pack(
            (name, (optimizer, number, trainable))
            for optimizer, groups in outline.groups.items()
            for number, group in enumerate(groups)
            for name, trainable in group
        ),
        group_counts={optimizer: len(groups) for optimizer, groups in outline.groups.items()},
        has_code=outline.has_code,
    )


def _unpack(packed: _PackedOutline, pool: PartPool) -> StateOutline:
    groups: dict[str, list[list[tuple[str, bool]]]] = {
        optimizer: [[] for _ in range(count)] for optimizer, count in packed.group_counts.items()
    }
    for name, (optimizer, number, trainable) in pool.unpack(packed.parameters, _Place):
        groups[optimizer][number].append((name, trainable))
    return StateOutline(
        keys=pool.unpack_names(packed.keys),
        modules=pool.unpack_names(packed.modules),
        schedulers=pool.unpack_names(packed.schedulers),
        shapes=dict(pool.unpack(packed.shapes, Shape)),
        groups=groups,
        has_code=packed.has_code,
    )
