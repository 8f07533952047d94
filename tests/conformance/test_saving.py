"""Saving, restoring, pruning and replacing, on every storage."""

from . import jobs, values
from .values import LARGE


def test_large_files_of_odd_sizes_are_stored_and_restored_exactly(storage):
    storage.run(2, jobs.train, storage.location("runs/a"), [7], rows=LARGE)

    root = storage.contents() / "runs/a"
    values.assert_holds_only(root, [7], rows=LARGE)
    sizes = [path.stat().st_size for path in root.rglob("*.safetensors")]
    assert len([size for size in sizes if size > 25 << 20 and size % 512]) == 3, sizes
    storage.change_node()
    assert storage.run(2, jobs.restore, storage.location("runs/a"), rows=LARGE) == [(7, 7)] * 2


def test_other_numbers_of_ranks_restore(storage):
    root = storage.location("run")
    storage.run(2, jobs.train, root, [1, 2])

    assert storage.run(3, jobs.restore, root) == [(2, 2)] * 3
    assert storage.run(1, jobs.restore, root, step=1) == [(1, 1)]


def test_pruning_leaves_the_last_checkpoints_and_nothing_else(storage):
    root, late = storage.location("run"), storage.is_write_back()
    warnings = storage.run(2, jobs.train, root, [1, 2, 3, 4], keep=2)
    values.assert_holds_only(storage.contents() / "run", [2, 3, 4] if late else [3, 4])
    assert list(map(len, warnings)) == [1 if late else 0, 0], warnings

    storage.change_node()
    storage.run(1, jobs.train, storage.location("run"), [5], keep=2)
    values.assert_holds_only(storage.contents() / "run", [3, 4, 5] if late else [4, 5])


def test_saving_a_step_again_replaces_it(storage):
    root = storage.location("run")
    storage.run(2, jobs.train, root, [1, 2])
    replaced = values.named_files(storage.contents() / "run/checkpoint-2")
    storage.run(1, jobs.train, root, {2: 20})

    checkpoint = storage.contents() / "run/checkpoint-2"
    values.assert_whole(checkpoint, 20)
    values.assert_replaced(checkpoint, replaced, late=storage.is_write_back())
    assert storage.run(2, jobs.restore, root) == [(2, 20)] * 2

    storage.run(1, jobs.train, root, [3])
    values.assert_holds_only(storage.contents() / "run", {1: 1, 2: 20, 3: 3})
