"""Gathers whole weights at the writers of the model files, from the other ranks' snapshots.

The ranks follow the steps of `schedule.py`. In a step, all that one rank has for another goes in
one message, in an order that both know. That is the order of the file, as in the snapshot, so a
message is often sent from there without a copy.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from anyshard.engine.save.plan import PlannedFile
from anyshard.engine.save.schedule import Senders, Window, WindowPart, steps_backwards
from anyshard.engine.save.snapshot import Snapshot
from anyshard.format.dtypes import DTYPES, Array
from anyshard.layout import Box
from anyshard.ranks.team import Team
from anyshard.storage.base import Release
from anyshard.storage.pages import PAGE, address, allocate

_ALIGN = 16

_Boxes = list[tuple[WindowPart, Box]]  # parts, each with a box within it
_Received = list[tuple[WindowPart, Box, Array]]  # and with that box's elements


class FileData(NamedTuple):
    """The next bytes of a file. Valid until `release` is called, or without one until the next."""

    data: Array
    release: Release | None = None


def nothing_to_release() -> None:
    """The `Release` for bytes of the snapshot, which stay as they are until the save ends."""


class GatherStep(NamedTuple):
    """One rank's side of a step."""

    exchanges: bool  # some rank sends something
    outgoing: dict[int, _Boxes]  # by writer
    fetches: list[Window]
    writes: list[Window]


class GatherPlan:
    """One rank's side of all steps. Which boxes a writer receives is worked out as they come."""

    def __init__(self, files: Sequence[PlannedFile], rank: int, world_size: int) -> None:
        self._rank = rank
        self.steps: list[GatherStep] = []
        for step in steps_backwards(files, world_size):
            outgoing: dict[int, _Boxes] = defaultdict(list)
            for window, part in _in_message_order(step.fetches if step.sent[rank] else []):
                if window.writer != rank and (boxes := self.provided(part, window.writer)):
                    outgoing[window.writer] += [(part, box) for box in boxes]
            self.steps.append(
                GatherStep(
                    exchanges=bool(step.fetches),
                    outgoing=outgoing,
                    fetches=[window for window in step.fetches if window.writer == rank],
                    writes=[window for window in step.writes[::-1] if window.writer == rank],
                )
            )
        self.steps.reverse()
        self.any_rank_sends = any(step.exchanges for step in self.steps)

    def provided(self, part: WindowPart, writer: int) -> list[Box]:
        """The boxes within a part that the writer gets from this rank's snapshot."""
        entry, group = part.entry, part.entry.group
        return [
            common
            for i in group.held_by(self._rank)
            if (common := group.boxes[i].intersect(part.place.box))
            and entry.sender(i, writer) == self._rank
        ]


def _in_message_order(fetches: Sequence[Window]) -> list[tuple[Window, WindowPart]]:
    """The widest dtype comes first, so that every box in a message is aligned.

    The schedule, which is made backwards, lists windows and their parts from last to first.
    """
    parts = [(window, part) for window in fetches[::-1] for part in window.parts[::-1]]
    return sorted(parts, key=lambda one: -one[1].width)


class _Messages:
    """Memory for one step's messages in one direction. Each is taken apart from its start."""

    def __init__(self) -> None:
        self._memory = allocate(0)
        self._rest: dict[int, Array] = {}

    def divide(self, sizes: Mapping[int, int]) -> dict[int, Array]:
        """An array of each size, by peer."""
        needed = sum(sizes.values()) + _ALIGN * len(sizes)
        if needed > len(self._memory):
            self._memory = allocate(2 * needed)  # only pages that are touched take memory
        messages, at = {}, 0
        for peer, size in sizes.items():
            messages[peer] = self._memory[at : at + size]
            at += size + -size % _ALIGN
        self._rest = dict(messages)
        return messages

    def next_box(self, peer: int, part: WindowPart, box: Box) -> Array:
        rest, size = self._rest[peer], box.size * part.width
        self._rest[peer] = rest[size:]
        return rest[:size].view(DTYPES[part.entry.spec.dtype].raw).reshape(box.shape)


class _WindowBuffers:
    """Memory for the windows that a writer has begun. A written one's is used again."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._used: dict[Window, Array] = {}
        self._free: list[Array] = []

    def bytes_of(self, window: Window) -> Array:
        is_new = window not in self._used
        if is_new:
            self._used[window] = self._free.pop() if self._free else allocate(self._size + PAGE)
        # In step with the file modulo the page size, so that direct I/O needs no further copy.
        data = self._used[window][window.position % PAGE :][: window.size]
        if is_new and window.padded:
            data[:] = 0
        return data

    def view(self, window: Window, part: WindowPart, box: Box) -> Array:
        memory = self.bytes_of(window)[part.at - window.position :]
        return part.place.part(box).view(memory, DTYPES[part.entry.spec.dtype].raw)

    def lend(self, window: Window) -> FileData:
        data = self.bytes_of(window)
        return FileData(data, partial(self._free.append, self._used.pop(window)))


def gather_weights(plan: GatherPlan, snapshot: Snapshot, team: Team) -> Iterator[FileData]:
    """On a worker of every rank: this rank's windows in order.

    Peers need the iterator run to its end, also on a rank that writes no model file.
    """
    rank, senders, inbox, outbox = team.rank, Senders(), _Messages(), _Messages()
    buffers = _WindowBuffers(max((w.size for step in plan.steps for w in step.writes), default=0))

    def in_place(boxes: _Boxes) -> Array | None:
        return snapshot.in_place((part.entry.spec.name, part.key, box) for part, box in boxes)

    def pack(step: GatherStep) -> dict[int, Array]:
        ready, sizes = {}, {}
        for writer, boxes in step.outgoing.items():
            if (message := in_place(boxes)) is not None:
                ready[writer] = message
            else:
                sizes[writer] = sum(box.size * part.width for part, box in boxes)
        packed = outbox.divide(sizes)
        for writer in packed:
            for part, box in step.outgoing[writer]:
                into = outbox.next_box(writer, part, box)
                snapshot.read(part.entry.spec.name, part.key, box, into)
        return ready | packed

    def expect(step: GatherStep) -> dict[int, Array]:
        sizes: dict[int, int] = defaultdict(int)
        for ranks, nbytes in map(senders.of, step.fetches):
            for sender, size in zip(ranks.tolist(), nbytes.tolist(), strict=True):
                sizes[sender] += size
        return inbox.divide(sizes)

    def take_apart(step: GatherStep) -> dict[Window, _Received]:
        received: dict[Window, _Received] = defaultdict(list)
        for window, part in _in_message_order(step.fetches):
            for position, box in part.entry.group.index.meeting(part.place.box):
                if (sender := part.entry.sender(position, rank)) != rank:
                    received[window].append((part, box, inbox.next_box(sender, part, box)))
        return received

    def unpack(window: Window, received: _Received) -> None:
        for part, box, data in received:
            np.copyto(buffers.view(window, part, box), data)

    def complete(window: Window) -> FileData:
        own = [(part, box) for part in window.parts[::-1] for box in plan.provided(part, rank)]
        is_plain = not (window.padded or any(part.entry.spec.mapped for part in window.parts))
        if is_plain and own == [(part, part.place.box) for part in window.parts[::-1]]:
            data = in_place(own)
            # Out of step with the file, it would need further buffers for direct I/O.
            if data is not None and (address(data) - window.position) % PAGE == 0:
                assert len(data) == window.size
                return FileData(data, nothing_to_release)
        for part, box in own:
            snapshot.read(part.entry.spec.name, part.key, box, buffers.view(window, part, box))
        return buffers.lend(window)

    with team.abort_on_error():
        for step in plan.steps:
            if step.exchanges:
                team.exchange(pack(step), expect(step))
            received = take_apart(step)
            # One at a time, so that a window is still in the processor's cache when it is written.
            for window in step.writes:
                unpack(window, received.pop(window, []))
                yield complete(window)
            for window in received:
                unpack(window, received[window])
