"""The jobs that are counted. A `RealRank` or a `StandIn` runs each, through the public calls."""

from functools import partial
from pathlib import Path

import numpy as np

import anyshard
from support.counted_ranks import RealRank, contents, small_state

PER_HOST = 8
TIMEOUT = 10**6  # thousands of stand-ins take turns on one core
LARGE_BYTES = 200 << 20  # several windows of a copy to replicas


def saves(rank, folder):
    state = small_state(rank.place)
    with anyshard.Checkpointer(f"{folder}/run", keep=3, timeout=TIMEOUT) as checkpoints:
        with rank.phase("first save"):
            checkpoints.save(1, state).result()
        with rank.phase("later save"):
            with rank.blocked():
                saving = checkpoints.save(2, state)
            saving.result()


def restore(name, rank, folder, share_reads):
    state, root = small_state(rank.place, blank=True), Path(folder, "run")
    with anyshard.Checkpointer(root, timeout=TIMEOUT) as checkpoints, rank.phase(name):
        report = checkpoints.restore(state, share_reads=share_reads)
    assert report.step == 2 and contents(state) == contents(small_state(rank.place))
    if rank.place.rank == 0:
        rank.phases[name].n["on disk"] = len(list(root.rglob("*")))


def copies(rank, folder):
    """Each host has a disk. Only rank 0 has data, which takes all ranks through all the steps."""
    for name, size in (("small copy", 1), ("large copy", LARGE_BYTES)):
        disk = f"{folder}/{name}/host-{rank.place.host}"
        held = np.ones(size if rank.place.rank == 0 else 0, np.uint8)
        state = {"data": anyshard.Piece(held, shape=(size,), offset=(0,))}
        checkpoints = anyshard.Checkpointer(disk, replicas=2, timeout=TIMEOUT)
        with checkpoints, rank.phase(name):
            checkpoints.save(1, state).result()


PARTS = {
    "saves": saves,  # first, since the restores read them
    "shared": partial(restore, "shared read", share_reads=True),
    "copies": copies,
    "restore": partial(restore, "restore", share_reads=False),
}


def on_real_rank(part, folder):
    rank = RealRank(folder, PER_HOST)
    PARTS[part](rank, folder)
    return rank.phases
