"""Every architecture of transformers, saved and loaded as transformers itself would."""

import random

import pytest

from support import architectures
from support.architecture_sweep import CHECKS, Case, sweep
from support.seeded import SEED

ALWAYS = ["mixtral", "qwen3_moe", "gemma3", "gpt_neox"]
HOOKED = ["mamba2", "esm", "detr"]  # they have loading code of their own
TIED = ["t5", "marian", "speech-encoder-decoder"]  # they have ties, or keys left out


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ALWAYS, *TIED, *HOOKED])
def test_the_best_known_families(name, tmp_path):
    case = Case(name, tmp_path)
    assert {check: case.outcome(check) for check in CHECKS} == dict.fromkeys(CHECKS, ("right", ""))


def counts_of(names):
    wrong = []

    def report(name, check, outcome, reason):
        if outcome == "wrong":
            wrong.append(f"{name}: {check}: {reason[:300]}")

    counts = sweep(names, report)
    assert not wrong, "\n".join(wrong)
    return counts


@pytest.mark.slow
def test_a_seeded_part():
    counts = counts_of(random.Random(SEED).sample(architectures.names(), 24))
    for check in CHECKS:
        assert counts[check]["right"] >= 12, counts
        assert counts[check]["refused"] <= 2, counts


@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
def test_all_of_them():
    for check, counts in counts_of(architectures.names()).items():
        compared = counts["right"] + counts["refused"]
        assert counts["right"] >= max(200, 0.98 * compared), f"{check}: {counts}"
