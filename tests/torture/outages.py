"""A host of a real multi-node `torchrun` job is cut off or frozen, in a phase or at any instant."""

import random
from concurrent.futures import ThreadPoolExecutor

from cluster.lab import open_lab
from cluster.outages import KINDS, Outage, cause_in_time
from cluster.phases import PHASES
from support import needs
from torture import job

PROMISES = ("late", "raised with no fault", "hung, crashed or restored wrongly")

_TIMEOUT = 8
_LATEST = 1.2  # timeouts from the fault to the end of each living rank's `with` block
# A lab mostly waits, so several run at once.
_LAUNCHES = [{}, {"ranks_a_host": 2}, {"by_name": True}]


def _draw(rng):
    # With a delay, the host's other threads and the other ranks get as far as they can.
    when = {"phases": (rng.choice(list(PHASES)),), "delay": rng.choice([0, 1])}
    if rng.random() < 0.6:  # a lap of restore, saves and close takes about a second
        when = {"delay": rng.uniform(0, 2), "storage": rng.choice(["local", "shared", "tiers"])}
    chances = {"own_store": rng.random() < 0.5, "wipe": rng.random() < 0.5}
    return Outage(rng.choice(KINDS), rng.randrange(3), _TIMEOUT, **when, **chances)


def _longest_block(error):
    if error.closed_after > 0.5:  # that block has waited for the lost host, and the next again
        return max(error.closed_after, error.after - error.closed_after)
    return error.after


def _judge(outage, errors, void):
    last = max(errors, key=_longest_block)
    tally = job.Tally(delays=[_longest_block(last)])
    tally.counts.update(["faults", f"{outage.kind}s"])
    tally.counts["in a phase" if outage.phases else "at a random instant"] += 1
    if outage.position == 0:
        tally.counts["of the store's host"] += 1
    if any(error.closed_after > 0.5 for error in errors):
        tally.counts["after a last commit, so that a block waited and closed with no error"] += 1
    if _longest_block(last) > _LATEST:
        tally.broken.append(("late", f"{outage}: {last}"))
    if void and not any("timeout" in error.message for error in void):
        tally.broken.append(("raised with no fault", f"{outage}: {void}"))
    elif void:
        tally.counts["starved of CPU, and run again"] += 1
    return tally


def _run_lab(outages, launch):
    tally = job.Tally()
    while outages:
        with open_lab() as lab:
            lab.launch([1, 2, 3], **launch)
            try:
                while outages:
                    outage = outages.pop()
                    tally += _judge(outage, *cause_in_time(lab, outage))
                lab.finish()
            except AssertionError as error:  # the rest get a new lab
                tally.broken.append((PROMISES[-1], f"{outage}: {error}"))
    return tally


def run(count, seed):
    assert not (reason := needs.missing("namespaces")), reason
    rng = random.Random(seed)
    outages = [_draw(rng) for _ in range(count)]
    shares = [outages[lab :: len(_LAUNCHES)] for lab in range(len(_LAUNCHES))]
    with ThreadPoolExecutor(len(_LAUNCHES)) as pool:
        return sum(pool.map(_run_lab, shares, _LAUNCHES), job.Tally())
