"""Gets blocks from wherever they are: this rank's stores, or another rank."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count, groupby, pairwise
from operator import attrgetter

from anyshard.engine.read.blocks import BATCH_BYTES, MISSING, Block, BlockReader, batches
from anyshard.engine.read.messages import tree_all_reduce
from anyshard.engine.read.parcels import Delivery, deliveries_of
from anyshard.engine.read.read_ahead import ReadAhead
from anyshard.engine.read.relay import Demand, announce_demand, relay
from anyshard.engine.read.sharing import Asks, Holders, choose_coordinators
from anyshard.errors import CheckpointError, CorruptCheckpointError, printable
from anyshard.ranks.team import Team
from anyshard.ranks.watchdog import worker_tasks
from anyshard.storage import Store, locate

_PEERS_TRIED = 3
_LOCAL_BATCH_BYTES = 2 << 20
_REMOTE_READERS = 8  # at least, since each read first waits for the network
_OVERLAP = 1.25  # blocks at the edge of a shard are read by both neighbours


class Fetcher:
    """Delivers blocks from a checkpoint's files, as far as any rank can reach them.

    Args:
        folder: Where the files are.
        copies: For each file, this rank's stores that have it. By default, just `folder`.
        holders: For a file, the ranks on each disk that has it, from the one that has listed it.
            By default all ranks have it.
        has_spares: Whether any file is on several disks. It must be the same on all ranks.
        size: That of all files together, if it is known.
        remote: `folder.remote`, if it is known, since asking takes calls to the file system.
    """

    def __init__(
        self,
        folder: Store,
        copies: Mapping[str, Sequence[Store]] | None = None,
        holders: Callable[[str], Holders] | None = None,
        *,
        has_spares: bool = False,
        size: int = 0,
        remote: bool | None = None,
    ) -> None:
        self.folder = folder
        self.reader = BlockReader(defaultdict(lambda: [folder]) if copies is None else copies)
        self.share_reads = self._remote = folder.remote if remote is None else remote
        self._threads = max(folder.readers, _REMOTE_READERS) if self._remote else folder.readers
        self._holders, self._has_spares, self._size = holders, has_spares, size
        self._unseen: set[str] = set()  # listed on this rank's disk, but its mount shows them late
        self._ahead: ReadAhead | None = None
        self._in_windows = False

    def read_in_windows(self) -> None:
        """For a caller whose many small fetches are one pass, and who brings its own threads."""
        self._in_windows = True
        if not self._remote:
            self._threads = 1

    def start_reading_ahead(
        self,
        team: Team,
        metadata: Sequence[Block],
        find_data: Callable[[], Sequence[Block]],
        entry_bytes: int,
    ) -> None:
        """Begin a `ReadAhead`, from which later fetches take what it has.

        The data is this rank's part of entries that have `entry_bytes` in all.
        """
        is_direct = not (self._remote or self.shares_with(team))
        once_bytes = entry_bytes * _OVERLAP / team.size if is_direct else 0
        reader = BlockReader(self.reader.stores)
        self._ahead = ReadAhead(team, reader, self._threads, remote=self._remote)
        self._ahead.start(metadata, find_data, once_bytes)

    def stop_reading_ahead(self, wait: bool) -> None:
        ahead, self._ahead = self._ahead, None
        if ahead is not None:
            ahead.stop(wait)

    def shares_with(self, team: Team) -> bool:
        return self.share_reads and team.size > 1

    def has(self, path: str) -> bool:
        """Whether this rank can read the file itself."""
        return bool(self.reader.stores[path]) and path not in self._unseen

    def try_here(self, team: Team, wanted: Iterable[Block]) -> None:
        """Before a `fetch` of new files: unless reads are shared, read what this rank can.

        It so learns which files its mount does not show yet, and asks for those in the first round.
        The blocks that are not delivered have a `problem`.
        """
        blocks = _pending(wanted, in_order=False)
        if not self.shares_with(team):
            try:
                self._read(team, blocks, in_order=False)
            finally:
                self.reader.close()

    def fetch(self, team: Team, wanted: Iterable[Block], in_order: bool = False) -> None:
        """Collective: deliver every block, checked, or raise.

        It begins with a round, and as a rule takes no other. So the other ranks may learn of an
        error here only in their next round.

        With `in_order`, which all ranks must give alike, each file's blocks are delivered from
        front to back, by one thread at a time.
        """
        blocks = _pending(wanted, in_order)
        share = self.shares_with(team) and not in_order
        if blocks and self._ahead is not None and not self._ahead.planned.is_set():
            team.call(self._ahead.planned.wait, f"reading {printable(self.folder.location)}")

        def can_read(path: str) -> bool:
            return share and self.has(path)

        files = _by_file([b for b in blocks if share or not self.has(b.extent.path)], in_order)
        holders = self._holders or (lambda _: [range(team.size)])
        asks = _by_rank(files, choose_coordinators(team.rank, files, holders, can_read))
        demand = announce_demand(team, sum(block.extent.size or 1 for block in blocks), asks)
        if not demand.nbytes:
            return
        # A cache serves ranks that read the same bytes, and callers that come back for more.
        is_single_pass = self._size / 8 <= demand.nbytes <= self._size * _OVERLAP
        is_single_pass |= self._in_windows
        self.reader.once = is_single_pass and not (self._remote or share)
        try:
            if demand.any_asks:
                try_again = self._relay_and_read(team, blocks, asks, demand, can_read, in_order)
            else:
                self._read(team, blocks, in_order)
                try_again = self._has_spares
            if try_again:
                self._ask_peers(team, blocks, in_order)
        finally:
            self.reader.once = False
            self.reader.close()
        for block in blocks:
            if block.problem is not None:
                raise self._failure(team, block)

    def _relay_and_read(
        self,
        team: Team,
        blocks: Sequence[Block],
        asks: Asks,
        demand: Demand,
        can_read: Callable[[str], bool],
        in_order: bool,
    ) -> bool:
        """Collective: the first attempt. Returns whether any rank still lacks a block."""
        failure = None
        try:
            relay(team, self.reader, asks, demand, can_read, in_order)
            self._read(team, blocks, in_order)
        except Exception as error:
            if team.watchdog.failure is not None:
                raise
            failure = error  # the others are about to wait for this rank's answer
        lacks = any(block.problem is not None for block in blocks)
        with team.abort_on_error():
            agree = partial(tree_all_reduce, team, lacks, bool, any)
            try_again = team.call(agree, "waiting for the other ranks' reads")
        if failure is not None:
            raise failure
        return try_again

    def _ask_peers(self, team: Team, blocks: Sequence[Block], in_order: bool) -> None:
        """Collective: get what is still missing or damaged from ranks that have another copy."""
        fruitless = 0
        for attempt in count():
            blocks = [block for block in blocks if block.problem is not None]
            files, chosen = _by_file(blocks, in_order), {}
            for path, left in files.items():
                peers = self._peers(team.rank, path)
                if fruitless >= len(peers):
                    raise self._failure(team, left[0].blocks[0])
                chosen[path] = peers[attempt % len(peers)]
            asks = _by_rank(files, chosen)
            demand = announce_demand(team, sum(block.extent.size for block in blocks), asks)
            if not demand.any_asks:
                return
            relay(team, self.reader, asks, demand, in_order=in_order)
            if in_order:  # this rank's copy may have what follows the block that it lacked
                self._read(team, blocks, in_order)
            fruitless = 0 if any(block.problem is None for block in blocks) else fruitless + 1

    def _peers(self, rank: int, path: str) -> list[int]:
        """Whom to ask for a file: a rank on each of a few other disks, or one that has seen it."""
        disks = self._holders(path) if self._holders else ()
        peers = [ranks[rank % len(ranks)] for ranks in disks if rank not in ranks][:_PEERS_TRIED]
        if path in self._unseen or not self.reader.stores[path]:
            peers += [ranks[0] for ranks in disks[:_PEERS_TRIED] if ranks[0] not in (rank, *peers)]
        return peers

    def _read(self, team: Team, wanted: Sequence[Block], in_order: bool) -> None:
        """Read what is still to be delivered, as far as this rank has it."""
        blocks = [b for b in wanted if b.problem is not None and self.has(b.extent.path)]
        early: list[Block] = []
        if (ahead := self._ahead) is not None:
            wanted, blocks = blocks, []
            for block in wanted:
                (early if ahead.has(block) else blocks).append(block)

        def read(stretch: list[slice]) -> None:
            for batch in stretch:
                self.reader.load(blocks[batch])
                self._note_outcome(team, blocks[batch])

        def take(ahead: ReadAhead) -> None:
            for block in early:
                if not ahead.take(block):
                    team.watchdog.tick()  # a load that has ended would not close the file
                    self.reader.load([block])
                self._note_outcome(team, [block])

        # Locally, a batch should still be in the processor's cache when it is hashed.
        limit = BATCH_BYTES if self._remote else _LOCAL_BATCH_BYTES
        queue = list(batches([block.extent for block in blocks], limit))
        threads = 1 if in_order else self._threads
        self.reader.per_thread = threads > 1 and not (self._remote or self.share_reads)
        tasks = worker_tasks(read, _stretches(queue, threads), threads)
        if ahead is not None and early:
            tasks.append(partial(take, ahead))
        team.run(tasks, f"reading {printable(self.folder.location)}")
        self.reader.per_thread = False

    def _note_outcome(self, team: Team, batch: Sequence[Block]) -> None:
        """On a worker, after a read."""
        for block in batch:
            path = block.extent.path
            if block.problem == MISSING and self._holders and team.size > 1:
                self._unseen.add(path)
            elif isinstance(block.problem, OSError) and not self._peers(team.rank, path):
                raise self._failure(team, block)  # not to retry a dead store for each batch
        team.watchdog.tick()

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


def _stretches(queue: list[slice], threads: int) -> Iterator[list[slice]]:
    """Runs of batches for a thread to take.

    The first are long, since the kernel reads ahead only for those. The last are short, so that
    all threads keep the disk busy until the end.
    """
    at = 0
    while at < len(queue):
        step = (len(queue) - at) // (2 * threads) + 1
        yield queue[at : at + step]
        at += step


def _pending(wanted: Iterable[Block], in_order: bool) -> list[Block]:
    """The blocks, sorted, and marked as not yet delivered."""
    blocks = sorted(wanted, key=attrgetter("extent"))
    for block in blocks:
        block.problem = MISSING
    if in_order:
        for before, block in pairwise(blocks):
            block.after = before if before.extent.path == block.extent.path else None
    return blocks


def _by_file(blocks: Sequence[Block], in_order: bool) -> dict[str, list[Delivery]]:
    files = groupby(blocks, attrgetter("extent.path"))
    return {path: deliveries_of(list(of_file), in_order) for path, of_file in files}


def _by_rank(files: Mapping[str, list[Delivery]], ranks: Mapping[str, int]) -> Asks:
    asks: dict[int, dict[str, list[Delivery]]] = defaultdict(dict)
    for path, rank in ranks.items():
        asks[rank][path] = files[path]
    return asks
