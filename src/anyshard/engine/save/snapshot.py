"""A copy of this rank's share of the state, in one buffer that is reused from save to save."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anyshard.engine.save.plan import PlannedFile, PlannedShard, SavePlan
from anyshard.engine.save.progress import CopyProgress
from anyshard.engine.shards import (
    HOST,
    Device,
    LocalShard,
    LocalShards,
    StagingEvents,
    Timing,
    WaitForCopies,
)
from anyshard.errors import CheckpointError
from anyshard.format.dtypes import DTYPES, VALUE, Array
from anyshard.layout import Box
from anyshard.storage.pages import PAGE

WEIGHTS_BATCH = 1  # the number of the batch that has all LATER shards of the model files
_STATE_BATCHES = 16  # about the most for the state files, since the end of each may idle the bus
_BATCH_BYTES = 16 << 20  # the least


@dataclass(slots=True)
class StagedShard:
    """One shard that this rank provides, and where its bytes are until they are written."""

    planned: PlannedShard
    box: Box
    dtype: str
    nbytes: int
    timing: Timing
    is_all: bool  # the box is the whole local tensor
    start: int = -1  # in the staging buffer; values and streamed shards have no place there
    batch: int = 0  # from 1, for a LATER shard: its bytes are there once that batch has ended
    copy: Any = None
    live: LocalShard | None = None  # while a save still has to read it
    lengths: list[int] | None = None  # of its blocks, once they are compressed in the buffer


class StagingBuffer:
    """Host memory for snapshots. It outlives plans, since new pages cost more than a copy."""

    def __init__(self) -> None:
        self._device: Device | None = None
        self._memory: Array = np.empty(0, np.uint8)

    def reserve(self, size: int, device: Device) -> Array:
        if device is not self._device or size > len(self._memory):
            self._device, self._memory = None, np.empty(0, np.uint8)  # never hold both
            # Slack for state that grows a little, such as the step counters of a first step.
            self._device, self._memory = device, device.allocate(size + (4 << 20))
        return self._memory

    def touch(self) -> None:
        """Have the system provide every page now, not during the first save."""
        self._memory[::PAGE] = 0


class Snapshot:
    """This rank's share of one save plan, copied into the staging buffer at each save.

    Each state file's shards lie in the buffer as they will in the file, so direct I/O writes them
    with no second copy. Shards beyond the budget stay in the live state and are streamed from it.

    Shards with the timing LATER are copied in `batches`, which are the stages of `progress`.
    `stream` waits for each as it needs it. `read` and `in_place` may follow only the first.
    """

    def __init__(
        self,
        plan: SavePlan,
        live: LocalShards,
        buffer: StagingBuffer,
        budget: int | None,
        twins: Mapping[str, str] = {},
    ) -> None:
        """`twins` are weights that share one copy with another, as they share their memory."""
        self.by_file: dict[str, list[StagedShard]] = {}
        self._weights: dict[tuple[str, str], list[StagedShard]] = {}  # by name and key
        self.copied = threading.Event()  # tensors that are copied may change again
        self.drained = threading.Event()  # and so may those that are streamed
        files: dict[str, PlannedFile] = {}
        for file, planned in plan.provided_shards():
            local = live[planned.name]
            box, size = planned.box or Box.whole(local.layout.shape), DTYPES[local.dtype].size
            is_all = box.shape == local.layout.local_shape
            shard = StagedShard(planned, box, local.dtype, box.size * size, local.timing, is_all)
            files[file.stem] = file
            self.by_file.setdefault(file.stem, []).append(shard)
            if file.weights:
                self._weights.setdefault((planned.name, planned.key), []).append(shard)
        self.shards = [shard for shards in self.by_file.values() for shard in shards]
        for shards in self.by_file.values():
            shards.sort(key=_file_order)
        self._stream_excess(budget)
        self._twins = list(self._pair(twins))
        shared = {id(twin) for twin, _ in self._twins}
        own = [shard for shard in self.shards if id(shard) not in shared]
        self._timed = {t: [shard for shard in own if shard.timing is t] for t in Timing}
        self.batches, self.progress = self._make_batches(files), CopyProgress()
        end = 0
        for stem, shards in self.by_file.items():
            if files[stem].writer == plan.rank:
                end += -end % PAGE
            for shard in (shard for shard in shards if id(shard) not in shared):
                if shard.dtype != VALUE and shard.timing is not Timing.STREAM:
                    shard.start = end + -end % DTYPES[shard.dtype].size
                    end = shard.start + shard.nbytes
        for twin, first in self._twins:
            twin.start = first.start
        self.nbytes = end
        devices = (live[s.planned.name].device for s in self.shards if s.start >= 0)
        self.memory = buffer.reserve(end, next((d for d in devices if d is not HOST), HOST))
        for shard in self.shards:
            if shard.start >= 0:
                memory = self.memory[shard.start : shard.start + shard.nbytes]
                shard.copy = memory.view(DTYPES[shard.dtype].raw).reshape(shard.box.shape)

    def _pair(self, twins: Mapping[str, str]) -> Iterator[tuple[StagedShard, StagedShard]]:
        """Each twin's shard with the other weight's same one, where this rank copies both now."""
        for name, other in twins.items():
            for twin in self._weights.get((name, ""), ()):
                for first in self._weights.get((other, ""), ()):
                    if twin.box == first.box and twin.timing is first.timing is Timing.NOW:
                        yield twin, first

    def _stream_excess(self, budget: int | None) -> None:
        """Mark the largest shards as streamed, until the rest fit the budget."""
        copied = [s for s in self.shards if s.timing is not Timing.STREAM and s.dtype != VALUE]
        excess = 0 if budget is None else sum(shard.nbytes for shard in copied) - budget
        self.over_budget = excess > 0
        if self.over_budget:
            for shard in sorted(copied, key=lambda s: -s.nbytes):
                if excess > 0:
                    shard.timing = Timing.STREAM
                    excess -= shard.nbytes

    def _make_batches(self, files: Mapping[str, PlannedFile]) -> list[list[StagedShard]]:
        """The LATER shards: those of the model files, and then the others as they are written."""
        if not (later := self._timed[Timing.LATER]):
            return []
        limit = max(_BATCH_BYTES, sum(shard.nbytes for shard in later) // _STATE_BATCHES)
        batches: list[list[StagedShard]] = [[]]
        room = 0  # in the last batch
        for stem, shards in self.by_file.items():
            for shard in (shard for shard in shards if shard.timing is Timing.LATER):
                if files[stem].weights:
                    shard.batch = WEIGHTS_BATCH
                else:
                    if room <= 0:
                        batches.append([])
                        room = limit
                    shard.batch, room = len(batches), room - shard.nbytes
                batches[shard.batch - 1].append(shard)
        return batches

    def take(self, live: LocalShards, events: StagingEvents) -> None:
        """Before training goes on: copy what cannot wait, and remember the rest."""
        self.copied, self.drained = events
        self.progress = CopyProgress()
        for shard in self.shards:
            shard.live, shard.lengths = live[shard.planned.name], None
            if shard.dtype == VALUE:
                shard.copy, shard.nbytes, shard.live = shard.live.data, len(shard.live.data), None
        for twin, _ in self._twins:
            twin.live = None
        for device in _start_copies(self._timed[Timing.NOW]):
            device.wait()

    @property
    def reads_later(self) -> bool:
        """Whether it still needs some of the live state after `take`."""
        return bool(self._timed[Timing.LATER] or self._timed[Timing.STREAM])

    def take_rest(self) -> None:
        """In the background: copy what the training thread has left.

        A batch is waited for only once the next is queued, so that an accelerator stays busy.
        """
        progress, used = self.progress, set[Device]()
        pending: list[WaitForCopies] = []
        for number, batch in enumerate(self.batches, 1):
            devices = _start_copies(batch)
            used |= devices
            for wait in pending:
                wait()
            progress.advance(number - 1)
            pending = [event for device in devices if (event := device.record_event()) is not None]
            if not pending:
                progress.advance(number)
        for device in used:
            device.wait()
        progress.advance(len(self.batches))

    def release(self) -> None:
        """Drop the references to the live state, and let training change all of it."""
        # First, since `take_rest` will skip the shards that it has not come to.
        self.progress.stop(CheckpointError("the save ended before the state was copied"))
        for shard in self.shards:
            shard.live = None
            if shard.dtype == VALUE:  # or the next save would hold its values beside these
                shard.copy = None
        self.copied.set()
        self.drained.set()

    def stream(self, shards: Sequence[StagedShard]) -> Iterator[Array]:
        """The shards' bytes, in as few arrays as they allow. Each is valid until the next."""
        progress = self.progress
        start = end = 0
        for shard in shards:
            must_wait = shard.batch > progress.reached
            if (must_wait or shard.start != end) and end > start:
                yield self.memory[start:end]
                start = end
            if must_wait:
                progress.wait_for(shard.batch)
            if shard.start >= 0:
                if shard.start != end:
                    start = shard.start
                end = shard.start + shard.nbytes
            elif shard.live is None:
                yield shard.copy
            elif shard.nbytes:
                yield from shard.live.stream(shard.live.view(shard.box))
        if end > start:
            yield self.memory[start:end]

    def read(self, name: str, key: str, box: Box, into: Array) -> None:
        """Copy out a box that lies within one shard of a weight."""
        shard = self._holding(name, key, box)
        if shard.live is None:
            np.copyto(into, shard.copy[box.within(shard.box).slices()])
        else:
            shard.live.device.download(shard.live.view(box), into)
            shard.live.device.wait()

    def in_place(self, boxes: Iterable[tuple[str, str, Box]]) -> Array | None:
        """What `read` would give for each of these in turn, if it lies so in the staging buffer."""
        start = end = -1
        for name, key, box in boxes:
            shard = self._holding(name, key, box)
            low, high = box.within(shard.box).extent(shard.box.shape)
            width = DTYPES[shard.dtype].size
            at = shard.start + low * width
            if shard.start < 0 or high - low != box.size or end not in (-1, at):
                return None
            start, end = at if start < 0 else start, at + box.size * width
        return self.memory[start:end]

    def _holding(self, name: str, key: str, box: Box) -> StagedShard:
        shards = self._weights[name, key]
        shard = next(s for s in shards if s.box == box or s.box.intersect(box) == box)
        assert shard.batch <= self.progress.reached, f"{name} has not been copied yet"
        return shard


def _start_copies(shards: Iterable[StagedShard]) -> set[Device]:
    """Returns the devices to wait for."""
    devices = set()
    for shard in shards:
        if (local := shard.live) is not None:
            if shard.nbytes:
                view = local.data if shard.is_all else local.view(shard.box)
                local.device.download(view, shard.copy)
            devices.add(local.device)
            shard.live = None
    return devices


def _file_order(shard: StagedShard) -> tuple[bool, int, bool, str]:
    """Widest first, so that every tensor is aligned. Values vary in length and come last.

    Scalars, such as each parameter's `step`, lie together, since all ranks read them from one file.
    """
    width = DTYPES[shard.dtype].size
    return shard.dtype == VALUE, -width, shard.nbytes == width, shard.planned.name
