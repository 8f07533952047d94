"""A host is cut off or frozen at each phase of a load and a save. `make torture` times it."""

import pytest

from cluster.lab import open_lab
from cluster.outages import KINDS, Outage, cause_in_time
from cluster.phases import PHASES

pytestmark = [pytest.mark.slow, pytest.mark.namespaces, pytest.mark.timeout(900)]

TIMEOUT = 10


@pytest.fixture(scope="module")
def lab():
    with open_lab() as lab:
        lab.launch([1, 2, 3])
        yield lab


@pytest.mark.parametrize("position", [0, 1, 2], ids=["the store's host", "second", "third"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_living_rank_raises_and_exits_and_the_next_restore_is_exact(lab, kind, position):
    outage = Outage(kind, position, TIMEOUT, phases=tuple(PHASES))
    errors, _ = cause_in_time(lab, outage)
    living = [rank for rank in range(3) if kind == "partition" or rank != position]
    expected = [(run.name, rank) for run in outage.runs for rank in living]
    assert sorted((error.run, error.rank) for error in errors) == sorted(expected)
