"""Real saves of random states on threads, on one disk or several, with a fault at a random call.

Each job saves step 1 in peace. A second save, which keeps only the newest checkpoint, then meets
the fault. Only one rank ever has a short timeout, and only once the fault has struck, so the
assertions hold whenever that timeout fires.
"""

import os
import random
import shutil
import threading
from collections import Counter
from functools import partial

import numpy as np
import pytest

from anyshard.engine.commit.catalog import Catalog
from anyshard.engine.commit.root import Root
from anyshard.engine.commit.survey import survey
from anyshard.engine.read.opening import open_checkpoint
from anyshard.engine.read.plan import read_whole
from anyshard.engine.read.source import ShardQuery
from anyshard.errors import CheckpointError, CorruptCheckpointError
from anyshard.format.manifest import MANIFEST
from anyshard.run.retention import Keep, expired
from anyshard.run.saver import Saver, SaveTarget
from anyshard.storage import open_store
from anyshard.storage.lock import LOCK
from support import threads
from support.seeded import SEED
from support.sharded import State, shrink_limits
from support.threads import DEAD, Fault, Job

# For each rank its disk, and the number of replicas.
CLUSTERS = [([0], 1), ([0, 0, 0], 1), ([0, 1], 1), ([0, 1, 0], 1), ([0, 1, 2], 2)]


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    shrink_limits(monkeypatch)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # power cuts are for the torture tests


class Cluster:
    """Ranks with a random state, whose disks are folders in `home`."""

    def __init__(self, home, disks, replicas, seed):
        self.home, self.disks, self.replicas = home, disks, replicas
        self.state = State(seed, size=len(disks))

    def store(self, rank):
        return open_store(str(self.home / f"disk-{self.disks[rank]}"))

    def save(self, step, name=None, fault=None):
        """Each rank's outcome, and the calls that the ranks made."""
        job = Job(len(self.disks))

        def arm():
            job.faults, job.calls = [fault] if fault else [], []

        # Faults begin after the first round, before which a rank cannot be told to give up.
        met = threading.Barrier(job.size, arm)

        def rank(team):
            team.barrier()
            met.wait()
            store = job.watched(self.store(team.rank), team.rank, "store")
            root = Root(team, Catalog(store), self.replicas)
            target = SaveTarget(root, step, name=name, retention=partial(expired, Keep(last=1)))
            Saver(team).save_request(self.state.request(team.rank, step), target, "save")

        return job.outcomes(rank), job.calls

    def whole_steps(self):
        """The steps that a new job can load, newest first. It checks all their values."""

        def rank(team):
            store, steps = self.store(team.rank), []
            found = survey(team, [Catalog(store)], thorough=True)
            assert not found.unreadable and not found.foreign
            for info in found.checkpoints:
                try:
                    with team.together():
                        source = open_checkpoint(team, [store.child(info.name)], info.token)
                        source.require_all_files()
                except CorruptCheckpointError:
                    assert not info.whole
                    continue
                self._check(team, source)
                steps.append(source.step)
            return steps

        return threads.run(len(self.disks), rank)[0]

    def _check(self, team, source):
        """The last rank reads everything, from whichever disk has it."""
        ties = {name: tensor.spec.alias for name, tensor in self.state.tensors.items()}
        assert {name: entry.alias for name, entry in source.entries.items()} == ties
        queries = [
            ShardQuery(name, rank=rank)
            for name, tensor in self.state.stored.items()
            for rank in (tensor.held if tensor.per_rank else [None])
            if team.rank == team.size - 1
        ]
        for query, (_, array) in zip(queries, read_whole(team, source, queries), strict=True):
            expected = self.state.tensors[query.name].values(source.step, query.rank)
            assert np.array_equal(array, expected), query

    def files(self):
        return {path for path in self.home.rglob("*") if path.is_file()}


def random_faults(rng, calls, action, size, count):
    """Faults at calls of a save that went well. Each kind of call is as likely as any other."""
    kinds = ("store", "transport", "kv.put") if action == "kill" else ("store",)
    counts = Counter((name, rank) for rank, name, _ in calls if name.startswith(kinds))
    for _ in range(count):
        name = rng.choice(sorted({name for name, _ in counts}))
        rank = rng.choice(sorted(rank for other, rank in counts if other == name))
        living = [other for other in range(size) if other != rank]
        noticed_by = {"kill": living[:1], "stall": [rank]}.get(action, [])
        how = rng.choice(["fail", "fail on"]) if action == "fail" else action
        yield Fault(rank, how, rng.randrange(counts[name, rank]), name, noticed_by)


def check_fault(cluster, name, fault):
    """Save step 2 with the fault. Returns the steps that load afterwards."""
    outcomes, _ = cluster.save(2, name, fault)
    living = [outcome for outcome in outcomes if outcome is not DEAD]
    assert len({repr(outcome) for outcome in living}) <= 1
    steps = cluster.whole_steps()
    assert steps in ([1], [2], [2, 1])
    if living and living[0] is None:
        assert steps[0] == 2
    elif living:
        assert isinstance(living[0], CheckpointError)
        if fault.action.startswith("fail"):  # a death or a stall may also come after the commit
            assert 1 in steps
    return steps


def check_recovery(cluster):
    """The next save works, and clears away whatever the failed one left."""
    # A worker that wakes late may take the lock and keep it, which a new process would not see.
    restarted = cluster.home.with_name("restarted")
    cluster.home = shutil.copytree(cluster.home, restarted, ignore=shutil.ignore_patterns(LOCK))
    assert cluster.save(3)[0] == [None] * len(cluster.disks)
    assert cluster.whole_steps() == [3]
    assert {path.relative_to(cluster.home).parts[1] for path in cluster.files()} == {"checkpoint-3"}


@pytest.mark.parametrize("action", ["fail", "kill", "stall"])
@pytest.mark.parametrize("disks, replicas", CLUSTERS, ids=str)
def test_after_a_fault_at_a_random_call_the_old_or_the_new_step_loads(
    disks, replicas, action, tmp_path
):
    rng = random.Random(f"{SEED} {disks} {action}")
    cluster = Cluster(tmp_path / "before", disks, replicas, seed=rng.random())
    name = rng.choice([None, None, "checkpoint-1"])  # the second save may replace the first
    assert cluster.save(1)[0] == [None] * len(disks)
    cluster.home = shutil.copytree(tmp_path / "before", tmp_path / "in peace")
    outcomes, calls = cluster.save(2, name)
    assert outcomes == [None] * len(disks) and cluster.whole_steps() == [2]
    for number, fault in enumerate(random_faults(rng, calls, action, len(disks), count=3)):
        print(fault)  # shown if the test fails
        cluster.home = shutil.copytree(tmp_path / "before", tmp_path / str(number))
        check_fault(cluster, name, fault)
    check_recovery(cluster)


@pytest.mark.parametrize("action", ["fail", "kill"])
@pytest.mark.parametrize("name", [None, "checkpoint-1"])
@pytest.mark.parametrize("disks, leader", [([0, 0], 0), ([0, 1], 0), ([0, 1], 1)], ids=str)
def test_a_leader_that_cannot_publish_its_manifest_costs_no_checkpoint(
    disks, leader, name, action, tmp_path
):
    cluster = Cluster(tmp_path, disks, replicas=1, seed=1)
    cluster.save(1)
    noticed_by = [1 - leader] if action == "kill" else []
    fault = Fault(leader, action, on="store.put", noticed_by=noticed_by, first_argument=MANIFEST)
    assert 1 in check_fault(cluster, name, fault) and fault.struck


def test_a_disk_that_fails_keeps_its_files_if_another_disk_has_published(tmp_path):
    cluster = Cluster(tmp_path, [0, 1], replicas=1, seed=1)
    cluster.save(1)
    fault = Fault(1, "fail", on="store.sync", first_argument="state")
    assert check_fault(cluster, None, fault) == [2, 1]


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("disks", [[0, 0], [0, 1]], ids=str)
def test_a_save_that_fails_before_publishing_leaves_no_file(disks, rank, tmp_path):
    cluster = Cluster(tmp_path, disks, replicas=1, seed=2)
    cluster.save(1)
    before = cluster.files()
    check_fault(cluster, None, Fault(rank, "fail", on="store.writer.finish"))
    assert cluster.files() == before


@pytest.mark.parametrize("lost", range(3))
def test_with_two_replicas_any_disk_may_be_lost(lost, tmp_path):
    cluster = Cluster(tmp_path, [0, 1, 2, 0], replicas=2, seed=lost)
    cluster.save(1)
    shutil.rmtree(tmp_path / f"disk-{lost}")
    assert cluster.whole_steps() == [1]
