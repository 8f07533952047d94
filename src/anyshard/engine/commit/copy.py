"""Copies finished data files, checking every block: to a second node, or to another tier."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial

import numpy as np

from anyshard.engine.commit.root import Root
from anyshard.engine.read.blocks import Block, Extent, data_blocks, header_block, sidecar_block
from anyshard.engine.read.fetch import Fetcher
from anyshard.errors import printable
from anyshard.format.dtypes import Array
from anyshard.format.manifest import DataFile, file_sizes
from anyshard.format.sidecar import decode_sidecar
from anyshard.ranks.team import Team
from anyshard.ranks.watchdog import Stalled, Watchdog
from anyshard.storage import TRIES, Store, TransientError, Writer, locate


def copy_files(team: Team, fetcher: Fetcher, files: Sequence[DataFile], to: Store | None) -> None:
    """Collective: write these files and their sidecars `to` a store, or only check them.

    Its rounds do not depend on the files' sizes.
    """
    for tries in range(1, TRIES + 1):
        blocks = _blocks_of(team, fetcher, files)
        if to is None:
            fetcher.fetch(team, blocks)
            return
        with closing(_Output(team, to, file_sizes(files), may_retry=tries < TRIES)) as output:
            for block in blocks:
                block.uses.append(partial(output.write, block.extent))
            fetcher.fetch(team, blocks, in_order=True)
        files = [file for file in files if output.interrupted & {file.path, file.sidecar_path}]
        if not team.any(bool(files)):
            return


class _Output:
    """Writes files from their blocks, each from front to back. Several may be under way at once.

    Attributes:
        interrupted: The paths whose upload a passing fault has ended.
    """

    def __init__(self, team: Team, store: Store, sizes: dict[str, int], may_retry: bool) -> None:
        self._watchdog = team.watchdog
        self._store, self._sizes, self._may_retry = store, sizes, may_retry
        self._writers: dict[str, Writer] = {}
        self._lock = threading.Lock()  # a worker that was left behind may still be in a write
        self.interrupted: set[str] = set()

    def write(self, extent: Extent, data: Array) -> None:
        with self._lock:
            self._write(extent, data)

    def _write(self, extent: Extent, data: Array) -> None:
        path, offset, size = extent
        if path in self.interrupted:
            return
        self._watchdog.tick(f"copying to {printable(self._store.location)}")
        try:
            if offset == 0:
                self._writers[path] = self._store.create(path, self._sizes[path])
            self._writers[path].write(data)
            if offset + size == self._sizes[path]:
                self._writers[path].finish()
                self._writers.pop(path).close()
        except TransientError:
            if not self._may_retry:
                raise
            self.interrupted.add(path)

    def close(self) -> None:
        """Closing waits for the writes in flight. If they have stalled, it is left behind too.

        The team may have broken by now, so this has a watchdog of its own.
        """
        with suppress(Stalled):
            Watchdog(self._watchdog.timeout / 10).run([self._close], peers_moved=lambda: False)

    def _close(self) -> None:
        with self._lock, ExitStack() as stack:
            while self._writers:
                stack.callback(self._writers.popitem()[1].close)


def replicate(root: Root, folder: Store, mine: list[DataFile]) -> list[DataFile]:
    """Collective: ranks on the next disks in the ring fetch this rank's files.

    Returns the files that this rank has fetched.
    """
    team, disks = root.team, sorted(set(root.leaders))
    ranks: dict[int, list[int]] = {leader: [] for leader in disks}
    for rank, leader in enumerate(root.leaders):
        ranks[leader].append(rank)
    home = root.leaders[team.rank]
    others = [disks[(disks.index(home) + i) % len(disks)] for i in range(1, len(disks))]
    place = ranks[home].index(team.rank)
    partners = [ranks[disk][place % len(ranks[disk])] for disk in others[: root.replicas - 1]]
    theirs = team.all_to_all(dict.fromkeys(partners, mine), list[DataFile])
    writer = {path: rank for rank, files in theirs.items() for path in file_sizes(files)}
    stores = {path: [folder] for path in file_sizes(mine)}
    stores.update((path, []) for path in writer)
    fetcher = Fetcher(folder, stores, lambda path: [[writer[path]]])
    fetcher.share_reads = False
    fetched = [file for files in theirs.values() for file in files]
    copy_files(team, fetcher, fetched, folder)
    return fetched


def _blocks_of(team: Team, fetcher: Fetcher, files: Sequence[DataFile]) -> list[Block]:
    """Collective: each data file from its first byte to its last, and its sidecar."""
    sidecars = [np.empty(file.sidecar.size, np.uint8) for file in files]
    fetcher.fetch(team, map(sidecar_block, files, sidecars))
    blocks = []
    for file, data in zip(files, sidecars, strict=True):
        where = locate(fetcher.folder, file.sidecar_path)
        records = decode_sidecar(data.tobytes(), file.size - file.header.size, where)
        blocks += [header_block(file), sidecar_block(file)]
        blocks += data_blocks(file.path, file.header.size, records)
    return blocks
