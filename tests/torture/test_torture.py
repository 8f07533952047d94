"""A short, seeded cut of `make torture`. Its timing allows for a busy machine."""

from torture import damage, failures, kills, nodes, power


def test_kills():
    tally = kills.run(12, seed=0, slack=5)
    assert (tally.broken, tally.counts["kills"]) == ([], 12)


def test_power_cuts():
    tally = power.run(seed=0, saves=3, keep=1, shuffles=0)
    assert tally.broken == []
    assert tally.counts["cuts"] > 100


def test_the_power_cut_notices_a_folder_that_is_not_synced():
    tally = power.run(seed=0, saves=1, shuffles=0, syncs="(?<!/state)$")
    assert "lost" in dict(tally.broken)


def test_damage():
    tally = damage.run(30, seed=0)
    assert tally.broken == []
    assert tally.counts["detected by a load"] >= 15


def test_failures_on_one_rank():
    tally = failures.run(seed=0, stride=16, stops=4, slack=5)
    assert tally.broken == []
    assert {"disk full", "I/O error", "stalled store", "dead peer", "raised"} <= set(tally.counts)


def test_a_wiped_disk():
    tally = nodes.run(clusters=1)
    assert (tally.broken, tally.counts["disks wiped"]) == ([], 3)
