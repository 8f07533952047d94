"""A full disk, an I/O error, a stalled store or death on one rank, at each of its operations."""

import errno
import itertools
import os
import random
import re
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch.distributed as dist

import anyshard
from support import faults, ranks
from torture import job

PROMISES = ("no cause", "late", "split", "lost", "mixed", "stuck", "littered")

_WORLD = 3
_ERRORS = {
    "disk full": (errno.ENOSPC, faults.TAKES_SPACE),
    "I/O error": (errno.EIO, (*faults.CHANGES, *faults.READS)),
}


def _attempt(root, call, trap):
    """The error of a call, if any, and when it came."""
    with faults.intercept(root, trap):
        try:
            call()
        except anyshard.CheckpointError as error:
            return str(error), time.monotonic()
    return None, time.monotonic()


def _gather(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _fail_everywhere(folder, fault, victim, call, stride, seed):
    """Fail from the victim's first operation on, then from its second, until the call has no more.

    With `keep=1`, the old checkpoint has to outlive each failure.
    """
    job.quiet()
    tally, rank, root, rng = job.Tally(), dist.get_rank(), folder / "root", random.Random(seed)
    code, operations = _ERRORS[fault]
    checkpoints = anyshard.Checkpointer(root, keep=1, assets=job.ASSETS, timeout=60)
    count, version, step, state = rng.randrange(stride), 1, 1, job.state_of(0)
    checkpoints.save(step, job.become(state, version)).result()

    def save():
        checkpoints.save(step, job.become(state, version)).result()

    def restore():
        assert checkpoints.restore(job.become(state, 0)).step == step, (
            "it passed over an unreadable checkpoint"
        )
        assert job.is_exact(state)

    while True:
        if call == "save":
            version, step = version + 1, step + rng.randrange(2)
        trap = faults.After(count, operations if rank == victim else (), faults.failing(code))
        error, _ = _attempt(root, save if call == "save" else restore, trap)
        errors, struck = zip(*_gather((error, trap.struck)), strict=True)
        if not any(struck):
            return tally
        broken = [("split", str(errors))] * (len(set(errors)) > 1)
        if error is not None and os.strerror(code) not in error:
            broken.append(("no cause", error))
        if rank == 0 and call == "save":
            broken += _alone(job.audit, root, version - (error is not None), version)
        dist.barrier()
        version, step = version + 1, step + 1
        try:
            save()
        except anyshard.CheckpointError as again:
            broken.append(("stuck", f"the next save failed: {again}"))
        if rank == 0:
            tally.counts.update(["faults", fault, "raised" if error else "weathered"])
            broken += [("littered", str(left)) for left in [job.litter(root)] if left]
        tally.broken += [
            (k, f"{fault} in a {call}, rank {victim}, operation {count}: {why}")
            for k, why in broken
        ]
        count += stride


def _alone(function, *args):
    """Call as if there were no process group."""
    with mock.patch.object(dist, "is_initialized", lambda: False):
        return function(*args)


def _stop_once(folder, fault, victim, call, share, timeout):
    job.quiet()
    root, state = folder / "root", job.state_of(0)

    def strike(_):
        # Appended, since another thread may strike too, and kill this one after a truncation.
        with open(folder / "struck", "a") as times:
            times.write(f"{time.monotonic()}\n")
        if fault == "dead peer":
            os.kill(os.getpid(), signal.SIGKILL)
        threading.Event().wait()

    def act(checkpoints, version):
        if call == "save":
            return checkpoints.save(version, job.become(state, version)).result()
        return checkpoints.restore(state)

    operations = (*faults.CHANGES, *faults.READS) if dist.get_rank() == victim else ()
    with anyshard.Checkpointer(root, keep=1, assets=job.ASSETS) as checkpoints:
        checkpoints.save(1, job.state_of(1)).result()
        counter = faults.After(float("inf"), operations, None)
        _attempt(root, lambda: act(checkpoints, 2), counter)
    checkpoints = anyshard.Checkpointer(root, keep=1, assets=job.ASSETS, timeout=timeout)
    trap = faults.After(int(share * counter.seen), operations, strike)
    return _attempt(root, lambda: act(checkpoints, 3), trap)


def _stop(fault, victim, call, share, timeout, slack):
    tally = job.Tally()
    with job.scratch() as name:
        folder = Path(name).resolve()
        results = ranks.run(
            _WORLD, _stop_once, folder, fault, victim, call, share, timeout, may_die=True
        )
        living = [result for result in results if not isinstance(result, ranks.Died)]
        errors = [error for error, _ in living]
        if not (folder / "struck").exists():
            assert len(living) == _WORLD, f"a rank died by itself: {results}"
            return job.Tally(Counter(["calls that ended before their fault"]))
        struck = float((folder / "struck").read_text().split()[-1])
        tally.slowest = (max(at for _, at in living) - struck) / timeout
        broken = [("late", f"{tally.slowest:.2f} timeouts")] * (tally.slowest > 1 + slack / timeout)
        if any(errors) and not all(errors):
            broken.append(("split", str(errors)))
        signs = ["timeout", f"rank {victim}"] if fault == "stalled store" else []
        for error in filter(None, errors):
            if not all(sign in error for sign in signs) or not re.search(
                "timeout|lost touch", error
            ):
                broken.append(("no cause", error))
        durable = 1 if call == "restore" else 2 if any(errors) else 3
        broken += job.audit(folder / "root", durable, 3)
    tally.counts.update(["faults", fault, "raised" if any(errors) else "weathered"])
    tally.broken = [(k, f"{fault} in a {call}, rank {victim}: {why}") for k, why in broken]
    return tally


def _fail(*args):
    with job.scratch() as name:
        results = ranks.run(_WORLD, _fail_everywhere, Path(name).resolve(), *args, deadline=600)
    return sum(results, job.Tally())


def run(seed, stride=1, stops=48, timeout=3.0, slack=1.0):
    """Errors strike at every `stride`th operation; stalls and deaths at `stops` random ones."""
    job.quiet()
    rng, tally = random.Random(seed), job.Tally()
    for fault, call in [("disk full", "save"), ("I/O error", "save"), ("I/O error", "restore")]:
        for victim in (0, 1):
            tally += _fail(fault, victim, call, stride, rng.random())
    cases = itertools.product(["save", "save", "restore"], [0, 1], ["stalled store", "dead peer"])
    with ThreadPoolExecutor(4) as pool:
        tallies = [
            pool.submit(_stop, fault, victim, call, rng.random(), timeout, slack)
            for call, victim, fault in itertools.islice(itertools.cycle(cases), stops)
        ]
    return sum((one.result() for one in tallies), tally)
