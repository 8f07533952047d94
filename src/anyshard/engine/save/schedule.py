"""When each part of a model file travels to its writer. Every rank derives the same schedule.

A writer's files are cut into windows. In a step, writers fetch some windows from the ranks that
hold their contents, and then write the next few of their files. No rank sends or receives more
than `FETCHES_IN_STEP` windows' bytes in a step.

Files are streams, so writers often need the same rank's shards at the same time. That rank must
then have sent some of them earlier. To know how much earlier, the schedule is made backwards, from
the last step to the first: each window is fetched in the latest step that has room for it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from anyshard.engine.save.plan import PlannedFile
from anyshard.engine.save.weights import PlannedTensor
from anyshard.format.dtypes import DTYPES, Array
from anyshard.layout import Box, Shape
from anyshard.layout.strided import StridedBox

WINDOW_BYTES = 4 << 20
FETCHES_IN_STEP = 4
WRITES_IN_STEP = 5  # more, since a writer holds some of its weights itself
MOST_FETCHED = 32  # the windows that a writer has fetched and not yet written


class WindowPart(NamedTuple):
    """A box of an entry, and where it lies in a file's data from byte `at` on."""

    entry: PlannedTensor
    key: str  # that of the entry's `PlannedShard`s
    place: StridedBox
    at: int

    @property
    def width(self) -> int:
        return DTYPES[self.entry.spec.dtype].size


@dataclass(eq=False, slots=True)
class Window:
    """Consecutive bytes of a model file."""

    writer: int
    position: int  # in the file's data
    size: int = 0
    padded: bool = False  # the parts do not fill it, and the rest is zeros
    parts: list[WindowPart] = field(default_factory=list)


class Step(NamedTuple):
    """What all ranks do at one time. A window that its writer holds entirely needs no fetch.

    Attributes:
        sent, received: Bytes by rank. The largest of each step add up to the critical path.
    """

    fetches: list[Window]
    writes: list[Window]  # each writer's last first
    sent: Array
    received: Array


class Senders:
    """Finds the ranks that a window comes from. Tensors that are sharded alike share the work."""

    def __init__(self) -> None:
        self._overlaps: dict[tuple[int, Box], tuple[Array, Array]] = {}

    def of(self, window: Window) -> tuple[Array, Array]:
        """The ranks other than its writer that send some of a window, and the bytes of each."""
        found = [self._of_part(part, window.writer) for part in window.parts]
        if len(found) == 1 and window.parts[0].entry.group.one_box_each:
            ranks, nbytes = found[0]
        elif found:
            total = np.bincount(*map(np.concatenate, zip(*found, strict=True)))
            ranks = np.flatnonzero(total)
            nbytes = total[ranks].astype(np.int64)
        else:
            ranks = nbytes = np.zeros(0, np.int64)
        others = ranks != window.writer
        return ranks[others], nbytes[others]

    def _of_part(self, part: WindowPart, writer: int) -> tuple[Array, Array]:
        group, box = part.entry.group, part.place.box
        if (overlaps := self._overlaps.get((id(group), box))) is None:
            overlaps = self._overlaps[id(group), box] = group.index.overlaps(box)
        positions, sizes = overlaps
        return part.entry.senders(positions, writer), sizes * part.width


def steps_backwards(files: Sequence[PlannedFile], world_size: int) -> Iterator[Step]:
    """The steps that write the model files among `files`, the last step first."""
    by_writer: dict[int, list[PlannedFile]] = defaultdict(list)
    for file in files:
        if file.weights:
            by_writer[file.writer].append(file)
    senders = Senders()
    writers = [_Writer(rank, its_files, senders) for rank, its_files in by_writer.items()]
    while writers := [writer for writer in writers if writer.left or writer.waiting]:
        step = Step([], [], np.zeros(world_size, np.int64), np.zeros(world_size, np.int64))
        for writer in writers:
            writer.add_writes(step)
        # First those that are nearest to running out of memory, and then those with most to do.
        writers.sort(key=lambda writer: (-len(writer.waiting), -writer.left))
        for writer in writers:
            writer.add_fetches(step)
        yield step


class _Waiting(NamedTuple):
    """A window that has a step for its write, and still needs one for its fetch."""

    window: Window
    senders: Array
    nbytes: Array  # by sender
    total: int
    main_sender: int
    main_bytes: int


class _Writer:
    """Places one writer's windows in steps, from the end of its last file backwards."""

    def __init__(self, rank: int, files: list[PlannedFile], senders: Senders) -> None:
        self._rank, self._senders = rank, senders
        self._windows = (window for file in files[::-1] for window in _windows_backwards(file))
        self.left = sum(weight.nbytes for file in files for weight in file.weights)
        self.waiting: list[_Waiting] = []

    def add_writes(self, step: Step) -> None:
        room = WRITES_IN_STEP * WINDOW_BYTES
        while self.left and room >= WINDOW_BYTES and len(self.waiting) < MOST_FETCHED:
            window = next(self._windows)
            step.writes.append(window)
            self.left -= window.size
            room -= window.size
            senders, nbytes = self._senders.of(window)
            if len(senders):
                sizes, main = nbytes.tolist(), nbytes.argmax()
                self.waiting.append(
                    _Waiting(window, senders, nbytes, sum(sizes), int(senders[main]), sizes[main])
                )

    def add_fetches(self, step: Step) -> None:
        limit, received, still_waiting = FETCHES_IN_STEP * WINDOW_BYTES, 0, []
        for one in self.waiting:
            # The look at one sender settles most cases, at a fraction of the cost.
            if (
                received + one.total <= limit
                and step.sent.item(one.main_sender) + one.main_bytes <= limit
            ):
                sent = step.sent[one.senders] + one.nbytes
                if sent[sent.argmax()] <= limit:  # several times faster than `max`
                    step.sent[one.senders] = sent
                    step.fetches.append(one.window)
                    received += one.total
                    continue
            still_waiting.append(one)
        step.received[self._rank], self.waiting = received, still_waiting


def _windows_backwards(file: PlannedFile) -> Iterator[Window]:
    """Each weight is cut into portions that fit a window. One that finds no room starts another."""
    window = Window(file.writer, position=sum(weight.nbytes for weight in file.weights))
    for weight in reversed(file.weights):
        width = DTYPES[weight.dtype].size
        for portion in reversed(_portions(weight.shape, WINDOW_BYTES // width)):
            size = portion.size * width
            if window.size + size > WINDOW_BYTES:
                yield window
                window = Window(file.writer, window.position)
            window.position -= size
            window.size += size
            window.padded |= weight.padded
            for entry, place in weight.boxes_in(portion):
                key = weight.key if entry.spec.mapped else ""
                window.parts.append(WindowPart(entry, key, place, at=window.position))
    if window.size:
        yield window


@lru_cache(maxsize=64)
def _portions(shape: Shape, limit: int) -> list[Box]:
    return list(Box.whole(shape).chunks(limit))
