"""Fetching blocks, from a rank's own disk and relayed by others, against the files' bytes."""

import random
from collections import Counter, defaultdict

import numpy as np
import pytest

from anyshard.engine.read import fetch, relay
from anyshard.engine.read.blocks import Block, BlockReader, Extent
from anyshard.engine.read.fetch import Fetcher
from anyshard.errors import CheckpointError, CorruptCheckpointError
from anyshard.format.schema import digest
from support import threads
from support.threads import Job

BLOCK = 32


@pytest.fixture(autouse=True)
def small_rounds(monkeypatch):
    monkeypatch.setattr(relay, "BATCH_BYTES", 2 * BLOCK)
    monkeypatch.setattr(relay, "_READ_BYTES", 4 * BLOCK)
    monkeypatch.setattr(relay, "_SEND_BYTES", 6 * BLOCK)
    monkeypatch.setattr(fetch, "BATCH_BYTES", 2 * BLOCK)


class Disk:
    """The part of a store that fetching uses, in memory. It notes each extent that is read."""

    location, readers, remote = "disk", 2, False

    def __init__(self, files):
        self.files, self.reads, self.down = dict(files), [], False

    def open(self, path, once=False):
        if self.down:
            raise OSError("the disk is down")
        if path not in self.files:
            raise FileNotFoundError(path)
        return OpenFile(self, path)


class OpenFile:
    def __init__(self, disk, path):
        self.disk, self.path = disk, path

    def read_into(self, offset, buffers):
        for buffer in buffers:
            data = self.disk.files[self.path][offset : offset + len(buffer)]
            if len(data) < len(buffer):
                raise EOFError
            buffer[:] = data
            self.disk.reads.append(Extent(self.path, offset, len(buffer)))
            offset += len(buffer)

    def close(self):
        pass


class Checkpoint:
    """Random files, cut into blocks of random sizes."""

    def __init__(self, rng):
        self.files, self.extents = {}, []
        for path in "abc":
            offset = 0
            for size in [rng.randint(1, BLOCK) for _ in range(rng.randint(1, 10))]:
                self.extents.append(Extent(path, offset, size))
                offset += size
            self.files[path] = np.frombuffer(rng.randbytes(offset), np.uint8)

    def bytes_of(self, extent, files=None):
        return (files or self.files)[extent.path][extent.offset :][: extent.size]

    def blocks(self, extents):
        return [
            Block(e, checksum=digest(self.bytes_of(e)), name="w", into=np.zeros(e.size, np.uint8))
            for e in extents
        ]

    def sample(self, rng):
        return rng.sample(self.extents, rng.randint(0, len(self.extents)))

    def is_intact(self, extent, disk):
        return extent.path in disk.files and np.array_equal(
            self.bytes_of(extent, disk.files), self.bytes_of(extent)
        )

    def check(self, blocks):
        for block in blocks:
            assert block.problem is None
            assert np.array_equal(block.into, self.bytes_of(block.extent))


def damage(rng, disk, path):
    data = disk.files[path].copy()
    at = rng.randrange(len(data))
    data[at] ^= 1
    disk.files[path] = data


def fetch_on_ranks(checkpoint, disks, wanted, share=False):
    """Each rank has a disk, and its peers are the other ranks that have the file."""

    def rank(team):
        def peers(path):
            return [r for r, disk in enumerate(disks) if r != team.rank and path in disk.files]

        disk, blocks = disks[team.rank], checkpoint.blocks(wanted[team.rank])
        copies = {path: [disk] if path in disk.files else [] for path in checkpoint.files}
        fetcher = Fetcher(disk, copies, peers)
        fetcher.share_reads = share and team.rank == 0  # one rank's wish is enough
        with team.together("load"):
            fetcher.fetch(team, blocks)
        checkpoint.check(blocks)

    return Job(len(disks)).outcomes(rank)


@pytest.mark.parametrize("seed", range(30))
def test_blocks_arrive_exactly_if_some_rank_has_them_intact(seed):
    rng = random.Random(seed)
    checkpoint, size = Checkpoint(rng), rng.randint(1, 4)
    disks = [Disk({}) for _ in range(size)]
    for path, data in checkpoint.files.items():
        for disk in rng.sample(disks, 0 if rng.random() < 0.05 else rng.randint(1, size)):
            disk.files[path] = data
            if rng.random() < 0.3:
                damage(rng, disk, path)
    wanted = [checkpoint.sample(rng) for _ in disks]
    outcomes = fetch_on_ranks(checkpoint, disks, wanted, share=rng.random() < 0.5)
    if all(any(checkpoint.is_intact(e, disk) for disk in disks) for es in wanted for e in es):
        assert outcomes == [None] * size
    else:
        assert {type(error) for error in outcomes} == {CorruptCheckpointError}
        assert len({str(error) for error in outcomes}) == 1


@pytest.mark.parametrize("seed", range(8))
def test_with_shared_reads_a_block_is_read_once_in_each_cohort(seed, monkeypatch):
    monkeypatch.setattr(fetch, "_COHORT", 3)
    rng = random.Random(seed)
    checkpoint = Checkpoint(rng)
    disks = [Disk(checkpoint.files) for _ in range(rng.randint(2, 5))]
    wanted = [checkpoint.sample(rng) for _ in disks]
    assert fetch_on_ranks(checkpoint, disks, wanted, share=True) == [None] * len(disks)
    for cohort in (slice(0, 3), slice(3, 6)):
        reads = Counter(extent for disk in disks[cohort] for extent in disk.reads)
        assert reads == Counter({extent for extents in wanted[cohort] for extent in extents})


@pytest.mark.parametrize("reader", [0, 1])
def test_a_disk_that_is_down_is_not_reported_as_damage(reader):
    checkpoint = Checkpoint(random.Random(0))
    disks = [Disk(checkpoint.files), Disk({})]
    disks[0].down = True
    wanted = [checkpoint.extents if rank == reader else [] for rank in range(2)]
    for error in fetch_on_ranks(checkpoint, disks, wanted):
        assert type(error) is CheckpointError and f"rank {reader} could not read" in str(error)


def test_a_file_that_is_cut_short_is_damage():
    checkpoint = Checkpoint(random.Random(0))
    disk = Disk({path: data[:-1] for path, data in checkpoint.files.items()})
    [error] = fetch_on_ranks(checkpoint, [disk], [checkpoint.extents])
    assert type(error) is CorruptCheckpointError and "cut short" in str(error)


@pytest.mark.parametrize("seed", range(10))
def test_a_relay_reads_each_block_once_and_sends_bounded_messages(seed):
    rng = random.Random(seed)
    checkpoint, size = Checkpoint(rng), rng.randint(2, 4)
    disks, job = [Disk(checkpoint.files) for _ in range(size)], Job(size)
    asked = [[sorted(checkpoint.sample(rng)) for _ in disks] for _ in disks]  # by client and server

    def rank(team):
        asks = {peer: checkpoint.blocks(es) for peer, es in enumerate(asked[team.rank]) if es}
        with team.together("load"):
            relay.relay(team, BlockReader(defaultdict(lambda: [disks[team.rank]])), asks)
        for blocks in asks.values():
            checkpoint.check(blocks)

    job.results(rank)
    for server, disk in enumerate(disks):
        assert sorted(disk.reads) == sorted({e for client in asked for e in client[server]})
    for _, name, arguments in job.calls:
        if name == "transport.send":  # besides the blocks, a message has a status byte for each
            assert len(arguments[1]) <= 4 * BLOCK + len(checkpoint.extents)


def test_an_error_in_using_a_block_lets_the_relay_finish_and_leaves_the_team_usable():
    checkpoint = Checkpoint(random.Random(0))
    disk = Disk(checkpoint.files)

    def rank(team):
        blocks = checkpoint.blocks(checkpoint.extents)
        if team.rank == 1:
            blocks[0].uses.append(lambda _: 1 / 0)
        with pytest.raises(CheckpointError, match="ZeroDivisionError"), team.together():
            relay.relay(team, BlockReader(defaultdict(lambda: [disk])), {1 - team.rank: blocks})
        checkpoint.check(blocks[1:])

    threads.run(2, rank)
