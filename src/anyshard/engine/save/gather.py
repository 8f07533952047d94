"""Brings whole weights to the writers of the model files, from the other ranks' snapshots.

Each writer's files are cut into windows. In round k every writer assembles its k-th window, and
each pair of ranks exchanges at most one message. Receives are posted before any send is waited
for, so no round can deadlock.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from anyshard.engine.save.plan import PlannedFile
from anyshard.engine.save.snapshot import Snapshot
from anyshard.format.dtypes import DTYPES, Array
from anyshard.layout import Box
from anyshard.ranks.team import Team
from anyshard.storage.pages import PAGE, allocate

WINDOW_BYTES = 16 << 20
_ALIGN = 16


class Move(NamedTuple):
    name: str
    dtype: str
    box: Box
    nbytes: int
    chunk: Box  # the part of the weight that is in this window
    at: int  # where that starts in the window


@dataclass
class Round:
    size: int = 0  # of this rank's window, if it has one
    position: int = 0  # of that window in its file's data
    incoming: dict[int, list[Move]] = field(default_factory=lambda: defaultdict(list))
    outgoing: dict[int, list[Move]] = field(default_factory=lambda: defaultdict(list))


def schedule(files: Sequence[PlannedFile], rank: int) -> list[Round]:
    """This rank's side of every round."""
    rounds: dict[int, Round] = defaultdict(Round)
    counts: dict[int, int] = defaultdict(int)
    mine: dict[int, list[int]] = {}
    for file in files:
        writer, used, position = file.writer, WINDOW_BYTES, 0
        for weight in file.weights:
            spec, family = weight.spec, weight.family
            width = DTYPES[spec.dtype].size
            if id(family) not in mine:
                mine[id(family)] = family.cells_of(rank)
            supplied = [c for c in mine[id(family)] if weight.source(c, writer) == rank]
            for chunk in Box.whole(family.shape).chunks(WINDOW_BYTES // width):
                size = chunk.size * width
                if used + size > WINDOW_BYTES:
                    counts[writer], used = counts[writer] + 1, 0
                if writer == rank:
                    current = rounds[counts[writer]]
                    current.position, current.size = position - used, used + size
                    for cell, box in family.index.meeting(chunk):
                        move = Move(spec.name, spec.dtype, box, box.size * width, chunk, used)
                        current.incoming[weight.source(cell, writer)].append(move)
                else:
                    for cell in supplied:
                        if (part := family.cells[cell].intersect(chunk)) is not None:
                            move = Move(spec.name, spec.dtype, part, part.size * width, chunk, used)
                            rounds[counts[writer]].outgoing[writer].append(move)
                used, position = used + size, position + size
    return [rounds[k] for k in sorted(rounds)]


def needs_transport(files: Sequence[PlannedFile]) -> bool:
    """Whether any writer lacks any part of its weights."""
    return any(
        weight.source(cell, file.writer) != file.writer
        for file in files
        for weight in file.weights
        for cell in range(len(weight.family.cells))
    )


def _shaped(memory: Array, at: int, box: Box, dtype: str) -> Array:
    kind = DTYPES[dtype]
    return memory[at : at + box.size * kind.size].view(kind.raw).reshape(box.shape)


def _message_bytes(moves: list[Move]) -> int:
    size = sum(move.nbytes for move in moves)
    return size + -size % _ALIGN


def _unpacked(message: Array, moves: list[Move]) -> Iterator[tuple[Move, Array]]:
    at = 0
    for move in moves:
        yield move, _shaped(message, at, move.box, move.dtype)
        at += move.nbytes


def assemble(rounds: Sequence[Round], snapshot: Snapshot, team: Team) -> Iterator[Array]:
    """This rank's windows in order. Peers depend on the iterator being run to its end."""
    window_memory = allocate(WINDOW_BYTES + PAGE)
    inbox = allocate(WINDOW_BYTES + _ALIGN * team.size)
    outbox = allocate(2 * WINDOW_BYTES)
    for current in rounds:
        # In step with the file modulo the page size, so that direct I/O needs no further copy.
        window = window_memory[current.position % PAGE :][: current.size]

        def place(move: Move, window: Array = window) -> Array:
            chunk = _shaped(window, move.at, move.chunk, move.dtype)
            return chunk[move.box.within(move.chunk).slices()]

        with team.in_lockstep():
            arriving, at = [], 0
            for peer, moves in current.incoming.items():
                if peer != team.rank:
                    message = inbox[at : at + _message_bytes(moves)]
                    arriving.append((team.transport().receive(peer, message), message, moves))
                    at += len(message)
            sending: list[Callable[[], object]] = []
            at = 0
            for peer, moves in current.outgoing.items():
                size = _message_bytes(moves)
                if at + size > len(outbox):
                    team.finish(sending)
                    sending, at = [], 0
                for move, into in _unpacked(outbox[at:], moves):
                    snapshot.read(move.name, move.box, into)
                sending.append(team.transport().send(peer, outbox[at : at + size]))
                at += size
            for move in current.incoming.get(team.rank, ()):
                snapshot.read(move.name, move.box, place(move))
            for arrival, message, moves in arriving:
                team.finish([arrival])
                for move, data in _unpacked(message, moves):
                    np.copyto(place(move), data)
            team.finish(sending)
        if current.size:
            yield window
