"""Compresses a state file's pieces with no memory beyond the snapshot.

The header needs every size first. So a piece that is in the snapshot is encoded over itself, and
one that is streamed is encoded twice.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from anyshard.engine.save.snapshot import Snapshot, StagedShard
from anyshard.format import codecs
from anyshard.format.dtypes import Array
from anyshard.format.sidecar import BLOCK_BYTES, ShardRecord
from anyshard.ranks.watchdog import Watchdog


def _blocks(arrays: Iterable[Array]) -> Iterator[Array]:
    rest = np.empty(0, np.uint8)
    for array in arrays:
        if len(rest):
            head = BLOCK_BYTES - len(rest)
            rest, array = np.concatenate([rest, array[:head]]), array[head:]
            if len(rest) < BLOCK_BYTES:
                continue
            yield rest
        whole = len(array) - len(array) % BLOCK_BYTES
        yield from (array[at : at + BLOCK_BYTES] for at in range(0, whole, BLOCK_BYTES))
        rest = array[whole:].copy()
    if len(rest):
        yield rest


def compressed(
    snapshot: Snapshot,
    slots: Sequence[StagedShard],
    chunks: Mapping[str, ShardRecord],
    watch: Watchdog,
) -> Iterator[Array]:
    """Fill in the lengths of the chunks that have a codec, and return the file's data."""

    def encoded(slot: StagedShard, codec: str) -> Iterator[Array]:
        for block in _blocks(snapshot.stream([slot])):
            watch.tick("compressing")
            yield codecs.encode(codec, slot.dtype, block)

    for slot in slots:
        chunk, at = chunks[slot.piece.key], slot.start
        if chunk.codec is not None:
            chunk.lengths = []
            for block in encoded(slot, chunk.codec):
                chunk.lengths.append(len(block))
                if slot.start >= 0:
                    snapshot.memory[at : at + len(block)] = block
                    at += len(block)

    def data() -> Iterator[Array]:
        for slot in slots:
            chunk = chunks[slot.piece.key]
            if chunk.codec is None:
                yield from snapshot.stream([slot])
            elif slot.start >= 0:
                yield snapshot.memory[slot.start : slot.start + chunk.nbytes]
            else:
                yield from encoded(slot, chunk.codec)

    return data()
