"""A fast tier that is stale, full or read-only."""

import errno
import os
import shutil
import signal

import numpy as np
import pytest
import torch.distributed as dist

import anyshard
from anyshard.format import schema
from anyshard.run import tiers
from support.faults import CHANGES, TAKES_SPACE, After, failing, intercept
from support.models import build, train
from support.oracle import assert_same, gathered
from support.ranks import run
from support.runs import job, state_of, steps_in


def tier(folder, every=1):
    return anyshard.FastTier(folder, durable_every=every)


@pytest.mark.parametrize("every, pattern", [(1, "run"), (100, "run"), (2, "run/checkpoint-*")])
def test_a_tier_that_outlived_its_root_is_not_resumed(every, pattern, tmp_path, caplog):
    root, fast = tmp_path / "run", tier(tmp_path / "fast", every)
    job(root, [11, 12], "old", fast=fast)
    assert job(root, [13], "old", fast=fast) == ("old", 12)
    for path in tmp_path.glob(pattern):
        shutil.rmtree(path)
    assert job(root, [1, 2, 3], "new", fast=fast) == ("", 0)
    assert "the fast tier holds checkpoint-13, checkpoint-12 of a run" in caplog.text
    assert job(root, fast=fast) == ("new", 3)
    assert job(root, [14], "named", step=13, fast=fast) == ("old", 13)
    assert job(root, fast=fast) == ("named", 14)


@pytest.mark.parametrize("every, expected", [(1, ("repaired", 5)), (100, ("diverged", 4))])
def test_a_branch_that_was_abandoned_on_other_hosts_is_not_resumed(every, expected, tmp_path):
    root, first = tmp_path / "run", tier(tmp_path / "a", 4)
    job(root, range(1, 8), "diverged", fast=first)
    job(root, [5], "repaired", step=4, fast=tier(tmp_path / "b", every))
    assert job(root, [9], fast=first) == expected
    assert job(root, step=7, fast=first) == ("diverged", 7)


def test_a_kill_before_the_root_has_heard_of_a_job_costs_nothing(tmp_path, monkeypatch):
    root, fast = tmp_path / "run", anyshard.FastTier(tmp_path / "fast", durable_every=9, keep=1)
    job(root, [1], fast=fast)
    monkeypatch.setattr(tiers.Promoter, "_tell_root", lambda *_: None)
    job(root, [2], "second", fast=fast)
    assert job(root, fast=fast) == ("second", 2)


def test_a_first_save_that_the_root_cannot_hear_of_fails(tmp_path):
    checkpoints = anyshard.Checkpointer(tmp_path / "run", fast=tier(tmp_path / "fast", 100))
    with intercept(tmp_path / "run", After(0, CHANGES, failing(errno.EROFS))):
        assert "in the durable root" in str(checkpoints.save(1, state_of("", 1)).exception())
    checkpoints.save(2, state_of("", 2)).result()
    assert job(tmp_path / "run", fast=tier(tmp_path / "fast"))[1] == 2


@pytest.mark.parametrize("code, calls", [(errno.ENOSPC, TAKES_SPACE), (errno.EROFS, CHANGES)])
def test_a_tier_that_fails_at_any_call_costs_no_save_and_no_restore(code, calls, tmp_path, caplog):
    for count in range(1000):
        root, fast = tmp_path / f"run-{count}", tier(tmp_path / f"fast-{count}", 100)
        job(root, [1])
        with (
            intercept(fast.root, fault := After(count, calls, failing(code))),
            anyshard.Checkpointer(root, fast=fast, keep=1, memory=1000) as checkpoints,
        ):
            assert checkpoints.restore(state_of()).step == 1
            checkpoints.save_if_due(1, state_of())
            os.kill(os.getpid(), signal.SIGTERM)
            path = checkpoints.save_if_due(2, state_of("last", 2)).result()
        assert checkpoints.preempted and os.path.exists(f"{path}/anyshard.json")
        assert job(root) == ("last", 2) and steps_in(root) == [2]
        if not fault.struck:
            break
    assert 10 < count < 999
    assert "go straight to the root" in caplog.text and os.strerror(code) in caplog.text


def _save_with_one_full_tier(home):
    state, fast = build("fsdp2"), tier(home / f"fast-{dist.get_rank()}", 100)
    with anyshard.Checkpointer(home / "run", fast=fast) as checkpoints:
        for step, full in enumerate(["nothing", "fast-1", "fast-0", "nothing"], 1):
            train(state)
            with intercept(home / full, After(6, TAKES_SPACE, failing(errno.ENOSPC))):
                checkpoints.save(step, state).result()
            if step == 3:
                saved = gathered(state["model"], state["optimizer"])
    return saved


def test_one_hosts_full_tier_sends_all_ranks_to_the_root(tmp_path):
    saved = run(2, _save_with_one_full_tier, tmp_path)[0]
    assert (steps_in(tmp_path / "run"), steps_in(tmp_path / "fast-0")) == ([2, 3], [1, 4])
    assert_same(dict(anyshard.open(tmp_path / "run")), saved)


def test_an_asset_larger_than_any_metadata_reaches_the_root(tmp_path, monkeypatch):
    monkeypatch.setattr(schema, "MAX_METADATA_BYTES", 100_000)
    asset = np.random.default_rng(0).bytes(300_001)
    job(tmp_path / "run", [1, 1], fast=tier(tmp_path / "fast"), assets={"big.bin": asset})
    assert (tmp_path / "run/checkpoint-1/big.bin").read_bytes() == asset
    assert job(tmp_path / "run")[1] == 1
