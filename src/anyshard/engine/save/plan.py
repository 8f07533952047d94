"""Decides who writes what, where. Every rank derives the same plan from the same census."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import numpy as np

from anyshard.engine.save.census import Census, ShardingGroup
from anyshard.engine.shards import EntrySpec
from anyshard.format.dtypes import DTYPES, Array
from anyshard.format.manifest import CutShard, ManifestEntry, Role
from anyshard.format.names import shard_key
from anyshard.layout import Box

MODEL_FILE_BYTES = 5 * 10**9
_SPLIT_BYTES = 64 << 20  # a replicated cell larger than this is divided among its replicas
_TINY_BYTES = 4096  # these stay with the first replica, so that a loader opens few files
_FROZEN_BYTES = 1 << 20  # less frozen data than this is not worth files of its own

_ROLES: dict[str, Role] = {"parameter": "parameter", "buffer": "buffer"}


class PlannedShard(NamedTuple):
    """A box of a tensor, as one entry of a file. No box stands for all that the rank has."""

    key: str
    name: str
    dtype: str
    box: Box | None
    moment: str | None = None


class PlannedWeight(NamedTuple):
    """A whole tensor in a model file."""

    spec: EntrySpec
    family: ShardingGroup
    first_only: bool  # ranks differ, and the lowest one's copy is taken

    @property
    def nbytes(self) -> int:
        return prod(self.family.shape) * DTYPES[self.spec.dtype].size

    def source(self, cell: int, writer: int) -> int:
        """The rank that supplies a cell to the file's writer."""
        holders = self.family.holders[cell]
        if self.first_only or len(holders) == 1:
            return holders[0]
        return writer if writer in holders else holders[writer % len(holders)]


@dataclass
class PlannedFile:
    stem: str
    writer: int
    frozen: bool = False
    pieces: list[PlannedShard] = field(
        default_factory=list
    )  # of a state file; only its writer has them
    weights: list[PlannedWeight] = field(default_factory=list)  # of a model file

    def path(self, token: str) -> str:
        return f"{self.stem}-{token}.safetensors"


@dataclass
class SavePlan:
    rank: int
    world_size: int
    files: list[PlannedFile]
    cuts: list[list[CutShard]] = field(default_factory=list)
    rank_sets: list[list[int]] = field(default_factory=list)
    tensors: dict[str, ManifestEntry] = field(default_factory=dict)

    def supplies(self) -> Iterator[tuple[PlannedFile, PlannedShard]]:
        """What this rank provides, to its own files and to others' model files."""
        mine: dict[int, list[int]] = {}
        for file in self.files:
            for piece in file.pieces:
                yield file, piece
            for weight in file.weights:
                spec, family = weight.spec, weight.family
                if id(family) not in mine:
                    mine[id(family)] = family.cells_of(self.rank)
                for cell in mine[id(family)]:
                    if weight.source(cell, file.writer) == self.rank:
                        yield file, PlannedShard("", spec.name, spec.dtype, family.cells[cell])


def make_plan(
    census: Census,
    per_rank: Collection[str],
    rank: int,
    single_file: bool = False,
    file_bytes: int | None = None,
) -> SavePlan:
    planner = _Planner(census, per_rank, rank)
    planner.place_weights(single_file, file_bytes or MODEL_FILE_BYTES)
    planner.place_state()
    return planner.finish()


class _Planner:
    def __init__(self, census: Census, per_rank: Collection[str], rank: int) -> None:
        self.census, self.per_rank = census, per_rank
        self.plan = SavePlan(
            rank,
            census.world_size,
            [PlannedFile(f"state/rank-{r:05d}", r) for r in range(census.world_size)],
        )
        self.load = np.zeros(census.world_size, np.int64)
        self.cut_of: dict[str, int] = {}
        self.frozen_files: dict[int, int] = {}
        everything = [
            PlannedWeight(s, f, s.name in per_rank) for f in census.families for s in f.specs
        ]
        self.largest_first = sorted(everything, key=lambda w: -w.nbytes)
        self.apart = sum(w.nbytes for w in everything if w.spec.frozen) >= _FROZEN_BYTES

    def _frozen(self, spec: EntrySpec) -> bool:
        return self.apart and spec.frozen

    def _add_cut(self, cut: list[CutShard]) -> int:
        self.plan.cuts.append(cut)
        return len(self.plan.cuts) - 1

    def place_weights(self, single_file: bool, file_bytes: int) -> None:
        """Give each weight to the least loaded of its holders, who needs the least from others."""
        shares: dict[tuple[bool, int], list[PlannedWeight]] = defaultdict(list)
        holders = {id(f): np.array(f.ranks) for f in self.census.families}
        for weight in self.largest_first:
            if weight.spec.key is not None:
                ranks = holders[id(weight.family)]
                writer = 0 if single_file else int(ranks[self.load[ranks].argmin()])
                self.load[writer] += weight.nbytes
                shares[self._frozen(weight.spec) and not single_file, writer].append(weight)
        files = []
        for (frozen, writer), weights in sorted(shares.items()):
            for group in [weights] if single_file else _pack(weights, file_bytes):
                # Widest first, so that every tensor is aligned.
                group.sort(key=lambda w: (-DTYPES[w.spec.dtype].size, w.spec.name))
                files.append(PlannedFile("", writer, frozen, weights=group))
        for number, file in enumerate(files, 1):
            file.stem = f"model-{number:05d}-of-{len(files):05d}"
            cuts: dict[Box, int] = {}
            for weight in file.weights:
                box = Box.whole(weight.family.shape)
                if box not in cuts:
                    cuts[box] = self._add_cut([CutShard(len(self.plan.files), *box)])
                self.cut_of[weight.spec.name] = cuts[box]
            self.plan.files.append(file)

    def place_state(self) -> None:
        divided: dict[int, tuple[list[Box], Array, Array]] = {}
        chosen: dict[tuple[int, int, bool], tuple[int, list[tuple[PlannedFile, Box]]]] = {}
        for item in self.largest_first:
            spec, family = item.spec, item.family
            if spec.key is not None or spec.name in self.per_rank:
                continue
            if id(family) not in divided:
                divided[id(family)] = _divide(family, DTYPES[spec.dtype].size)
            cells, sizes, writers = divided[id(family)]
            column = 0
            if item.nbytes > _TINY_BYTES * len(cells):
                column = int(self.load[writers].sum(axis=0).argmin())
                np.add.at(self.load, writers[:, column], sizes * DTYPES[spec.dtype].size)
            choice = (id(family), column, self._frozen(spec))
            if choice not in chosen:
                chosen[choice] = self._cut(cells, writers[:, column].tolist(), choice[2])
            self.cut_of[spec.name], mine = chosen[choice]
            for file, box in mine:
                file.pieces.append(
                    PlannedShard(
                        shard_key(spec.name, box.offset), spec.name, spec.dtype, box, spec.moment
                    )
                )

    def _cut(
        self, cells: list[Box], writers: list[int], frozen: bool
    ) -> tuple[int, list[tuple[PlannedFile, Box]]]:
        files = self.plan.files
        for writer in writers if frozen else ():
            if writer not in self.frozen_files:
                self.frozen_files[writer] = len(files)
                files.append(PlannedFile(f"state/frozen-{writer:05d}", writer, frozen=True))
        indices = [self.frozen_files[writer] for writer in writers] if frozen else writers
        placed = list(zip(indices, cells, strict=True))
        mine = [(files[i], box) for i, box in placed if files[i].writer == self.plan.rank]
        return self._add_cut([CutShard(i, *box) for i, box in placed]), mine

    def finish(self) -> SavePlan:
        plan = self.plan
        for family in self.census.families:
            own = [spec for spec in family.specs if spec.name in self.per_rank]
            if own:
                plan.rank_sets.append(family.ranks)
            if plan.rank in family.ranks:
                plan.files[plan.rank].pieces += [
                    PlannedShard(s.name, s.name, s.dtype, None, s.moment) for s in own
                ]
            for spec in family.specs:
                plan.tensors[spec.name] = ManifestEntry(
                    spec.dtype,
                    family.shape,
                    _ROLES.get(spec.kind, "state"),
                    spec.origin,
                    self.cut_of.get(spec.name),
                    spec.key,
                    len(plan.rank_sets) - 1 if spec.name in self.per_rank else None,
                )
        for spec in sorted(self.census.aliases, key=lambda spec: not spec.rounded):
            target = plan.tensors[spec.alias or ""]
            if spec.rounded:
                plan.tensors[spec.name] = ManifestEntry(
                    spec.dtype, target.shape, target.role, spec.origin, rounded=spec.alias
                )
                continue
            plan.tensors[spec.name] = ManifestEntry(
                target.dtype, target.shape, target.role, target.origin, alias=spec.alias
            )
        plan.tensors = dict(sorted(plan.tensors.items()))
        return plan


def _pack(weights: list[PlannedWeight], limit: int) -> list[list[PlannedWeight]]:
    """One writer's weights, largest first, in files of even size below the limit."""
    count = max(1, -(-sum(w.nbytes for w in weights) // limit))
    groups: list[list[PlannedWeight]] = [[] for _ in range(count)]
    sizes = [0] * count
    for weight in weights:
        at = sizes.index(min(sizes))
        if groups[at] and sizes[at] + weight.nbytes > limit:
            at = len(groups)
            groups.append([])
            sizes.append(0)
        groups[at].append(weight)
        sizes[at] += weight.nbytes
    return [group for group in groups if group]


def _divide(family: ShardingGroup, item_bytes: int) -> tuple[list[Box], Array, Array]:
    """The family's cells, their sizes and their writers, with large replicated cells cut up."""
    cells: list[Box] = []
    rows: list[Array] = []
    for cell, holders, row in zip(family.cells, family.holders, family.writers, strict=True):
        count = min(len(holders), -(-cell.size * item_bytes // _SPLIT_BYTES))
        for turn, chunk in enumerate(cell.chunks(-(-cell.size // count)) if count > 1 else [cell]):
            cells.append(chunk)
            rows.append(np.roll(row, -turn) if turn else row)
    writers = np.array(rows, np.int64).reshape(len(rows), family.writers.shape[1])
    return cells, np.array([cell.size for cell in cells], np.int64), writers
