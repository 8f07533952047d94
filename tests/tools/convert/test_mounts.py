"""Converting on mounts that rename less than a disk does, and killing it at every step."""

import errno
import itertools
import os
import shutil
import signal
import tempfile
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file

import anyshard
from anyshard.storage.local.lease import FolderLease
from anyshard.storage.local.scratch import clear_scratch, scratch_folder
from anyshard.tools.convert import convert
from anyshard.tools.convert.workspace import Workspace
from support import faults, ranks
from support.shell import files

# For each mount: its type, and whether it renames files and folders.
MOUNTS = {
    "disk": ("ext4", True, True),
    "s3fs": ("fuse.s3fs", True, False),
    "no folder renames": ("nfs", True, False),
    "mountpoint-s3": ("fuse.mountpoint-s3", False, False),
}


def _weights(version):
    return {f"w{i}": np.full(100, 10.0 * version + i) for i in range(2)}


@pytest.fixture
def places(tmp_path):
    for version in (1, 2):
        state = {"model": _weights(version)}
        anyshard.save(tmp_path / f"source{version}", state, assets={"docs/card.md": b"hello"})
    for name in ("mount", "scratch"):
        (tmp_path / name).mkdir()
    return tmp_path


@contextmanager
def _on(mount, places, then=lambda name, path, proceed: proceed()):
    kind, renames_files, renames_folders = MOUNTS[mount]

    def around(name, path, proceed):
        if name in ("rename", "replace"):
            is_folder = os.path.isdir(path)
            assert not (is_folder and kind.startswith("fuse")), (
                "FUSE would move its files one by one"
            )
            if not (renames_folders if is_folder else renames_files):
                faults.failing(errno.ENOSYS)(path)
        return then(name, path, proceed)

    folder = places / "mount"
    with (
        mock.patch.object(tempfile, "tempdir", str(places / "scratch")),
        faults.mounted(folder, kind),
        faults.intercept(folder, around, also=["rename"]),
    ):
        yield


def _convert(places, version, to="hf", **options):
    if to == "hf":
        options["max_shard_size"] = 1000
    convert(str(places / f"source{version}"), str(places / "mount/out"), to, **options)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("to", ["anyshard", "hf", "dcp", "torch"])
@pytest.mark.parametrize("mount", list(MOUNTS)[1:])
def test_a_conversion_needs_no_renames(places, mount, to):
    with _on(mount, places):
        _convert(places, 1, to)
    assert anyshard.open(places / "mount/out")["model/w1"].tolist() == [11.0] * 100
    assert os.listdir(places / "mount") == ["out"]
    assert not list(places.glob("scratch/anyshard*"))
    assert not list(places.glob("mount/out/.anyshard*"))


@pytest.mark.parametrize("to", ["hf", "torch"])
def test_without_renames_nothing_is_replaced(places, to):
    _convert(places, 1, to)
    before = files(places / "mount")
    refused = pytest.raises(anyshard.CheckpointError, match="cannot be replaced in one step")
    with _on("mountpoint-s3", places), refused:
        _convert(places, 2, to, overwrite=True)
    assert files(places / "mount") == before


def _is_killed(places, mount, count, overwrite):
    """Convert in a child, which is killed before its `count`th change to the mount."""
    if (pid := os.fork()) == 0:
        changes = {*faults.CHANGES, "rename"} - {"fsync"}
        kill = faults.After(count, changes, lambda path: os.kill(os.getpid(), signal.SIGKILL))
        try:
            with _on(mount, places, kill):
                _convert(places, 2, overwrite=overwrite)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def _visible(folder):
    return {path: data for path, data in files(folder).items() if ".anyshard-" not in path}


def _kill_at_every_step(places, mount, overwrite):
    out, versions = places / "mount/out", []
    for version in (1, 2):
        _convert(places, version, overwrite=True)
        versions.append(files(out))
    stored = {k: v for file in out.glob("*.safetensors") for k, v in load_file(file).items()}
    assert {k: v.tolist() for k, v in stored.items()} == {
        k: v.tolist() for k, v in _weights(2).items()
    }
    partial = 0
    with mock.patch.object(os, "fsync", lambda fd: None):
        for count in itertools.count():
            shutil.rmtree(out)
            if overwrite:
                _convert(places, 1)
            if not _is_killed(places, mount, count, overwrite):
                return partial
            left = _visible(out)
            # An index that is still being copied is empty, which nothing takes for a model.
            assert left in versions or not left.get("model.safetensors.index.json"), count
            partial += bool(left) and left not in versions
            with _on(mount, places):
                if left == versions[1] and not overwrite:
                    with pytest.raises(anyshard.CheckpointError, match="exists"):
                        _convert(places, 2)
                else:
                    _convert(places, 2, overwrite=overwrite)
            assert files(out) == versions[1], count
            assert os.listdir(places / "mount") == ["out"], count
            assert not list(places.glob("scratch/anyshard*")), count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mount", "overwrite"),
    [("disk", False), ("s3fs", False), ("s3fs", True), ("mountpoint-s3", False)],
)
def test_no_kill_leaves_what_looks_whole_and_the_next_attempt_tidies(places, mount, overwrite):
    (partial,) = ranks.run(1, _kill_at_every_step, places, mount, overwrite, backend=None)
    assert bool(partial) == (mount != "disk")


def test_a_scratch_folder_that_is_in_use_is_not_cleared(places):
    with _on("disk", places), scratch_folder() as folder:
        clear_scratch()
        assert os.path.isdir(folder)


def _interrupt(places, is_due, **options):
    """Leave what a kill leaves, before the first rename of a path that `is_due`."""

    def around(name, path, proceed):
        if name == "rename" and is_due(path):
            raise KeyboardInterrupt
        return proceed()

    with (
        _on("s3fs", places, around),
        mock.patch.object(Workspace, "_take_back"),
        mock.patch.object(shutil, "rmtree"),
        pytest.raises(KeyboardInterrupt),
    ):
        _convert(places, 2, **options)


@pytest.mark.parametrize("since", ["other sizes", "same sizes", "one file"])
def test_what_a_user_wrote_after_a_killed_conversion_is_not_taken_back(places, since):
    out, theirs = places / "mount/out", places / "theirs"
    _interrupt(places, lambda path: path.endswith("index.json"))
    convert(str(places / "source1"), str(theirs), "hf", max_shard_size=1000)
    if since == "one file":
        (out / "model.safetensors").write_bytes(b"theirs")
    else:
        shutil.rmtree(out)
        theirs.rename(out)
    if since == "other sizes":
        (out / "docs/card.md").write_bytes(b"their own card")
        (out / "model.safetensors.index.json").unlink()
    if since == "same sizes":
        shutil.rmtree(out / "docs")
    before = files(out)
    with _on("s3fs", places), pytest.raises(anyshard.CheckpointError, match="exists"):
        _convert(places, 2)
    assert files(out) == before
    assert os.listdir(places / "mount") == ["out"]


def test_what_a_user_wrote_after_a_killed_overwrite_is_not_overwritten(places):
    out = places / "mount/out"
    _convert(places, 1)
    _interrupt(places, lambda path: "/new/" in path, overwrite=True)
    convert(str(places / "source1"), str(places / "theirs"), "hf", max_shard_size=1000)
    shutil.copytree(places / "theirs", out, dirs_exist_ok=True)
    before = files(out)
    with pytest.raises(anyshard.CheckpointError, match=r"written since.*\.anyshard-convert"):
        _convert(places, 2)
    assert files(out) == before


def test_a_conversion_that_lost_its_lease_publishes_and_clears_nothing(places):
    out = places / "mount/out"
    lost = mock.patch.object(FolderLease, "check", side_effect=anyshard.CheckpointError("lost"))
    with _on("s3fs", places), ExitStack() as paused:
        workspace = Workspace.choose(out, is_file=False)
        failed = pytest.raises(anyshard.CheckpointError, match="lost")
        with failed, workspace.locked(), workspace.stage() as staged:
            paused.enter_context(lost)
            (staged / "model.safetensors").write_bytes(b"half of the next job's")
            workspace.publish(staged)
    assert not out.exists() and (staged / "model.safetensors").exists()
