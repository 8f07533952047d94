"""Gathers whole weights at the writers of the model files, from the other ranks' snapshots.

Each writer's files are cut into windows. In round k every writer assembles its k-th window, and
each pair of ranks exchanges at most one message. Receives are posted before any send is waited
for, so no round can deadlock.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from anyshard.engine.save.plan import PlannedFile
from anyshard.engine.save.snapshot import Snapshot
from anyshard.engine.save.weights import PlannedTensor
from anyshard.format.dtypes import DTYPES, Array
from anyshard.layout import Box
from anyshard.layout.strided import StridedBox
from anyshard.ranks.team import Team
from anyshard.storage.pages import PAGE, allocate

WINDOW_BYTES = 16 << 20
_ALIGN = 16


class BoxCopy(NamedTuple):
    """A box of a weight that goes from one rank's snapshot into a writer's window."""

    name: str
    key: str  # that of its `PlannedShard`
    dtype: str
    nbytes: int
    place: StridedBox  # the box, and where it lies in the window from byte `at` on
    at: int


@dataclass
class GatherRound:
    """What this rank receives and sends, by peer, while the writers fill one window each."""

    size: int = 0  # of this rank's window, if it has one
    position: int = 0  # of that window in its file's data
    padded: bool = False  # the copies do not fill the window, and the rest is zeros
    incoming: dict[int, list[BoxCopy]] = field(default_factory=lambda: defaultdict(list))
    outgoing: dict[int, list[BoxCopy]] = field(default_factory=lambda: defaultdict(list))


def plan_rounds(files: Sequence[PlannedFile], rank: int) -> list[GatherRound]:
    """This rank's side of every round: what it receives for its own window, and what it sends.

    It walks through all model files as their writers will write them. Each weight is cut into
    portions that fit a window. A file starts a new window, and so does a portion that finds no
    room in the current one.
    """
    rounds: dict[int, GatherRound] = defaultdict(GatherRound)
    filling: dict[int, int] = defaultdict(int)  # by writer: the number of its current window
    held: dict[int, list[int]] = {}
    for file in files:
        writer, used, position = file.writer, WINDOW_BYTES, 0  # bytes in the window, in the file
        for weight in file.weights:
            width = DTYPES[weight.dtype].size
            for portion in Box.whole(weight.shape).chunks(WINDOW_BYTES // width):
                size = portion.size * width
                if used + size > WINDOW_BYTES:
                    filling[writer], used = filling[writer] + 1, 0
                if writer == rank:
                    current = rounds[filling[writer]]
                    current.position, current.size = position - used, used + size
                    current.padded |= weight.padded
                for entry, place in weight.boxes_in(portion):
                    name, key = entry.spec.name, weight.key if entry.spec.mapped else ""
                    for sender, box in _senders(entry, place.box, writer, rank, held):
                        part, current = place.part(box), rounds[filling[writer]]
                        copy = BoxCopy(name, key, weight.dtype, box.size * width, part, at=used)
                        if writer == rank:
                            current.incoming[sender].append(copy)
                        else:
                            current.outgoing[writer].append(copy)
                used, position = used + size, position + size
    return [rounds[k] for k in sorted(rounds)]


def _senders(
    entry: PlannedTensor, box: Box, writer: int, rank: int, held: dict[int, list[int]]
) -> list[tuple[int, Box]]:
    """Who provides which part of a box. A rank other than the writer needs only its own parts.

    `held` remembers the positions of the boxes that the rank holds, by sharding group.
    """
    group = entry.group
    if writer == rank:
        return [(entry.sender(i, writer), part) for i, part in group.index.meeting(box)]
    if id(group) not in held:
        held[id(group)] = group.held_by(rank)
    provided = [group.boxes[i] for i in held[id(group)] if entry.sender(i, writer) == rank]
    return [(rank, part) for ours in provided if (part := ours.intersect(box)) is not None]


def needs_transport(files: Sequence[PlannedFile]) -> bool:
    """Whether any writer lacks any part of its weights."""
    for file in files:
        for entry, place in (part for weight in file.weights for part in weight.parts):
            positions: Sequence[int] = range(len(entry.group.boxes))
            if place is not None:
                positions = [i for i, _ in entry.group.index.meeting(place.box)]
            if any(entry.sender(i, file.writer) != file.writer for i in positions):
                return True
    return False


def _shaped(memory: Array, at: int, box: Box, dtype: str) -> Array:
    kind = DTYPES[dtype]
    return memory[at : at + box.size * kind.size].view(kind.raw).reshape(box.shape)


def _message_bytes(copies: list[BoxCopy]) -> int:
    size = sum(copy.nbytes for copy in copies)
    return size + -size % _ALIGN


def _unpacked(message: Array, copies: list[BoxCopy]) -> Iterator[tuple[BoxCopy, Array]]:
    at = 0
    for copy in copies:
        yield copy, _shaped(message, at, copy.place.box, copy.dtype)
        at += copy.nbytes


def gather_weights(
    rounds: Sequence[GatherRound], snapshot: Snapshot, team: Team
) -> Iterator[Array]:
    """On a worker of every rank: this rank's windows in order. It uses only the transport.

    Peers need the iterator run to its end, also on a rank that writes no model file.
    """
    window_memory = allocate(WINDOW_BYTES + PAGE)
    for current in rounds:
        # In step with the file modulo the page size, so that direct I/O needs no further copy.
        window = window_memory[current.position % PAGE :][: current.size]

        if current.padded:
            window[:] = 0

        def place(copy: BoxCopy, window: Array = window) -> Array:
            return copy.place.view(window[copy.at :], DTYPES[copy.dtype].raw)

        with team.abort_on_error():
            incoming = {
                peer: np.empty(_message_bytes(copies), np.uint8)
                for peer, copies in current.incoming.items()
                if peer != team.rank
            }
            outgoing = {}
            for peer, copies in current.outgoing.items():
                outgoing[peer] = np.empty(_message_bytes(copies), np.uint8)
                for copy, into in _unpacked(outgoing[peer], copies):
                    snapshot.read(copy.name, copy.key, copy.place.box, into)
            for copy in current.incoming.get(team.rank, ()):
                snapshot.read(copy.name, copy.key, copy.place.box, place(copy))
            team.exchange(outgoing, incoming)
            for peer, message in incoming.items():
                for copy, data in _unpacked(message, current.incoming[peer]):
                    np.copyto(place(copy), data)
        if current.size:
            yield window
