"""Sizes as text, wherever a number of bytes is taken."""

import numpy as np
import pytest

import anyshard
from anyshard.run.checks import check_size


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ("4GB", 4 * 10**9),
        ("4 gb", 4 * 10**9),
        ("4G", 4 * 10**9),
        ("4.35GB", 4_350_000_000),
        (" 512MiB\n", 512 << 20),
        ("1.5Ki", 1536),
        ("2TB", 2 * 10**12),
        ("700B", 700),
        ("700", 700),
        ("0", 0),
        (700, 700),
        (np.int64(700), 700),
    ],
)
def test_sizes(given, size):
    assert check_size("memory", given) == size


@pytest.mark.parametrize("given", ["", "GB", "-1GB", "4 gigs", "4iB", "1,5GB", -1, 4.0, True, b"4"])
def test_what_is_no_size_is_refused(tmp_path, given):
    with pytest.raises(ValueError, match="`memory` takes a size such as 5GB"):
        anyshard.Checkpointer(tmp_path, memory=given)


def test_a_size_bounds_the_snapshot(tmp_path):
    with anyshard.Checkpointer(tmp_path, memory="2KiB") as checkpoints:
        checkpoints.save(1, {"x": np.arange(5000)})
        assert checkpoints._saver.stager.budget == 2048
    state = {"x": np.zeros(5000, int)}
    anyshard.load(tmp_path, state)
    assert (state["x"] == np.arange(5000)).all()
