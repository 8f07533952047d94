"""What only a mounted bucket does: uploads that come late, and mounts that differ on one bucket."""

import os
from contextlib import suppress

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
    """While the leader's listing lacks the other node's files, it prunes nothing on their word."""
    storage, late = mounted_twice, mounted_twice.caches_listings()
    storage.run(2, jobs.train, both(storage), [1, 2], keep=1)
    values.assert_holds_only(storage.contents() / "run", [1, 2] if late else [2])
    assert storage.run(2, jobs.restore, both(storage)) == [(2, 2)] * 2

    storage.expire_listings()
    storage.run(2, jobs.train, both(storage)[::-1], {2: 20}, keep=1)
    storage.expire_listings()
    storage.run(2, jobs.train, both(storage), [3], keep=1)
    values.assert_holds_only(storage.contents() / "run", {2: 20, 3: 3} if late else [3])

    storage.change_node()
    assert storage.run(1, jobs.restore, storage.location("run")) == [(3, 3)]
    assert storage.run(1, jobs.restore, storage.url("run")) == [(3, 3)]


def test_two_jobs_take_turns(mounted_twice):
    storage = mounted_twice
    for step in (1, 2, 3):
        storage.expire_listings()
        storage.run(1, jobs.train, storage.location("run", node=step % 2), [step], keep=1)
        values.assert_holds_only(storage.contents() / "run", [step])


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
        assert jobs.restore(roots[1]) == (1, 1)
        with pytest.raises(anyshard.CheckpointError):
            anyshard.Checkpointer(roots[1], keep=1, timeout=4).save(3, jobs.build(3)).result()
        tried.touch()


def try_to_save(root, step):
    with suppress(anyshard.CheckpointError):
        anyshard.Checkpointer(root).save(step, jobs.build(step)).result()


def test_a_second_job_leaves_the_first_one_s_save_alone(mounted_twice, tmp_path):
    storage = mounted_twice
    storage.run(1, jobs.train, storage.location("run"), [1])
    storage.run(2, overlap, both(storage), tmp_path, backend=None)
    values.assert_holds_only(storage.contents() / "run", [2])

    # The second node may still list that checkpoint as unfinished. It may fail, but not clear it.
    storage.run(1, try_to_save, both(storage)[1], 3)
    values.assert_whole(storage.contents() / "run/checkpoint-2", 2)

    storage.expire_listings()
    storage.run(1, jobs.train, both(storage)[1], [4], keep=1)
    assert storage.run(1, jobs.restore, storage.url("run")) == [(4, 4)]
