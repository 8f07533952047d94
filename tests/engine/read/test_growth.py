"""What finding, opening and copying a checkpoint costs, counted on thread ranks at two sizes."""

import os
import shutil
import threading
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import numpy as np
import pytest

import anyshard
from anyshard.engine.commit.catalog import Catalog
from anyshard.engine.commit.copy import copy_files, replicate
from anyshard.engine.commit.disks import find_disks
from anyshard.engine.commit.root import Root
from anyshard.engine.commit.survey import survey
from anyshard.engine.read import messages, opening, schedule, sharing
from anyshard.engine.read.opening import open_checkpoint
from anyshard.engine.read.plan import read_whole
from anyshard.engine.read.source import ShardQuery
from anyshard.run.loading import LoadOptions
from anyshard.run.resume import restore_run
from anyshard.run.saver import Saver, SaveTarget
from anyshard.state.flatten import flatten
from anyshard.state.options import SaveOptions
from anyshard.state.tree import build_tree
from anyshard.storage import open_store
from anyshard.storage.local import store as local_store
from support import faults, threads

WIDTH = 1100  # so that no row is a tiny block


@pytest.fixture(autouse=True)
def no_syncs(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


def state_of(team, step, tensors=6, width=WIDTH):
    """As under FSDP: a row of each weight and of its moment, and replicated scalars."""

    def rows(first):
        row = np.full((1, width), step * (first + team.rank), np.float32)
        return anyshard.Piece(row, shape=(team.size, width), offset=(team.rank, 0))

    return {
        "model": {f"w{i}": rows(100 * i) for i in range(tensors)},
        "optimizer": {
            f"w{i}": {"moment": rows(7 * i), "step": np.array([step * i])} for i in range(tensors)
        },
        "epoch": step,
    }


def numbers(value):
    if isinstance(value, dict):
        return {key: numbers(child) for key, child in value.items()}
    return np.asarray(getattr(value, "tensor", value)).tolist()


def as_weight(item):
    """As a module's tensors are, those of "model" are gathered into model files."""
    top, _, key = item.spec.name.partition("/")
    return item._replace(spec=item.spec._replace(key=key)) if top == "model" and key else item


def save(roots, steps, **shape):
    def rank(team):
        saver, root = Saver(team), Root(team, Catalog(open_store(roots[team.rank])))
        for step in steps:
            request = flatten(build_tree(state_of(team, step, **shape)), SaveOptions())
            request.weights, request.items = "model", list(map(as_weight, request.items))
            saver.save_request(request, SaveTarget(root, step), "save")

    threads.Job(len(roots)).results(rank)


def restore(roots, step, share=None, **shape):
    """Checks all values."""

    def rank(team):
        state, options = (
            state_of(team, 0, **shape),
            LoadOptions(True, False, None, None, share, None),
        )
        restore_run(team, [Catalog(open_store(roots[team.rank]))], state, None, options)
        assert numbers(state) == numbers(state_of(team, step, **shape))

    threads.Job(len(roots)).results(rank)


@contextmanager
def counting_calls(folder):
    """Counts each stat, open and listing under a folder, by call and path."""
    calls, lock, describe = Counter(), threading.Lock(), local_store._describe

    def note(name, path, proceed):
        if name != "preadv":
            with lock:
                calls[name, path] += 1
        return proceed()

    def described(entry, brief):  # `DirEntry.stat` cannot be intercepted
        look = partial(describe, entry, brief)
        return look() if brief else note("stat", entry.path, look)

    with (
        faults.intercept(folder, note, also=("stat", "lstat", "fstat")),
        mock.patch.object(local_store, "_describe", described),
    ):
        yield calls


def opens(calls):
    return [n for (name, path), n in calls.items() if name == "open"]


@pytest.mark.parametrize("size", [3, 12])
def test_a_shared_disk_is_listed_once_and_few_ranks_open_a_file(tmp_path, size):
    save(roots := [tmp_path] * size, [1])
    files = len(list(tmp_path.rglob("*.safetensors")))
    assert files > size  # there are model files, of which every rank wants a row
    with faults.mounted(tmp_path, "nfs4"), counting_calls(tmp_path) as calls:
        restore(roots, 1)
    assert [n for (name, _), n in calls.items() if name == "scandir"] == [1, 2, 1]
    assert max(opens(calls)) <= 4  # rank 0's file: its header, the values, and two readers of data
    assert calls.total() <= 10 * files + 3 * size + 20  # a rank also finds out which disk it has


@pytest.mark.parametrize("size", [2, 6])
def test_a_kept_checkpoint_costs_a_few_calls_on_each_disk(tmp_path, size):
    roots, totals = [tmp_path / str(rank % 2) for rank in range(size)], []
    for steps in ([1], [2, 3, 4]):
        save(roots, steps)
        with counting_calls(tmp_path) as calls:
            restore(roots, steps[-1], share=True)
        totals.append(sum(n for (_, path), n in calls.items() if f"-{steps[-1]}/" not in path))
    assert totals[1] - totals[0] <= 3 * 2 * 3  # checkpoints, disks, and a listing and the manifest


def test_a_file_that_comes_back_is_read_again(tmp_path):
    anyshard.save(tmp_path, {"x": np.ones(3)})
    arrays, (file,) = anyshard.open(tmp_path), tmp_path.rglob("*.safetensors")
    file.rename(tmp_path / "away")
    with pytest.raises(anyshard.CorruptCheckpointError, match="it is missing"):
        arrays["x"]
    (tmp_path / "away").rename(file)
    assert arrays["x"].tolist() == [1, 1, 1]


def test_an_unfinished_save_is_not_examined_file_by_file(tmp_path):
    save(roots := [tmp_path] * 4, [1, 2])
    (tmp_path / "checkpoint-2/anyshard.json").rename(
        tmp_path / "checkpoint-2/.anyshard-unfinished-0123456789ab"
    )
    with counting_calls(tmp_path) as calls:
        restore(roots, 1)
    assert not [path for _, path in calls if "checkpoint-2" in path and "safetensors" in path]


def test_without_sharing_a_rank_touches_only_the_files_that_it_reads(tmp_path):
    save(roots := [tmp_path] * 6, [1])
    with counting_calls(tmp_path) as calls:
        restore(roots, 1, share=False)
    for rank in range(1, 6):
        own = Counter({name: n for (name, p), n in calls.items() if f"rank-{rank:05d}" in p})
        assert own["stat"] == 1 and own["open"] <= 5


@pytest.mark.parametrize(("size", "disks"), [(3, 1), (9, 1), (4, 2), (9, 3)])
@pytest.mark.parametrize("share", [False, True])
def test_rounds_do_not_grow(tmp_path, size, disks, share):
    save(roots := [tmp_path / str(rank % disks) for rank in range(size)], [1], tensors=2)

    def rank(team):
        team.connect()
        before, store = team.rounds_met, open_store(roots[team.rank])
        found = find_disks(team, [store])
        (info,) = survey(team, [Catalog(store)], found).checkpoints
        source = open_checkpoint(team, [store.child(info.name)], info.token, found)
        source.share_reads(share)
        opened = team.rounds_met
        ((_, array),) = read_whole(team, source, [ShardQuery("model/w1")])
        assert array.view(np.float32)[:, 0].tolist() == list(range(100, 100 + size))
        return opened - before, team.rounds_met - opened

    assert set(threads.run(size, rank)) == {(3, 2)}  # the sidecars, and the data


def test_a_large_manifest_goes_around_the_key_value_store(tmp_path, monkeypatch):
    """It is on the last disk alone, as after a kill between the disks' commits."""
    save(roots := [tmp_path / "a"] * 5 + [tmp_path / "b"], [1], tensors=2)
    (tmp_path / "a/checkpoint-1/anyshard.json").unlink()
    monkeypatch.setattr(opening, "_ROUND_BYTES", 100)
    monkeypatch.setattr(messages, "_FAN_OUT", 2)
    choices, choose = [], opening._choose
    monkeypatch.setattr(opening, "_choose", lambda *a: choices.append(choose(*a)) or choices[-1])
    restore(roots, 1, tensors=2)
    assert [(choice.data, choice.sender) for choice in choices] == [(None, 5)]


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize("hidden", ["anyshard.json", ".s"])  # or the data files and sidecars
@pytest.mark.parametrize("late", [{0}, {0, 1}, {1, 2, 3}])
def test_ranks_whose_mount_shows_files_late_restore_the_newest(tmp_path, late, hidden, share):
    """The root looks the same to all, so they are first taken for one disk."""
    save([tmp_path] * 4, [1, 2], tensors=2)
    (tmp_path / "checkpoint-2/.anyshard-unfinished-0123456789ab").write_text("[]")

    class LateStore(local_store.LocalStore):
        def hides(self, path):
            return "checkpoint-2" in self._path(path) and hidden in path

        def child(self, path):
            return LateStore(self._path(path), self)

        def list(self, path="", brief=False):
            return {n: item for n, item in super().list(path, brief).items() if not self.hides(n)}

        def open(self, path, once=False):
            return super().open("absent" if self.hides(path) else path, once)

    def rank(team):
        store = (LateStore if team.rank in late else local_store.LocalStore)(str(tmp_path))
        state, options = state_of(team, 0, 2), LoadOptions(True, False, None, None, share, None)
        assert not restore_run(team, [Catalog(store)], state, None, options).report.skipped
        assert numbers(state) == numbers(state_of(team, 2, 2))

    threads.Job(4).results(rank)


def test_what_all_ranks_ask_of_one_disk_does_not_grow_with_the_tensors(tmp_path, monkeypatch):
    """Each `step` is in rank 0's file, between the moments."""
    asked, coordinate = [], sharing._coordinate

    def counted(rank, requests, mean_bytes):
        files = [request for of_rank in requests.values() for request in of_rank]
        asked[-1] += sum(len(request.parcels) for request in files if "rank-0" in request.path)
        return coordinate(rank, requests, mean_bytes)

    monkeypatch.setattr(sharing, "_coordinate", counted)
    for tensors in (20, 80):
        save(roots := [tmp_path / f"{tensors}-{rank}" for rank in range(3)], [1], tensors=tensors)
        asked.append(0)
        restore(roots, 1, tensors=tensors)
    assert 0 < asked[1] <= asked[0] + 4  # a header or a sidecar may cease to be tiny


@pytest.mark.parametrize(
    ("kind", "disks"), [("nfs4", 1), ("lustre", 1), ("fuse.rclone", 2), ("9p", 2), (None, 2)]
)
def test_hosts_share_a_disk_only_on_a_cluster_file_system(tmp_path, monkeypatch, kind, disks):
    """Disks that were made from one image show the same inodes and times."""
    identities = set()
    with faults.mounted(tmp_path, kind) if kind else nullcontext():
        for host in "ab":
            monkeypatch.setattr(local_store, "running_kernel", lambda host=host: host)
            identities.add(open_store(tmp_path).identity())
    assert len(identities) == disks


def test_a_disk_is_known_under_any_path_and_not_by_an_old_view(tmp_path):
    (root := tmp_path / "run").mkdir()
    (tmp_path / "link").symlink_to(root)
    shutil.copytree(root, tmp_path / "copy")
    paths = [tmp_path / name for name in ("run", "copy", "link", "absent", "absent")]
    with faults.mounted(tmp_path, "nfs4"):
        found = threads.run(5, lambda team: find_disks(team, [open_store(paths[team.rank])]))
        before = open_store(root).identity()
        os.utime(root, (1, 1))
        assert open_store(root).identity() != before
    assert {tuple(disks.leaders[0]) for disks in found} == {(0, 1, 0, 3, 3)}


@pytest.mark.parametrize("to_replicas", [False, True])
def test_the_rounds_of_a_copy_do_not_depend_on_its_size(tmp_path, monkeypatch, to_replicas):
    monkeypatch.setattr(schedule, "READ_BYTES", 8 << 20)

    def copy(home, team):
        store = open_store(home / str(team.rank))
        folder, root = store.child("checkpoint-1"), Root(team, Catalog(store), replicas=2)
        root.find_leaders()
        source = open_checkpoint(team, [folder])
        source.share_reads(False)
        mine = [f for f in source.manifest.files if source.fetcher.reader.stores[f.path]]
        team.connect()
        before = team.rounds_met
        if to_replicas:
            replicate(root, folder, mine)
        else:
            copy_files(team, source.fetcher, mine, open_store(home / "durable"))
        return team.rounds_met - before

    rounds = set()
    for width in (10, 3 << 20):
        home = tmp_path / str(width)
        save([home / str(rank) for rank in range(2)], [1], tensors=1, width=width)
        originals = {
            path.relative_to(folder): path.read_bytes()
            for folder in home.glob("*/checkpoint-1")
            for path in (*folder.rglob("*.safetensors"), *folder.rglob("*.sums.json"))
        }
        rounds.update(threads.run(2, partial(copy, home)))
        for folder in home.glob("*/checkpoint-1") if to_replicas else [home / "durable"]:
            assert all((folder / path).read_bytes() == data for path, data in originals.items())
    assert rounds == {4 if to_replicas else 3}
