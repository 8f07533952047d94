"""What rank 0 learns of all disks, against merging their whole reports."""

import random

import pytest

from anyshard.engine.commit.catalog import CheckpointInfo, merge_disks
from anyshard.engine.commit.reports import DiskReport, RootReport, decide_for_disks
from anyshard.format.lineage import Lineage
from support import threads


def checkpoint(rng, step):
    """As one disk sees it. Every third records no lineage."""
    token = f"{step:012x}"
    return CheckpointInfo(
        name=f"checkpoint-{step % 5}",
        token=token,
        sequence=step,
        lineage=Lineage("a" * 12 if step % 3 else token, clock=step),
        step=step % 5,
        metrics={"loss": 1 / step},
        damaged=[],
        frozen=None,
        total=24,
        present=bytes(rng.choice([0, 255, rng.randrange(256)]) for _ in range(3)),
    )


@pytest.mark.parametrize("seed", range(10))
def test_rank_0_decides_on_all_that_the_disks_hold(seed):
    rng = random.Random(seed)
    steps = [rng.sample(range(1, 8), rng.choice([0, 3, 7])) for _ in range(4)]
    reports = [DiskReport([checkpoint(rng, step) for step in its]) for its in steps]
    reports[2] = reports[2]._replace(write_back=seed % 2 == 1, note=Lineage("b" * 12, 1))

    def rank(team):
        found = decide_for_disks(team, reports[team.rank], lambda report: report, RootReport)
        return found, team.rounds_met

    merged = merge_disks(report.checkpoints for report in reports)
    rounds = 1 if len(merged) == len(steps[0]) else 2
    assert threads.run(4, rank) == [((merged, seed % 2 == 1, [reports[2].note]), rounds)] * 4
