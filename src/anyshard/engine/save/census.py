"""The census: which rank holds which box of each tensor.

Tensors that are sharded alike form a group, which is described once however many they are.
"""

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
from anyshard.format.limits import check_entry
from anyshard.layout import Box, BoxIndex, Layout, Shape, refine, tiles
from anyshard.ranks.team import Team

Structure = Sequence[tuple[EntrySpec, Layout]]  # a rank's write items without their data
Outline = dict[str, tuple[Box, ...]]  # the boxes that a rank holds, by the key of a `LocalGroup`
_BoxesByRank = list[tuple[int, tuple[Box, ...]]]


class LocalGroup(NamedTuple):
    """Tensors of one shape, of which one rank holds the same boxes. Its key is its hash.

    Most ranks have the same local groups and differ only in the boxes, so each group travels once.
    """

    shape: Shape
    specs: list[EntrySpec]


@dataclass
class ShardingGroup:
    """Tensors of one shape that are sharded alike over all ranks. `boxes` tile each of them."""

    shape: Shape
    specs: list[EntrySpec] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)
    holders: list[list[int]] = field(default_factory=list)  # for each box its ranks, ascending
    ranks: list[int] = field(default_factory=list)  # all that know these tensors, ascending
    uneven: bool = False  # shapes or dtypes differ between ranks, so each stores its own copy

    @property
    def whole(self) -> bool:
        return len(self.boxes) <= 1

    @cached_property
    def index(self) -> BoxIndex:
        return BoxIndex(self.boxes)

    @cached_property
    def writers(self) -> Array:
        """A row of holders for each box. Each column is one way to write every box once."""
        width = max(map(len, self.holders), default=1)
        rows = [row if len(row) == width else np.resize(row, width) for row in self.holders]
        return np.array(rows, np.int64).reshape(len(rows), width)

    def held_by(self, rank: int) -> list[int]:
        """The positions in `boxes` of those that the rank holds."""
        return [int(i) for i in np.flatnonzero((self.writers == rank).any(axis=1))]


class Census(NamedTuple):
    """The whole job's state without its data. It is the same on every rank."""

    world_size: int
    groups: list[ShardingGroup]
    aliases: list[EntrySpec]  # entries that are stored under another name


def take_census(team: Team, structure: Structure) -> Census:
    """Collective. Raises unless the ranks together hold every element of every tensor."""
    outline, local_groups = group_locally(structure)
    outlines = team.all_gather(outline, Outline)
    everyones = team.all_gather_unique(local_groups, local_groups.__getitem__, LocalGroup)
    return build_census(outlines, everyones)


def group_locally(structure: Structure) -> tuple[Outline, dict[str, LocalGroup]]:
    """One rank's part of the census."""
    alike: dict[tuple[Shape, tuple[Box, ...]], list[EntrySpec]] = defaultdict(list)
    for spec, layout in structure:
        check_entry(spec.name, spec.dtype, layout.shape)
        alike[layout.shape, layout.boxes].append(spec)
    outline, local_groups = {}, {}
    for (shape, boxes), specs in alike.items():
        group = LocalGroup(shape, sorted(specs, key=lambda spec: spec.name))
        key = xxhash.xxh3_128_hexdigest(msgpack.encode(group))
        outline[key], local_groups[key] = boxes, group
    return outline, local_groups


def build_census(outlines: Sequence[Outline], local_groups: Mapping[str, LocalGroup]) -> Census:
    """Join all ranks' parts."""
    held: dict[str, _BoxesByRank] = defaultdict(list)
    for rank, outline in enumerate(outlines):
        for key, boxes in outline.items():
            held[key].append((rank, boxes))
    specs: dict[str, list[tuple[str, EntrySpec]]] = defaultdict(list)  # each with its group's key
    aliases: dict[str, EntrySpec] = {}
    for key in held:
        for spec in local_groups[key].specs:
            if spec.alias is None:
                specs[spec.name].append((key, spec))
            else:
                aliases.setdefault(spec.name, spec)

    groups: dict[tuple[tuple[str, ...], bool, bool], ShardingGroup] = {}
    for name in sorted(specs):
        keys = tuple(key for key, _ in specs[name])
        spec = specs[name][0][1]  # the lowest rank's
        forms = {(local_groups[key].shape, other.dtype) for key, other in specs[name]}
        uneven = len(forms) > 1
        if uneven:
            whole = all(
                boxes == Layout.whole(local_groups[key].shape).boxes
                for key in keys
                for _, boxes in held[key]
            )
            if spec.kind in ("parameter", "piece") or not whole:
                raise StateMismatchError(
                    f"the ranks disagree on the shape or dtype of {printable(name)}: "
                    f"{some(sorted(forms))}. If it is split by hand, say how with anyshard.declare"
                )
        signature = (keys, uneven, spec.kind == "piece")
        if signature not in groups:
            by_rank = sorted(item for key in keys for item in held[key])
            groups[signature] = _new_group(spec, local_groups[keys[0]].shape, by_rank, uneven)
        groups[signature].specs.append(spec)
    unstored = [spec for name, spec in sorted(aliases.items()) if name not in specs]
    return Census(len(outlines), list(groups.values()), unstored)


def _new_group(spec: EntrySpec, shape: Shape, held: _BoxesByRank, uneven: bool) -> ShardingGroup:
    ranks = [rank for rank, _ in held]
    if uneven:
        held = held[:1]  # the manifest describes the lowest rank's copy
    holders: dict[Box, list[int]] = defaultdict(list)
    for rank, boxes in held:
        for box in boxes:
            holders[box].append(rank)
    if not tiles(list(holders), shape):
        # Replicas may be cut at different places, as when ZeRO runs on top of uneven TP.
        finer: dict[Box, set[int]] = defaultdict(set)
        for owners, parts in zip(holders.values(), refine(list(holders)), strict=True):
            for part in parts:
                finer[part].update(owners)
        gap = not tiles(list(finer), shape)
        if gap or spec.kind == "piece":
            raise StateMismatchError(
                f"the pieces of {printable(spec.name)}, of shape {shape}, "
                f"{'leave a gap' if gap else 'overlap'}: "
                f"{some(f'rank {r[0]} holds {b.shape} at {b.offset}' for b, r in holders.items())}"
                ". Every element needs an owner, and every rank that holds a part must take part"
            )
        holders = {part: sorted(owners) for part, owners in finer.items()}
    ordered = sorted(holders)
    rows = [holders[box] for box in ordered]
    return ShardingGroup(shape, boxes=ordered, holders=rows, ranks=ranks, uneven=uneven)
