"""A save that has waited for another team does not wait a whole timeout again."""

import numpy as np
import pytest

import anyshard
from anyshard.ranks.watchdog import Watchdog
from anyshard.run import tiers
from anyshard.run.trainers import PathSaver


@pytest.mark.parametrize("breaks_in", ["the note", "a copy", None])
def test_the_wait_for_a_broken_team_counts(tmp_path, monkeypatch, breaks_in):
    counted, leave_note = [], tiers.Promoter._leave_note

    def note(promoter, lineage):
        if breaks_in == "the note":
            raise promoter._durable.team.abort("a rank is lost")
        leave_note(promoter, lineage)

    def copy(source, to, *_):
        if breaks_in == "a copy":
            raise to.root.team.abort("a rank is lost")

    monkeypatch.setattr(Watchdog, "count_wait", lambda watchdog, since: counted.append(watchdog))
    monkeypatch.setattr(tiers.Promoter, "_leave_note", note)
    monkeypatch.setattr(tiers, "mirror", copy)
    fast = anyshard.FastTier(tmp_path / "fast", durable_every=1)
    checkpoints = anyshard.Checkpointer(tmp_path / "run", fast=fast)
    for _ in range(2 if breaks_in == "a copy" else 1):  # the second replaces what is being copied
        checkpoints.save(1, {"x": np.ones(2)}).exception()
    assert counted == ([checkpoints._saver.team.watchdog] if breaks_in else [])
    checkpoints.__exit__(anyshard.CheckpointError, None, None)


def test_a_trainer_raises_what_broke_its_team_after_a_save(tmp_path):
    saver = PathSaver()
    saver.save(str(tmp_path / "a"), 1, {"x": 1}).result()
    saver._saver.team.abort("a rank is lost")
    with pytest.raises(anyshard.CheckpointError, match="a rank is lost"):
        saver.save(str(tmp_path / "b"), 2, {"x": 2})
    assert anyshard.load(saver.save(str(tmp_path / "b"), 3, {"x": 3}).result(), {"x": 0}).step == 3
    saver.close()
