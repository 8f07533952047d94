"""Telling what kind of mount a folder is on, and folders that are partly out of reach."""

import errno
import json
import os
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import pytest

import anyshard
from anyshard.storage import open_store
from anyshard.storage.local import claim, mounts
from anyshard.tools.convert import convert
from support import faults

TABLE = r"""
20 30 0:5 / /run rw - tmpfs tmpfs rw
21 20 0:6 / /run/early rw shared:3 master:1 - nfs4 server:/early rw
30 30 8:1 / / rw - ext4 /dev/sda1 rw
31 30 0:7 / /absent/My\040Drive rw - fuse.drive drive rw
32 30 0:8 / /absent/twice rw - nfs server:/ rw
33 32 0:9 / /absent/twice rw - tmpfs none rw
34 30 0:10 / /absent/covered/deep rw - lustre server:/ rw
35 30 0:11 / /absent/covered rw - xfs /dev/sdb rw
36 30 0:12 / /absent/plain rw - fuse mountpoint-s3 rw
37 30 0:13 / /absent/windows rw - fuseblk /dev/sdc rw
38 30 0:14 / /absent/nameless rw - ceph  rw
"""


@pytest.mark.parametrize(
    ("path", "kind", "remote"),
    [
        ("/run/early/run", "nfs4", True),
        ("/absent/My Drive/run", "fuse.drive", True),
        ("/absent/My Drive 2", "ext4", False),
        ("/absent/twice", "tmpfs", False),
        ("/absent/covered/deep/run", "xfs", False),
        ("/absent/plain/run", "fuse", True),
        ("/absent/windows/run", "fuseblk", False),
        ("/absent/nameless", "ceph", True),
    ],
)
def test_the_mount_is_the_one_that_the_kernel_would_reach(tmp_path, path, kind, remote):
    (tmp_path / "table").write_text(TABLE)
    with mock.patch.object(mounts, "MOUNT_TABLE", tmp_path / "table"):
        store = open_store(path)
        assert (store.mount.kind, store.remote) == (kind, remote)


def test_the_real_table_is_read_and_a_missing_one_means_a_disk(tmp_path):
    assert open_store("/proc/self").mount.kind == "proc"
    with mock.patch.object(mounts, "MOUNT_TABLE", tmp_path / "absent"):
        store = open_store(tmp_path)
        assert (store.remote, store.write_back) == (False, False)


@pytest.mark.parametrize(
    ("kind", "source", "write_back"),
    [
        ("fuse.drive", "drive", True),
        ("fuse", "blobfuse2", True),
        ("fuse", "https://example.com/dav", True),
        ("fuse.juicefs", "JuiceFS:volume", True),  # its options cannot be read
        ("fuse.s3fs", "s3fs", False),
        ("fuse.gcsfuse", "drive", False),
        ("nfs4", "server:/", False),
        ("ext4", "drive", False),
    ],
)
def test_write_back_mounts_are_known_by_name(tmp_path, kind, source, write_back):
    with faults.mounted(tmp_path, kind, source):
        assert open_store(tmp_path / "run").write_back is write_back


@pytest.mark.parametrize("write_back", [False, True])
def test_juicefs_says_whether_it_writes_back(tmp_path, write_back):
    (tmp_path / ".config").write_text(json.dumps({"Chunk": {"Writeback": write_back}}))
    with faults.mounted(tmp_path, "fuse.juicefs"):
        assert open_store(tmp_path / "run").write_back is write_back


@pytest.mark.parametrize(
    ("refused", "code", "write_back"),
    [("", 0, True), ("ftruncate", errno.EPERM, False), ("create", errno.EROFS, True)],
    ids=["cache", "no cache", "cannot tell"],
)
def test_rclone_is_tested_once_for_its_cache(tmp_path, refused, code, write_back):
    operations = []

    def around(name, path, proceed):
        operations.append(name)
        if name == refused:
            faults.failing(code)(path)
        return proceed()

    with faults.mounted(tmp_path, "fuse.rclone"), faults.intercept(tmp_path, around):
        store = open_store(tmp_path / "new" / "run")
        assert store.write_back is store.write_back is store.child("a").write_back is write_back
    assert (operations.count("create"), os.listdir(tmp_path)) == (1, [])


def test_a_parent_that_cannot_be_listed_stops_nothing(tmp_path):
    def around(name, path, proceed):
        if name in ("open", "scandir") and path == str(tmp_path):
            faults.failing(errno.EACCES)(path)
        return proceed()

    with faults.intercept(tmp_path, around):
        anyshard.save(tmp_path / "run" / "checkpoint-1", {"model": {"w": np.arange(3.0)}})
        for _ in range(2):
            convert(str(tmp_path / "run"), str(tmp_path / "out"), "hf", overwrite=True)
        assert anyshard.open(tmp_path / "out")["model/w"].tolist() == [0, 1, 2]


@contextmanager
def _unexaminable(suffix, code):
    """Neither `stat` nor `open` works on the entries whose names end so."""
    scandir, opening = os.scandir, os.open

    def failing_stat(entry):
        broken = mock.Mock(wraps=entry, path=entry.path)
        broken.name, broken.stat.side_effect = entry.name, OSError(code, os.strerror(code))
        return broken

    def scanning(path):
        with scandir(path) as entries:
            return nullcontext([failing_stat(e) if e.name.endswith(suffix) else e for e in entries])

    def failing_open(path, *args):
        return faults.failing(code)(path) if str(path).endswith(suffix) else opening(path, *args)

    with mock.patch.object(os, "scandir", scanning), mock.patch.object(os, "open", failing_open):
        yield


@pytest.mark.parametrize("code", [errno.EACCES, errno.EIO, errno.ENOTCONN])
def test_an_entry_that_cannot_be_examined_stops_no_run(tmp_path, code):
    anyshard.save(tmp_path / "checkpoint-1", {"n": 1})
    (tmp_path / "link.odd").symlink_to("checkpoint-1")
    (tmp_path / "folder.odd").mkdir()
    (tmp_path / "checkpoint-1" / "file.odd").touch()
    with _unexaminable(".odd", code), anyshard.Checkpointer(tmp_path) as checkpoints:
        assert open_store(tmp_path).list().keys() == {"checkpoint-1", "link.odd", "folder.odd"}
        assert checkpoints.restore({"n": 0}).step == 1
        checkpoints.save(2, {"n": 2}).result()


def test_a_data_file_that_cannot_be_examined_is_not_taken_for_damage(tmp_path):
    anyshard.save(tmp_path / "checkpoint-1", {"n": 1})
    anyshard.save(tmp_path / "checkpoint-2", {"n": 2})
    name = next(tmp_path.glob("checkpoint-2/state/*.safetensors")).name
    with _unexaminable(name, errno.EIO), pytest.raises(anyshard.CheckpointError, match="Input/out"):
        anyshard.Checkpointer(tmp_path).restore({"n": 0})


def _open_that_fails(mode_to_fail, code, times):
    """An `open` whose first files of that mode come into being, and then fail."""
    pending = [code] * times

    def opening(path, mode="r"):
        if mode == mode_to_fail and pending:
            with open(path, mode) as file:
                if mode == "x" and code != errno.ENOSPC:
                    file.write("theirs\n")
            faults.failing(pending.pop())(path)
        return open(path, mode)

    return mock.patch.object(claim, "open", opening, create=True)


@pytest.mark.parametrize("code", [errno.EIO, errno.EPERM])
def test_a_claim_on_a_bucket_yields_to_an_upload_that_overwrote_it(tmp_path, code):
    with faults.mounted(tmp_path, "fuse.rclone"):
        with _open_that_fails("x", code, 1):
            assert open_store(tmp_path).claim("probe", "mine") == "theirs"
        with _open_that_fails("r", errno.EPERM, 3):
            assert open_store(tmp_path).claim("probe", "mine") == "theirs"


def test_a_claim_on_a_bucket_replaces_a_file_that_stays_unreadable(tmp_path, monkeypatch):
    (tmp_path / "probe").touch()
    monkeypatch.setattr(claim, "_UNREADABLE_SECONDS", 0.01)
    with faults.mounted(tmp_path, "fuse.s3fs"):
        assert [open_store(tmp_path).claim("probe", text) for text in "ab"] == ["a", "a"]


def test_a_claim_that_fails_leaves_no_file_for_others_to_wait_on(tmp_path):
    with _open_that_fails("x", errno.ENOSPC, 1), pytest.raises(OSError, match="No space"):
        open_store(tmp_path).claim("probe", "mine")
    assert os.listdir(tmp_path) == []
