"""File systems that are late or lack features, and roots that two jobs share."""

import errno
import fcntl
import os
import stat
import threading
import time
from collections import Counter
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

import anyshard
from anyshard.engine.commit.catalog import Catalog
from anyshard.ranks import watchdog
from anyshard.storage import open_store
from anyshard.storage.local import claim
from anyshard.storage.local import store as local
from anyshard.storage.local.mounts import Mount
from anyshard.tools.verify import verify
from support import faults
from support.ranks import Ranks, run
from torture import job


def _without(*operations, code=errno.EOPNOTSUPP):
    return faults.After(0, operations, faults.failing(code))


@pytest.mark.parametrize("refused", [False, True])
def test_cold_reads_go_past_the_cache_where_they_can(refused, tmp_path, monkeypatch):
    data, direct, preadv = np.random.default_rng(0).bytes((3 << 20) + 7), [], os.preadv
    (tmp_path / "file").write_bytes(data)

    def cold(fd, buffers, offset, flags=0):
        if flags:
            raise BlockingIOError(errno.EAGAIN, "not cached")
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            direct.append(offset)
            if refused:
                raise OSError(errno.EINVAL, "no direct reads")
        return preadv(fd, buffers, offset)

    expected = []  # on a file system without direct I/O
    with suppress(OSError):
        os.close(os.open(tmp_path / "file", os.O_DIRECT))
        expected = [4096]
    monkeypatch.setattr(os, "preadv", cold)
    with closing(open_store(tmp_path).open("file", once=True)) as reader:
        buffers = np.split(np.empty(len(data) - 5000, np.uint8), [1, 70_000])
        reader.read_into(5000, buffers)
        assert b"".join(buffer.tobytes() for buffer in buffers) == data[5000:]
        assert direct == expected
        with pytest.raises(EOFError):
            reader.read_into(5001, buffers)


def test_a_mount_without_links_chmod_locks_or_folder_sync_commits(tmp_path):
    def around(name, path, proceed):
        if name == "link" or (name == "fsync" and os.path.isdir(path)):
            faults.failing(errno.EOPNOTSUPP)(path)
        return proceed()

    refusal = OSError(errno.ENOSYS, "not implemented")
    with (
        faults.intercept(tmp_path, around),
        mock.patch.object(os, "chmod", side_effect=refusal),
        mock.patch.object(fcntl, "lockf", side_effect=refusal),
        mock.patch.object(fcntl, "fcntl", side_effect=refusal),  # no direct I/O
    ):
        with anyshard.Checkpointer(tmp_path, keep=1) as checkpoints:
            for version, step in enumerate([1, 2, 2], 1):
                checkpoints.save(step, job.state_of(version, 100_000))
        store = open_store(tmp_path)
        store.copy("checkpoint-2/anyshard.json", "copy")
    assert (tmp_path / "copy").read_bytes() == (
        tmp_path / "checkpoint-2/anyshard.json"
    ).read_bytes()
    assert job.audit(tmp_path, 3, 3, 100_000) == []
    assert job.litter(tmp_path) == ["copy"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EPERM])
def test_a_mount_without_rename_is_refused_before_any_data_is_written(tmp_path, code):
    created, trap = [], _without("replace", code=code)

    def around(name, path, proceed):
        created.extend([path] * (name == "create"))
        return trap(name, path, proceed)

    refused = pytest.raises(anyshard.CheckpointError, match=r"cannot be renamed.*another disk")
    with faults.intercept(tmp_path, around), refused:
        anyshard.save(tmp_path / "checkpoint-1", job.state_of(1))
    assert created
    assert not [path for path in created if "safetensors" in path]
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_modes_follow_the_umask(tmp_path, umask):
    before = os.umask(umask)
    try:
        anyshard.save(tmp_path / "run" / "checkpoint-1", job.state_of(1), assets=job.ASSETS)
    finally:
        os.umask(before)
    for path in tmp_path.rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o777 if path.is_dir() else 0o666) & ~umask


def test_a_stalled_commit_that_wakes_up_later_changes_nothing(tmp_path):
    healed, stuck = threading.Event(), []

    def stall(name, path, proceed):
        if name == "replace" and not stuck and list(tmp_path.glob("*/model-*")):
            stuck.append(threading.current_thread())
            result = proceed()  # the index, so the manifest comes next
            watchdog._worker.watchdog.timeout = 0.5  # only now, or a slow disk would run into it
            healed.wait()
            return result
        return proceed()

    with faults.intercept(tmp_path, stall):
        with pytest.raises(anyshard.CheckpointError, match="no progress"):
            anyshard.save(tmp_path / "checkpoint-1", job.state_of(1))
        anyshard.save(tmp_path / "checkpoint-1", job.state_of(2))
        healed.set()
        stuck[0].join()
    assert job.audit(tmp_path, 2, 2) == []


class _LateClient:
    """For `faults.intercept`: like NFS, shows what others created only after a while."""

    def __init__(self, root, delay):
        self.root, self.delay, self.changes, self._own = str(root), delay, [], set()

    def _hidden(self, path):
        with suppress(FileNotFoundError):
            info = os.stat(path)
            theirs = path != self.root and info.st_ino not in self._own
            return theirs and time.time() - info.st_mtime < self.delay
        return False

    def __call__(self, name, path, proceed):
        if name in ("open", "scandir") and self._hidden(path):
            faults.failing(errno.ENOENT)(path)
        result = proceed()
        if name in ("create", "mkdir"):
            self._own.update(os.stat(p).st_ino for p in (path, os.path.dirname(path)))
        if name in ("replace", "unlink", "rmdir") and "probe" not in path:
            self.changes.append(path)
        if name != "scandir":
            return result
        with result:
            return nullcontext([entry for entry in result if not self._hidden(entry.path)])


def _run_on_nfs(root, late_rank, delay):
    client = _LateClient(root, delay if dist.get_rank() == late_rank else 0)
    state, steps = job.state_of(0), []
    with faults.intercept(root, client), anyshard.Checkpointer(root, keep=1) as checkpoints:
        for version in (1, 2, 3):
            checkpoints.save(version, job.become(state, version)).result()
            report = anyshard.Checkpointer(root).restore(job.become(state, 0))
            steps.append((report.step, state["version"], job.is_exact(state), report.skipped))
    return steps, bool(client.changes)


@pytest.mark.parametrize(("late_rank", "delay"), [(1, 1000), (2, 0.05), (0, 1000)])
def test_files_that_show_late_leave_one_committer_and_one_choice(tmp_path, late_rank, delay):
    results = run(3, _run_on_nfs, tmp_path, late_rank, delay)
    for steps, _ in results:
        assert steps == [(version, version, True, []) for version in (1, 2, 3)]
    assert [changed for _, changed in results] == [True, False, False]
    assert job.audit(tmp_path, 3, 3) == []


def test_a_folder_that_exists_but_does_not_show_yet_is_waited_for(tmp_path, monkeypatch):
    folder, misses = tmp_path / "checkpoint-1", [False] * 6
    folder.mkdir()

    def late(real):
        return lambda path: misses.pop() if path == str(folder) and misses else real(path)

    for name in ("isdir", "lexists"):
        monkeypatch.setattr(os.path, name, late(getattr(os.path, name)))
    open_store(folder).put("file", b"contents")
    assert (misses, (folder / "file").read_bytes()) == ([], b"contents")


@pytest.mark.parametrize("make", [Path.touch, lambda path: path.symlink_to("nowhere")])
def test_a_root_that_is_no_folder_is_refused(tmp_path, make):
    make(tmp_path / "root")
    with pytest.raises(anyshard.CheckpointError, match=r"a file is in the way|is a file"):
        anyshard.save(tmp_path / "root" / "checkpoint-1", {"n": 1})


def _probe_is_cleared(root, before_mode):
    """After rank 0's claim the probe file goes, as it does when another job tidies the root."""
    read, cleared = root.with_name("read"), root.with_name("cleared")

    def opening(path, mode="r", **options):
        probing = ".anyshard-probe-" in path and not cleared.exists()
        if probing and dist.get_rank() == 1:
            while not read.exists():
                time.sleep(0.005)
            if mode == before_mode:
                os.unlink(path)
                cleared.touch()
        file = open(path, mode, **options)  # noqa: SIM115
        if probing and mode == "r":
            read.touch()
        return file

    with mock.patch.object(claim, "open", opening, create=True):
        anyshard.save(root / "checkpoint-1", job.state_of(1), assets=job.ASSETS, timeout=20)


@pytest.mark.parametrize("before_mode", ["x", "r"], ids=["between claims", "within a claim"])
def test_a_probe_that_another_job_clears_still_finds_one_disk(tmp_path, before_mode):
    root = tmp_path / "root"
    run(2, _probe_is_cleared, root, before_mode)
    assert (tmp_path / "cleared").exists()
    assert (job.audit(root, 1, 1), job.litter(root)) == ([], [])


@pytest.mark.parametrize("stale_mode", ["x", "r"])
def test_a_claim_outlasts_a_stale_nfs_handle(tmp_path, monkeypatch, stale_mode):
    pending = [stale_mode]

    def opening(path, mode="r"):
        if mode in pending:
            pending.clear()
            Path(path).unlink(missing_ok=True)
            faults.failing(errno.ESTALE)(path)
        return open(path, mode)

    monkeypatch.setattr(claim, "open", opening, raising=False)
    assert (open_store(tmp_path).claim("probe", "mine"), pending) == ("mine", [])


@pytest.mark.parametrize("name", ["checkpoint-1", "final"])
def test_a_killed_jobs_probe_is_cleared(tmp_path, name):
    probe = tmp_path / ("final" if name == "final" else "") / ".anyshard-probe-0123456789ab"
    probe.parent.mkdir(exist_ok=True)
    probe.touch()
    anyshard.save(tmp_path / name, job.state_of(1))
    assert not probe.exists()


def test_a_listing_that_overlaps_a_commit_finds_no_damage(tmp_path, monkeypatch):
    anyshard.save(tmp_path / "checkpoint-1", job.state_of(1))
    listed, torn = local.LocalStore.list, []

    def listing(store, path="", brief=False):
        """Once, the names from before the commit, less the marker that has gone since."""
        items = listed(store, path, brief)
        if "anyshard.json" in items and not torn:
            torn.append(items.pop("anyshard.json"))
        return items

    monkeypatch.setattr(local.LocalStore, "list", listing)
    assert Catalog(open_store(tmp_path)).look("checkpoint-1").status == "committed"
    assert torn


_RIVAL_STEPS = [1, 2, 2, 3, 4]


def _rival(environment, root, first):
    os.environ.update(environment)
    state = job.state_of(0)
    with anyshard.Checkpointer(root, keep=2, assets=job.ASSETS) as checkpoints:
        for i, step in enumerate(_RIVAL_STEPS):
            checkpoints.save(step, job.become(state, first + i)).result()


@pytest.mark.parametrize("kind", ["disk", pytest.param("s3", marks=pytest.mark.s3)])
def test_a_second_job_on_the_same_root_corrupts_nothing(tmp_path, kind, request):
    server = request.getfixturevalue("server") if kind == "s3" else None
    environment, root = (server.environment(), server.url()) if server else ({}, tmp_path)
    with (
        Ranks(2, _rival, (environment, root, 10)) as one,
        Ranks(1, _rival, (environment, root, 20)) as other,
    ):
        one.results()
        other.results()
    _check_what_rivals_left(root)


@pytest.mark.parametrize(
    ("turns", "left"),
    [
        ("aaaaabbbbb", {3: 23, 4: 24}),
        ("ababababab", {3: 23, 4: 24}),
        ("ababbaabab", {2: 12, 3: 23, 4: 24}),
    ],
)
def test_each_of_two_jobs_on_one_root_prunes_only_its_own(tmp_path, turns, left):
    jobs = {name: anyshard.Checkpointer(tmp_path, keep=2, assets=job.ASSETS) for name in "ab"}
    with jobs["a"], jobs["b"]:
        for turn, name in enumerate(turns):
            i = turns[:turn].count(name)
            state = job.state_of({"a": 10, "b": 20}[name] + i)
            jobs[name].save(_RIVAL_STEPS[i], state).result()
    assert _check_what_rivals_left(tmp_path) == left


def _check_what_rivals_left(root):
    """What holds in whichever order the two jobs have saved. Returns each step's version."""
    checkpoints, state, left = anyshard.Checkpointer(root), job.state_of(0), {}
    assert checkpoints.restore(state).step == 4
    assert state["version"] in (14, 24)
    assert checkpoints.steps()[-2:] == [3, 4]
    for step in checkpoints.steps():
        assert checkpoints.restore(job.become(state, 0), step=step).skipped == []
        assert state["version"] > 0
        assert job.is_exact(state)
        assert verify(f"{root}/checkpoint-{step}").ok
        left[step] = state["version"]
    assert max(Counter(version // 10 for version in left.values()).values()) <= 2  # of each job
    return left


def test_a_manifest_that_comes_out_short_does_not_replace_the_old_one(tmp_path):
    anyshard.save(tmp_path, {"at": 1})

    def losing(name, path, proceed):
        if name == "fsync" and "-tmp-" in path and Path(path).read_bytes().startswith(b'{"format"'):
            os.truncate(path, 10)
        return proceed()

    with (
        faults.intercept(tmp_path, losing),
        pytest.raises(anyshard.CheckpointError, match="has kept 10 of"),
    ):
        anyshard.save(tmp_path, {"at": 2})
    anyshard.load(tmp_path, state := {"at": 0})
    assert state == {"at": 1}


def test_a_mounted_bucket_may_forget_a_folder_that_is_still_empty(tmp_path, monkeypatch):
    monkeypatch.setattr(Mount, "is_bucket", True)
    forgotten = set()

    def forgetful(name, path, proceed):
        folder = Path(path).parent
        if name == "create" and folder not in forgotten and not any(folder.iterdir()):
            forgotten.add(folder)
            folder.rmdir()
        return proceed()

    with faults.intercept(tmp_path / "checkpoint-1", forgetful):
        anyshard.save(tmp_path / "checkpoint-1", {"at": 1})
    anyshard.load(tmp_path, state := {"at": 0})
    assert (state, len(forgotten)) == ({"at": 1}, 2)
