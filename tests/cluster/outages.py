"""Takes a host away from running jobs, and checks what their ranks did and what is left on disk."""

import time
from dataclasses import dataclass, replace
from functools import partial

from cluster.orders import PATIENCE, Job, Run
from cluster.phases import storage_for

KINDS = ("partition", "freeze")

_committed = {}  # in the sandbox: for each run, the last step that some rank saw committed


@dataclass(frozen=True)
class Outage:
    """One fault. Each phase has a job of its own, which the fault finds in just that phase.

    Attributes:
        position: That of the host in the launch. The first has rank 0 and the key-value store.
        phases: With none, there is one job on `storage`.
        delay: The fault comes no sooner than this many seconds after the jobs' start.
        wipe: The host loses its disk too, after a first restore with it.
    """

    kind: str
    position: int
    timeout: float
    phases: tuple = ()
    storage: str = "local"
    delay: float = 0
    own_store: bool = False
    wipe: bool = True

    @property
    def runs(self):
        runs = [Run(phase.replace(" ", "-"), storage_for(phase)) for phase in self.phases]
        return runs or [Run(self.storage, self.storage)]


@dataclass(frozen=True)
class Raised:
    """A rank's `CheckpointError`, which left its `with` block `after` timeouts from the fault.

    A host that is lost once the last save is committed fails nothing, but rank 0 waits for it
    before it closes. `closed_after` is when such a block ended, so that the next one raised.
    """

    run: str
    rank: int
    message: str
    after: float
    closed_after: float


def cause(lab, outage):
    """In the sandbox: the errors of the living ranks. Any other broken promise is an assertion.

    Every rank must exit cleanly, the living ones while the fault lasts. Then the next job must
    restore exactly, and no older step than was committed.
    """
    host = list(dict.fromkeys(lab.host_of))[outage.position]
    ranks, runs = range(len(lab.host_of)), outage.runs
    lost = [rank for rank in ranks if lab.host_of[rank] is host]
    living = [rank for rank in ranks if outage.kind == "partition" or rank not in lost]
    if new := [run for run in runs if run.name not in _committed]:
        _resume(lab, new)

    order = lab.order(_jobs(outage, trapped_rank=lost[0]))
    _wait_for_the_moment(lab, order, outage)
    began = time.monotonic()
    with getattr(lab, outage.kind)(host):
        order.announce("fault")
        lab.wait_for_exits(order, len(runs), living)
    lab.wait_for_exits(order, len(runs), ranks)

    for note in order.notes("committed"):
        name = runs[note.job].name
        _committed[name] = max(_committed[name], note.step)
    _resume(lab, runs, wipe=host.name if outage.wipe else None)

    def raised(note):
        closes = [n.at for n in order.notes("closed") if (n.job, n.rank) == (note.job, note.rank)]
        times = [(at - began) / outage.timeout for at in (note.at, max([began, *closes]))]
        return Raised(runs[note.job].name, note.rank, note.value, *times)

    return [raised(n) for n in order.notes("returned") if n.rank in living or n.at < began]


def _jobs(outage, trapped_rank):
    jobs = []
    for run, phase in zip(outage.runs, outage.phases or [None], strict=True):
        arguments = {"run": run, "timeout": outage.timeout}
        if phase is not None:
            arguments |= {"phase": phase, "trapped_rank": trapped_rank}
        jobs.append(Job("until_it_fails", arguments, own_store=outage.own_store))
    return jobs


def _wait_for_the_moment(lab, order, outage):
    def are_ready():
        everyone = len(outage.runs) * len(lab.host_of)
        return len(order.notes("ready")) == everyone or order.notes("returned")

    def have_come(phase):
        return phase in {note.phase for note in order.notes("trapped")} or order.notes("returned")

    lab.wait_until(order, are_ready, "all ranks are ready")
    order.announce("start")
    time.sleep(outage.delay)
    for phase in outage.phases:
        lab.wait_until(order, partial(have_come, phase), f"a job is {phase}")


def _resume(lab, runs, wipe=None):
    """Restore each run in a new job, and save its next step."""
    [by_rank] = lab.run(Job("resume", {"runs": runs, "wipe": wipe}))
    assert all(found == by_rank[0] for found in by_rank), f"the ranks restored {by_rank}"
    for name, steps in by_rank[0].items():
        for step in steps:
            assert isinstance(step, int), f"{name}: {step}"
            assert step >= _committed.get(name, 0), f"{name}: {step}, of {_committed[name]} steps"
        _committed[name] = steps[-1] + 1


def cause_in_time(lab, outage):
    """`cause` it, from outside the sandbox. Returns the errors, and those of tries that were void.

    On a starved machine a rank may time out before the fault. That try is checked like any other,
    but shows nothing about the fault, so it is repeated with twice the timeout.
    """
    void = []
    while True:
        errors = lab.call(cause, outage)
        early = [error for error in errors if error.after < 0]
        if not early:
            return errors, void
        void += early
        outage = replace(outage, timeout=outage.timeout * 2)
        assert outage.timeout < PATIENCE / 2, f"ranks raise with no fault: {void}"
