"""Reads that bypass the page cache, under a model of that cache in which a probe fills its page."""

import errno
import json
import os
from contextlib import closing

import numpy as np
import pytest

import anyshard
from anyshard.engine.read import read_ahead
from anyshard.storage import open_store
from anyshard.storage.pages import HUGE_PAGE, PAGE, address, allocate

BATCH = 2 << 20
BATCHES = 32


class Cache:
    """Stands in for `preadv`, on any file system. It keeps the buffers of the direct reads."""

    def __init__(self, monkeypatch, pages=()):
        self.pages, self.direct, self.buffered = set(pages), [], 0
        self._direct_fds, self._open, self._preadv = set(), os.open, os.preadv
        monkeypatch.setattr(os, "open", self.open)
        monkeypatch.setattr(os, "preadv", self.preadv)

    def open(self, path, flags, *args, **keywords):
        fd = self._open(path, flags & ~os.O_DIRECT, *args, **keywords)
        (self._direct_fds.add if flags & os.O_DIRECT else self._direct_fds.discard)(fd)
        return fd

    def preadv(self, fd, buffers, offset, flags=0):
        if flags and offset // PAGE not in self.pages:
            self.pages.add(offset // PAGE)
            raise BlockingIOError(errno.EAGAIN, "not cached")
        if fd in self._direct_fds:
            self.direct.append(arrays := list(map(np.asarray, buffers)))
            edges = [n for b in arrays if len(b) for n in (address(b), len(b))]
            assert not any(n % PAGE for n in (offset, *edges))
        elif not flags:
            self.buffered += 1
        return self._preadv(fd, buffers, offset)


def read_through(folder):
    buffer = allocate(BATCH)
    with closing(open_store(folder).open("file", once=True)) as reader:
        for offset in range(0, reader.size, BATCH):
            reader.read_into(offset, [buffer])


@pytest.fixture
def sparse(tmp_path):
    with open(tmp_path / "file", "wb") as file:
        file.truncate(BATCHES * BATCH)
    return tmp_path


def test_the_probes_of_earlier_reads_do_not_make_a_file_look_cached(sparse, monkeypatch):
    cache = Cache(monkeypatch)
    for _ in range(4):
        read_through(sparse)
    assert cache.buffered <= 4  # of 128. A file's first probe may meet an earlier one by chance.
    assert len(cache.pages) <= 4 * BATCHES / 8  # each was a request to the disk


def test_a_half_cached_file_is_read_directly(sparse, monkeypatch):
    cache = Cache(monkeypatch, range(0, BATCHES * BATCH // PAGE, 2))
    for _ in range(4):
        read_through(sparse)
    assert cache.buffered <= 40  # of 128: 4 are expected, and 64 with one probe for each read


def test_a_cached_file_is_read_from_the_cache(sparse, monkeypatch):
    cache = Cache(monkeypatch, range(BATCHES * BATCH // PAGE))
    read_through(sparse)
    assert (cache.direct, cache.buffered) == ([], BATCHES)


@pytest.mark.parametrize("start", [0, 1, PAGE - 1, PAGE])
@pytest.mark.parametrize("stop", [1 << 20, (1 << 20) + 1, (1 << 20) + 7])
def test_direct_reads_fill_a_lined_up_buffer_and_nothing_else(tmp_path, monkeypatch, start, stop):
    data = np.random.default_rng(0).bytes((1 << 20) + 7)
    (tmp_path / "file").write_bytes(data)
    cache, memory = Cache(monkeypatch), allocate(2 << 20)
    with closing(open_store(tmp_path).open("file", once=True)) as reader:
        reader.read_into(start, [memory[start:stop]])
    assert memory.tobytes() == bytes(start) + data[start:stop] + bytes(len(memory) - stop)
    [buffers] = cache.direct
    assert any(np.shares_memory(buffer, memory) for buffer in buffers) and not cache.buffered


@pytest.mark.parametrize("ahead", [0, 16 << 20])
def test_a_cold_load_reads_into_huge_pages(tmp_path, monkeypatch, ahead):
    monkeypatch.setattr(read_ahead, "AHEAD_BYTES", ahead)
    buffers = []

    def noted(size):
        buffers.append(allocate(size))
        return buffers[-1]

    monkeypatch.setattr(read_ahead, "allocate", noted)

    def state(fill):
        fields = {"moment": (300_001,), "step": ()}
        return {
            f"{number}.{field}": np.full(shape, fill * number, np.float32)
            for number in range(20)
            for field, shape in fields.items()
        }

    anyshard.save(tmp_path, state(1))
    cache, loaded = Cache(monkeypatch), state(0)
    anyshard.load(tmp_path, loaded)
    np.testing.assert_equal(loaded, state(1))
    assert cache.direct and cache.buffered <= 6  # the manifest, the header and the sidecar too
    for _, body, _ in cache.direct:  # the buffer that is read ahead into takes several reads
        whole = next((buffer for buffer in buffers if np.shares_memory(buffer, body)), body)
        assert address(whole) % HUGE_PAGE <= PAGE


def test_scalars_lie_together_so_that_one_read_gets_them(tmp_path):
    state = {f"{n}.{size}": np.ones(size, np.float32) for n in range(9) for size in (1, 5)}
    anyshard.save(tmp_path, state)
    [sidecar] = tmp_path.glob("state/*.sums.json")
    shards = [shard for shard in json.loads(sidecar.read_text()).values() if shard["shape"] == [1]]
    assert np.diff([shard["start"] for shard in shards]).tolist() == [4] * 8
