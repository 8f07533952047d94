"""Reads a load's first blocks in the background, while its other tensors are still being matched.

The blocks wait, verified, in a buffer of their own. Nothing here knows of the live state: the load
takes them from the buffer when it would otherwise have read them.
"""

import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from operator import attrgetter

from anyshard.engine.read.blocks import Block, BlockReader, Extent, batches
from anyshard.format.dtypes import Array
from anyshard.ranks.team import Team
from anyshard.ranks.watchdog import for_each
from anyshard.storage.pages import PAGE, allocate

AHEAD_BYTES = 16 << 20
_PATIENCE = 0.04  # of the timeout: how long a load that has failed waits for the reads under way


@dataclass
class _Batch:
    """Adjacent blocks that make one read. `data` has those that passed their checksum."""

    blocks: dict[Extent, Block]
    memory: Array
    data: dict[Extent, Array] = field(default_factory=dict)
    done: threading.Event = field(default_factory=threading.Event)


class ReadAhead:
    """One load's early reads, of at most `AHEAD_BYTES` of data, on up to `threads` threads."""

    def __init__(self, team: Team, reader: BlockReader, threads: int, remote: bool) -> None:
        self._watchdog, self._reader, self._threads = team.watchdog, reader, threads
        self._remote = remote
        self._batches: dict[Extent, _Batch] = {}  # of the blocks that have not been taken yet
        self._thread: threading.Thread | None = None
        self._stopped = False
        self.planned = threading.Event()  # from then on, `has` is true of no further block

    def start(
        self, metadata: Sequence[Block], find_data: Callable[[], Sequence[Block]], once_bytes: float
    ) -> None:
        """Deliver the `metadata`, and then read the first of the blocks that `find_data` gives.

        If those are at most `once_bytes` in all, no other rank is expected to read them.
        """
        first = self._plan(_first_of(metadata))

        def read() -> None:
            self._read_all(first)
            found = {extent: data for batch in first for extent, data in batch.data.items()}
            if self._stopped or len(found) < len(metadata):
                return
            for block in metadata:
                block.deliver(found[block.extent])
            blocks = _first_of(all_blocks := find_data())
            if not self._remote and self._reader.is_cached(blocks[-1].extent):
                return  # there is no wait to hide, and the buffer would only cost time
            if sum(block.extent.size for block in all_blocks) <= once_bytes:
                self._reader.close()  # the files were opened to go through the cache
                self._reader.once = True
            later = self._plan(blocks)
            self.planned.set()
            self._read_all(later)

        def run() -> None:
            # The load reads whatever is left unread here, and so meets the same error itself.
            with suppress(Exception), closing(self._reader):
                read()
            self.planned.set()

        thread = threading.Thread(target=run, name="anyshard-read-ahead", daemon=True)
        thread.start()
        self._thread = thread

    def has(self, block: Block) -> bool:
        """Whether this block is being read here, or has been."""
        batch = self._batches.get(block.extent)
        return batch is not None and batch.blocks[block.extent].checksum == block.checksum

    def take(self, block: Block) -> bool:
        """On a worker: wait for a block that it `has`, and deliver it or give it its `problem`.

        Returns False if the block was left unread.
        """
        batch = self._batches.pop(block.extent)
        batch.done.wait()
        if block.extent in batch.data:
            block.deliver(batch.data[block.extent])
        elif (problem := batch.blocks[block.extent].problem) is not None:
            block.problem = problem
        else:
            return False
        return True

    def stop(self, wait: bool) -> None:
        """Start no more reads. One that hangs is left behind, and closes its file when it ends."""
        self._stopped = True
        if wait and self._thread is not None and self._watchdog.failure is None:
            self._thread.join(max(self._watchdog.timeout * _PATIENCE, 1))

    def _plan(self, wanted: Sequence[Block]) -> list[_Batch]:
        """Divide copies of the sorted blocks into reads, and give each its part of a buffer."""
        blocks = [Block(block.extent, block.checksum, block.name) for block in wanted]
        extents = [block.extent for block in blocks]
        runs = [blocks[run] for run in batches(extents, AHEAD_BYTES // self._threads)]
        buffer, at = allocate(sum(extent.size for extent in extents) + len(runs) * PAGE), 0
        planned = []
        for run in runs:
            at += (run[0].extent.offset - at) % PAGE  # so that direct I/O can fill it
            size = sum(block.extent.size for block in run)
            batch = _Batch({block.extent: block for block in run}, buffer[at : at + size])
            for block in run:
                block.uses.append(partial(batch.data.__setitem__, block.extent))
            planned.append(batch)
            at += size
        self._batches.update({extent: batch for batch in planned for extent in batch.blocks})
        return planned

    def _read_all(self, planned: Sequence[_Batch]) -> None:
        try:
            for_each(self._read, planned, self._threads)
        finally:
            for batch in planned:
                batch.done.set()

    def _read(self, batch: _Batch) -> None:
        if not self._stopped:
            self._reader.load(list(batch.blocks.values()), batch.memory)
            if len(batch.data) < len(batch.blocks):
                self._stopped = True  # not to retry a dead store for each batch
            self._watchdog.tick()
        batch.done.set()


def _first_of(blocks: Sequence[Block]) -> list[Block]:
    """As many as the buffer holds, in the order of the files."""
    ordered = sorted(blocks, key=attrgetter("extent"))
    ends = list(accumulate(block.extent.size for block in ordered))
    return ordered[: bisect_right(ends, AHEAD_BYTES)]
