"""Hosts whose names resolve to 127.0.1.1, as on Debian, and a training that uses no gloo."""

import pytest

from cluster.lab import open_lab
from cluster.orders import Job, Run

pytestmark = [pytest.mark.slow, pytest.mark.namespaces, pytest.mark.timeout(900)]

# With MASTER_ADDR as a name, the store's own host reaches the store over loopback.
LAUNCHES = {
    "MASTER_ADDR is an address": {},
    "MASTER_ADDR is a name": {"by_name": True, "ranks_a_host": 2},
}


def _everywhere(interface):
    return dict.fromkeys(["h1", "h2", "h3"], interface)


WRONG = {
    "absent": _everywhere("ib0"),
    "absent on one host": _everywhere("eth0") | {"h2": "ib0"},
    "loopback": _everywhere("lo"),
    "loopback on two hosts": {"h2": "lo", "h3": "lo"},
    "the same address on all": _everywhere("docker0"),
    "packets are lost": _everywhere("spare0"),
}


@pytest.fixture(scope="module", params=LAUNCHES)
def lab(request):
    with open_lab() as lab:
        lab.launch([1, 2, 3], own_address="127.0.1.1", **LAUNCHES[request.param])
        yield lab
        lab.finish()


def _resume(lab, name, **options):
    """The steps that the ranks restored exactly, before each saved one more."""
    [by_rank] = lab.run(Job("resume", {"runs": [Run(name)]}, backend="fake", **options))
    return {step for found in by_rank for step in found[name]}


@pytest.mark.parametrize("own_store", [False, True], ids=["torchrun's store", "rank 0's store"])
def test_a_run_saves_and_resumes_with_no_setting(lab, own_store):
    name = f"unset-{own_store}"
    assert [_resume(lab, name, own_store=own_store) for _ in range(2)] == [{0}, {1}]


def test_a_run_saves_and_resumes_over_the_interface_that_is_named(lab):
    assert [_resume(lab, "named", interfaces=_everywhere("eth0")) for _ in range(2)] == [{0}, {1}]


def test_a_wrong_interface_fails_the_restore_of_a_fresh_run_with_the_cure(lab):
    jobs = [
        Job("refused_restore", {"run": Run(case), "timeout": 45}, "fake", interfaces=interfaces)
        for case, interfaces in WRONG.items()
    ]
    for case, messages in zip(WRONG, lab.run(*jobs), strict=True):
        assert all("GLOO_SOCKET_IFNAME" in str(text) for text in messages), (case, messages)
