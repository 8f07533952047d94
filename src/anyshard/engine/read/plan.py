"""Intersects the boxes that are stored with the boxes that are wanted, and moves the result."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from anyshard.engine.read.blocks import Block, Extent
from anyshard.engine.read.gate import WriteGate
from anyshard.engine.read.source import ShardQuery, Source, StoredShard
from anyshard.engine.shards import HOST, LocalShard
from anyshard.errors import CheckpointError, CorruptCheckpointError, printable
from anyshard.format.dtypes import DTYPES, VALUE, Array, as_bytes, convert
from anyshard.layout import Box, BoxIndex, run_boxes
from anyshard.ranks.team import Team


class ReadTarget(NamedTuple):
    """A box to fill. `put` gets raw elements for parts of it, from any thread, in any order."""

    box: Box
    dtype: str
    put: Callable[[Box, Array], None]
    memory: Array | None = None  # the box as a host array, which allows plain copies of bytes
    is_live: bool = True  # False for a new array, which a failed read gives to nobody


class ReadRequest(NamedTuple):
    """Asks for boxes of one entry. `rank` says whose copy, if ranks stored their own."""

    name: str
    targets: Sequence[ReadTarget]
    rank: int | None = None


def targets_of(local: LocalShard) -> list[ReadTarget]:
    """The boxes of a live tensor."""
    targets = []
    for part in local.layout.parts:
        view = part.view(local.data, part.box)

        def put(box: Box, data: Array, view: Array = view, outer: Box = part.box) -> None:
            local.device.upload(data, view[box.within(outer).slices()])

        memory = view if local.device is HOST else None
        targets.append(ReadTarget(part.box, local.dtype, put, memory))
    return targets


def array_target(box: Box, dtype: str) -> tuple[Array, ReadTarget]:
    """A new raw array, and the target that fills it."""
    array = np.empty(box.shape, DTYPES[dtype].raw)

    def put(part: Box, data: Array) -> None:
        array[part.within(box).slices()] = data

    return array, ReadTarget(box, dtype, put, array, is_live=False)


class LoadPlan:
    """The blocks to fetch for some read requests. Targets are written to only during `run`."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._blocks: dict[Extent, Block] = {}
        self._computed: list[Callable[[], None]] = []
        self.gate = WriteGate()
        self.nbytes = 0

    def add(self, name: str, shards: Sequence[StoredShard], targets: Sequence[ReadTarget]) -> None:
        """Plan the copies from an entry's stored shards to the targets."""
        if len(shards) == len(targets) == 1 and self._add_whole(name, shards[0], targets[0]):
            return
        index = BoxIndex([shard.region for shard in shards])
        for target in targets:
            met = index.meeting(target.box)
            if sum(common.size for _, common in met) != target.box.size:
                raise CorruptCheckpointError(
                    f"{printable(self._source.path)} lacks a part of {printable(name)}"
                )
            for i, common in met:
                self._add_copy(name, shards[i], target, common)
            self.nbytes += target.box.size * DTYPES[target.dtype].size

    def run(self, team: Team) -> None:
        """Collective: fill the targets. It can be called once."""
        try:
            for deliver in self._computed:
                deliver()
            self._source.fetch(team, self._blocks.values())
        except BaseException as error:
            if not self.gate.close(team.watchdog.timeout) and isinstance(error, Exception):
                raise CheckpointError(
                    f"{error}. A copy to a device has not returned, and may yet change the state: "
                    "load again before training on it, or restart"
                ) from error
            raise

    def _add_whole(self, name: str, stored: StoredShard, target: ReadTarget) -> bool:
        """The usual case without the arithmetic: a shard goes into memory that is just like it."""
        memory = target.memory
        if memory is None or not memory.flags.c_contiguous or not stored.is_plain:
            return False
        if stored.box != target.box or stored.dtype != target.dtype:
            return False
        flat, step = as_bytes(memory), stored.block_bytes
        for number, at in enumerate(range(0, len(flat), step)):
            into = flat[at : at + step]
            extent = Extent(stored.path, stored.offset + at, len(into))
            block = self._blocks.setdefault(extent, Block(extent, stored.checksum(number), name))
            self._add_bytes(block, 0, into, target)
        self.nbytes += len(flat)
        return True

    def _add_copy(self, name: str, stored: StoredShard, target: ReadTarget, common: Box) -> None:
        """Plan one box that a shard and a target have in common, as bytes where that can be."""
        width = DTYPES[stored.dtype].size
        inner, shape = common.within(stored.box), stored.box.shape
        if stored.axes is not None:
            inner, shape = inner.permute(stored.axes), stored.box.permute(stored.axes).shape
        scatter = partial(_scatter, self.gate, stored, target, common)
        if stored.data is not None:
            self._computed.append(partial(scatter, None, stored.data))
            return
        first, last = inner.extent(shape)
        contiguous = last - first == common.size
        flat = None
        plain = stored.decode is None and stored.axes is None and stored.dtype == target.dtype
        if contiguous and plain and target.memory is not None:
            view = target.memory[common.within(target.box).slices()]
            flat = as_bytes(view) if view.flags.c_contiguous else None
        step, total = stored.block_bytes // width, stored.box.size
        starts = None if stored.lengths is None else [0, *accumulate(stored.lengths)]
        for number in range(first // step, (last - 1) // step + 1):
            low, high = number * step, min(number * step + step, total)
            if not contiguous and not any(b.intersect(inner) for b in run_boxes(shape, low, high)):
                continue
            if starts is None:
                extent = Extent(stored.path, stored.offset + low * width, (high - low) * width)
            else:
                size = starts[number + 1] - starts[number]
                extent = Extent(stored.path, stored.offset + starts[number], size)
            block = self._blocks.get(extent)
            if block is None:
                block = self._blocks[extent] = Block(extent, stored.checksum(number), name)
            if flat is None:
                block.uses.append(partial(scatter, number))
                continue
            begin, end = max(low, first), min(high, last)
            into = flat[(begin - first) * width : (end - first) * width]
            self._add_bytes(block, (begin - low) * width, into, target)

    def _add_bytes(self, block: Block, start: int, into: Array, target: ReadTarget) -> None:
        """Plan that a block's bytes from `start` on fill `into`, which is the target's memory."""
        if not target.is_live and len(into) == block.extent.size and block.into is None:
            block.into = into
        else:
            block.uses.append(partial(_take, self.gate, into, start))


def _take(gate: WriteGate, into: Array, start: int, data: Array) -> None:
    with gate:
        into[:] = data[start : start + len(into)]


def _scatter(
    gate: WriteGate,
    stored: StoredShard,
    target: ReadTarget,
    common: Box,
    number: int | None,
    data: Array,
) -> None:
    """Deliver what a block, or with no number the whole shard, has of `common`."""
    dtype, axes = DTYPES[stored.dtype], stored.axes
    if stored.decode is not None and number is not None:
        data = stored.decode(data, number)
    elements = data.view(dtype.raw)
    box, wanted = (b.permute(axes) if axes else b for b in (stored.box, common))
    low, at = (number or 0) * (stored.block_bytes // dtype.size), 0
    for run in run_boxes(box.shape, low, low + len(elements)):
        run = run.shift(box.offset)
        part = run.intersect(wanted)
        if part is not None:
            values = elements[at : at + run.size].reshape(run.shape)[part.within(run).slices()]
            if axes:
                back = np.argsort(axes).tolist()
                part, values = part.permute(back), values.transpose(back)
            values = convert(values, stored.dtype, target.dtype)
            with gate:
                target.put(part, values)
        at += run.size


def plan_load(team: Team, source: Source, requests: Sequence[ReadRequest]) -> LoadPlan:
    """Collective: find the blocks that the requests need. No target is written to yet."""
    plan = LoadPlan(source)
    queries = [ShardQuery(r.name, [target.box for target in r.targets], r.rank) for r in requests]
    for request, shards in zip(requests, source.locate(team, queries), strict=True):
        plan.add(request.name, shards, request.targets)
    return plan


def read_whole(team: Team, source: Source, queries: list[ShardQuery]) -> list[tuple[str, Array]]:
    """Collective: the dtype and a new raw array for each query."""
    plan, arrays = LoadPlan(source), []
    for query in queries:
        source.require_stored(query.name)
    for query, shards in zip(queries, source.locate(team, queries), strict=True):
        entry = source.entries[query.name]
        dtype, shape = entry.dtype, entry.shape
        if entry.ranks is not None or dtype == VALUE:  # only the stored shard knows its form
            dtype, shape = shards[0].dtype, shards[0].box.shape
        array, target = array_target(Box.whole(shape), dtype)
        plan.add(query.name, shards, [target])
        arrays.append((dtype, array))
    plan.run(team)
    return arrays
