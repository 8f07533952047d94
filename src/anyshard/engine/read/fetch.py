"""Gets blocks from wherever they are: this rank's stores, or another rank."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter

from anyshard.engine.read.blocks import BATCH_BYTES, Block, BlockReader, Extent, batches
from anyshard.engine.read.relay import relay
from anyshard.errors import CheckpointError, CorruptCheckpointError, printable
from anyshard.ranks.team import Team
from anyshard.ranks.watchdog import worker_tasks
from anyshard.storage import Store, locate

_COHORT = 32  # ranks that share reads, so that no rank's bookkeeping grows with the job
_PEERS_TRIED = 3
_LOCAL_BATCH_BYTES = 2 << 20
_OVERLAP = 1.25  # blocks at the edge of a shard are read by both neighbours


def _combine(everyone: list[tuple[bool, int]]) -> tuple[bool, int]:
    """Whether any rank wants to share reads, and the bytes that all ranks want together."""
    return any(share for share, _ in everyone), sum(size for _, size in everyone)


class Fetcher:
    """Delivers blocks from a checkpoint's files, as far as any rank can reach them.

    Args:
        folder: Where the files are.
        copies: For each file, this rank's stores that have it. By default, just `folder`.
        peers: For a file, one rank for each copy of it that lies on another disk.
        size: That of all files together, if it is known.
    """

    def __init__(
        self,
        folder: Store,
        copies: Mapping[str, Sequence[Store]] | None = None,
        peers: Callable[[str], Sequence[int]] = lambda _: (),
        size: int = 0,
    ) -> None:
        self.folder = folder
        self.reader = BlockReader(defaultdict(lambda: [folder]) if copies is None else copies)
        self.share_reads = folder.remote
        self._peers, self._size = peers, size

    def fetch(self, team: Team, wanted: Iterable[Block]) -> None:
        """Collective: deliver every block, checked, or raise."""
        blocks = sorted(wanted, key=attrgetter("extent"))
        here = [block for block in blocks if self.reader.stores[block.extent.path]]
        for block in blocks:
            block.problem = "it is missing"
        try:
            mine = self.share_reads, sum(block.extent.size or 1 for block in blocks)
            share, total = team.all_reduce(mine, tuple[bool, int], _combine, tuple[bool, int])
            if not total:
                return
            # A cache serves ranks that read the same bytes, and callers that come back for more.
            self.reader.once = self._size / 8 <= total <= self._size * _OVERLAP
            if share and team.size > 1:
                self._share(team, here)
            self._read(team, [block for block in here if block.problem is not None])
            self._ask_peers(team, blocks)
        finally:
            self.reader.close()

    def _ask_peers(self, team: Team, blocks: Sequence[Block]) -> None:
        """Collective: get what is still missing or damaged from ranks that have another copy."""
        for attempt in range(_PEERS_TRIED + 1):  # the last pass only raises for what is left
            asks: dict[int, list[Block]] = defaultdict(list)
            for block in blocks:
                if block.problem is not None:
                    peers = self._peers(block.extent.path)[:_PEERS_TRIED]
                    if attempt >= len(peers):
                        raise self._failure(team, block)
                    asks[peers[attempt]].append(block)
            if attempt == _PEERS_TRIED or not team.any(bool(asks)):
                return
            relay(team, self.reader, asks)

    def _read(self, team: Team, blocks: Sequence[Block]) -> None:
        def read(stretch: list[slice]) -> None:
            for batch in stretch:
                self.reader.load(blocks[batch])
                for block in blocks[batch]:  # or a store that is down is retried for every batch
                    if isinstance(block.problem, OSError) and not self._peers(block.extent.path):
                        raise self._failure(team, block)
                team.watchdog.tick()

        # Locally, a batch should still be in the processor's cache when it is hashed.
        limit = BATCH_BYTES if self.folder.remote else _LOCAL_BATCH_BYTES
        queue = list(batches([block.extent for block in blocks], limit))
        threads = self.folder.readers
        # Each thread takes long stretches, since the kernel reads ahead only for those.
        step = len(queue) // (2 * threads) + 1
        stretches = [queue[at : at + step] for at in range(0, len(queue), step)]
        tasks = worker_tasks(read, stretches, threads)
        team.run(tasks, f"reading {printable(self.folder.location)}")

    def _share(self, team: Team, blocks: Sequence[Block]) -> None:
        """Collective: of the ranks that need a block, one reads it and sends it to the others."""
        first = team.rank - team.rank % _COHORT
        mine = [block.extent for block in blocks]
        cohort = range(first, min(first + _COHORT, team.size))
        needers: dict[Extent, list[int]] = defaultdict(list)
        for rank, extents in team.all_to_all(dict.fromkeys(cohort, mine), list[Extent]).items():
            for extent in extents:
                needers[extent].append(rank)
        asks: dict[int, list[Block]] = defaultdict(list)
        for block in blocks:
            path, offset, _ = block.extent
            if len(ranks := needers[block.extent]) > 1:
                stripe = zlib.crc32(path.encode()) + offset // BATCH_BYTES
                asks[ranks[stripe % len(ranks)]].append(block)
        if team.any(bool(asks)):
            relay(team, self.reader, asks)

    def _failure(self, team: Team, block: Block) -> CheckpointError:
        path = printable(locate(self.folder, block.extent.path))
        if isinstance(block.problem, OSError):
            return CheckpointError(
                f"rank {team.rank} could not read {path}: {printable(block.problem)}"
            )
        return CorruptCheckpointError(
            f"{path} is damaged: {printable(block.problem)}. "
            "Use another copy of the file, or an older checkpoint"
        )
