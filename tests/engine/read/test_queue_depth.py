"""Storage with latency gets many requests at once. Each read waits until enough are in flight."""

import threading

import numpy as np
import pytest

from anyshard.engine.read.blocks import Block, Extent
from anyshard.engine.read.fetch import Fetcher
from anyshard.format.schema import digest
from support import threads

DEADLINE = 60
BLOCK = 64 << 10
DATA = np.random.default_rng(0).integers(256, size=128 * BLOCK, dtype=np.uint8)


class Mount:
    """A remote store with one file, and that file's reader."""

    location, readers, remote = "mount", 4, True

    def __init__(self, depth):
        self._depth, self._reads = depth, 0
        self._changed = threading.Condition()

    def open(self, path, once=False):
        return self

    def read_into(self, offset, buffers):
        with self._changed:
            self._reads += 1
            self._changed.notify_all()
            assert self._changed.wait_for(lambda: self._reads >= self._depth, DEADLINE)
        [buffer] = buffers
        buffer[:] = DATA[offset : offset + len(buffer)]

    def close(self):
        pass


@pytest.mark.parametrize(("size", "depth"), [(1, 8), (2, 16)], ids=["own", "shared"])
def test_blocks_that_lie_apart_are_read_side_by_side(size, depth):
    def rank(team):
        stored = {at: DATA[at : at + BLOCK] for at in range(0, len(DATA), 2 * BLOCK)}
        blocks = [
            Block(Extent("file", at, BLOCK), digest(data), "w", into=np.zeros_like(data))
            for at, data in stored.items()
        ]
        Fetcher(Mount(depth)).fetch(team, blocks)
        np.testing.assert_equal([block.into for block in blocks], list(stored.values()))

    threads.run(size, rank)
