"""Intersects the boxes that are stored with the boxes that are wanted, and moves the result."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from anyshard.engine.read.blocks import Block, Extent
from anyshard.engine.read.gate import WriteGate
from anyshard.engine.read.source import ShardQuery, Source, StoredShard
from anyshard.engine.shards import HOST, Device, LocalShard
from anyshard.errors import CheckpointError, CorruptCheckpointError, printable
from anyshard.format.dtypes import DTYPES, VALUE, Array, as_bytes, convert
from anyshard.layout import Box, BoxIndex, Shape, run_boxes
from anyshard.layout.box import Index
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


class _Overlap(NamedTuple):
    """The box that a stored shard and a target have in common."""

    shard: int  # the shard's position among those of the entry
    box: Box
    start: int | None  # in the flattened shard; None unless the box is one run of its elements
    in_target: Index


def _overlap(shard: int, common: Box, stored: Box, wanted: Box) -> _Overlap:
    first, last = common.within(stored).extent(stored.shape)
    start = first if last - first == common.size else None
    return _Overlap(shard, common, start, common.within(wanted).slices())


class LoadPlan:
    """The blocks to fetch for some read requests. Targets are written to only during `run`."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._blocks: dict[Extent, Block] = {}
        self._computed: list[Callable[[], None]] = []
        self._overlaps: dict[tuple[Sequence[Box], Sequence[Box]], list[list[_Overlap]]] = {}
        self.gate = WriteGate()
        self.nbytes = 0

    def add(self, name: str, shards: Sequence[StoredShard], targets: Sequence[ReadTarget]) -> None:
        """Plan the copies from an entry's stored shards to the targets."""
        # A model has many tensors and few shapes, so the arithmetic is done once for each.
        key = tuple([shard.region for shard in shards]), tuple([t.box for t in targets])
        if key not in self._overlaps:
            self._overlaps[key] = self._find_overlaps(name, *key)
        for target, overlaps in zip(targets, self._overlaps[key], strict=True):
            for overlap in overlaps:
                stored = shards[overlap.shard]
                if not self._add_plain(name, stored, target, overlap):
                    self._add_scattered(name, stored, target, overlap.box)
            self.nbytes += target.box.size * DTYPES[target.dtype].size

    @property
    def blocks(self) -> list[Block]:
        return list(self._blocks.values())

    def run(self, team: Team, devices: Iterable[Device] = ()) -> None:
        """Collective: fill the targets, and wait for the `devices`. It can be called once."""
        try:
            for deliver in self._computed:
                deliver()
            self._source.fetch(team, self._blocks.values())
            for device in devices:
                team.call(partial(_wait, self.gate, device), "copying to a device")
        except BaseException as error:
            if not self.gate.close(team.watchdog.timeout) and isinstance(error, Exception):
                raise CheckpointError(
                    f"{error}. A copy to a device has not returned, and may yet change the state: "
                    "load again before training on it, or restart"
                ) from error
            raise

    def _find_overlaps(
        self, name: str, stored: Sequence[Box], wanted: Sequence[Box]
    ) -> list[list[_Overlap]]:
        index, found = BoxIndex(stored), []
        for box in wanted:
            met = index.meeting(box)
            if sum(common.size for _, common in met) != box.size:
                raise CorruptCheckpointError(
                    f"{printable(self._source.path)} lacks a part of {printable(name)}"
                )
            found.append([_overlap(i, common, stored[i], box) for i, common in met])
        return found

    def _add_plain(
        self, name: str, stored: StoredShard, target: ReadTarget, overlap: _Overlap
    ) -> bool:
        """The usual case: one run of bytes in the file is one in memory. False if it is not."""
        if target.memory is None or overlap.start is None:
            return False
        if stored.dtype != target.dtype or not stored.is_plain:
            return False
        view = target.memory[overlap.in_target]
        if not view.flags.c_contiguous:
            return False
        flat, width, step = as_bytes(view), DTYPES[stored.dtype].size, stored.block_bytes
        first, total = overlap.start * width, stored.box.size * width
        for low in range(first - first % step, first + len(flat), step):
            size, skipped = min(step, total - low), max(first - low, 0)
            block = self._block(name, stored, low // step, low, size)
            into = flat[low + skipped - first : low + size - first]
            if not target.is_live and len(into) == size and block.into is None:
                block.into = into
            else:
                block.uses.append(partial(_take, self.gate, into, skipped))
        return True

    def _add_scattered(
        self, name: str, stored: StoredShard, target: ReadTarget, common: Box
    ) -> None:
        """Any other case: the blocks' elements are decoded, picked out and cast, as needed."""
        scatter = partial(_scatter, self.gate, stored, target, common)
        if stored.data is not None:
            self._computed.append(partial(scatter, None, stored.data))
            return
        box, width = stored.box, DTYPES[stored.dtype].size
        if stored.axes is not None:
            box, common = box.permute(stored.axes), common.permute(stored.axes)
        first, last = common.within(box).extent(box.shape)
        contiguous, step = last - first == common.size, stored.block_bytes // width
        starts = None if stored.lengths is None else [0, *accumulate(stored.lengths)]
        for number in range(first // step, (last - 1) // step + 1):
            low, high = number * step, min(number * step + step, box.size)
            if not contiguous and not _parts_of_run(box, common, low, high):
                continue
            if starts is None:
                at, size = low * width, (high - low) * width
            else:
                at, size = starts[number], starts[number + 1] - starts[number]
            self._block(name, stored, number, at, size).uses.append(partial(scatter, number))

    def _block(self, name: str, stored: StoredShard, number: int, at: int, size: int) -> Block:
        """A shard's block of that number, which starts `at` bytes into it. It is read once."""
        extent = Extent(stored.path, stored.offset + at, size)
        block = self._blocks.get(extent)
        if block is None:
            block = self._blocks[extent] = Block(extent, stored.checksum(number), name)
        return block


def _wait(gate: WriteGate, device: Device) -> None:
    with gate:
        device.wait()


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
    box, wanted = stored.box, common
    if axes:
        box, wanted = box.permute(axes), wanted.permute(axes)
    low = (number or 0) * (stored.block_bytes // dtype.size)
    for run, shape, index, part in _parts_of_run(box, wanted, low, low + len(elements)):
        values = elements[run].reshape(shape)[index]
        if axes:
            back = np.argsort(axes).tolist()
            part, values = part.permute(back), values.transpose(back)
        values = convert(values, stored.dtype, target.dtype)
        with gate:
            target.put(part, values)


@lru_cache(maxsize=4096)
def _parts_of_run(
    box: Box, wanted: Box, low: int, high: int
) -> Sequence[tuple[slice, Shape, Index, Box]]:
    """The parts of `wanted` among the elements `low:high` of the flattened `box`.

    Each is given as a range of those elements, the shape to view it in, an index into that view,
    and the part's own box.
    """
    parts, at = [], 0
    for run in run_boxes(box.shape, low, high):
        run = run.shift(box.offset)
        if (part := run.intersect(wanted)) is not None:
            parts.append((slice(at, at + run.size), run.shape, part.within(run).slices(), part))
        at += run.size
    return parts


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
