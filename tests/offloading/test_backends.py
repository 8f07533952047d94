"""Scratch files: their copies, their lifetime, and folders that fail."""

import errno
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import anyshard
from anyshard.engine.shards import HOST
from anyshard.offloading.backends import DiskBackend, OffloadBackend, PendingSaves
from support.offloading import OPTIMIZERS, assert_alike, make, scratch_bytes, step
from support.ranks import run


def test_strided_copies_match_numpy(tmp_path, monkeypatch):
    monkeypatch.setattr("anyshard.offloading.backends._WINDOW", 64)
    random, scratch = np.random.default_rng(0), DiskBackend(PendingSaves(), tmp_path)
    stored = scratch.reserve(4 * 7 * 9 * 11).view(np.uint32).reshape(7, 9, 11)
    model = np.zeros_like(stored)
    for _ in range(150):
        order = random.permutation(3)
        ours, theirs = stored.transpose(order), model.transpose(order)
        index = tuple(
            slice(*sorted(random.integers(0, 12, 2)), random.integers(1, 3)) for _ in order
        )
        data = random.integers(1 << 32, size=theirs[index].shape, dtype=np.uint32)
        if random.random() < 0.2:
            scratch.zero(ours[index])
            theirs[index] = 0
        else:
            scratch.upload(data, ours[index])
            theirs[index] = data
        scratch.download(ours[index], data)
        assert np.array_equal(data, theirs[index]) and np.array_equal(stored, model)


def test_threads_fill_interleaved_columns(tmp_path):
    scratch = DiskBackend(PendingSaves(), tmp_path)
    stored = scratch.reserve(2000 * 64).reshape(2000, 64)
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(lambda i: scratch.upload(np.full(2000, i, np.uint8), stored[:, i]), range(64))
        )
    assert (stored == np.arange(64)).all()


def test_room_is_given_back_piece_by_piece(tmp_path):
    scratch = DiskBackend(PendingSaves(), tmp_path)
    first, second = scratch.reserve(1 << 20), scratch.reserve(1 << 20)
    scratch.upload(np.ones(1 << 20, np.uint8), second)
    assert scratch_bytes(tmp_path) >= 2 << 20
    del first
    assert scratch_bytes(tmp_path) < 3 << 19 and second.all()


def _drop_in_a_child(folder):
    ours, plain = OPTIMIZERS["adamw"](make()), OPTIMIZERS["adamw"](make())
    step(anyshard.offload(ours, to=folder), 1)
    step(plain, 1)
    if (child := os.fork()) == 0:
        del ours
        os._exit(0)
    os.waitpid(child, 0)
    assert_alike(ours, plain)


def test_a_forked_worker_cannot_free_the_state(tmp_path):
    run(1, _drop_in_a_child, tmp_path, backend=None)


def _step_and_die(folder):
    step(optimizer := anyshard.offload(OPTIMIZERS["adamw"](make()), to=folder), 1)
    assert scratch_bytes(folder) and optimizer.state
    os.kill(os.getpid(), signal.SIGKILL)


def test_nothing_is_left_after_a_kill(tmp_path):
    (died,) = run(1, _step_and_die, tmp_path, may_die=True, backend=None)
    assert died.exit_code == -signal.SIGKILL and not list(tmp_path.iterdir())


def test_an_unwritable_folder_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    ours, plain = OPTIMIZERS["adamw"](make()), OPTIMIZERS["adamw"](make())
    with pytest.raises(anyshard.CheckpointError, match=r"file/below cannot be written"):
        anyshard.offload(ours, to=tmp_path / "file" / "below")
    step(ours, 1)
    step(plain, 1)
    assert_alike(ours, plain)


def _run_out_of_room(folder):
    """The kernel's limit on a file's size stands in for a full disk."""
    shapes = [(100,), (5_000_000,)]
    ours, plain = OPTIMIZERS["sgd"](make(shapes)), OPTIMIZERS["sgd"](make(shapes))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (17 << 20, limits[1]))
    anyshard.offload(ours, to=folder / "scratch")
    with pytest.raises(anyshard.CheckpointError, match="scratch is full"):
        step(ours, 1)
    assert_alike(ours, plain)
    step(anyshard.offload(ours, to="cpu"), 1)
    with pytest.raises(anyshard.CheckpointError, match="scratch is full"):
        anyshard.offload(ours, to=folder / "scratch")
    step(ours, 2)
    step(plain, 1, 2)
    assert_alike(ours, plain)


def test_a_full_folder_is_an_error_that_changes_nothing(tmp_path):
    run(1, _run_out_of_room, tmp_path, backend=None)


def test_a_file_system_without_fallocate(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(os, "posix_fallocate", unsupported)
    kept = DiskBackend(PendingSaves(), tmp_path).reserve(5 << 20)
    assert scratch_bytes(tmp_path) >= len(kept)


def test_a_disk_that_fails_in_a_step_blocks_saves_until_a_restore(tmp_path, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    ours, plain = OPTIMIZERS["adamw"](make()), OPTIMIZERS["adamw"](make())
    state = {"weights": ours.param_groups[0]["params"], "optimizer": ours}
    step(anyshard.offload(ours, to=tmp_path / "scratch"), 1)
    anyshard.save(tmp_path / "good", state)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", no_space)
        with pytest.raises(anyshard.CheckpointError, match=r"is full.*restore a checkpoint"):
            step(ours, 2)
    for use in (ours.step, ours.state_dict, lambda: anyshard.save(tmp_path / "bad", state)):
        with pytest.raises(anyshard.CheckpointError, match="partly updated"):
            use()
    anyshard.load(tmp_path / "good", state)
    step(ours, 2)
    step(plain, 1, 2)
    assert_alike(ours, plain)


@pytest.mark.parametrize("in_files", [False, True])
def test_the_route_to_an_accelerator_with_the_host_in_its_place(in_files, tmp_path, monkeypatch):
    monkeypatch.setattr("anyshard.offloading.backends._BOUNCE", 1000)
    backend = DiskBackend(PendingSaves(), tmp_path) if in_files else OffloadBackend(PendingSaves())
    state, received = backend.reserve(3500), np.zeros(3500, np.uint8)
    sent = np.random.default_rng(0).integers(256, size=3500, dtype=np.uint8)
    backend.from_device(state, HOST, sent)
    backend.to_device(state, HOST, received)
    assert np.array_equal(state, sent) and np.array_equal(received, sent)


def test_a_backend_knows_its_destination(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    host, disk = OffloadBackend(PendingSaves()), DiskBackend(PendingSaves(), "cpu")
    assert host.is_at("cpu") and not host.is_at(Path("cpu"))
    assert disk.is_at(Path("cpu")) and disk.is_at(tmp_path / "cpu")
    assert not disk.is_at("cpu") and not disk.is_at(tmp_path)
