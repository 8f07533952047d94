"""The saves of trainers: what is deleted when, and what is left after `close`."""

import errno
import gc
import weakref
from functools import partial

import numpy as np
import pytest

import anyshard
from anyshard.engine.shards import Device
from anyshard.run.retention import over_limit
from anyshard.run.trainers import PathSaver, step_path
from anyshard.storage.local.files import FileWriter

STATE = {"x": np.zeros(3000)}


def test_close_frees_the_staging_buffer_without_the_cycle_collector(tmp_path, monkeypatch):
    buffers, allocate = [], Device.allocate

    def noted(device, size):
        memory = allocate(device, size)
        buffers.append(weakref.ref(memory))
        return memory

    anyshard.save(tmp_path / "first", STATE)  # whose imports leave cycles of their own
    monkeypatch.setattr(Device, "allocate", noted)
    saver = PathSaver()
    gc.disable()
    try:
        saver.save(step_path(tmp_path, 1), 1, STATE)
        saver.close()
        assert [buffer() is None for buffer in buffers] == [True]
    finally:
        gc.enable()


def test_an_expired_checkpoint_goes_with_the_files_that_callbacks_added(tmp_path):
    saver = PathSaver()
    for step in (1, 2):
        saver.save(step_path(tmp_path, step), step, STATE, retention=partial(over_limit, 1, ""))
        saver.wait()
        (tmp_path / f"checkpoint-{step}/plot.png").touch()
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-2"]


def test_a_failed_save_is_raised_once_and_deletes_nothing(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    saver, old, new = PathSaver(), tmp_path / "old.ckpt", str(tmp_path / "new.ckpt")
    old.touch()
    with monkeypatch.context() as patch:
        patch.setattr(FileWriter, "finish", full)
        saver.save(new, 1, STATE)
        saver.delete(str(old), is_first_rank=True)
        with pytest.raises(anyshard.CheckpointError, match="No space"):
            saver.wait()
    saver.save(new, 2, STATE)
    saver.wait()
    assert old.exists()
    saver.delete(str(old), is_first_rank=True)
    assert not old.exists()
