"""Every Paddle layout into every other, in an environment without PyTorch."""

from functools import cache, partial

import numpy as np
import pytest

from support.paddle_ranks import run
from support.seeded import partners

pytestmark = pytest.mark.paddle

LAYOUTS = [
    ("one", 1),
    ("data", 2),
    ("sharding", 3),
    ("tensor", 2),
    ("tensor+sharding", 4),
    ("pipeline", 2),
    ("interleaved", 2),
    ("experts", 2),
    ("mesh", 3),
    ("mesh", 4),
    ("mesh-zero", 2),
    ("stage2", 3),
    ("stage3", 3),
    ("tensor+stage3", 4),
    ("split", 3),
    ("tensor+split", 4),
]


# With masters. Paddle cannot cut a bf16 tensor over a mesh on a CPU.
HALF = [("one", 1), ("tensor+sharding", 4), ("pipeline", 2), ("mesh-zero", 2)]
HALF += [("stage2", 2), ("stage3", 3), ("split", 3), ("fusion", 3), ("tensor+fusion", 4)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save_all(half):
        layouts, root = HALF if half else LAYOUTS, tmp_path_factory.mktemp("layouts")
        paths = [str(root / f"{layout}-{world}") for layout, world in layouts]
        names = [
            set().union(*run(world, "paddle_layouts.save_known", layout, path, half))
            for (layout, world), path in zip(layouts, paths, strict=True)
        ]
        assert all(found == names[0] for found in names)
        assert len(names[0]) == 35 * (6 if half else 5)
        return dict(zip(layouts, paths, strict=True)), names[0]

    return save_all


@pytest.mark.parametrize(
    ("layout", "world", "half"), [*((*x, False) for x in LAYOUTS), *((*x, True) for x in HALF)]
)
@pytest.mark.parametrize("others", [2, pytest.param(len(LAYOUTS), marks=pytest.mark.exhaustive)])
def test_every_layout_loads_others(saved, layout, world, half, others):
    paths, names = saved(half)
    paths = [paths[source] for source in partners((layout, world), paths, others)]
    checked = run(world, "paddle_layouts.load_known", layout, paths, half)
    for by_rank in zip(*checked, strict=True):
        assert set().union(*by_rank) == names


def assert_same_run(resumed, unbroken):
    for (losses, tensors), (all_losses, expected) in zip(resumed, unbroken, strict=True):
        assert losses and losses == all_losses[-len(losses) :]
        assert tensors.keys() == expected.keys()
        for name, values in tensors.items():
            np.testing.assert_array_equal(values, expected[name], name)


@pytest.mark.parametrize(
    ("layout", "world", "half"),
    [
        *((layout, 2, False) for layout in ("data", "sharding", "mesh", "mesh-zero")),
        ("one", 1, False),
        ("stage3", 3, True),
        ("split-overlap", 3, False),
        pytest.param("stage3", 3, False, marks=pytest.mark.exhaustive),
        pytest.param("stage2", 3, True, marks=pytest.mark.exhaustive),
        pytest.param("split", 3, True, marks=pytest.mark.exhaustive),
        pytest.param("fusion-overlap", 3, True, marks=pytest.mark.exhaustive),
    ],
)
def test_training_continues_as_if_unbroken(tmp_path, layout, world, half):
    train = partial(run, world, "paddle_layouts.train", layout, half=half)
    unbroken = train(str(tmp_path / "none"), 6, None, 0)
    saving = train(str(tmp_path), 6, 3, 0, overlap=True)
    resumed = train(str(tmp_path), 6, None, 5)
    assert_same_run(saving, unbroken)
    assert_same_run(resumed, unbroken)
    assert len(resumed[0][0]) == 3


@pytest.mark.parametrize(("layout", "world"), [("one", 1), ("sharding", 2)])
def test_offloading_changes_no_bit(tmp_path, layout, world):
    root, folder = str(tmp_path / "run"), str(tmp_path / "scratch")
    unbroken = run(world, "paddle_layouts.train", layout, str(tmp_path / "none"), 6, None, 0)
    assert_same_run(run(world, "paddle_layouts.train", layout, root, 6, 3, 0, folder), unbroken)
    for to in (None, "cpu", folder):
        assert_same_run(run(world, "paddle_layouts.train", layout, root, 6, None, 5, to), unbroken)
