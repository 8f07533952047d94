"""How a job's calls, bytes, keys and connections grow with its ranks, counted on real ones.

Two jobs make the same public calls. The tree of a round and the two hops of a transfer, which a
job gets from some hundred ranks on, are made to begin at these sizes.
"""

import gc
import os
import re
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

import anyshard
from anyshard.ranks import rounds, routing
from support import ranks
from support.counted_ranks import RealRank, by_phase, contents, small_state
from support.counting import most, most_held, total

FEW, MANY = 4, 12
PER_HOST = {FEW: 2, MANY: 3}
KEPT = 4
LAYERS, MORE_LAYERS = 4, 12  # with either, every rank writes a model file
TENSORS_IN_LAYER = 12
RESTORES = ["restore, 1 kept", "restore, all kept", "shared read"]


def restore(rank, name, root, layers=LAYERS, share_reads=False):
    state = small_state(rank.place, layers, blank=True)
    with anyshard.Checkpointer(root) as checkpoints, rank.phase(name):
        checkpoints.restore(state, share_reads=share_reads)
    assert contents(state) == contents(small_state(rank.place, layers))


def a_run(rank, root):
    state = small_state(rank.place, LAYERS)
    with anyshard.Checkpointer(root, keep=KEPT) as checkpoints:
        step = 1
        for name in ("first save", "later save"):
            with rank.phase(name):
                checkpoints.save(step, state).result()
        restore(rank, "restore, 1 kept", root)
        for name, saves in (("one timed save", 1), ("more timed saves", 3)):
            with rank.phase(name):
                while saves:
                    step += 1
                    dist.barrier()  # the training's own collectives
                    if saving := checkpoints.save_if_due(step, state, seconds=0.001):
                        saves -= 1
                        saving.result()
    restore(rank, "restore, all kept", root)
    restore(rank, "shared read", root, share_reads=True)


def more_tensors(rank, root):
    state = small_state(rank.place, MORE_LAYERS)
    with anyshard.Checkpointer(root) as checkpoints:
        for name in ("first save", "later save"):
            with rank.phase(f"{name}, more tensors"):
                checkpoints.save(1, state).result()
    restore(rank, "shared read, more tensors", root, MORE_LAYERS, share_reads=True)


def single_calls(rank, folder):
    state = small_state(rank.place, LAYERS)
    for name, times in (("save and load once", 1), ("save and load again", 2)):
        with rank.phase(name):
            for _ in range(times):
                anyshard.load(anyshard.save(folder, state), state, share_reads=True)


def copies(rank, folder):
    for name, size in (("small copy", 1), ("large copy", 130 << 20)):
        held = np.ones(size if rank.place.rank == 0 else 0, np.uint8)
        disk = folder / name / f"host-{rank.place.host}"
        with anyshard.Checkpointer(disk, replicas=2) as checkpoints, rank.phase(name):
            state = {"data": anyshard.Piece(held, shape=(size,), offset=(0,))}
            checkpoints.save(1, state).result()


def all_calls(folder):
    gc.disable()  # nothing may wait for a collection to be closed
    rank = RealRank(folder, PER_HOST[dist.get_world_size()])
    with mock.patch.object(rounds, "FAN_IN", 4), mock.patch.object(routing, "DIRECT_RANKS", 0):
        a_run(rank, folder / "run")
        more_tensors(rank, folder / "larger")
        single_calls(rank, folder / "one")
        copies(rank, folder)
    return rank.phases


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {world: tmp_path_factory.mktemp("growth") for world in (FEW, MANY)}


@pytest.fixture(scope="module")
def jobs(folders):
    """All ranks' `Counts`, by the job's size and the phase."""
    return {w: by_phase(ranks.run(w, all_calls, f, deadline=280)) for w, f in folders.items()}


def test_the_rounds_of_a_call_do_not_depend_on_the_ranks(jobs):
    for phase in ("first save", "later save", *RESTORES):
        assert 0 < most(jobs[MANY][phase], "rounds") == most(jobs[FEW][phase], "rounds"), phase


def test_no_rank_makes_a_store_call_for_each_rank(jobs):
    few, many = (most(jobs[world]["later save"], "store calls") for world in (FEW, MANY))
    assert 0 < many <= few


@pytest.mark.parametrize("phase", ["first save", "later save", *RESTORES])
def test_the_bytes_in_the_store_are_linear_in_the_ranks(jobs, phase):
    for measure in (most_held, lambda counts: total(counts, "bytes written")):
        few, many = (measure(jobs[world][phase]) / (world - 1) for world in (FEW, MANY))
        assert 0 < many <= 2 * few  # a message passes through the store twice on its way up


@pytest.mark.parametrize("phase", ["first save", "later save", "shared read"])
def test_the_store_gets_nothing_that_grows_with_ranks_times_tensors(jobs, phase):
    def for_more_tensors(world):
        more, fewer = jobs[world][f"{phase}, more tensors"], jobs[world][phase]
        return total(more, "bytes written") - total(fewer, "bytes written")

    pairs = (MANY - FEW) * (MORE_LAYERS - LAYERS) * TENSORS_IN_LAYER
    assert for_more_tensors(MANY) - for_more_tensors(FEW) < 4 * pairs  # no name or hash for each


@pytest.mark.parametrize("world", [FEW, MANY])
def test_a_rank_connects_only_within_its_host_and_to_one_rank_of_each_other(jobs, world):
    for phases in zip(*jobs[world].values(), strict=True):
        connects = total(phases, "connects")
        assert 0 < connects <= (PER_HOST[world] - 1) + (world // PER_HOST[world] - 1)
        assert total(phases, "reads to connect") == connects
        assert most(phases, "store sockets") == 2  # the training's and ours
        assert most(phases, "descriptors") <= connects + 8


@pytest.mark.parametrize("world", [FEW, MANY])
@pytest.mark.parametrize(
    ("first", "then"),
    [
        ("first save", "later save"),
        ("one timed save", "more timed saves"),
        ("save and load once", "save and load again"),
    ],
)
def test_further_calls_leave_no_key_and_no_descriptor(jobs, world, first, then):
    for before, after in zip(jobs[world][first], jobs[world][then], strict=True):
        assert after.n["rounds"] > 0 and after.n["connects"] == 0
        assert after.n["keys"] <= before.n["keys"]
        assert after.n["descriptors"] == before.n["descriptors"]


def test_the_keys_that_a_job_leaves_do_not_grow_with_its_ranks(jobs):
    assert most(jobs[MANY]["large copy"], "keys") <= most(jobs[FEW]["large copy"], "keys")


@pytest.mark.parametrize("phase", RESTORES)
def test_a_restore_takes_at_most_15_rounds(jobs, phase):
    assert most(jobs[MANY][phase], "rounds") <= 15


@pytest.mark.parametrize("world", [FEW, MANY])
def test_the_rounds_of_a_copy_to_replicas_do_not_depend_on_its_size(jobs, world):
    small, large = jobs[world]["small copy"], jobs[world]["large copy"]
    assert total(large, "bytes sent") >= 130 << 20
    assert most(large, "rounds") == most(small, "rounds")


@pytest.mark.parametrize("world", [FEW, MANY])
@pytest.mark.parametrize("phase", RESTORES)
def test_a_restore_makes_ten_file_calls_for_a_file_and_one_listing(jobs, folders, world, phase):
    counts = jobs[world][phase]
    files_read = sum(len(one.opened) for one in counts)  # a file counts for each rank that reads it
    if phase == "shared read":
        files_read = len(set().union(*(one.opened for one in counts)))
    assert 0 < total(counts, "file calls") <= 10 * files_read
    on_disk = sum(len(names) + len(files) for _, names, files in os.walk(folders[world] / "run"))
    on_disk //= KEPT if phase == "restore, 1 kept" else 1
    assert sum(one.n["listed"] > 0 for one in counts) == 1
    assert total(counts, "listed stats") <= on_disk


@pytest.mark.parametrize("world", [FEW, MANY])
def test_only_one_rank_looks_at_the_other_kept_checkpoints(jobs, world):
    looked_at = [
        {step for path in counts.named for step in re.findall(r"/checkpoint-(\d+)", path)}
        for counts in jobs[world]["restore, all kept"]
    ]
    assert [len(steps) for steps in looked_at] == [KEPT] + [1] * (world - 1)
