"""Writing, copying and reading one file on a mount."""

import errno
import fcntl
import os
from contextlib import closing, suppress

import numpy as np
import pytest

from anyshard.storage import open_store
from anyshard.storage.pages import PAGE, allocate
from support import faults


@pytest.fixture
def writes(monkeypatch):
    """The offset and length of every write, and whether it was direct. Nothing may truncate."""
    seen, write = [], os.write

    def recording(fd, data):
        offset, flags = os.lseek(fd, 0, os.SEEK_CUR), fcntl.fcntl(fd, fcntl.F_GETFL)
        seen.append((offset, write(fd, data), bool(flags & os.O_DIRECT)))
        return seen[-1][1]

    monkeypatch.setattr(os, "write", recording)
    monkeypatch.delattr(os, "ftruncate")
    return seen


def _has_direct_io(path):
    with suppress(OSError):
        os.close(os.open(path, os.O_DIRECT))
        return os.major(os.stat(path).st_dev) != 0  # tmpfs accepts the flag
    return False


def _is_front_to_back(writes, size):
    ends = np.cumsum([0] + [count for _, count, _ in writes]).tolist()
    return [offset for offset, _, _ in writes] + [size] == ends


@pytest.mark.parametrize("shift", [0, 8], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("size", [100, 1 << 20, (1 << 20) + 1, (9 << 20) + PAGE - 1])
def test_a_file_is_written_front_to_back_at_its_exact_size(tmp_path, writes, size, shift):
    data = allocate(size + shift)[shift:]
    data[:] = np.frombuffer(np.random.default_rng(size).bytes(size), np.uint8)
    with closing(open_store(tmp_path).create("file", size)) as writer:
        writer.write(data)
        writer.finish()
    assert (tmp_path / "file").read_bytes() == data.tobytes()
    assert _is_front_to_back(writes, size)
    if _has_direct_io(tmp_path / "file"):
        assert sum(count for _, count, direct in writes if not direct) == size % PAGE


def test_an_error_that_a_mount_reports_at_close_fails_the_file(tmp_path):
    closed = []

    def around(name, path, proceed):
        result = proceed()
        if name == "close":
            closed.append(path)
            raise OSError(errno.EIO, "the upload failed")
        return result

    store = open_store(tmp_path)
    with faults.intercept(tmp_path, around, also=["close"]):
        with (
            closing(store.create("file", 0)) as writer,
            pytest.raises(OSError, match=r"upload.*file"),
        ):
            writer.finish()
        assert len(closed) == 1
        with pytest.raises(OSError, match="upload failed"):
            store.put("manifest", b"{}")
    assert os.listdir(tmp_path) == ["file"]
