"""SIGKILLs of one or all ranks while a job saves, replaces and prunes. Each resumes the last."""

import itertools
import os
import random
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

import torch.distributed as dist

import anyshard
from support import faults
from support.ranks import Died, Ranks
from torture import job
from torture.callers import ByCheckpointer

PROMISES = ("lost", "mixed", "hung", "littered")

_STRANGERS = ["notes", "notes/checkpoint-1.txt"]
_PHASES = ["while planning", "while saving", "while replacing", "while pruning"]
_OPERATIONS = 90  # about as many as rank 0 makes in a save and a half


class _Journal:
    """What the ranks have to say, kept where a kill cannot take it."""

    def __init__(self, folder):
        self._path = folder / "journal"

    def clear(self):
        self._path.write_text("")

    def note(self, event, number):
        with open(self._path, "a") as file:
            file.write(f"{event} {number}\n")

    def __getitem__(self, event):
        lines = map(str.split, self._path.read_text().splitlines())
        return [int(number) for name, number in lines if name == event]


def _kill(pids, folder, calls):
    journal = _Journal(folder)
    name = calls.FOLDER.format(*journal["step"][-1:] or [""])
    journal.note("phase", _PHASES.index(_phase(folder / "root", name)))
    journal.note("killed", time.monotonic_ns())
    for pid in sorted(pids, key=os.getpid().__eq__):
        os.kill(pid, signal.SIGKILL)


def _work(calls, folder, first, seed, timeout, victims, trigger):
    """Resume, then save until killed."""
    job.quiet()
    (rank, world), journal, rng = job.place(), _Journal(folder), random.Random(seed)
    pids = [None] * world
    dist.all_gather_object(pids, os.getpid())

    def strike(_):
        trap.operations = ()
        _kill([pids[victim] for victim in victims], folder, calls)

    trap = faults.After(trigger, faults.CHANGES if rank == 0 and trigger else (), strike)
    caller = calls(folder / "root", timeout, rng)
    try:
        step, version, is_exact = caller.resume()
        journal.note("resumed" if is_exact else "mixed", version)
        with faults.intercept(folder / "root", trap):
            for version in itertools.count(first):
                step = max(0, step + rng.choice(calls.STRIDES))
                journal.note("begun", version)
                journal.note("step", step)
                caller.save(step, version)
                journal.note("durable", version)
    except anyshard.CheckpointError as error:
        return str(error), time.monotonic_ns()


def _phase(root, name):
    """What the job is doing, going by its files."""
    unfinished = {Path(marker).parent for marker in glob(f"{root}/*/.anyshard-unfinished-*")}
    folder = root / name
    tokens = {Path(path).stem[-12:] for path in glob(f"{folder}/*.safetensors")}
    tokens |= {marker[-12:] for marker in glob(f"{folder}/.anyshard-unfinished-*")}
    if folder in unfinished:
        return "while replacing" if len(tokens) > 1 else "while saving"
    return "while pruning" if unfinished else "while planning"


def _run_job(calls, folder, rng, first, timeout, slack):
    tally, journal, world = job.Tally(), _Journal(folder), rng.choice([2, 2, 3])
    victims = [rng.randrange(world)] if rng.random() < 0.5 else range(world)
    # A count of file operations finds the short moments, and a timer those between them.
    trigger = rng.randint(1, _OPERATIONS) if rng.random() < 0.6 else None
    delay = rng.random()
    journal.clear()
    arguments = calls, folder, first, rng.random(), timeout, victims, trigger
    with Ranks(world, _work, arguments) as ranks:

        def seconds_until(event):
            began = time.monotonic()
            while not journal[event] and time.monotonic() - began < 30 + timeout:
                time.sleep(0.003)
            return time.monotonic() - began

        if trigger is None:
            seconds_until("begun")
            time.sleep(delay * min(seconds_until("durable"), 1))
            _kill([ranks.processes[victim].pid for victim in victims], folder, calls)
        seconds_until("killed")
        try:
            results = ranks.results(timeout + slack + 10, may_die=True)
        except AssertionError as error:
            return job.Tally(broken=[("hung", str(error))])
    living = [result for result in results if not isinstance(result, Died)]
    killed = min(journal["killed"], default=float("inf"))
    if early := [error for error, at in living if at < killed]:
        if "within the timeout" not in early[0]:
            return job.Tally(broken=[("lost", f"a job failed by itself: {early[0]}")])
        tally.counts["jobs starved of CPU, and run again"] += 1
        return tally
    tally.slowest = max((at - killed for _, at in living), default=0) / 1e9 / timeout
    if tally.slowest > 1 + slack / timeout:
        tally.broken.append(("hung", f"{tally.slowest * timeout:.1f} s after a kill: {living}"))
    how = "of one rank" if len(victims) == 1 else "of all ranks"
    tally.counts.update(["kills", how, _PHASES[journal["phase"][0]]])
    return tally


def _run_lane(calls, count, seed, timeout, slack):
    tally, rng, durable, begun = job.Tally(), random.Random(seed), 0, 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        root, journal = folder / "root", _Journal(folder)
        (root / "notes").mkdir(parents=True)
        (root / _STRANGERS[1]).write_text("not ours")
        while tally.counts["kills"] < count and not tally.broken:
            tally += _run_job(calls, folder, rng, begun + 1, timeout, slack)
            resumed = set(journal["resumed"])
            if journal["mixed"] or len(resumed) > 1:
                tally.broken.append(("mixed", f"the ranks resumed from versions {resumed}"))
            if min(resumed, default=durable) < durable:
                tally.broken.append(("lost", f"{durable} was durable, {resumed} was resumed"))
            durable = max(durable, *resumed, *journal["durable"], 0)
            begun = max(begun, *journal["begun"], 0)
            tally.broken += calls.audit(root, durable, begun)
        if (litter := calls.litter_after_save(root, begun + 1)) != _STRANGERS:
            tally.broken.append(("littered", f"after a last save: {litter}"))
    return tally


def run(count, seed, timeout=3.0, slack=1.0, lanes=6, calls=ByCheckpointer):
    """Several runs go side by side, since survivors spend `timeout` waiting for the dead."""
    job.quiet()
    shares = [len(range(lane, count, lanes)) for lane in range(min(lanes, count))]
    with ThreadPoolExecutor(lanes) as pool:
        tallies = [
            pool.submit(_run_lane, calls, share, f"{seed}/{lane}", timeout, slack)
            for lane, share in enumerate(shares)
        ]
    return sum((tally.result() for tally in tallies), job.Tally())
