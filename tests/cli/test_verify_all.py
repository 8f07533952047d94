"""`anyshard verify --all`."""

import anyshard
from anyshard.tools import verify_run
from support.shell import cli, error, flip, report


def results(found):
    return {row["path"].rpartition("-")[2]: row["ok"] for row in found["checkpoints"]}


def test_every_checkpoint_is_checked_and_not_only_the_newest(root):
    assert results(report("verify", root, "--all")) == {"1": True, "2": True, "3": True}
    flip(file := next((root / "checkpoint-1").glob("model-*")))
    flip(root / "checkpoint-2/anyshard.json", 30)
    (root / "checkpoint-9").mkdir()
    assert report("verify", root / "checkpoint-3", "--all")["ok"]
    found = report("verify", root, "--all", status=1)
    assert (found["ok"], results(found)) == (False, {"1": False, "2": False, "3": True})
    assert [row["path"] for row in found["skipped"]] == [str(root / "checkpoint-9")]
    text = cli("verify", root, "--all", status=1).stdout
    assert file.name in text and text.endswith("3 checkpoints checked, 2 damaged\n")


def test_a_root_with_nothing_to_check_does_not_pass(tmp_path):
    (tmp_path / "checkpoint-1").mkdir()
    assert "holds no checkpoint that could be checked" in error("verify", tmp_path, "--all")


def test_what_a_running_job_prunes_meanwhile_is_not_damage(root, monkeypatch):
    verify = verify_run.verify

    def after_a_prune(path, progress):
        cli("prune", root, "--keep", 1)
        return verify(path, progress)

    monkeypatch.setattr(verify_run, "verify", after_a_prune)
    found = report("verify", root, "--all")
    assert (results(found), len(found["skipped"])) == ({"3": True}, 2)


def test_other_lineages_are_checked_too(root, tmp_path):
    anyshard.save(tmp_path / "other/checkpoint-2", {"x": 1})
    (tmp_path / "other/checkpoint-2").rename(root / "checkpoint-0")
    assert results(report("verify", root, "--all")).keys() == {"0", "1", "2", "3"}
