"""Several direct writes in flight for each file."""

import errno
import os
import random
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import anyshard
from anyshard.storage import open_store
from anyshard.storage.local.files import FileWriter
from anyshard.storage.local.inflight import WRITES_IN_FLIGHT, WriteQueue
from anyshard.storage.pages import PAGE, allocate
from support import faults, ranks

MIB = 1 << 20
DEADLINE = 60


@contextmanager
def direct(folder, pwritev):
    """A mount that takes direct I/O, whatever the test's own does, and whose writes go here."""
    with (
        faults.mounted(folder, "xfs"),
        mock.patch.object(FileWriter, "_set_direct", lambda _, on: on),
        mock.patch.object(os, "pwritev", pwritev),
    ):
        yield


class Crowd:
    """An `os.pwritev` that holds each file's writes back until enough are in flight."""

    def __init__(self):
        self.most, self._now = Counter(), Counter()
        self._changed, self._pwritev = threading.Condition(), os.pwritev

    def __call__(self, fd, buffers, offset):
        name = os.path.basename(os.readlink(f"/proc/self/fd/{fd}"))
        with self._changed:
            self._now[name] += 1
            self.most[name] = max(self.most[name], self._now[name])
            self._changed.notify_all()
            assert self._changed.wait_for(lambda: self.most[name] >= WRITES_IN_FLIGHT, DEADLINE)
        try:
            return self._pwritev(fd, buffers, offset)
        finally:
            with self._changed:
                self._now[name] -= 1


def _values():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(1023, 1022) for _ in range(12)))
    return model, torch.rand(20 * MIB)


def _save(folder, blocking):
    (model, rest), crowd = _values(), Crowd()
    state = {"model": fully_shard(model), "rest": rest}
    with direct(folder, crowd):
        if blocking:
            anyshard.save(folder / "checkpoint-1", state)
        else:
            with anyshard.Checkpointer(folder) as checkpoints:
                checkpoints.save(1, state)
    return {name.partition("-")[0]: most for name, most in crowd.most.items()}


@pytest.mark.parametrize("blocking", [False, True], ids=["from a snapshot", "from the live state"])
def test_a_save_has_four_writes_in_flight_for_each_file(tmp_path, blocking):
    assert ranks.run(2, _save, tmp_path, blocking) == [{"model": 4, "rank": 4}] * 2
    (model, rest), saved = _values(), anyshard.open(tmp_path / "checkpoint-1")
    assert np.array_equal(saved["rest"], rest)
    for name, weight in model.state_dict().items():
        assert np.array_equal(saved[f"model/{name}"], weight)


@pytest.mark.parametrize("seed", range(6))
def test_writes_may_be_short_and_end_in_any_order(tmp_path, seed):
    rng, pwritev = random.Random(seed), os.pwritev
    sizes = [rng.choice([0, 5, PAGE, 300_000, MIB, 3 * MIB + 1]) for _ in range(30)]
    expected, at = np.random.default_rng(seed).bytes(sum(sizes)), 0

    def erratic(fd, buffers, offset):
        time.sleep(random.random() / 200)
        return pwritev(fd, [b"".join(buffers)[: random.choice([100 * PAGE, 8 * MIB])]], offset)

    with (
        direct(tmp_path, erratic),
        closing(open_store(tmp_path).create("f", len(expected))) as file,
    ):
        for size in sizes:
            data = allocate(size + PAGE)[rng.choice([at % PAGE, at % PAGE, 1]) :][:size]
            data[:] = np.frombuffer(expected, np.uint8)[at : at + size]
            at += size
            if rng.random() < 0.6:
                file.write(data, release=lambda data=data: data.fill(0))
            else:
                file.write(data)
                data.fill(0)
        file.finish()
    assert (tmp_path / "f").read_bytes() == expected


def test_a_mount_may_refuse_direct_io_to_all_writes_in_flight(tmp_path):
    data, pwritev = np.frombuffer(os.urandom(12 * MIB + 1), np.uint8), os.pwritev
    together, refused = threading.Barrier(WRITES_IN_FLIGHT, timeout=DEADLINE), set()

    def refusing(fd, buffers, offset):
        if offset < 8 * MIB and offset not in refused:
            refused.add(offset)
            together.wait()
            raise OSError(errno.EINVAL, "Invalid argument")
        return pwritev(fd, buffers, offset)

    with direct(tmp_path, refusing), closing(open_store(tmp_path).create("f", len(data))) as file:
        file.write(data)
        file.finish()
    assert len(refused) == WRITES_IN_FLIGHT
    assert (tmp_path / "f").read_bytes() == data.tobytes()


@pytest.mark.parametrize("failing", [0, 2, 4, 5])
def test_one_failed_write_fails_the_file_and_none_outlives_it(tmp_path, failing):
    data, pwritev, running = np.ones(12 * MIB, np.uint8), os.pwritev, []

    def one_fails(fd, buffers, offset):
        if offset == failing * 2 * MIB:
            raise OSError(errno.ENOSPC, "No space left on device")
        running.append(threading.current_thread())
        time.sleep(0.02)
        return pwritev(fd, buffers, offset)

    with direct(tmp_path, one_fails), closing(open_store(tmp_path).create("f", len(data))) as file:
        with pytest.raises(OSError, match=r"No space.*/f"):
            file.write(data), file.finish()
        with pytest.raises(OSError, match="No space"):  # or it would pass a file with a hole
            file.finish()
    assert not any(thread.is_alive() for thread in running)
    assert (tmp_path / "f").stat().st_size < len(data)


@pytest.mark.parametrize("has_started", [False, True])
def test_an_interrupt_while_a_thread_starts_leaves_none_behind(has_started):
    queue, go, threads, start = WriteQueue(), threading.Event(), [], threading.Thread.start

    def interrupted(thread):
        if has_started:
            start(thread)
            threads.append(thread)
        raise KeyboardInterrupt

    queue.start(go.wait, None)
    with (
        mock.patch.object(threading.Thread, "start", interrupted),
        pytest.raises(KeyboardInterrupt),
    ):
        queue.start(go.wait, None)
    go.set()
    closer = threading.Thread(target=queue.close, daemon=True)
    closer.start()
    closer.join(DEADLINE)
    assert not any(thread.is_alive() for thread in (closer, *threads))


def _promote_to_a_stalled_root(folder):
    healed, stuck, pwritev = threading.Event(), set(), os.pwritev

    def stalling(fd, buffers, offset):
        if os.readlink(f"/proc/self/fd/{fd}").startswith(f"{folder}/root/"):
            stuck.add(threading.current_thread())
            healed.wait()
        return pwritev(fd, buffers, offset)

    fast = anyshard.FastTier(folder / "fast", durable_every=1)
    with (
        direct(folder, stalling),
        mock.patch.object(os, "fsync"),  # or a busy disk could use up the timeout in the fast tier
        pytest.raises(anyshard.CheckpointError, match="no progress"),
        anyshard.Checkpointer(folder / "root", fast=fast, timeout=8) as checkpoints,
    ):
        checkpoints.save(1, {"values": np.ones(12 * MIB, np.uint8)})
    healed.set()
    for thread in stuck:
        thread.join()  # so the file is closed after all
    return len(stuck)


def test_a_stalled_write_does_not_hang_the_copy_from_a_fast_tier(tmp_path):
    assert ranks.run(1, _promote_to_a_stalled_root, tmp_path)[0] >= 1
