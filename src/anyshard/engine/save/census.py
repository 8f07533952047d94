"""The census: which rank holds which box of each tensor.

Tensors that are sharded alike form a group, which is described once however many they are.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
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


class LocalGroup(NamedTuple):
    """Tensors of one shape, of which one rank holds the same boxes. Its key is its hash.

    Most ranks have the same local groups and differ only in the boxes, so each group travels once,
    and only to ranks that lack some. A group without boxes lists all of a rank's tensors of its
    shape, also those of which it holds something: under ZeRO those are others on each rank.
    """

    shape: Shape
    specs: list[EntrySpec]


@dataclass
class _KnownTo:
    """The ranks that have a local group, ascending, and the boxes of those that hold any."""

    ranks: list[int] = field(default_factory=list)
    boxes: dict[int, tuple[Box, ...]] = field(default_factory=dict)

    @cached_property
    def rank_set(self) -> set[int]:
        return set(self.ranks)


@dataclass
class ShardingGroup:
    """Tensors of one shape that are sharded alike over all ranks. `boxes` tile each of them."""

    shape: Shape
    specs: list[EntrySpec] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)
    holders: list[list[int]] = field(default_factory=list)  # for each box its ranks, ascending
    ranks: list[int] = field(default_factory=list)  # all that know these tensors, ascending
    uneven: bool = False  # shapes or dtypes differ between ranks, so each stores its own copy
    _held: dict[int, list[int]] = field(default_factory=dict, compare=False, repr=False)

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

    @cached_property
    def one_box_each(self) -> bool:
        """Whether no rank holds more than one box."""
        return sum(map(len, self.holders)) == len(np.unique(self.writers))

    def held_by(self, rank: int) -> list[int]:
        """The positions in `boxes` of those that the rank holds."""
        if rank not in self._held:
            self._held[rank] = np.flatnonzero((self.writers == rank).any(axis=1)).tolist()
        return self._held[rank]

    def column_of(self, rank: int) -> int:
        """The column of `writers` that is the rank's replica. Any, if it holds nothing."""
        if held := self.held_by(rank):
            return bisect_left(self.holders[held[0]], rank)
        return rank % int(self.writers.shape[1])


class Census(NamedTuple):
    """The whole job's state without its data. It is the same on every rank."""

    hosts: list[int]  # for each rank, the lowest rank on its host
    groups: list[ShardingGroup]
    aliases: list[EntrySpec]  # entries that are stored under another name

    @property
    def world_size(self) -> int:
        return len(self.hosts)


def take_census(team: Team, structure: Structure) -> Census:
    """Collective. Raises unless the ranks together hold every element of every tensor."""
    outline, local_groups = group_locally(structure)
    outlines = team.all_gather_compressed(outline, Outline)
    senders, lacking = _find_lacking(outlines)
    if lacking:
        ours = {key: local_groups[key] for key, rank in senders.items() if rank == team.rank}
        for theirs in team.all_gather_compressed(ours, dict[str, LocalGroup], to=lacking):
            local_groups |= theirs
    return build_census(outlines, local_groups, team.hosts())


def _find_lacking(outlines: Sequence[Outline]) -> tuple[dict[str, int], set[int]]:
    """The local groups that some rank lacks, each with a rank that has it; and those that lack."""
    counts = Counter(chain.from_iterable(outlines))
    lacking = {rank for rank, outline in enumerate(outlines) if len(outline) < len(counts)}
    if not lacking:
        return {}, lacking
    holders = {key: rank for rank, outline in enumerate(outlines) for key in outline}
    return {key: rank for key, rank in holders.items() if counts[key] < len(outlines)}, lacking


def group_locally(structure: Structure) -> tuple[Outline, dict[str, LocalGroup]]:
    """One rank's part of the census."""
    alike: dict[tuple[Shape, tuple[Box, ...]], list[EntrySpec]] = defaultdict(list)
    for spec, layout in structure:
        check_entry(spec.name, spec.dtype, layout.shape)
        alike[layout.shape, layout.boxes].append(spec)
    for (shape, boxes), specs in alike.items():
        if boxes and (shape, ()) in alike:
            alike[shape, ()] += specs
    outline, local_groups = {}, {}
    for (shape, boxes), specs in alike.items():
        group = LocalGroup(shape, sorted(specs, key=lambda spec: spec.name))
        key = xxhash.xxh3_128_hexdigest(msgpack.encode(group))
        outline[key], local_groups[key] = boxes, group
    return outline, local_groups


def build_census(
    outlines: Sequence[Outline],
    local_groups: Mapping[str, LocalGroup],
    hosts: list[int] | None = None,
) -> Census:
    """Join all ranks' parts. By default the ranks are on one host."""
    held: dict[str, _KnownTo] = defaultdict(_KnownTo)
    for rank, outline in enumerate(outlines):
        for key, boxes in outline.items():
            held[key].ranks.append(rank)
            if boxes:
                held[key].boxes[rank] = boxes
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
                _is_whole(local_groups[key].shape, rank, [held[other] for other in keys])
                for key in keys
                for rank in held[key].ranks
            )
            if spec.kind in ("parameter", "piece") or not whole:
                raise StateMismatchError(
                    f"the ranks disagree on the shape or dtype of {printable(name)}: "
                    f"{some(sorted(forms))}. If it is split by hand, say how with anyshard.declare"
                )
        signature = (keys, uneven, spec.kind == "piece")
        if signature not in groups:
            shape = local_groups[keys[0]].shape
            groups[signature] = _new_group(spec, shape, [held[key] for key in keys], uneven)
        groups[signature].specs.append(spec)
    unstored = [spec for name, spec in sorted(aliases.items()) if name not in specs]
    return Census(hosts or [0] * len(outlines), list(groups.values()), unstored)


def _is_whole(shape: Shape, rank: int, parts: list[_KnownTo]) -> bool:
    boxes = next((part.boxes[rank] for part in parts if rank in part.boxes), ())
    return boxes == Layout.whole(shape).boxes


def _all_ranks(parts: list[_KnownTo]) -> list[int]:
    """If one part has them all, its own list, so that many groups can share it."""
    largest = max(parts, key=lambda part: len(part.ranks))
    others = {rank for part in parts if part is not largest for rank in part.ranks}
    return largest.ranks if others <= largest.rank_set else sorted(others | largest.rank_set)


def _new_group(spec: EntrySpec, shape: Shape, known: list[_KnownTo], uneven: bool) -> ShardingGroup:
    ranks = _all_ranks(known)
    held = sorted(item for part in known for item in part.boxes.items())
    if uneven:
        held = [item for item in held if item[0] == ranks[0]]  # the manifest describes that copy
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
