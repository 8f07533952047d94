"""Copies finished data files, checking every block: to a second node, or to another tier."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from anyshard.engine.commit.root import Root
from anyshard.engine.read.blocks import Block, data_blocks, header_block, sidecar_block
from anyshard.engine.read.fetch import Fetcher
from anyshard.errors import printable
from anyshard.format.manifest import DataFile, file_sizes
from anyshard.format.sidecar import BLOCK_BYTES, decode_sidecar
from anyshard.ranks.team import Team
from anyshard.storage import TRIES, Store, TransientError, Writer, locate

_WINDOW_BYTES = 64 << 20


def copy_files(team: Team, fetcher: Fetcher, files: Sequence[DataFile], to: Store | None) -> None:
    """Collective: write these files and their sidecars `to` a store, or only check them."""
    for tries in range(1, TRIES + 1):
        interrupted = _copy_once(team, fetcher, files, to, is_last=tries == TRIES)
        files = [file for file in files if interrupted & {file.path, file.sidecar_path}]
        if to is None or not team.any(bool(files)):
            return


def _copy_once(
    team: Team, fetcher: Fetcher, files: Sequence[DataFile], to: Store | None, is_last: bool
) -> set[str]:
    """Collective: returns the paths whose upload a passing fault has ended."""
    sidecars = [np.empty(file.sidecar.size, np.uint8) for file in files]
    fetcher.fetch(team, map(sidecar_block, files, sidecars))
    sizes = file_sizes(files)
    windows = _windows(
        block
        for file, data in zip(files, sidecars, strict=True)
        for block in _blocks(file, data.tobytes(), locate(fetcher.folder, file.sidecar_path))
    )
    writers: dict[str, Writer] = {}
    interrupted: set[str] = set()
    with ExitStack() as stack:

        def write_block(store: Store, block: Block) -> None:
            path, offset, size = block.extent
            if offset == 0:
                writers[path] = stack.enter_context(closing(store.create(path, sizes[path])))
            assert block.into is not None
            writers[path].write(block.into)
            if offset + size == sizes[path]:
                writers.pop(path).finish()
                stack.close()

        def write(store: Store, window: list[Block]) -> None:
            for block in window:
                try:
                    if block.extent.path not in interrupted:
                        write_block(store, block)
                except TransientError:
                    if is_last:
                        raise
                    interrupted.add(block.extent.path)
                team.watchdog.tick()

        while team.any(bool(window := next(windows, []))):
            for block in window:
                block.into = np.empty(block.extent.size, np.uint8)
            fetcher.fetch(team, window)
            if to is not None:
                team.call(partial(write, to, window), f"copying to {printable(to.location)}")
    return interrupted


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
    fetcher = Fetcher(folder, stores, lambda path: [writer[path]])
    fetcher.share_reads = False
    fetched = [file for files in theirs.values() for file in files]
    copy_files(team, fetcher, fetched, folder)
    return fetched


def _blocks(file: DataFile, sidecar: bytes, where: str) -> Iterator[Block]:
    """A data file from its first byte to its last, and then its sidecar."""
    records = decode_sidecar(sidecar, file.size - file.header.size, where)
    yield header_block(file)
    yield from data_blocks(file.path, file.header.size, records)
    yield sidecar_block(file)


def _windows(blocks: Iterator[Block]) -> Iterator[list[Block]]:
    window, size = [], 0
    for block in blocks:
        window.append(block)
        size += block.extent.size
        if size > _WINDOW_BYTES - BLOCK_BYTES:
            yield window
            window, size = [], 0
    if window:
        yield window
