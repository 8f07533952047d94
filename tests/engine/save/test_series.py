"""Real saves on several hosts and disks, while writes or the network fail."""

import errno
import os
import random
from functools import partial

import numpy as np
import pytest

from anyshard.engine.commit.catalog import Catalog
from anyshard.engine.commit.root import Root
from anyshard.engine.read.opening import open_checkpoint
from anyshard.engine.read.plan import read_whole
from anyshard.engine.read.source import ShardQuery
from anyshard.engine.save import write
from anyshard.engine.shards import EntrySpec
from anyshard.errors import CheckpointError
from anyshard.ranks import routing
from anyshard.run.retention import Keep, expired
from anyshard.run.saver import Saver, SaveTarget
from anyshard.storage import TransientError, open_store
from anyshard.storage.local import LocalStore
from support import threads
from support.sharded import State, Tensor, shrink_limits, whole

STEPS = range(1, 6)
FULL = 3  # the step at which every disk is full


@pytest.fixture
def failing_writes(monkeypatch):
    """Half of the files are interrupted once, after their first bytes. See also `FULL`."""
    shrink_limits(monkeypatch)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    write_file, tried = write._write_file, set()

    def cut_off(data, error):
        yield from (array for _, array in zip(range(1), data, strict=False))
        raise error

    def failing(transaction, file, records, data, format_tag):
        place = f"{transaction.name}/{file.stem}"
        if transaction.name == f"checkpoint-{FULL}" and (file.weights or file.writer == 0):
            data = cut_off(data, OSError(errno.ENOSPC, "full"))
        elif place not in tried and random.Random(place).random() < 0.5:
            data = cut_off(data, TransientError(errno.EIO, "cut off"))
        tried.add(place)
        transaction.folder.delete(file.path(transaction.token))  # a broken upload leaves nothing
        return write_file(transaction, file, records, data, format_tag)

    monkeypatch.setattr(write, "_write_file", failing)


def check_values(team, folder, state):
    """The last rank reads everything, from whichever disk has it."""
    source = open_checkpoint(team, [folder])
    queries = [
        ShardQuery(name, rank=rank)
        for name, tensor in state.stored.items()
        for rank in (tensor.held if tensor.per_rank else [None])
        if team.rank == team.size - 1
    ]
    for query, (_, array) in zip(queries, read_whole(team, source, queries), strict=True):
        assert np.array_equal(array, state.tensors[query.name].values(source.step, query.rank))


@pytest.mark.usefixtures("failing_writes")
@pytest.mark.parametrize(
    "seed, shared, replicas, routed, remote",
    [
        (0, False, 1, False, True),
        (1, True, 1, True, True),
        (2, False, 2, True, False),
        (3, True, 1, False, False),
    ],
)
def test_each_save_is_exact_after_retries_and_a_failed_save(
    seed, shared, replicas, routed, remote, tmp_path, monkeypatch
):
    state = State(seed, size=4 + seed % 2)
    hosts = [rank // 2 for rank in range(state.size)]
    disks = [0] * state.size if shared else hosts
    monkeypatch.setattr(routing, "DIRECT_RANKS", 0 if routed else state.size)
    monkeypatch.setattr(LocalStore, "remote", remote)

    def rank(team):
        store = open_store(tmp_path / f"disk-{disks[team.rank]}")
        root, saver = Root(team, Catalog(store), replicas), Saver(team)
        for step in STEPS:
            request, notes = state.request(team.rank, step), b"%d" % (step // 3)
            if team.rank == step % team.size:
                request.extras = {"notes.txt": notes}
            target = SaveTarget(root, step, retention=partial(expired, Keep(last=1)))
            if step == FULL:
                with pytest.raises(CheckpointError, match="full"):
                    saver.save_request(request, target, "save")
                continue
            saver.save_request(request, target, "save")
            with team.together("check"):
                check_values(team, store.child(target.folder), state)
                with open(f"{target.path}/notes.txt", "rb") as file:
                    assert file.read() == notes

    threads.Job(state.size, hosts=hosts).results(rank)
    assert {path.name for path in tmp_path.glob("*/checkpoint-*")} == {f"checkpoint-{STEPS[-1]}"}


def test_replicated_weights_are_saved_by_ranks_that_cannot_listen(tmp_path):
    """As beside NCCL, where nothing else minds a wrong GLOO_SOCKET_IFNAME."""
    state, held = State(0, size=4), dict(enumerate(whole(None, (5,), 4)))
    specs = [EntrySpec(f"model/{key}", "uint8", "parameter", key=key) for key in "ab"]
    state.tensors = {spec.name: Tensor(spec, (5,), held) for spec in specs}

    def rank(team):
        target, saver = SaveTarget(Root(team, Catalog(open_store(tmp_path))), 1), Saver(team)
        saver.save_request(state.request(team.rank, 1), target, "save")
        return [file.writer for file in saver.stager.staged.plan.files if file.weights]

    faults = [threads.Fault(rank, "fail on", on="kv.listen") for rank in range(4)]
    for writers in threads.Job(4, faults, hosts="aabb").results(rank):
        assert [writer // 2 for writer in writers] == [0, 1]  # one on each host
    threads.run(1, lambda team: check_values(team, open_store(tmp_path / "checkpoint-1"), state))
