"""The lock on a folder: among colleagues, on a full disk, and where locks are local to a client."""

import errno
import fcntl
import os
import signal
import stat
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest

import anyshard
from anyshard.storage import open_store
from anyshard.storage.local import lease, lock
from anyshard.storage.lock import LOCK
from support import faults, ranks

OLDER_RELEASE = """
import fcntl, sys
with open(sys.argv[1], "a") as file:
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        print("refused", flush=True)
    else:
        print("locked", flush=True)
    sys.stdin.read()
"""


@contextmanager
def _older_job(folder):
    """Another process that wants the POSIX lock. Yields whether it got it."""
    command = [sys.executable, "-S", "-c", OLDER_RELEASE, folder / LOCK]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process.stdout.readline() == b"locked\n"


def _is_busy(folder, timeout=0.05):
    try:
        with open_store(folder).lock(timeout):
            return False
    except anyshard.CheckpointError as error:
        if "another job is writing" not in str(error):
            raise
        return True


@pytest.mark.parametrize("kind", ["ext4", "nfs4", "fuse.sshfs"])
def test_jobs_of_older_releases_and_ours_keep_each_other_out(tmp_path, kind):
    with faults.mounted(tmp_path, kind):
        with open_store(tmp_path).lock(60), _older_job(tmp_path) as locked:
            assert not locked
        with _older_job(tmp_path) as locked:
            assert locked and _is_busy(tmp_path)


def test_on_a_disk_the_lock_is_one_file_that_any_colleague_can_lock(tmp_path):
    before = os.umask(0o077)
    try:
        with open_store(tmp_path).lock(60):
            assert os.listdir(tmp_path) == [LOCK]
            assert stat.S_IMODE((tmp_path / LOCK).stat().st_mode) == 0o666
    finally:
        os.umask(before)


@contextmanager
def _colleagues_lock_file(folder, readable, sticky):
    """A leftover file on which the system treats us as another user."""
    (folder / LOCK).write_bytes(b"theirs")
    opening, unlink = os.open, os.unlink

    def is_theirs(path):
        return str(path).endswith(LOCK) and os.path.exists(path) and os.path.getsize(path)

    def guarded_open(path, flags, *args, **kwargs):
        if is_theirs(path) and not flags & os.O_EXCL and (flags & os.O_RDWR or not readable):
            faults.failing(errno.EACCES)(path)
        return opening(path, flags, *args, **kwargs)

    def guarded_unlink(path, **kwargs):
        if sticky and is_theirs(path):
            faults.failing(errno.EPERM)(path)
        unlink(path, **kwargs)

    with mock.patch.multiple(os, open=guarded_open, unlink=guarded_unlink):
        yield


@pytest.mark.parametrize(("readable", "sticky"), [(True, False), (True, True), (False, False)])
def test_a_colleagues_leftover_lock_stops_no_save(tmp_path, readable, sticky):
    with _colleagues_lock_file(tmp_path, readable, sticky), anyshard.Checkpointer(tmp_path) as run:
        for step in (1, 2):
            run.save(step, {"n": step}).result()
        assert run.steps() == [1, 2]
    assert (tmp_path / LOCK).exists() == sticky


def test_a_colleagues_lock_file_still_keeps_jobs_apart(tmp_path):
    with _colleagues_lock_file(tmp_path, readable=True, sticky=True):
        with _older_job(tmp_path) as locked:
            assert locked and _is_busy(tmp_path)
        with open_store(tmp_path).lock(60):
            with _older_job(tmp_path) as locked:
                assert not locked
            with mock.patch.dict(lock._held, clear=True):  # as a third colleague's process
                assert _is_busy(tmp_path)


def test_a_lock_that_can_be_neither_read_nor_deleted_is_named(tmp_path):
    refused = pytest.raises(anyshard.CheckpointError, match=f"{LOCK} is another user's lock")
    with _colleagues_lock_file(tmp_path, readable=False, sticky=True), refused:
        anyshard.save(tmp_path / "checkpoint-1", {"n": 1})


@pytest.mark.parametrize("answer", ["stale", "no links"])
def test_a_lock_file_that_nfs_still_shows_after_its_deletion_is_not_held(tmp_path, answer):
    path, cached, lockf, real_stat, real_fstat = tmp_path / LOCK, [], fcntl.lockf, os.stat, os.fstat

    def lock_as_the_last_holder_deletes(fd, kind):
        if not cached:
            cached.append(real_stat(path))
            path.unlink()
        lockf(fd, kind)

    def cached_stat(target, **kwargs):
        if cached and str(target) == str(path) and LOCK not in os.listdir(tmp_path):
            return cached[0]
        return real_stat(target, **kwargs)

    def fstat(fd):
        if answer == "stale" and real_fstat(fd).st_nlink == 0:
            faults.failing(errno.ESTALE)(path)
        return real_fstat(fd)

    with (
        faults.mounted(tmp_path, "nfs"),
        mock.patch.object(fcntl, "lockf", lock_as_the_last_holder_deletes),
        mock.patch.multiple(os, stat=cached_stat, fstat=fstat),
        open_store(tmp_path).lock(60),
        _older_job(tmp_path) as locked,
    ):
        assert cached and not locked


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
@pytest.mark.parametrize("kind", ["ext4", "nfs"])
def test_a_full_disk_can_be_locked_and_is_locked_for_real_once_there_is_room(tmp_path, kind, code):
    def full(name, path, proceed):
        if name == "create" and (tmp_path / "large").exists() and not os.path.exists(path):
            faults.failing(code)(path)
        return proceed()

    (tmp_path / "large").touch()
    with faults.mounted(tmp_path, kind), faults.intercept(tmp_path, full):
        store = open_store(tmp_path)
        with store.lock(60) as check:
            store.delete("large")
            check()
            (tmp_path / "large").touch()
            assert _is_busy(tmp_path)
        with store.lock(60) as check:
            store.delete("large")
            with open_store(tmp_path).lock(60), pytest.raises(anyshard.CheckpointError):
                check()
    assert os.listdir(tmp_path) == []


def test_a_lease_lets_its_holder_delete_after_the_disk_has_filled(tmp_path):
    (tmp_path / "large").touch()
    full = faults.After(0, faults.TAKES_SPACE, faults.failing(errno.ENOSPC))
    with faults.mounted(tmp_path, "nfs"):
        store = open_store(tmp_path)
        with store.lock(0.3), faults.intercept(tmp_path, full):
            time.sleep(0.15)  # longer than its term
            store.delete("large")
    assert full.struck and not (tmp_path / "large").exists()


@pytest.fixture(params=["nfs", "lustre", "fuse", "fuse.s3fs", "no locks"])
def no_shared_locks(request, tmp_path):
    """Makes each contender like a client of its own, whose POSIX lock nobody else sees."""
    absent = OSError(errno.ENOLCK, "no locks") if request.param == "no locks" else None
    with (
        faults.mounted(tmp_path, "unheard-of" if absent else request.param),
        mock.patch.object(fcntl, "lockf", side_effect=absent),
        mock.patch.object(lock, "_held", mock.Mock(setdefault=lambda path, mine: mine)),
    ):
        yield


def test_clients_without_shared_locks_hold_the_lock_one_at_a_time(tmp_path, no_shared_locks):
    inside, seen = [], []

    def contend():
        for _ in range(2):
            with open_store(tmp_path).lock(60) as check:
                inside.append(1)
                time.sleep(0.005)
                check()
                seen.append(len(inside))
                inside.pop()

    threads = [threading.Thread(target=contend) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (seen, os.listdir(tmp_path)) == ([1] * 6, [])


@pytest.fixture
def bucket(tmp_path):
    with faults.mounted(tmp_path, "fuse.s3fs"):
        yield tmp_path


def _paused():
    """No lease that is taken in this context is renewed in the background."""
    return mock.patch.object(lease.FolderLease, "_keep", lambda self: None)


def test_of_two_clients_that_claim_at_once_at_most_one_holds_the_lease(bucket):
    first, second, taken = lease.FolderLease(bucket, 60), lease.FolderLease(bucket, 60), []

    def race(name, path, proceed):
        if name == "create" and not taken:
            taken.append(second.try_take())  # after the first has seen the folder empty
        return proceed()

    with faults.intercept(bucket, race):
        taken.append(first.try_take())
    second.release()
    assert (taken, os.listdir(bucket)) == ([True, False], [])


def test_a_lease_is_taken_in_a_folder_that_went_with_its_last_file(bucket):
    waiter = lease.FolderLease(bucket / "run", 60)
    assert waiter.try_take() and len(os.listdir(bucket / "run")) == 1
    waiter.release()


def test_a_lease_that_is_renewed_outlasts_its_term(bucket):
    clock = mock.Mock(wraps=time, monotonic=mock.Mock(return_value=0), sleep=lambda _: None)
    with mock.patch.object(lease, "time", clock), _paused(), open_store(bucket).lock(60) as check:
        for now in range(15, 100, 15):
            assert _is_busy(bucket, timeout=0)
            clock.monotonic.return_value = now
            check()
            assert len([name for name in os.listdir(bucket) if "ms." in name]) == 1


def test_a_lease_is_renewed_in_the_background(bucket):
    with open_store(bucket).lock(0.3):
        deadline = time.monotonic() + 60
        while not any("ms." in name for name in os.listdir(bucket)):
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.mark.parametrize("sticky", [False, True])
def test_a_paused_holder_loses_its_lease_and_deletes_nothing(bucket, sticky):
    store, undeletable = (
        open_store(bucket),
        faults.After(0, ["unlink"], faults.failing(errno.EPERM)),
    )
    store.put("file", b"contents")
    with _paused(), store.lock(0.3), ExitStack() as other_job:
        with faults.intercept(bucket, undeletable if sticky else lambda n, p, proceed: proceed()):
            check = other_job.enter_context(open_store(bucket).lock(60))
        with pytest.raises(anyshard.CheckpointError, match="another job is writing"):
            store.delete("file")
        check()
    assert (bucket / "file").exists()


def _die_with_the_lease(folder):
    with faults.mounted(folder, "fuse.s3fs"), open_store(folder).lock(600):
        os.kill(os.getpid(), signal.SIGKILL)


def test_the_lease_of_a_process_that_died_on_this_host_is_free_at_once(bucket):
    ranks.run(1, _die_with_the_lease, bucket, backend=None, may_die=True)
    assert os.listdir(bucket)
    with mock.patch.object(lease, "this_host", lambda: "0123"):  # another host has to wait
        assert _is_busy(bucket)
    with open_store(bucket).lock(10):  # less than the dead one's term
        assert len(os.listdir(bucket)) == 1
