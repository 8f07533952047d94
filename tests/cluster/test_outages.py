"""A host is cut off or frozen at each phase of a load and a save. `make torture` times it."""

import itertools

import pytest

from cluster.lab import open_lab
from cluster.outages import KINDS, Outage, cause_in_time
from cluster.phases import COMMIT, LOAD, WRITE
from support.seeded import SEED

pytestmark = [pytest.mark.slow, pytest.mark.namespaces, pytest.mark.timeout(900)]

TIMEOUT = 5
# The phases of a group share one fault, and so one wait for the timeout.
GROUPS = {"load": LOAD, "write": WRITE, "commit": COMMIT}


@pytest.fixture(scope="module")
def lab():
    with open_lab() as lab:
        lab.launch([1, 2, 3])
        yield lab


def _cases():
    """The two hosts without the store are alike, so by default they take turns."""
    for turn, (kind, group) in enumerate(itertools.product(KINDS, GROUPS)):
        for position, host in enumerate(["the store's host", "second host", "third host"]):
            marks = [pytest.mark.exhaustive] if position == 1 + (turn + SEED) % 2 else []
            yield pytest.param(kind, position, group, id=f"{kind}-{host}-{group}", marks=marks)


@pytest.mark.parametrize("kind, position, group", list(_cases()))
def test_all_living_ranks_raise_and_exit_and_the_next_restore_is_exact(lab, kind, position, group):
    outage = Outage(kind, position, TIMEOUT, phases=tuple(GROUPS[group]))
    errors, _ = cause_in_time(lab, outage)
    living = [rank for rank in range(3) if kind == "partition" or rank != position]
    expected = [(run.name, rank) for run in outage.runs for rank in living]
    assert sorted((error.run, error.rank) for error in errors) == sorted(expected)
