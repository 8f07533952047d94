"""Writing, copying and reading one file on a mount."""

import errno
import fcntl
import os
import resource
import signal
import socket
import threading
from contextlib import closing, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import anyshard
from anyshard.storage import open_store, read_range
from anyshard.storage.local import sink
from anyshard.storage.pages import PAGE, allocate
from support import faults, ranks


@pytest.fixture
def writes(monkeypatch):
    """The offset and length of every write, and whether it was direct. Nothing may truncate."""
    seen, write, pwritev = [], os.write, os.pwritev

    def record(fd, offset, count):
        seen.append((offset, count, bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT)))
        return count

    def at_end(fd, data):
        return record(fd, os.lseek(fd, 0, os.SEEK_CUR), write(fd, data))

    monkeypatch.setattr(os, "write", at_end)
    monkeypatch.setattr(os, "pwritev", lambda fd, data, at: record(fd, at, pwritev(fd, data, at)))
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


@pytest.mark.parametrize("lent", [False, True], ids=["copied", "lent"])
@pytest.mark.parametrize("kind", ["ext4", "fuse.juicefs"])
@pytest.mark.parametrize("shift", [0, 8], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("size", [100, 1 << 20, (1 << 20) + 1, (9 << 20) + PAGE - 1])
def test_each_byte_is_written_once_and_on_fuse_in_order(tmp_path, writes, size, shift, kind, lent):
    data = allocate(size + shift)[shift:]
    data[:] = np.frombuffer(np.random.default_rng(size).bytes(size), np.uint8)
    release = mock.Mock() if lent else None
    with faults.mounted(tmp_path, kind), closing(open_store(tmp_path).create("f", size)) as writer:
        writer.write(data, release)
        writer.finish()
    assert (tmp_path / "f").read_bytes() == data.tobytes()
    assert release is None or release.call_count == 1
    if kind != "ext4":
        assert _is_front_to_back(writes, size)
        assert not any(direct for _, _, direct in writes)
        return
    assert _is_front_to_back(sorted(writes), size)
    if _has_direct_io(tmp_path / "f"):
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


def test_a_copy_writes_each_byte_once_and_shares_no_bytes(tmp_path, writes, monkeypatch):
    data, store, progress = np.random.default_rng(0).bytes((9 << 20) + 5), open_store(tmp_path), []
    (tmp_path / "source").write_bytes(data)
    os.link(tmp_path / "source", tmp_path / "copy")  # as an older release left it
    monkeypatch.setattr(fcntl, "ioctl", mock.Mock(side_effect=OSError(errno.EOPNOTSUPP, "no")))
    store.copy("source", "copy", lambda: progress.append(len(writes)))
    assert (tmp_path / "copy").read_bytes() == data
    assert _is_front_to_back(sorted(writes), len(data))
    assert len(progress) > 3
    (tmp_path / "copy").write_bytes(b"another adapter")
    assert (tmp_path / "source").read_bytes() == data


def test_a_copy_that_is_a_reflink_writes_nothing(tmp_path, writes, monkeypatch):
    (tmp_path / "source").write_bytes(b"contents")
    monkeypatch.setattr(fcntl, "ioctl", lambda to, _, source: os.sendfile(to, source, 0, 8))
    open_store(tmp_path).copy("source", "copy")
    assert ((tmp_path / "copy").read_bytes(), writes) == (b"contents", [])


def test_a_copy_that_progress_ends_leaves_the_old_file(tmp_path):
    (tmp_path / "source").write_bytes(b"new")
    (tmp_path / "copy").write_bytes(b"old")
    with pytest.raises(TimeoutError):
        open_store(tmp_path).copy("source", "copy", mock.Mock(side_effect=TimeoutError))
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir()} == {
        "source": b"new",
        "copy": b"old",
    }


def test_a_link_fails_where_there_are_no_hard_links(tmp_path):
    (tmp_path / "source").write_bytes(b"contents")
    refusal = faults.After(0, ["link"], faults.failing(errno.EPERM))
    with faults.intercept(tmp_path, refusal), pytest.raises(PermissionError):
        open_store(tmp_path).link("source", "link")
    assert os.listdir(tmp_path) == ["source"]


class _StaleOnce:
    """For `faults.intercept`: every other operation fails with ESTALE."""

    def __init__(self):
        self.failed, self._due = set(), True

    def __call__(self, name, path, proceed):
        if name not in ("write", "fsync"):  # bytes that went to a stale file are lost
            self._due = not self._due
            if not self._due:
                self.failed.add(name)
                faults.failing(errno.ESTALE)(path)
        return proceed()


def test_stale_handles_are_looked_up_again(tmp_path):
    store, stale = open_store(tmp_path), _StaleOnce()
    with faults.intercept(tmp_path, stale):
        with store.lock(60) as check:
            store.put("folder/file", b"contents")
            store.link("folder/file", "link")
            assert store.list("folder")["file"].size == 8
            store.delete("folder/file")
            store.remove_folder("folder")
            check()
        with closing(store.open("link")) as reader:
            pass
    assert stale.failed >= {"create", "mkdir", "replace", "link", "scandir", "unlink", "open"}
    assert (reader.size, os.listdir(tmp_path)) == (8, ["link"])


@pytest.mark.parametrize("fate", ["stays", "deleted", "replaced"])
def test_a_stale_read_goes_on_only_in_the_same_file(tmp_path, fate):
    store, pending = open_store(tmp_path), [True]
    store.put("file", b"abcdef")

    def stale(name, path, proceed):
        if name == "preadv" and pending and pending.pop():
            faults.failing(errno.ESTALE)(path)
        return proceed()

    with closing(store.open("file")) as reader:
        assert read_range(reader, 0, 3) == b"abc"
        if fate == "deleted":
            store.delete("file")
        if fate == "replaced":
            store.put("file", b"ABCDEF")
        with faults.intercept(tmp_path, stale):
            if fate == "stays":
                assert read_range(reader, 3, 3) == b"def"
            else:
                with pytest.raises(FileNotFoundError):
                    read_range(reader, 3, 3)
    assert not pending


def test_a_mount_that_stays_stale_never_reads_as_a_fresh_run(tmp_path):
    anyshard.save(tmp_path / "checkpoint-1", {"n": 1})
    stale = faults.After(0, faults.READS, faults.failing(errno.ESTALE))
    with faults.intercept(tmp_path, stale), pytest.raises(anyshard.CheckpointError, match="Stale"):
        anyshard.Checkpointer(tmp_path).restore({"n": 0})


@pytest.mark.parametrize("operation", ["open", "preadv"])
@pytest.mark.parametrize("kind", ["nfs4", "fuse.rclone"])
def test_a_failed_read_names_the_file_and_on_rclone_the_cure(tmp_path, kind, operation):
    anyshard.save(tmp_path / "checkpoint-1", {"w": np.arange(3.0)})

    def around(name, path, proceed):
        if name == operation and path.endswith(".safetensors"):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return proceed()

    failed = pytest.raises(anyshard.CheckpointError, match=r"Input/out.*checkpoint-1/.*safetensors")
    with faults.mounted(tmp_path, kind), faults.intercept(tmp_path, around), failed as caught:
        anyshard.Checkpointer(tmp_path).restore({"w": np.zeros(3)})
    assert ("SIGHUP" in str(caught.value)) == (kind == "fuse.rclone")


def _open_files(pid, folder):
    targets = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            targets.append(link.readlink())
    return sorted(path.name for path in targets if path.is_relative_to(folder.resolve()))


def _fork_with_files_open(folder):
    store = open_store(folder)
    store.put("read", b"contents")
    with (
        store.lock(60) as check,
        closing(store.open("read", once=True)) as reader,
        closing(store.create("written", 1)) as writer,
    ):
        if (pid := os.fork()) == 0:
            held = _open_files("self", folder)
            os._exit(0 if (held, read_range(reader, 0, 8)) == ([], b"contents") else 1)
        status = os.waitpid(pid, 0)[1]
        writer.write(np.ones(1, np.uint8))
        writer.finish()
        check()
        return status, set(_open_files("self", folder))


def test_a_forked_worker_keeps_none_of_our_files_open_and_can_still_read(tmp_path):
    results = ranks.run(1, _fork_with_files_open, tmp_path, backend=None)
    assert results == [(0, {".anyshard-lock", "read"})]


def test_on_a_mounted_bucket_no_child_can_inherit_a_file_that_is_being_written(tmp_path):
    data = np.frombuffer(np.random.default_rng(0).bytes((3 << 20) + 1), np.uint8)
    with faults.mounted(tmp_path, "fuse.rclone"):
        store = open_store(tmp_path)
        with closing(store.create("file", len(data))) as writer:
            writer.write(data[:1000])
            assert _open_files("self", tmp_path) == []
            os.kill(writer._pid, signal.SIGTERM)  # as a preemption does to every process
            writer.write(data[1000:])
            writer.finish()
        store.copy("file", "copy")
        with pytest.raises(FileExistsError, match="file"):
            store.create("file", len(data))
        with closing(store.create("abandoned", len(data))) as writer:
            writer.write(data[:1000])
    assert (tmp_path / "file").read_bytes() == (tmp_path / "copy").read_bytes() == data.tobytes()


@pytest.mark.parametrize("fault", ["too large", "died"])
def test_on_a_mounted_bucket_a_failed_write_fails_the_file(tmp_path, fault):
    data = np.zeros(4 << 20, np.uint8)
    with (
        faults.mounted(tmp_path, "fuse.s3fs"),
        closing(open_store(tmp_path).create("file", len(data))) as writer,
    ):
        if fault == "died":
            os.kill(writer._pid, signal.SIGKILL)
        else:
            resource.prlimit(writer._pid, resource.RLIMIT_FSIZE, (1000, 1000))
        with pytest.raises(OSError, match=f"{fault}.*file"):
            writer.write(data)
            writer.finish()


def test_on_a_mounted_bucket_a_default_timeout_for_sockets_fails_no_write(tmp_path):
    data, before = np.random.default_rng(0).bytes(3 << 20), socket.getdefaulttimeout()
    socket.setdefaulttimeout(60)
    try:
        with faults.mounted(tmp_path, "fuse.s3fs"):
            open_store(tmp_path).put("file", data)
    finally:
        socket.setdefaulttimeout(before)
    assert (tmp_path / "file").read_bytes() == data


def test_a_sink_ends_though_a_worker_has_inherited_its_socket(tmp_path):
    with faults.mounted(tmp_path, "fuse.s3fs"):
        writer = open_store(tmp_path).create("abandoned", 1 << 20)
    with open(os.dup(writer._socket.fd), "rb"):
        thread = threading.Thread(target=writer.close)
        thread.start()
        thread.join(60)
        assert not thread.is_alive()


def test_a_sink_does_not_close_every_descriptor_that_a_container_allows(tmp_path):
    with (
        open(tmp_path / "file", "wb") as file,
        mock.patch.object(sink, "os", wraps=os) as system,
    ):
        system.closerange, system.sysconf = mock.Mock(), lambda name: 1 << 30
        sink._close_inherited()
        assert file.fileno() in range(*system.closerange.call_args.args)
    assert system.closerange.call_args.args[1] < 1 << 30
