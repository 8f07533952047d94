"""Converting on mounts that rename less than a disk does, and killing it at every step."""

import errno
import itertools
import os
import shutil
import signal
import tempfile
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file

import anyshard
from anyshard.storage.local.scratch import clear_scratch, scratch_folder
from anyshard.tools.convert import convert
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
