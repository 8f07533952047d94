"""A load reads its first blocks while it matches, and nothing else about it changes."""

import errno
import os
import threading
from collections import Counter
from contextlib import closing, contextmanager

import numpy as np
import pytest

import anyshard
from anyshard.engine.read import read_ahead
from anyshard.ranks.team import Team
from anyshard.run import loading
from anyshard.run.loading import LoadOptions, load_newest
from anyshard.run.sources import resolve
from anyshard.state.restore.plan import RestorePlan
from anyshard.storage.local.files import FileReader, OnceReader
from anyshard.storage.local.store import LocalStore
from support import ranks, threads

DEADLINE = 60
SHAPE = (256, 256)
TENSOR = 4 * 256 * 256
AHEAD = 4 * TENSOR
NAMES = [f"w{number:02}" for number in range(12)]
VALUES = {
    name: np.arange(256 * 256, dtype=np.float32).reshape(SHAPE) + number
    for number, name in enumerate(NAMES)
}


class Reads:
    """Notes the reads of data files. `before` is called first, and may wait or raise."""

    def __init__(self, monkeypatch):
        self.ranges, self.before, self._changed = [], lambda: None, threading.Condition()
        monkeypatch.setattr(OnceReader, "_is_cold", lambda *_: False)
        monkeypatch.setattr(FileReader, "is_cached", lambda *_: False)
        read_into = FileReader.read_into

        def noted(reader, offset, buffers):
            is_data = offset and reader._path.endswith(".safetensors")
            if is_data:
                self.before()
            read_into(reader, offset, buffers)
            with self._changed:
                self.ranges.append((reader._path, offset, sum(map(len, buffers)), is_data))
                self._changed.notify_all()

        monkeypatch.setattr(FileReader, "read_into", noted)

    @property
    def data_bytes(self):
        return sum(size for _, _, size, is_data in self.ranges if is_data)

    def bytes_by_file(self):
        totals = Counter()
        for path, _, size, _ in self.ranges:
            totals[path] += size
        return totals

    def wait_for(self, size):
        with self._changed:
            assert self._changed.wait_for(lambda: self.data_bytes >= size, DEADLINE)


@pytest.fixture
def reads(monkeypatch):
    monkeypatch.setattr(read_ahead, "AHEAD_BYTES", AHEAD)
    return Reads(monkeypatch)


@pytest.fixture
def saved(tmp_path):
    anyshard.save(tmp_path, VALUES)
    return tmp_path


def zeros(dtype=np.float32):
    return {name: np.zeros(SHAPE, dtype) for name in NAMES}


def is_untouched(state):
    return not any(array.any() for array in state.values())


def readers():
    return [thread for thread in threading.enumerate() if thread.name == "anyshard-read-ahead"]


def open_files(folder):
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return [link for link in links if link.startswith(str(folder))]


def before_last_match(monkeypatch, action):
    fill = RestorePlan.fill

    def hooked(plan, name, *args, **keywords):
        if name == NAMES[-1]:
            action()
        fill(plan, name, *args, **keywords)

    monkeypatch.setattr(RestorePlan, "fill", hooked)


def finish_reading_ahead():
    for thread in readers():
        thread.join(DEADLINE)
        assert not thread.is_alive()


def load(team, path, state, share_reads=None):
    options = LoadOptions(
        strict=True, cast=False, rename=None, transpose=None, share_reads=share_reads, only=None
    )
    with team.together("load"):
        return load_newest(team, resolve(team, path), state, options)


@contextmanager
def hanging(reads):
    """Reads of data hang within the block. Gives an event that says that one does."""
    began, wake = threading.Event(), threading.Event()

    def hang():
        began.set()
        wake.wait(DEADLINE)

    reads.before = hang
    try:
        yield began
    finally:
        wake.set()
    finish_reading_ahead()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_buffer_fills_during_matching_and_the_state_does_not(saved, reads, monkeypatch, dtype):
    state, seen = zeros(dtype), []

    def look():
        reads.wait_for(AHEAD)
        finish_reading_ahead()
        seen.append((reads.data_bytes, is_untouched(state)))

    before_last_match(monkeypatch, look)
    anyshard.load(saved, state)
    assert seen == [(AHEAD, True)]
    np.testing.assert_equal(state, VALUES)
    [data], [sidecar] = saved.glob("state/*.safetensors"), saved.glob("state/*.sums.json")
    for file in (data, sidecar):
        assert reads.bytes_by_file()[str(file)] == file.stat().st_size
    assert not readers() and not open_files(saved)


@pytest.mark.parametrize(("remote", "early"), [(False, 0), (True, AHEAD)])
def test_a_local_file_that_is_cached_is_not_read_ahead(saved, reads, monkeypatch, remote, early):
    monkeypatch.setattr(FileReader, "is_cached", lambda *_: True)
    monkeypatch.setattr(LocalStore, "remote", remote)
    state, seen = zeros(), []
    before_last_match(monkeypatch, lambda: (finish_reading_ahead(), seen.append(reads.data_bytes)))
    anyshard.load(saved, state)
    np.testing.assert_equal(state, VALUES)
    assert seen == [early]


@pytest.mark.parametrize(
    ("code", "expected"), [(None, True), (errno.EAGAIN, False), (errno.EOPNOTSUPP, True)]
)
def test_the_cache_is_probed_within_the_range(saved, monkeypatch, code, expected):
    def preadv(fd, buffers, offset, flags):
        assert flags == os.RWF_NOWAIT and 5 <= offset < 8
        if code is not None:
            raise OSError(code, os.strerror(code))

    with closing(FileReader(str(saved / "anyshard.json"))) as reader:
        monkeypatch.setattr(os, "preadv", preadv)
        assert reader.is_cached(5, 3) is expected


def test_the_other_reads_do_not_wait_for_the_early_ones(saved, reads, monkeypatch):
    state, is_matched, waiting = zeros(), threading.Event(), threading.Semaphore(0)

    def hold_early_reads():
        if not is_matched.is_set():
            waiting.release()
            reads.wait_for(len(NAMES) * TENSOR - AHEAD)

    def when_four_are_in_flight():
        assert all(waiting.acquire(timeout=DEADLINE) for _ in range(4))
        is_matched.set()

    reads.before = hold_early_reads
    before_last_match(monkeypatch, when_four_are_in_flight)
    anyshard.load(saved, state)
    np.testing.assert_equal(state, VALUES)
    assert reads.data_bytes == len(NAMES) * TENSOR


def test_a_tensor_larger_than_the_buffer_is_read_ahead_in_part(tmp_path, reads, monkeypatch):
    values = {"large": np.arange(1 << 20, dtype=np.float32), NAMES[-1]: np.ones(3)}
    state, seen = {name: np.zeros_like(array) for name, array in values.items()}, []
    anyshard.save(tmp_path, values)
    before_last_match(monkeypatch, lambda: (finish_reading_ahead(), seen.append(reads.data_bytes)))
    anyshard.load(tmp_path, state)
    np.testing.assert_equal(state, values)
    assert seen == [AHEAD] and reads.data_bytes == (4 << 20) + 24


@pytest.mark.parametrize("compress", [None, "lossless"])
def test_a_renamed_part_reads_the_same_bytes_as_without(tmp_path, reads, monkeypatch, compress):
    anyshard.save(tmp_path, VALUES, compress=compress)
    totals = []
    for size in (AHEAD, 0):
        monkeypatch.setattr(read_ahead, "AHEAD_BYTES", size)
        reads.ranges.clear()
        state = {f"v{name[1:]}": np.zeros(SHAPE, np.float32) for name in NAMES[1::2]}
        anyshard.load(tmp_path, state, rename={"^w": "v"})
        np.testing.assert_equal(list(state.values()), [VALUES[name] for name in NAMES[1::2]])
        totals.append(reads.bytes_by_file())
    assert totals[0] == totals[1]


def pieces(layout, rank, size, values):
    def piece(array):
        if layout == "whole":
            return array.copy()
        axis = ("rows", "columns").index(layout)
        offset = [rank * 256 // size if dim == axis else 0 for dim in range(2)]
        return anyshard.Piece(np.split(array, size, axis)[rank].copy(), shape=SHAPE, offset=offset)

    return {name: piece(array) for name, array in values.items()}


def arrays_of(state):
    return {name: getattr(value, "tensor", value) for name, value in state.items()}


def _save_rows(path):
    import torch.distributed as dist

    anyshard.save(path, pieces("rows", dist.get_rank(), 2, VALUES))


@pytest.fixture(scope="module")
def by_rows(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows")
    ranks.run(2, _save_rows, path)
    return path


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize(
    ("layout", "size"), [("rows", 2), ("rows", 4), ("columns", 2), ("whole", 2)]
)
def test_ranks_read_no_more_and_meet_no_more(by_rows, reads, monkeypatch, layout, size, share):
    starts, start = [], read_ahead.ReadAhead.start
    monkeypatch.setattr(read_ahead.ReadAhead, "start", lambda *a: starts.append(start(*a)))

    def rank(team):
        state = pieces(layout, team.rank, size, zeros())
        load(team, by_rows, state, share)
        expected = pieces(layout, team.rank, size, VALUES)
        np.testing.assert_equal(arrays_of(state), arrays_of(expected))
        return team.rounds_met

    costs = []
    for ahead in (2 * TENSOR, 0):
        monkeypatch.setattr(read_ahead, "AHEAD_BYTES", ahead)
        reads.ranges.clear()
        costs.append((max(threads.run(size, rank)), reads.bytes_by_file()))
    assert costs[0][0] <= costs[1][0] and costs[0][1] == costs[1][1]
    # With shared reads, only a rank that wants its own shards back knows that it will read them.
    assert len(starts) == (size if not share or (layout, size) == ("rows", 2) else 0)


def test_a_refused_load_leaves_nothing_behind(saved, reads, monkeypatch):
    state = zeros() | {NAMES[-1]: np.zeros(3, np.float32)}
    began, stopped, stop = threading.Event(), threading.Event(), read_ahead.ReadAhead.stop
    reads.before = lambda: (began.set(), stopped.wait(DEADLINE))
    before_last_match(monkeypatch, lambda: began.wait(DEADLINE))
    monkeypatch.setattr(read_ahead.ReadAhead, "stop", lambda *a: (stopped.set(), stop(*a)))
    with pytest.raises(anyshard.StateMismatchError, match="nothing was loaded"):
        anyshard.load(saved, state)
    assert began.is_set() and is_untouched(state) and reads.data_bytes <= AHEAD
    assert not readers() and not open_files(saved)


def test_a_refusal_does_not_wait_for_a_read_that_hangs(saved, reads, monkeypatch):
    state = zeros() | {NAMES[-1]: np.zeros(3, np.float32)}
    monkeypatch.setattr(read_ahead, "_PATIENCE", 0)
    with hanging(reads) as began:
        before_last_match(monkeypatch, lambda: began.wait(DEADLINE))
        with pytest.raises(anyshard.StateMismatchError):
            anyshard.load(saved, state)
        assert readers()
    assert is_untouched(state) and not open_files(saved)


def test_an_early_read_that_hangs_times_out_and_never_reaches_the_state(saved, reads, monkeypatch):
    state, team, read = {name: zeros()[name] for name in NAMES[:4]}, Team(), RestorePlan.read

    def hurried(*args):
        assert began.wait(DEADLINE)
        team.watchdog.timeout = threads.SHORT
        read(*args)

    monkeypatch.setattr(RestorePlan, "read", hurried)
    others = set(threading.enumerate())
    with hanging(reads) as began, pytest.raises(anyshard.CheckpointError, match="no progress"):
        load(team, saved, state)
    for thread in set(threading.enumerate()) - others:
        thread.join(DEADLINE)
    assert is_untouched(state) and not open_files(saved)


def test_a_load_that_timed_out_reads_nothing_that_was_left_unread(saved, reads, monkeypatch):
    state, team, read = {name: zeros()[name] for name in NAMES[:4]}, Team(), RestorePlan.read
    began, wake, read_batch = threading.Event(), threading.Event(), read_ahead.ReadAhead._read

    def late(ahead, batch):
        if ahead.planned.is_set():
            began.set()
            wake.wait(DEADLINE)
        read_batch(ahead, batch)

    def hurried(*args):
        assert began.wait(DEADLINE)
        team.watchdog.timeout = threads.SHORT
        read(*args)

    monkeypatch.setattr(read_ahead.ReadAhead, "_read", late)
    monkeypatch.setattr(RestorePlan, "read", hurried)
    others = set(threading.enumerate())
    with pytest.raises(anyshard.CheckpointError, match="no progress"):
        load(team, saved, state)
    left_behind = [t for t in threading.enumerate() if t not in others and t.is_alive()]
    wake.set()
    for thread in left_behind:
        thread.join(DEADLINE)
    assert reads.data_bytes == 0 and not open_files(saved)


@pytest.mark.parametrize("part", ["header", "sidecar", "data"])
def test_damage_that_is_read_ahead_is_reported_and_not_loaded(saved, reads, monkeypatch, part):
    [file] = saved.glob("state/*.sums.json" if part == "sidecar" else "state/*.safetensors")
    data = bytearray(file.read_bytes())
    data[-len(NAMES) * TENSOR if part == "data" else 20] ^= 1
    file.write_bytes(data)
    state = zeros()
    before_last_match(monkeypatch, finish_reading_ahead)
    with pytest.raises(anyshard.CorruptCheckpointError, match=f"{file.name} is damaged"):
        anyshard.load(saved, state)
    assert not state[NAMES[0]].any() and (part == "data" or is_untouched(state))
    assert not readers() and not open_files(saved)


def test_a_failed_early_read_is_the_loads_error(saved, reads, monkeypatch):
    """A store that has used up its retries is not asked for the same bytes again."""

    def fail():
        raise OSError("the disk is down")

    def repair():
        finish_reading_ahead()
        reads.before = lambda: None

    reads.before = fail
    before_last_match(monkeypatch, repair)
    with pytest.raises(anyshard.CheckpointError, match=r"could not read .* the disk is down"):
        anyshard.load(saved, zeros())
    assert not readers() and not open_files(saved)


def test_what_the_thread_left_unread_is_read_later(saved, reads, monkeypatch):
    def fail():
        raise MemoryError

    def check_fit(*args, real=loading.check_fit):
        finish_reading_ahead()
        reads.before = lambda: None
        return real(*args)

    state, reads.before = zeros(), fail
    monkeypatch.setattr(loading, "check_fit", check_fit)
    anyshard.load(saved, state)
    np.testing.assert_equal(state, VALUES)
    assert reads.data_bytes == len(NAMES) * TENSOR
