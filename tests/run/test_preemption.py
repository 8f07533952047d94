"""Saving by steps, by the clock, and on a signal."""

import itertools
import os
import signal
import time
from types import SimpleNamespace

import pytest
import torch.distributed as dist

import anyshard
from anyshard.ranks import daemons
from anyshard.run import preemption
from support.ranks import run


def _loop(root, number, lockstep, **when):
    before, saved, rank = signal.getsignal(signal.SIGTERM), [], dist.get_rank()
    with anyshard.Checkpointer(root, timeout=60) as checkpoints:
        for step in range(1, 3001 if number else 41):
            time.sleep(0.01 * (1 + rank))
            if lockstep:
                dist.barrier()
            if number and step == 5 and rank == dist.get_world_size() - 1:
                os.kill(os.getpid(), number)
            if checkpoints.save_if_due(step, {"step": step}, **when):
                saved.append(step)
            if checkpoints.preempted:
                assert checkpoints.steps() == saved
                break
    assert signal.getsignal(signal.SIGTERM) == before
    return saved, checkpoints.preempted


@pytest.mark.parametrize(
    ("world", "number", "lockstep"),
    [(1, signal.SIGTERM, True), (3, signal.SIGTERM, True), (2, signal.SIGUSR1, False)],
)
def test_a_signal_to_one_rank_stops_all_at_one_step(world, number, lockstep, tmp_path):
    (saved, stopped), *others = run(world, _loop, tmp_path, number, lockstep, every=10_000)
    assert others == [(saved, True)] * (world - 1)
    assert stopped
    assert saved in ([5], [6]) if lockstep else len(saved) == 1


def test_every_n_steps(tmp_path):
    assert run(2, _loop, tmp_path, None, True, every=15) == [([15, 30], False)] * 2


def _by_the_clock(root):
    """The clock stands still, but for three seconds that pass at step 10."""
    now, saved = [0.0], []
    preemption.time = SimpleNamespace(monotonic=lambda: now[0])
    with anyshard.Checkpointer(root, timeout=60) as checkpoints:
        for step in itertools.count(1):
            time.sleep(0.01)  # so that the watchers get to look
            dist.barrier()
            if step == 10:
                now[0] += 3
            if checkpoints.save_if_due(step, {"step": step}, seconds=2):
                saved.append(step)
            if saved and step == saved[0] + 20:
                return saved


@pytest.mark.parametrize("world", [1, 2])
def test_by_the_clock(world, tmp_path):
    results = run(world, _by_the_clock, tmp_path)
    assert results == [results[0]] * world
    (step,) = results[0]
    assert step == 10 if world == 1 else step >= 10


def _exit_with_a_save_agreed(root):
    """Time runs out after the last step, and the program ends without `close`."""
    now = [0.0]
    preemption.time = SimpleNamespace(monotonic=lambda: now[0])
    checkpoints = anyshard.Checkpointer(root)
    assert checkpoints.save_if_due(1, {"step": 1}, seconds=2) is None
    dist.barrier()
    now[0] += 3
    while checkpoints._trigger._agreed is None:
        time.sleep(0.01)
    dist.barrier()
    daemons._stop_all()  # these ranks are killed, so `atexit` would not call it
    return checkpoints._trigger._thread.is_alive()


def test_a_save_that_is_agreed_on_but_never_made_does_not_hold_up_the_exit(tmp_path):
    assert run(2, _exit_with_a_save_agreed, tmp_path) == [False, False]
