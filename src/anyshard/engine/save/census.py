"""Who holds what. Tensors that are cut alike are described once, however many they are."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xxhash
from msgspec import msgpack

from anyshard.engine.shards import EntrySpec
from anyshard.errors import StateMismatchError, printable, some
from anyshard.format.dtypes import Array
from anyshard.layout import Box, BoxIndex, Layout, Shape, refine, tiles
from anyshard.ranks.team import Team

Structure = Sequence[tuple[EntrySpec, Layout]]
Outline = dict[str, tuple[Box, ...]]  # by sheet: the boxes that a rank holds of its tensors


class LocalGroup(NamedTuple):
    """Tensors of one shape, of which some rank holds the same boxes. Known by its hash."""

    shape: Shape
    specs: list[EntrySpec]


@dataclass
class ShardingGroup:
    """Tensors that all ranks hold alike. Its cells tile each of them."""

    shape: Shape
    specs: list[EntrySpec]
    cells: list[Box] = field(default_factory=list)
    holders: list[list[int]] = field(default_factory=list)  # for each cell, ascending
    ranks: list[int] = field(default_factory=list)  # all that know these tensors, ascending
    uneven: bool = False  # shapes or dtypes differ, so each rank stores its own copy

    @property
    def whole(self) -> bool:
        return len(self.cells) <= 1

    @cached_property
    def index(self) -> BoxIndex:
        return BoxIndex(self.cells)

    @cached_property
    def writers(self) -> Array:
        """Cells by replicas: each column is one way to write every cell once."""
        width = max(map(len, self.holders), default=1)
        rows = [h if len(h) == width else np.resize(h, width) for h in self.holders]
        return np.array(rows, np.int64).reshape(len(rows), width)

    def cells_of(self, rank: int) -> list[int]:
        return [int(c) for c in np.flatnonzero((self.writers == rank).any(axis=1))]


class Census(NamedTuple):
    world_size: int
    families: list[ShardingGroup]
    aliases: list[EntrySpec]


def describe(structure: Structure) -> tuple[Outline, dict[str, LocalGroup]]:
    alike: dict[tuple[Shape, tuple[Box, ...]], list[EntrySpec]] = defaultdict(list)
    for spec, layout in structure:
        alike[layout.shape, layout.boxes].append(spec)
    outline, sheets = {}, {}
    for (shape, boxes), specs in alike.items():
        sheet = LocalGroup(shape, sorted(specs, key=lambda spec: spec.name))
        key = xxhash.xxh3_128_hexdigest(msgpack.encode(sheet))
        outline[key], sheets[key] = boxes, sheet
    return outline, sheets


def take_census(team: Team, structure: Structure) -> Census:
    outline, sheets = describe(structure)
    outlines = team.all_gather(outline, Outline)
    return tally(outlines, team.all_gather_unique(sheets, sheets.__getitem__, LocalGroup))


def tally(outlines: Sequence[Outline], sheets: Mapping[str, LocalGroup]) -> Census:
    """Join the ranks' descriptions, and prove that together they hold every element."""
    holdings: dict[str, list[tuple[int, tuple[Box, ...]]]] = defaultdict(list)
    for rank, outline in enumerate(outlines):
        for key, boxes in outline.items():
            holdings[key].append((rank, boxes))
    sightings: dict[str, list[tuple[str, EntrySpec]]] = defaultdict(list)
    aliases: dict[str, EntrySpec] = {}
    for key in holdings:
        for spec in sheets[key].specs:
            if spec.alias is None:
                sightings[spec.name].append((key, spec))
            else:
                aliases.setdefault(spec.name, spec)

    families: dict[tuple[tuple[str, ...], bool, bool], ShardingGroup] = {}
    for name in sorted(sightings):
        keys = tuple(key for key, _ in sightings[name])
        spec = sightings[name][0][1]  # the lowest rank's
        forms = {(sheets[key].shape, other.dtype) for key, other in sightings[name]}
        signature = (keys, len(forms) > 1, spec.kind == "piece")
        if len(forms) > 1:
            whole = all(
                boxes == Layout.whole(sheets[key].shape).boxes
                for key in keys
                for _, boxes in holdings[key]
            )
            if spec.kind in ("parameter", "piece") or not whole:
                raise StateMismatchError(
                    f"the ranks disagree on the shape or dtype of {printable(name)}: "
                    f"{some(sorted(forms))}. If it is split by hand, say how with anyshard.declare"
                )
        if signature not in families:
            held = sorted(holding for key in keys for holding in holdings[key])
            families[signature] = _family(spec, sheets[keys[0]].shape, held, len(forms) > 1)
        families[signature].specs.append(spec)
    unstored = [spec for name, spec in sorted(aliases.items()) if name not in sightings]
    return Census(len(outlines), list(families.values()), unstored)


def _family(
    spec: EntrySpec, shape: Shape, held: list[tuple[int, tuple[Box, ...]]], uneven: bool
) -> ShardingGroup:
    ranks = [rank for rank, _ in held]
    holders: dict[Box, list[int]] = defaultdict(list)
    for rank, boxes in held[:1] if uneven else held:
        for box in boxes:
            holders[box].append(rank)
    if not tiles(list(holders), shape):
        # Replicas may be cut at different places, as when ZeRO runs on top of uneven TP.
        finer: dict[Box, set[int]] = defaultdict(set)
        for owners, cells in zip(holders.values(), refine(list(holders)), strict=True):
            for cell in cells:
                finer[cell].update(owners)
        gap = not tiles(list(finer), shape)
        if gap or spec.kind == "piece":
            raise StateMismatchError(
                f"the pieces of {printable(spec.name)}, of shape {shape}, "
                f"{'leave a gap' if gap else 'overlap'}: "
                f"{some(f'rank {r[0]} holds {b.shape} at {b.offset}' for b, r in holders.items())}"
                ". Every element needs an owner, and every rank that holds a part must take part"
            )
        holders = {cell: sorted(owners) for cell, owners in finer.items()}
    cells = sorted(holders)
    return ShardingGroup(shape, [], cells, [holders[cell] for cell in cells], ranks, uneven)
