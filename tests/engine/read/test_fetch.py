"""Fetching blocks, from a rank's own disk and relayed by others, against the files' bytes."""

import random
from collections import Counter, defaultdict
from unittest import mock

import numpy as np
import pytest

from anyshard.engine.read import fetch, messages, parcels, relay, schedule, sharing
from anyshard.engine.read.blocks import Block, BlockReader, Extent
from anyshard.engine.read.fetch import Fetcher
from anyshard.errors import CheckpointError, CorruptCheckpointError
from anyshard.format.schema import digest
from support import threads
from support.threads import Job

BLOCK = 32


@pytest.fixture(autouse=True)
def small_rounds(monkeypatch):
    for module in (fetch, sharing):
        monkeypatch.setattr(module, "BATCH_BYTES", 2 * BLOCK)
    monkeypatch.setattr(schedule, "READ_BYTES", 4 * BLOCK)
    monkeypatch.setattr(messages, "_FAN_OUT", 2)
    monkeypatch.setattr(parcels, "_TINY_BYTES", 0)
    monkeypatch.setattr(parcels, "_MOST_BYTES", BLOCK)
    monkeypatch.setattr(schedule, "_SEND_BYTES", 6 * BLOCK)
    monkeypatch.setattr(schedule, "_RECEIVE_BYTES", 4 * BLOCK)


class Disk:
    """The part of a store that fetching uses, in memory. It notes each extent that is read."""

    location, readers, remote = "disk", 2, False

    def __init__(self, files):
        self.files, self.reads, self.opened, self.down = dict(files), [], [], False

    def open(self, path, once=False):
        if self.down:
            raise OSError("the disk is down")
        if path not in self.files:
            raise FileNotFoundError(path)
        self.opened.append(path)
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


def fetch_on_ranks(checkpoint, disks, wanted, sharers=(), in_order=False):
    """Each rank has a disk. Unless it is told to keep the order, it checks only the bytes."""

    def holders(path):
        return [[rank] for rank, disk in enumerate(disks) if path in disk.files]

    def rank(team):
        disk, blocks, came = disks[team.rank], checkpoint.blocks(wanted[team.rank]), []
        for block in blocks:
            block.uses.append(lambda _, extent=block.extent: came.append(extent))
        copies = {path: [disk] if path in disk.files else [] for path in checkpoint.files}
        spares = any(len(holders(path)) > 1 for path in copies)
        fetcher = Fetcher(disk, copies, holders, has_spares=spares)
        fetcher.share_reads = team.rank in sharers
        with team.together("load"):
            fetcher.fetch(team, blocks, in_order)
        checkpoint.check(blocks)
        by_file = sorted(came, key=lambda extent: extent.path if in_order else extent)
        assert by_file == sorted(wanted[team.rank])

    return Job(len(disks)).outcomes(rank)


@pytest.mark.parametrize("seed", range(60))
def test_blocks_arrive_exactly_if_some_rank_has_them_intact(seed, monkeypatch):
    monkeypatch.setattr(parcels, "_TINY_BYTES", BLOCK // 2)
    rng = random.Random(seed)
    checkpoint, size = Checkpoint(rng), rng.randint(1, 4)
    disks = [Disk({}) for _ in range(size)]
    for path, data in checkpoint.files.items():
        for disk in rng.sample(disks, 0 if rng.random() < 0.05 else rng.randint(1, size)):
            disk.files[path] = data
            while rng.random() < 0.4:
                damage(rng, disk, path)
    wanted = [checkpoint.sample(rng) for _ in disks]
    sharers = rng.sample(range(size), rng.randint(0, size))  # ranks need not agree
    outcomes = fetch_on_ranks(checkpoint, disks, wanted, sharers, in_order=seed % 2)
    if all(any(checkpoint.is_intact(e, disk) for disk in disks) for es in wanted for e in es):
        assert outcomes == [None] * size
    else:
        assert {type(error) for error in outcomes} == {CorruptCheckpointError}
        assert len({str(error) for error in outcomes}) == 1


@pytest.mark.parametrize("seed", range(8))
def test_with_shared_reads_a_block_is_read_once(seed):
    rng = random.Random(seed)
    checkpoint = Checkpoint(rng)
    disks = [Disk(checkpoint.files) for _ in range(rng.randint(2, 8))]
    wanted = [checkpoint.sample(rng) for _ in disks]
    assert fetch_on_ranks(checkpoint, disks, wanted, range(len(disks))) == [None] * len(disks)
    reads = Counter(extent for disk in disks for extent in disk.reads)
    assert reads == Counter({extent for extents in wanted for extent in extents})


def test_a_file_that_one_rank_wants_is_read_by_that_rank():
    checkpoint = Checkpoint(random.Random(0))
    disks = [Disk(checkpoint.files) for _ in range(3)]
    wanted = [[extent for extent in checkpoint.extents if extent.path == path] for path in "cab"]
    assert fetch_on_ranks(checkpoint, disks, wanted, range(3)) == [None] * 3
    assert [disk.opened for disk in disks] == [["c"], ["a"], ["b"]]


def test_a_file_that_all_want_gets_more_readers_and_coordinators(monkeypatch):
    """So that no rank sends it to all, or hears from all."""
    monkeypatch.setattr(sharing, "_LEAST_COHORT", 8)
    monkeypatch.setattr(sharing, "_COHORT_PARCELS", 8)
    monkeypatch.setattr(sharing, "_SMALL_PARCELS", 1)
    heard, coordinate = [], sharing._coordinate
    monkeypatch.setattr(sharing, "_coordinate", lambda *a: heard.append(a[1]) or coordinate(*a))
    checkpoint = Checkpoint(random.Random(0))
    checkpoint.files = {"a": np.frombuffer(random.Random(0).randbytes(16 * BLOCK), np.uint8)}
    extents = [Extent("a", i * BLOCK, BLOCK) for i in range(16)]
    disks = [Disk(checkpoint.files) for _ in range(24)]
    assert fetch_on_ranks(checkpoint, disks, [extents] * 24, range(24)) == [None] * 24
    assert sorted(len(requests) for requests in heard if requests) == [8, 8, 8]
    assert sorted(len(disk.reads) for disk in disks if disk.reads) == [4] * 12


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


def relay_from(team, disk, servers):
    """Get each list of blocks from its rank."""
    asks = {server: fetch._by_file(blocks, False) for server, blocks in servers.items() if blocks}
    demand = relay.announce_demand(team, 1, asks)
    relay.relay(team, BlockReader(defaultdict(lambda: [disk])), asks, demand)


@pytest.mark.parametrize("size", [2, 3, 5, 9])
def test_a_relay_reads_each_block_once_and_bounds_what_a_step_sends_and_brings(size):
    rng = random.Random(size)
    checkpoint = Checkpoint(rng)
    disks, steps = [Disk(checkpoint.files) for _ in range(size)], []
    asked = [[sorted(checkpoint.sample(rng)) for _ in disks] for _ in disks]  # by client and server

    def counted(self, steps_of_window, data, exchange=relay._Relay._exchange):
        steps.extend(steps_of_window)
        exchange(self, steps_of_window, data)

    def rank(team):
        servers = dict(enumerate(map(checkpoint.blocks, asked[team.rank])))
        relay_from(team, disks[team.rank], servers)
        for blocks in servers.values():
            checkpoint.check(blocks)

    with mock.patch.object(relay._Relay, "_exchange", counted):
        threads.run(size, rank)
    for server, disk in enumerate(disks):
        assert sorted(disk.reads) == sorted({e for client in asked for e in client[server]})
    sent = [sum(p.size for message in step.sends.values() for p in message) for step in steps]
    brought = [sum(d.parcel.size for m in step.receives.values() for d in m) for step in steps]
    assert 0 < max(sent) <= 6 * BLOCK and 0 < max(brought) <= 4 * BLOCK


def test_an_error_in_using_a_block_lets_the_relay_finish_and_leaves_the_team_usable():
    checkpoint = Checkpoint(random.Random(0))
    disk = Disk(checkpoint.files)

    def rank(team):
        blocks = checkpoint.blocks(checkpoint.extents)
        if team.rank == 1:
            blocks[0].uses.append(lambda _: 1 / 0)
        with pytest.raises(CheckpointError, match="ZeroDivisionError"), team.together():
            relay_from(team, disk, {1 - team.rank: blocks})
        checkpoint.check(blocks[1:])

    threads.run(2, rank)


def test_a_rank_that_drops_out_of_a_relay_breaks_the_team(monkeypatch):
    """Its next message must not be taken for the blocks that its peer waits for."""
    checkpoint = Checkpoint(random.Random(0))
    disks = [Disk(checkpoint.files), Disk({})]

    def out_of_memory(*_):
        raise MemoryError("no room for a window")

    monkeypatch.setattr(relay._Relay, "_read", out_of_memory)
    for error in fetch_on_ranks(checkpoint, disks, [[], checkpoint.extents]):
        assert type(error) is CheckpointError and "no room for a window" in str(error)
