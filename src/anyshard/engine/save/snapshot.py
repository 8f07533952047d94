"""A copy of this rank's share of the state, in one buffer that is reused from save to save."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anyshard.engine.device import HOST, Device
from anyshard.engine.save.plan import PlannedFile, PlannedShard, SavePlan
from anyshard.engine.shards import LocalShard, Timing
from anyshard.format.dtypes import DTYPES, VALUE, Array
from anyshard.layout import Box
from anyshard.storage.pages import PAGE


@dataclass(slots=True)
class StagedShard:
    """One piece that this rank supplies."""

    piece: PlannedShard
    box: Box
    dtype: str
    nbytes: int
    timing: Timing
    is_all: bool  # of the local tensor
    start: int = -1  # in the buffer; pieces that are streamed have no place there
    copy: Any = None
    live: LocalShard | None = None  # while a save still has to read it


class StagingBuffer:
    """The buffer. It outlives plans, because touching new memory costs more than a copy."""

    def __init__(self) -> None:
        self._device: Device | None = None
        self._memory: Array = np.empty(0, np.uint8)

    def reserve(self, size: int, device: Device) -> Array:
        if device is not self._device or size > len(self._memory):
            self.release()
            # Slack for state that grows a little, such as the step counters of a first step.
            self._device, self._memory = device, device.allocate(size + (4 << 20))
        return self._memory

    def touch(self) -> None:
        self._memory[::PAGE] = 0

    def release(self) -> None:
        self._device, self._memory = None, np.empty(0, np.uint8)


class Snapshot:
    """Each state file's pieces lie in the buffer as they will in the file."""

    def __init__(
        self,
        plan: SavePlan,
        live: Mapping[str, LocalShard],
        arena: StagingBuffer,
        budget: int | None,
    ) -> None:
        self.by_file: dict[str, list[StagedShard]] = {}
        self.by_name: dict[str, list[StagedShard]] = {}
        self.over_budget = False
        self.copied = threading.Event()  # tensors that are copied may change again
        self.drained = threading.Event()  # and so may those that are streamed
        files: dict[str, PlannedFile] = {}
        for file, piece in plan.supplies():
            local = live[piece.name]
            box, size = piece.box or Box.whole(local.layout.shape), DTYPES[local.dtype].size
            is_all = box.shape == local.layout.local_shape
            slot = StagedShard(piece, box, local.dtype, box.size * size, local.timing, is_all)
            files[file.stem] = file
            self.by_file.setdefault(file.stem, []).append(slot)
            if file.weights:
                self.by_name.setdefault(piece.name, []).append(slot)
        self.slots = [slot for slots in self.by_file.values() for slot in slots]
        for slots in self.by_file.values():
            # Widest first, so that every tensor is aligned. Values vary in length and come last.
            slots.sort(key=lambda s: (s.dtype == VALUE, -DTYPES[s.dtype].size, s.piece.name))
        self._fit(budget)
        self._timed = {t: [slot for slot in self.slots if slot.timing is t] for t in Timing}
        end = 0
        for stem, slots in self.by_file.items():
            end += 0 if files[stem].weights else -end % PAGE
            for slot in slots:
                if slot.dtype != VALUE and slot.timing is not Timing.STREAM:
                    slot.start = end + -end % DTYPES[slot.dtype].size
                    end = slot.start + slot.nbytes
        self.nbytes = end
        devices = (live[s.piece.name].device for s in self.slots if s.start >= 0)
        self.memory = arena.reserve(end, next((d for d in devices if d is not HOST), HOST))
        for slot in self.slots:
            if slot.start >= 0:
                memory = self.memory[slot.start : slot.start + slot.nbytes]
                slot.copy = memory.view(DTYPES[slot.dtype].raw).reshape(slot.box.shape)

    def _fit(self, budget: int | None) -> None:
        """Stream the largest pieces until the rest fit."""
        copied = [s for s in self.slots if s.timing is not Timing.STREAM and s.dtype != VALUE]
        excess = 0 if budget is None else sum(slot.nbytes for slot in copied) - budget
        for slot in sorted(copied, key=lambda s: -s.nbytes) if excess > 0 else ():
            if excess > 0:
                slot.timing, self.over_budget = Timing.STREAM, True
                excess -= slot.nbytes

    def take(self, live: Mapping[str, LocalShard]) -> None:
        """On the training thread: copy what cannot wait, and remember the rest."""
        self.copied, self.drained = threading.Event(), threading.Event()
        for slot in self.slots:
            slot.live = live[slot.piece.name]
            if slot.dtype == VALUE:
                slot.copy, slot.nbytes, slot.live = slot.live.data, len(slot.live.data), None
        self._copy(Timing.NOW)

    def take_rest(self) -> None:
        self._copy(Timing.LATER)

    def _copy(self, timing: Timing) -> None:
        devices = set()
        for slot in self._timed[timing]:
            if (local := slot.live) is not None:
                if slot.nbytes:
                    view = local.data if slot.is_all else local.view(slot.box)
                    local.device.download(view, slot.copy)
                devices.add(local.device)
                slot.live = None
        for device in devices:
            device.wait()

    def let_go(self) -> None:
        """The live state is no longer needed."""
        for slot in self.slots:
            slot.live = None
        self.copied.set()
        self.drained.set()

    def stream(self, slots: Sequence[StagedShard]) -> Iterator[Array]:
        """The pieces' bytes, in as few arrays as they allow. Each is valid until the next."""
        start = end = 0
        for slot in slots:
            if slot.start != end and end > start:
                yield self.memory[start:end]
                start = end
            if slot.start >= 0:
                start, end = (start if slot.start == end else slot.start), slot.start + slot.nbytes
            elif slot.live is None:
                yield slot.copy
            elif slot.nbytes:
                yield from slot.live.stream(slot.live.view(slot.box))
        if end > start:
            yield self.memory[start:end]

    def read(self, name: str, box: Box, into: Array) -> None:
        """Copy out a box that lies within one piece of a weight."""
        slot = next(s for s in self.by_name[name] if s.box == box or s.box.intersect(box) == box)
        if slot.live is None:
            np.copyto(into, slot.copy[box.within(slot.box).slices()])
        else:
            slot.live.device.download(slot.live.view(box), into)
            slot.live.device.wait()
