"""`anyshard ls`."""

import anyshard
from support.shell import cli, error, flip, report

from .litter import litter


def test_ls_says_what_each_folder_is(root):
    litter(root)
    flip(root / "checkpoint-1" / "anyshard.json", 30)
    next((root / "checkpoint-3").glob("model-*")).unlink()
    found = report("ls", root)
    statuses = {row["step"]: row["status"] for row in found["checkpoints"]}
    assert statuses == {
        1: "damaged",
        2: "committed",
        3: "incomplete",
        7: "unfinished",
        8: "foreign",
    }
    assert found["newest"] == "checkpoint-2"
    (row,) = report("ls", root / "checkpoint-2")["checkpoints"]
    assert (row["metrics"], row["world_size"]) == ({"loss": 0.1}, 2)
    assert row["path"] == str(root / "checkpoint-2")
    assert "loss=0.1" in cli("ls", root).stdout
    assert "does not exist" in error("ls", root / "nothing")


def test_the_newest_is_the_last_saved_and_not_the_highest_step(root):
    anyshard.save(root / "checkpoint-2", {"x": 1})
    assert [row["step"] for row in report("ls", root)["checkpoints"]] == [1, 3, 2]
    assert report("inspect", root)["step"] == 2
