"""SIGKILL during a save, on every storage."""

import signal

import pytest

from . import jobs, kills, values


def save_and_die(storage, point, seeds, keep):
    ends = storage.run(
        2, kills.train_until, point, storage.location("run"), seeds, keep, may_die=True
    )
    assert [getattr(end, "exit_code", end) for end in ends] == [-signal.SIGKILL] * 2


@pytest.mark.parametrize(
    ("point", "newest"),
    [
        ("in-a-data-file", 2),
        ("before-the-manifest", 2),
        ("after-the-manifest", 3),
        ("while-deleting", 3),
    ],
)
def test_killed_in_a_new_step(storage, point, newest):
    root = storage.location("run")
    storage.run(1, jobs.train, root, [1, 2])
    save_and_die(storage, point, [3], keep=1)

    stored = storage.contents() / "run"
    assert values.committed(stored)[-1] == newest
    for step in values.committed(stored):
        values.assert_whole(stored / f"checkpoint-{step}", step)
    assert storage.run(1, jobs.restore, root) == [(newest, newest)]

    storage.run(1, jobs.train, root, [4], keep=1)
    values.assert_holds_only(
        storage.contents() / "run", [newest, 4] if storage.is_write_back() else [4]
    )


@pytest.mark.parametrize(("point", "seed"), [("before-the-manifest", 1), ("while-deleting", 10)])
def test_killed_while_replacing_the_only_checkpoint(storage, point, seed):
    root = storage.location("run")
    if storage.is_write_back():  # there, a save deletes what the one before it has replaced
        storage.run(1, jobs.train, root, {1: 0})
    storage.run(1, jobs.train, root, [1])
    save_and_die(storage, point, {1: 10}, keep=1)

    storage.change_node()
    root = storage.location("run")
    assert storage.run(1, jobs.restore, root) == [(1, seed)]

    seeds = {1: 11, 2: 2} if storage.is_write_back() else {1: 11}  # there, files go a save late
    storage.run(1, jobs.train, root, seeds, keep=1)
    values.assert_holds_only(storage.contents() / "run", seeds)
