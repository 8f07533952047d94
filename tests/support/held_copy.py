"""Holds the background copy of an overlapped save before its last batch."""

import threading
from contextlib import ExitStack, contextmanager
from unittest import mock

from anyshard.engine.save import snapshot, write
from anyshard.engine.save.progress import CopyProgress

PATIENCE = 60  # seconds that no test expects to reach


def small_batches():
    """Within this, even a small state is planned with several batches."""
    return mock.patch.object(snapshot, "_BATCH_BYTES", 1)


def batches_of(checkpoints):
    """Those of the last save, which the next uses again."""
    return checkpoints._saver.stager.staged.snapshot.batches


class HeldCopy:
    """What the writers have done so far, and the gate that the copy waits at."""

    def __init__(self):
        self.hashed = 0  # bytes, each of which goes straight to a file's writer
        self.is_holding, self.gate = threading.Event(), threading.Event()
        self.writer_is_waiting = threading.Event()

    def wait_for_writer(self):
        """Until a state file's writer has taken all that it may."""
        assert self.is_holding.wait(PATIENCE)
        assert self.writer_is_waiting.wait(PATIENCE), "no writer waits for the copy"


@contextmanager
def holding(checkpoints):
    """Around a later save. The gate opens at the end of the block."""
    held, batches = HeldCopy(), batches_of(checkpoints)
    start, wait_for, update = (
        snapshot._start_copies,
        CopyProgress.wait_for,
        write.BlockHasher.update,
    )
    lock = threading.Lock()
    assert len(batches) > 3

    def start_at_gate(shards):
        if shards is batches[-1]:
            held.is_holding.set()
            held.gate.wait(2 * PATIENCE)
            held.gate.set()  # for a test to see, if nobody had opened it
        return start(shards)

    def note_wait(progress, stage):
        if stage in (len(batches) - 1, len(batches)):  # an accelerator's copies are a batch behind
            held.writer_is_waiting.set()
        wait_for(progress, stage)

    def count(hasher, data):
        update(hasher, data)
        with lock:
            held.hashed += len(data)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(snapshot, "_start_copies", start_at_gate))
        stack.enter_context(mock.patch.object(CopyProgress, "wait_for", note_wait))
        stack.enter_context(mock.patch.object(write.BlockHasher, "update", count))
        stack.callback(held.gate.set)
        yield held
