"""A `Source` need not be files: a whole load runs from one that has no store."""

import numpy as np
import pytest

from anyshard import CorruptCheckpointError, Piece, StateMismatchError
from anyshard.engine.read.source import Entry, Source, StoredShard
from anyshard.format import values
from anyshard.format.schema import digest
from anyshard.layout import Box
from anyshard.ranks.team import Team
from anyshard.run.loading import LoadOptions, load_newest
from anyshard.run.sources import Candidate

WEIGHT = np.arange(24, dtype=np.float32).reshape(6, 4)


class MemorySource(Source):
    """`weight` in two shards, as byte strings, and a plain value."""

    def __init__(self, path, step=7):
        self.path, self.step = path, step
        self.entries = {"weight": Entry("float32", WEIGHT.shape), "epoch": Entry("value", ())}
        self.blobs = {"top": WEIGHT[:3].tobytes(), "bottom": WEIGHT[3:].tobytes()}
        self.shards = {
            "epoch": [StoredShard.of_value(values.encode(3, "epoch"))],
            "weight": [
                StoredShard(Box((row, 0), (3, 4)), "float32", key, 0, digest(self.blobs[key]))
                for row, key in ((0, "top"), (3, "bottom"))
            ],
        }

    def locate(self, team, queries):
        return [self.shards[query.name] for query in queries]

    def fetch(self, team, blocks):
        for block in blocks:
            key, offset, size = block.extent
            if not block.accept(np.frombuffer(self.blobs[key], np.uint8, size, offset)):
                raise CorruptCheckpointError(block.problem)


def load(state, *sources):
    options = LoadOptions(
        strict=True, cast=False, rename=None, transpose=None, share_reads=True, only=None
    )
    candidates = [Candidate(source.path, lambda source=source: source) for source in sources]
    return load_newest(Team(), candidates, state, options)


def test_it_reshards_and_widens():
    part = np.zeros((3, 2), np.float64)
    state = {"weight": Piece(part, shape=WEIGHT.shape, offset=(2, 1)), "epoch": 0}
    report = load(state, MemorySource("memory"))
    assert (report.path, report.step, state["epoch"]) == ("memory", 7, 3)
    assert np.array_equal(part, WEIGHT[2:5, 1:3])


def test_a_damaged_one_is_passed_over():
    damaged, state = MemorySource("new", step=8), {"weight": np.zeros_like(WEIGHT)}
    damaged.blobs["bottom"] = bytes(48)
    report = load(state, damaged, MemorySource("old"))
    assert (report.step, report.skipped) == (7, ["new"])
    assert np.array_equal(state["weight"], WEIGHT)


def test_nothing_is_touched_unless_everything_fits():
    state = {"weight": np.zeros_like(WEIGHT), "epoch": 0, "bias": np.zeros(2)}
    with pytest.raises(StateMismatchError, match="the checkpoint lacks bias"):
        load(state, MemorySource("memory"))
    assert state["epoch"] == 0
    assert not state["weight"].any()
