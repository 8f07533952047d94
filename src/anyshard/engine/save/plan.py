"""The save plan: who writes what, where.

From the same census every rank derives the same files, writers and manifest tables. Only the list
of shards in a state file is left to its writer, so that no rank holds ranks x tensors of anything.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from anyshard.engine.save.census import Census, ShardingGroup
from anyshard.engine.save.weights import ModelTensor, PlannedTensor, model_tensors, pack
from anyshard.engine.shards import RankCopies, copy_name
from anyshard.format.dtypes import DTYPES, Array
from anyshard.format.manifest import CutShard, ManifestEntry, MappedShard, Role
from anyshard.format.names import shard_key
from anyshard.layout import Box, Shape

MODEL_FILE_BYTES = 5 * 10**9
_SPLIT_BYTES = 64 << 20  # a replicated box larger than this is divided among its replicas
_TINY_BYTES = 4096  # these stay with the first replica, so that a loader opens few files
_FROZEN_BYTES = 1 << 20  # less frozen data than this is not worth files of its own
_ROLES: dict[str, Role] = {"parameter": "parameter", "buffer": "buffer"}


class PlannedShard(NamedTuple):
    """A box of a tensor that this rank provides. `box` is None for a per-rank copy."""

    key: str  # in its file; empty if the whole entry is one tensor of a model file
    name: str
    dtype: str
    box: Box | None
    moment: str | None = None


@dataclass
class PlannedFile:
    """A state file, which has `shards`, or a model file, which has `weights`."""

    stem: str
    writer: int
    frozen: bool = False  # it may be taken over from the previous checkpoint
    shards: list[PlannedShard] = field(default_factory=list)  # known to the writer only
    weights: list[ModelTensor] = field(default_factory=list)

    def path(self, token: str) -> str:
        return f"{self.stem}-{token}.safetensors"


@dataclass
class SavePlan:
    """The files of a checkpoint as `rank` knows them, and the tables of its manifest."""

    rank: int
    world_size: int
    files: list[PlannedFile]
    cuts: list[list[CutShard]] = field(default_factory=list)
    rank_sets: list[list[int]] = field(default_factory=list)
    tensors: dict[str, ManifestEntry] = field(default_factory=dict)

    def provided_shards(self) -> Iterator[tuple[PlannedFile, PlannedShard]]:
        """What this rank provides, to its own files and to other ranks' model files."""
        for file in self.files:
            for shard in file.shards:
                yield file, shard
            for weight in file.weights:
                for entry, place in weight.parts:
                    spec, group = entry.spec, entry.group
                    for position in group.held_by(self.rank):
                        if entry.sender(position, file.writer) != self.rank:
                            continue
                        if place is None:
                            box = group.boxes[position]
                            yield file, PlannedShard("", spec.name, spec.dtype, box)
                        elif common := place.box.intersect(group.boxes[position]):
                            yield file, PlannedShard(weight.key, spec.name, spec.dtype, common)


def make_plan(
    census: Census,
    per_rank: Collection[str],
    rank: int,
    single_file: bool = False,
    file_bytes: int | None = None,
    copies: RankCopies | None = None,
) -> SavePlan:
    """Give every tensor of the census its files and their writers. It asks no other rank.

    Weights go whole into model files of at most `file_bytes`, or into a `single_file`. Everything
    else stays sharded, in the state file of a rank that holds it. `per_rank` names the entries that
    each rank stores for itself. With `copies` the census is of one process, which writes the state
    files of all ranks.
    """
    if copies is None:
        planner = _Planner(census, per_rank, rank, writers=list(range(census.world_size)))
    else:
        planner = _Planner(census, copies.shards, rank, writers=[rank] * copies.world_size)
    planner.place_weights(single_file, file_bytes or MODEL_FILE_BYTES)
    planner.place_state()
    if copies is None:
        planner.place_own_copies()
    else:
        planner.place_all_copies(copies)
    return planner.finish()


class _Planner:
    """Hands out tensors, largest first, so that all ranks write about as many bytes."""

    def __init__(
        self, census: Census, per_rank: Collection[str], rank: int, writers: list[int]
    ) -> None:
        self.census, self.per_rank = census, per_rank
        files = [PlannedFile(f"state/rank-{r:05d}", writer) for r, writer in enumerate(writers)]
        self.plan = SavePlan(rank, len(writers), files)
        self.load = np.zeros(census.world_size, np.int64)  # bytes given to each rank so far
        self.cut_of: dict[str, int] = {}
        self.key_of: dict[str, str] = {}
        self.mapped: dict[str, list[MappedShard]] = defaultdict(list)
        self.rank_set_of: dict[str, int] = {}
        self.holders: dict[tuple[int, Box | None], Array] = {}
        self.frozen_files: dict[int, int] = {}
        tensors = [PlannedTensor(s, g, s.name in per_rank) for g in census.groups for s in g.specs]
        self.largest_first = sorted(tensors, key=lambda tensor: -tensor.nbytes)
        self.frozen_apart = sum(t.nbytes for t in tensors if t.spec.frozen) >= _FROZEN_BYTES

    def _add_cut(self, cut: list[CutShard]) -> int:
        self.plan.cuts.append(cut)
        return len(self.plan.cuts) - 1

    def place_weights(self, single_file: bool, file_bytes: int) -> None:
        """Give each weight to one of its holders, who needs the least from others.

        That is the least loaded holder on the least loaded host, since a host's ranks share its
        network and perhaps its disk.
        """
        hosts, turns = np.array(self.census.hosts), _turns(self.census.hosts)
        host_load = np.zeros_like(self.load)
        shares: dict[tuple[bool, int], list[ModelTensor]] = defaultdict(list)
        for weight in model_tensors(self.largest_first):
            ranks = np.zeros(1, np.int64) if single_file else self._holders(weight)
            ranks = ranks[hosts[ranks] == hosts[ranks[host_load[hosts[ranks]].argmin()]]]
            writer = int(ranks[np.lexsort((turns[ranks], self.load[ranks]))[0]])
            host_load[hosts[writer]] += weight.nbytes
            self.load[writer] += weight.nbytes
            shares[self.frozen_apart and weight.frozen and not single_file, writer].append(weight)
        files = []
        for (frozen, writer), share in sorted(shares.items()):
            packed = [share] if single_file else pack(share, file_bytes)
            for weights in packed:
                # Widest dtype first, so that every tensor is aligned.
                weights.sort(key=lambda w: (-DTYPES[w.dtype].size, w.key))
                files.append(PlannedFile("", writer, frozen, weights=weights))
        for number, file in enumerate(files, 1):
            file.stem = f"model-{number:05d}-of-{len(files):05d}"
            self._add_model_file(file)

    def _holders(self, weight: ModelTensor) -> Array:
        """The ranks that hold some of a weight's first part. For an expert they are few."""
        entry, place = weight.parts[0]
        group, box = entry.group, place.box if place else None
        key = (id(group.ranks) if box is None else id(group), box)  # groups may share their ranks
        if key not in self.holders:
            ranks = group.ranks
            if box is not None:
                ranks = sorted({r for i, _ in group.index.meeting(box) for r in group.holders[i]})
            self.holders[key] = np.array(ranks)
        return self.holders[key]

    def _add_model_file(self, file: PlannedFile) -> None:
        number = len(self.plan.files)
        self.plan.files.append(file)
        cuts: dict[Shape, int] = {}
        for weight in file.weights:
            key, shape = weight.key, weight.shape
            for entry, place in weight.parts:
                name = entry.spec.name
                if place is not None:
                    self.mapped[name].append(MappedShard.of(number, key, shape, place))
                    continue
                if shape not in cuts:
                    cuts[shape] = self._add_cut([CutShard(number, *Box.whole(shape))])
                self.cut_of[name], self.key_of[name] = cuts[shape], key

    def place_state(self) -> None:
        """Every other tensor stays sharded. Of its replicas, the least loaded ones write it."""
        divided: dict[int, tuple[list[Box], Array, Array]] = {}
        chosen: dict[tuple[int, int, bool], tuple[int, list[tuple[PlannedFile, Box]]]] = {}
        for tensor in self.largest_first:
            spec, group = tensor.spec, tensor.group
            if spec.name in self.key_of or spec.name in self.mapped or tensor.per_rank:
                continue
            if id(group) not in divided:
                divided[id(group)] = _divide(group, DTYPES[spec.dtype].size)
            boxes, sizes, writers = divided[id(group)]
            column, frozen = 0, self.frozen_apart and spec.frozen
            if tensor.nbytes > _TINY_BYTES * len(boxes):
                column = int(self.load[writers].sum(axis=0).argmin())
                np.add.at(self.load, writers[:, column], sizes * DTYPES[spec.dtype].size)
            choice = (id(group), column, frozen)
            if choice not in chosen:
                chosen[choice] = self._cut(boxes, writers[:, column].tolist(), frozen)
            self.cut_of[spec.name], mine = chosen[choice]
            for file, box in mine:
                key = shard_key(spec.name, box.offset)
                file.shards.append(PlannedShard(key, spec.name, spec.dtype, box, spec.moment))

    def _cut(
        self, boxes: list[Box], writers: list[int], frozen: bool
    ) -> tuple[int, list[tuple[PlannedFile, Box]]]:
        """Record which file has each box. Returns the cut's number and this rank's part of it."""
        files = self.plan.files
        numbers = [self._frozen_file(writer) for writer in writers] if frozen else writers
        placed = list(zip(numbers, boxes, strict=True))
        mine = [(files[i], box) for i, box in placed if files[i].writer == self.plan.rank]
        return self._add_cut([CutShard(i, *box) for i, box in placed]), mine

    def _frozen_file(self, writer: int) -> int:
        if writer not in self.frozen_files:
            self.frozen_files[writer] = len(self.plan.files)
            self.plan.files.append(PlannedFile(f"state/frozen-{writer:05d}", writer, frozen=True))
        return self.frozen_files[writer]

    def place_own_copies(self) -> None:
        plan = self.plan
        sets: dict[tuple[int, ...], int] = {}
        for group in self.census.groups:
            specs = [spec for spec in group.specs if spec.name in self.per_rank]
            if not specs:
                continue
            number = sets.setdefault(tuple(group.ranks), len(sets))
            self.rank_set_of.update((spec.name, number) for spec in specs)
            if plan.rank in group.ranks:
                shards = [PlannedShard(s.name, s.name, s.dtype, None, s.moment) for s in specs]
                plan.files[plan.rank].shards += shards
        plan.rank_sets = [list(ranks) for ranks in sets]

    def place_all_copies(self, copies: RankCopies) -> None:
        sets: dict[tuple[int, ...], int] = {}
        for name, by_rank in copies.shards.items():
            self.rank_set_of[name] = sets.setdefault(tuple(by_rank), len(sets))
            for rank, local in by_rank.items():
                shard = PlannedShard(name, copy_name(name, rank), local.dtype, None)
                self.plan.files[rank].shards.append(shard)
        self.plan.rank_sets = [list(ranks) for ranks in sets]

    def finish(self) -> SavePlan:
        entries = {
            spec.name: ManifestEntry(
                spec.dtype,
                group.shape,
                role=_ROLES.get(spec.kind, "state"),
                origin=spec.origin,
                cut=self.cut_of.get(spec.name),
                key=self.key_of.get(spec.name),
                mapped=self.mapped.get(spec.name),
                ranks=self.rank_set_of.get(spec.name),
            )
            for group in self.census.groups
            for spec in group.specs
        }
        # Rounded weights first, since a tie may lead to one.
        for spec in sorted(self.census.aliases, key=lambda spec: not spec.rounded):
            target = entries[spec.alias or ""]
            if spec.rounded:
                entries[spec.name] = ManifestEntry(
                    spec.dtype, target.shape, target.role, spec.origin, rounded=spec.alias
                )
            else:
                entries[spec.name] = ManifestEntry(
                    target.dtype, target.shape, target.role, target.origin, alias=spec.alias
                )
        self.plan.tensors = dict(sorted(entries.items()))
        return self.plan


def _turns(hosts: list[int]) -> Array:
    """For each rank, its place in the order in which its host's ranks are given weights.

    Each host starts at another rank. In a large job, a host's ranks each pass on the messages for
    one position on the other hosts, so the writers must not all have the same.
    """
    ranks: dict[int, list[int]] = defaultdict(list)
    for rank, host in enumerate(hosts):
        ranks[host].append(rank)
    turns = np.zeros(len(hosts), np.int64)
    for number, on_host in enumerate(ranks.values()):
        turns[on_host] = (np.arange(len(on_host)) - number) % len(on_host)
    return turns


def _divide(group: ShardingGroup, item_bytes: int) -> tuple[list[Box], Array, Array]:
    """The group's boxes, their sizes and their writers, with large replicated boxes cut up."""
    boxes: list[Box] = []
    rows: list[Array] = []
    for box, holders, row in zip(group.boxes, group.holders, group.writers, strict=True):
        count = min(len(holders), -(-box.size * item_bytes // _SPLIT_BYTES))
        parts = box.chunks(-(-box.size // count)) if count > 1 else [box]
        for turn, part in enumerate(parts):
            boxes.append(part)
            rows.append(np.roll(row, -turn) if turn else row)
    writers = np.array(rows, np.int64).reshape(len(rows), group.writers.shape[1])
    return boxes, np.array([box.size for box in boxes], np.int64), writers
