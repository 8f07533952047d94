"""Compresses a state file's shards with no memory beyond the snapshot.

The header needs every size first. So a shard that is in the snapshot is encoded over itself, and
one that is streamed is encoded twice.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from anyshard.engine.save.snapshot import Snapshot, StagedShard
from anyshard.errors import CheckpointError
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
    shards: Sequence[StagedShard],
    records: Mapping[str, ShardRecord],
    watchdog: Watchdog,
) -> Iterator[Array]:
    """Fill in the lengths of the records that have a codec, and return the file's data.

    It may be called again for the same snapshot, when the file has to be written again.
    """

    def encoded(shard: StagedShard, codec: str) -> Iterator[Array]:
        for block in _blocks(snapshot.stream([shard])):
            watchdog.tick("compressing")
            yield codecs.encode(codec, shard.dtype, block)

    for shard in shards:
        record, at = records[shard.planned.key], shard.start
        if shard.lengths is not None:
            if len(shard.lengths) * BLOCK_BYTES < shard.nbytes:  # its bytes are now of two kinds
                raise CheckpointError("compressing was interrupted, so nothing was saved")
            record.lengths = shard.lengths
        elif record.codec is not None:
            record.lengths = []
            for block in encoded(shard, record.codec):
                record.lengths.append(len(block))
                if shard.start >= 0:
                    snapshot.memory[at : at + len(block)] = block
                    shard.lengths, at = record.lengths, at + len(block)

    def data() -> Iterator[Array]:
        for shard in shards:
            record = records[shard.planned.key]
            if record.codec is None:
                yield from snapshot.stream([shard])
            elif shard.start >= 0:
                yield snapshot.memory[shard.start : shard.start + record.nbytes]
            else:
                yield from encoded(shard, record.codec)

    return data()
