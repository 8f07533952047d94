"""Leaves in a root what killed jobs and other tools leave."""

from anyshard.engine.commit.folder import marker


def litter(root):
    (root / "checkpoint-7" / "state").mkdir(parents=True)
    (root / "checkpoint-7" / marker("0123456789ab")).write_text("[]")
    (root / "checkpoint-7" / "state" / "rank-00000-0123456789ab.safetensors").write_text("x")
    (root / "checkpoint-8").mkdir()
    (root / "checkpoint-8" / "optimizer.pt").write_text("a stranger's")
    (root / "notes.txt").write_text("mine")
