"""`anyshard prune`."""

import pytest

from support.shell import cli, error, files, report

from .litter import litter


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ((), [1, 2, 3]),
        (("--keep", 1), [3]),
        (("--keep", 1, "--every", 2), [2, 3]),
        (("--keep", 1, "--best", "loss"), [2, 3]),
        (("--keep", 1, "--best", "loss", "--mode", "max"), [1, 3]),
    ],
)
def test_prune_does_what_its_dry_run_said(root, options, left):
    litter(root)
    before = files(root)
    promised = report("prune", root, *options, "--dry-run")
    assert files(root) == before
    assert report("prune", root, *options) == promised | {"dry_run": False}
    gone = {f"checkpoint-{step}" for step in {1, 2, 3, 7} - set(left)}
    assert set(promised["removed"]) == gone
    assert files(root) == {k: v for k, v in before.items() if k.partition("/")[0] not in gone}


def test_prune_refuses_what_would_lose_checkpoints_by_mistake(root):
    before = files(root)
    assert "they have: loss" in error("prune", root, "--keep", 1, "--best", "los")
    assert "--keep" in error("prune", root, "--every", 2)
    assert "one checkpoint" in error("prune", root / "checkpoint-1", "--keep", 1)
    cli("prune", root, "--keep", 0, status=2)
    assert files(root) == before


def test_prune_does_not_count_an_incomplete_checkpoint(root):
    next((root / "checkpoint-3").glob("model-*")).unlink()
    assert report("prune", root, "--keep", 1)["removed"] == ["checkpoint-1"]
