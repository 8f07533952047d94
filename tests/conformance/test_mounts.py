"""What only a mounted bucket does: uploads that come late, and mounts that differ on one bucket."""

import os

import pytest

import anyshard
from anyshard.storage import open_store

from . import jobs, kills, servers, values


@pytest.mark.parametrize("step", [3, 2], ids=["new-step", "same-step"])
def test_a_node_lost_before_its_upload_leaves_a_whole_checkpoint(write_back, step):
    storage = write_back
    storage.run(2, jobs.train, storage.location("run"), [1, 2], keep=1)
    storage.run(2, jobs.train, storage.location("run"), {step: 30}, keep=1, settle=False)
    storage.change_node()

    values.assert_whole(storage.contents() / "run/checkpoint-2", 2)
    assert storage.run(2, jobs.restore, storage.location("run")) == [(2, 2)] * 2


def both(storage):
    return [storage.location("run", node) for node in (0, 1)]


def test_a_rank_on_each_mount(mounted_twice):
    storage = mounted_twice
    storage.run(2, jobs.train, both(storage), [1, 2, 3], keep=2)
    values.assert_holds_only(storage.contents() / "run", [2, 3])
    assert storage.run(2, jobs.restore, both(storage)) == [(3, 3)] * 2

    storage.run(2, jobs.train, both(storage)[::-1], {3: 30, 4: 4}, keep=2)
    values.assert_holds_only(storage.contents() / "run", {3: 30, 4: 4})
    assert storage.run(2, jobs.restore, both(storage)) == [(4, 4)] * 2

    storage.change_node()
    assert storage.run(1, jobs.restore, storage.location("run")) == [(4, 4)]
    assert storage.run(1, jobs.restore, storage.url("run"), step=3) == [(3, 30)]


def test_two_jobs_take_turns(mounted_twice):
    storage = mounted_twice
    for step in (1, 2, 3, 4):
        storage.run(1, jobs.train, storage.location("run", node=step % 2), [step], keep=1)

        stored = storage.contents() / "run"
        assert step in values.committed(stored)
        for kept in values.committed(stored):
            values.assert_whole(stored / f"checkpoint-{kept}", kept)

    storage.change_node()
    assert storage.run(1, jobs.restore, storage.location("run")) == [(4, 4)]


def overlap(roots, signals):
    """Two processes that are two jobs. The second saves while the first is about to commit."""
    first, paused, tried = os.environ.pop("RANK") == "0", signals / "paused", signals / "tried"
    del os.environ["WORLD_SIZE"]

    def pause():
        paused.touch()
        servers.wait_until(tried.exists, "the second job has tried")

    if first:
        kills.intercept(type(open_store(roots[0])), "put", lambda p: p == kills.MANIFEST, pause)
        jobs.train(roots[0], [2], keep=1)
    else:
        servers.wait_until(paused.exists, "the first job has paused")
        with pytest.raises(anyshard.CheckpointError):
            anyshard.Checkpointer(roots[1], keep=1, timeout=4).save(3, jobs.build(3)).result()
        tried.touch()


def test_a_second_job_leaves_a_running_save_alone(mounted_twice, tmp_path):
    storage = mounted_twice
    storage.run(1, jobs.train, storage.location("run"), [1])
    storage.run(2, overlap, both(storage), tmp_path, backend=None)

    values.assert_holds_only(storage.contents() / "run", [2])
