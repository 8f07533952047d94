"""A short, seeded cut of `make torture`. How soon an error comes is left to that command."""

import pytest

from anyshard.engine.commit import cleanup, survey
from support.seeded import SEED
from torture import damage, failures, histories, kills, nodes, power
from torture.callers import ByCheckpointer, ByDropIn

HANG = 120  # seconds past the timeout, after which a late error counts as a hang


@pytest.mark.slow
@pytest.mark.parametrize("calls", [ByCheckpointer, pytest.param(ByDropIn, marks=pytest.mark.slow)])
def test_kills(calls):
    tally = kills.run(12, seed=SEED, slack=HANG, calls=calls)
    assert (tally.broken, tally.counts["kills"]) == ([], 12)


@pytest.mark.slow
def test_power_cuts():
    tally = power.run(seed=SEED, saves=3, keep=1, shuffles=0)
    assert tally.broken == []
    assert tally.counts["cuts"] > 100


def test_the_power_cut_notices_a_folder_that_is_not_synced():
    tally = power.run(seed=SEED, saves=1, shuffles=0, syncs="(?<!/state)$")
    assert "lost" in dict(tally.broken)


@pytest.mark.slow
def test_damage():
    tally = damage.run(30, seed=SEED)
    assert tally.broken == []
    assert tally.counts["detected by a load"] >= 15


@pytest.mark.slow
def test_failures_on_one_rank():
    tally = failures.run(seed=SEED, stride=16, stops=4, slack=HANG)
    assert tally.broken == []
    assert {"disk full", "I/O error", "stalled store", "dead peer", "raised"} <= set(tally.counts)


def test_a_wiped_disk():
    tally = nodes.run(clusters=1)
    assert (tally.broken, tally.counts["disks wiped"]) == ([], 3)


@pytest.mark.slow
def test_histories():
    tally = histories.run(25, seed=SEED)
    assert tally.broken == []
    assert tally.counts["restores"] > 100


@pytest.mark.slow
@pytest.mark.parametrize(
    "module, rule, promise", [(cleanup, "superseded", "lost"), (survey, "ancestors", "abandoned")]
)
def test_the_histories_notice_a_rule_that_ignores_lineages(module, rule, promise, monkeypatch):
    monkeypatch.setattr(module, rule, lambda lineage, checkpoints: list(checkpoints))
    assert any(promise in dict(histories.run(1, seed).broken) for seed in range(200))


@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "torture",
    [
        pytest.param(lambda: kills.run(200, SEED, slack=HANG), id="kills"),
        pytest.param(lambda: power.run(SEED), id="power"),
        pytest.param(lambda: damage.run(1000, SEED), id="damage"),
        pytest.param(lambda: failures.run(SEED, slack=HANG), id="failures"),
        pytest.param(nodes.run, id="nodes"),
        pytest.param(lambda: histories.run(1000, SEED), id="histories"),
    ],
)
def test_at_length(torture):
    assert torture().broken == []
