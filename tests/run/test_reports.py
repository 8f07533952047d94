"""`on_save`, and what its `SaveReport` says."""

import errno
import threading
from pathlib import Path

import numpy as np
import pytest

import anyshard
from anyshard.storage.local.files import FileWriter
from support.models import build, train
from support.ranks import run

STATE = {"x": np.zeros(3000)}


def size_of(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return sum(path.stat().st_size for path in files if path.name != "anyshard.json")


def save_twice(root, overlap):
    state, reports = build("fsdp2"), []
    with anyshard.Checkpointer(root, on_save=reports.append, overlap=overlap) as checkpoints:
        for step in (1, 2):
            train(state)
            path = checkpoints.save(np.int64(step), state).result()
            assert reports[-1].path == path
    assert all(r.seconds_blocked > 0 and r.seconds_until_durable > 0 for r in reports)
    return [(r.step, type(r.step) is int, r.bytes) for r in reports]


@pytest.mark.parametrize("overlap", [False, True])
def test_every_rank_hears_of_each_save_and_its_whole_size(tmp_path, overlap):
    by_rank = run(2, save_twice, tmp_path, overlap)
    expected = [(step, True, size_of(tmp_path / f"checkpoint-{step}")) for step in (1, 2)]
    assert by_rank == [expected, expected]


def test_a_slow_write_shows_in_the_time_until_durable_only(tmp_path, monkeypatch):
    reports, returned, finish = [], threading.Event(), FileWriter.finish

    def late(writer):
        assert returned.wait(60)
        threading.Event().wait(0.05)
        finish(writer)

    monkeypatch.setattr(FileWriter, "finish", late)
    with anyshard.Checkpointer(tmp_path, on_save=reports.append) as checkpoints:
        checkpoints.save(1, STATE)
        returned.set()
    (report,) = reports
    assert report.seconds_until_durable >= report.seconds_blocked + 0.05
    assert report.as_metrics()["checkpoint/bytes"] == report.bytes


def test_a_failed_save_is_not_reported(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    reports = []
    monkeypatch.setattr(FileWriter, "finish", full)
    with anyshard.Checkpointer(tmp_path, on_save=reports.append) as checkpoints:
        assert checkpoints.save(1, STATE).exception() is not None
    assert reports == []


@pytest.mark.parametrize("mistake", [lambda c: 1 / 0, lambda c: c.wait(), lambda c: c.save(9, {})])
def test_a_callback_that_fails_or_waits_costs_no_save(tmp_path, caplog, mistake):
    with anyshard.Checkpointer(tmp_path, on_save=lambda _: mistake(checkpoints)) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, STATE)
    assert checkpoints.steps() == [1, 2]
    assert caplog.text.count("is saved, but `on_save` failed") == 2


def test_on_save_must_be_callable(tmp_path):
    with pytest.raises(TypeError, match="function of a SaveReport"):
        anyshard.Checkpointer(tmp_path, on_save=[])
