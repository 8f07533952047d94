"""Copies finished data files, checking every block: to a second node, or to another tier."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from anyshard.engine.read.blocks import Block, Extent
from anyshard.engine.read.fetch import Fetcher
from anyshard.errors import printable
from anyshard.format.manifest import DataFile
from anyshard.format.sidecar import BLOCK_BYTES, decode_sidecar
from anyshard.storage import Store, Writer, locate

_WINDOW_BYTES = 64 << 20


def copy_files(files: Fetcher, records: Sequence[DataFile], to: Store | None) -> None:
    """Collective: write these files and their sidecars `to` a store, or only check them."""
    team = files.team
    sidecars = [np.empty(record.sidecar.size, np.uint8) for record in records]
    files.fetch(_sidecar(record, data) for record, data in zip(records, sidecars, strict=True))
    sizes = {
        path: n for r in records for path, n in ((r.path, r.size), (r.sidecar_path, r.sidecar.size))
    }
    windows = _windows(
        block
        for record, data in zip(records, sidecars, strict=True)
        for block in _blocks(record, data.tobytes(), locate(files.folder, record.sidecar_path))
    )
    writers: dict[str, Writer] = {}
    with ExitStack() as stack:

        def write(store: Store, window: list[Block]) -> None:
            for block in window:
                path, offset, size = block.extent
                if offset == 0:
                    writers[path] = stack.enter_context(closing(store.create(path, sizes[path])))
                assert block.into is not None
                writers[path].write(block.into)
                if offset + size == sizes[path]:
                    writers.pop(path).finish()
                    stack.close()
                team.watchdog.tick()

        while team.any(bool(window := next(windows, []))):
            for block in window:
                block.into = np.empty(block.extent.size, np.uint8)
            files.fetch(window)
            if to is not None:
                team.call(partial(write, to, window), f"copying to {printable(to.location)}")


def _sidecar(record: DataFile, into: np.ndarray | None = None) -> Block:
    extent = Extent(record.sidecar_path, 0, record.sidecar.size)
    return Block(extent, record.sidecar.checksum, "the sidecar", into)


def _blocks(record: DataFile, sidecar: bytes, where: str) -> Iterator[Block]:
    """A data file from its first byte to its last, and then its sidecar."""
    at = record.header.size
    yield Block(Extent(record.path, 0, at), record.header.checksum, "its header")
    for key, chunk in decode_sidecar(sidecar, record.size - at, where).items():
        for i, size in enumerate(chunk.block_sizes()):
            yield Block(Extent(record.path, at, size), chunk.checksums[16 * i : 16 * i + 16], key)
            at += size
    yield _sidecar(record)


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
