"""The manual's loop over a loader with workers, for `torchrun`. The test tells it what to do.

signalled_job.py FOLDER START_METHOD
"""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import anyshard
from support.signalling import wait_until

SIZE, BATCH = 24, 2
SIGNAL_IN = 8  # the second step of the second epoch
heard = []


def pause(folder, name):
    """Tell the test where this rank is, and stay there until it has sent its signals."""
    (folder / f"{name}-{dist.get_rank()}").touch()
    wait_until(lambda: heard and (folder / f"{name}-over").exists())


def pause_in_the_save(folder):
    sync = os.fsync

    def paused_sync(descriptor):
        if "/state/rank-" in os.readlink(f"/proc/self/fd/{descriptor}"):
            pause(folder, "save")
        sync(descriptor)

    os.fsync = paused_sync


def main(folder, method):
    dist.init_process_group("gloo")
    pause_in_the_save(folder)
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: heard.append(number))
    sampler = anyshard.Sampler(SIZE, BATCH)
    options = {"num_workers": 1, "multiprocessing_context": method}
    options["persistent_workers"] = method != "fork"
    loader = DataLoader(torch.arange(SIZE), batch_sampler=sampler, **options)
    state = {"data": sampler, "counts": torch.zeros(SIZE), "steps": torch.zeros(1)}
    with anyshard.Checkpointer(folder / "run") as checkpoints:
        step = checkpoints.restore(state).step
        while not checkpoints.preempted:
            for batch in sampler.batches(loader):
                step += 1
                if step == SIGNAL_IN:
                    pause(folder, "step")
                counts = torch.bincount(batch, minlength=SIZE)
                dist.all_reduce(counts)
                state["counts"] += counts
                state["steps"] += 1
                checkpoints.save_if_due(step, state, every=1000)
                if checkpoints.preempted:
                    break
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
