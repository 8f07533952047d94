"""Ranks read blocks for each other: to share reads, or because only they have the file.

One round says who asks whom. All else goes over the transport: `sharing.py` chooses the readers,
`schedule.py` bounds the steps, and the blocks move here. Receivers check what they get.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from anyshard.engine.read.blocks import Block, BlockReader, Extent, batches
from anyshard.engine.read.schedule import RelayStep, make_schedule
from anyshard.engine.read.sharing import Asks, assign_readers
from anyshard.format.dtypes import Array
from anyshard.ranks.routing import join_table, table_column, table_row
from anyshard.ranks.team import Team
from anyshard.ranks.watchdog import worker_tasks

_ABSENT, _READ, _FAILING = range(3)  # a failing store is no proof of damage
_READERS = 16  # shared blocks seldom adjoin, so reads are small. The window bounds the memory.

_Data = dict[Extent, Array | None]  # None for a block that could not be read


class Demand(NamedTuple):
    """What a rank learns of all ranks' requests."""

    nbytes: int  # that they want together, from anywhere
    any_asks: bool  # whether any rank asks a coordinator
    askers: list[int]  # those that ask this rank


def announce_demand(team: Team, nbytes: int, coordinators: Collection[int]) -> Demand:
    """Collective, one round: say how much this rank wants, and whom it is about to ask.

    If any rank asks, the team connects.
    """

    def join(everyone: list[tuple[int, bytes]]) -> tuple[int, bytes]:
        return sum(size for size, _ in everyone), join_table([row for _, row in everyone])

    mine, kind = (nbytes, table_row(coordinators, team.size)), tuple[int, bytes]
    total, table = team.all_reduce(mine, kind, join, kind)
    if not table:
        return Demand(total, any_asks=False, askers=[])
    team.connect()
    return Demand(total, any_asks=True, askers=table_column(table, team.rank, team.size))


def relay(
    team: Team,
    reader: BlockReader,
    asks: Asks,
    demand: Demand,
    can_read: Callable[[str], bool] = lambda _: False,
    in_order: bool = False,
) -> None:
    """Collective, after `announce_demand`: get each file's parcels through a coordinator.

    That reads them itself, unless some of the ranks that want them `can_read` the file. A block
    keeps a `problem` if its reader cannot deliver it, or if this rank is to read it alone.
    """

    def plan() -> list[list[RelayStep]]:
        with team.abort_on_error():
            mean_bytes = demand.nbytes / team.size
            assignment = assign_readers(team, asks, can_read, demand.askers, mean_bytes)
            return make_schedule(team, assignment, in_order)

    _Relay(team, reader).run(team.call(plan, "sharing out reads"))


class _Relay:
    """One rank's reading, sending and receiving. Its errors wait until its peers are served."""

    def __init__(self, team: Team, reader: BlockReader) -> None:
        self._team, self._reader = team, reader
        self._errors: list[Exception] = []
        self._down: OSError | None = None  # a failed store is not tried for every other batch

    def run(self, schedule: Sequence[Sequence[RelayStep]]) -> None:
        """Collective."""
        with self._team.abort_on_error():  # peers would take this rank's next message for blocks
            self._take_steps(schedule)
        if self._errors:
            raise self._errors[0]

    def _take_steps(self, schedule: Sequence[Sequence[RelayStep]]) -> None:
        """Each window is sent while the next is read."""
        data: _Data = {}
        for steps, coming in zip([[], *schedule], [*schedule, []], strict=True):
            parcels = {p for step in coming for message in step.sends.values() for p in message}
            wanted = {extent for parcel in parcels for extent in parcel.extents()}
            ahead = {extent: data.get(extent) for extent in wanted}
            new = sorted(wanted - data.keys())
            reads = (new[batch] for batch in batches(new))
            tasks = worker_tasks(partial(self._read, ahead), reads, _READERS)
            if steps:
                tasks.append(partial(self._exchange, steps, data))
            self._team.run(tasks, "reading for other ranks")
            data = ahead

    def _read(self, into: _Data, batch: Sequence[Extent]) -> None:
        buffers = [np.empty(extent.size, np.uint8) for extent in batch]
        try:
            problem = self._down or self._reader.read(batch[0], buffers)
            if problem is None:
                into.update(zip(batch, buffers, strict=True))
            elif isinstance(problem, OSError):
                self._down = problem
        except Exception as error:
            self._errors.append(error)
        self._team.watchdog.tick()

    def _exchange(self, steps: Sequence[RelayStep], data: _Data) -> None:
        with self._team.abort_on_error():
            for step in steps:
                receives = {
                    peer: [block for delivery in deliveries for block in delivery.blocks]
                    for peer, deliveries in step.receives.items()
                }
                incoming = {
                    peer: np.empty(sum(block.extent.size + 1 for block in blocks), np.uint8)
                    for peer, blocks in receives.items()
                }
                self._team.exchange(self._messages(step, data), incoming)
                for peer, blocks in receives.items():
                    self._accept(peer, blocks, incoming.pop(peer))

    def _messages(self, step: RelayStep, data: _Data) -> dict[int, Array]:
        packed = {}  # clients often get the same
        for parcels in set(map(tuple, step.sends.values())):
            extents = [extent for parcel in parcels for extent in parcel.extents()]
            packed[parcels] = _pack(extents, data, self._down is not None)
        return {peer: packed[tuple(parcels)] for peer, parcels in step.sends.items()}

    def _accept(self, peer: int, blocks: Sequence[Block], message: Array) -> None:
        at, failed = 0, f"rank {peer} cannot read it"
        for block, status in zip(blocks, message[-len(blocks) :].tolist(), strict=True):
            block.problem = OSError(f"{failed} now") if status == _FAILING else failed
            try:
                if status == _READ:
                    block.accept(message[at : at + block.extent.size])
            except Exception as error:
                self._errors.append(error)
            at += block.extent.size
            self._team.watchdog.tick()


def _pack(extents: Sequence[Extent], data: _Data, down: bool) -> Array:
    """The blocks, then the status of each."""
    found = [data[extent] for extent in extents]
    blocks = [
        np.zeros(e.size, np.uint8) if d is None else d for e, d in zip(extents, found, strict=True)
    ]
    statuses = [_READ if d is not None else _FAILING if down else _ABSENT for d in found]
    return np.concatenate([*blocks, np.array(statuses, np.uint8)])
