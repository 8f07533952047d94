"""A fast tier that is stale, full or read-only."""

import errno
import os
import shutil
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist

import anyshard
from anyshard.format import schema
from anyshard.tools.prune import prune_run
from support.faults import CHANGES, TAKES_SPACE, After, failing, intercept
from support.models import build, train
from support.oracle import assert_same, gathered
from support.ranks import run
from support.runs import job, state_of, steps_in


def tier(folder, every=1):
    return anyshard.FastTier(folder, durable_every=every)


@pytest.mark.parametrize(
    "every, pattern", [(1, "run"), (100, "run/[!.]*"), (2, "run/checkpoint-*")]
)
def test_a_tier_that_outlived_its_root_is_not_resumed(every, pattern, tmp_path, caplog):
    root, fast = tmp_path / "run", tier(tmp_path / "fast", every)
    job(root, [11, 12], "old", fast=fast)
    assert job(root, [13], "old", fast=fast) == ("old", 12)
    for path in tmp_path.glob(pattern):
        (shutil.rmtree if path.is_dir() else os.unlink)(path)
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


def test_a_root_that_fails_before_a_jobs_first_save_costs_no_save_in_the_tier(tmp_path, caplog):
    root, fast = tmp_path / "run", tier(tmp_path / "fast", 100)
    with intercept(root, After(0, CHANGES, failing(errno.EROFS))):
        job(root, [1, 2, 3], fast=fast)
    assert caplog.text.count("Saves go on in the fast tier") == 1
    assert job(root, fast=fast)[1] == 3


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 50)])
def test_a_root_whose_manifest_is_damaged_has_not_forgotten_its_tier(harm, tmp_path):
    root, fast = tmp_path / "run", tier(tmp_path / "fast")
    job(root, [1, 2, 3], fast=fast, keep=1)
    harm(root / "checkpoint-3/anyshard.json")
    assert job(root, fast=fast)[1] == 3


def test_a_run_that_was_left_is_not_resumed_for_want_of_the_tier(tmp_path):
    root, first = tmp_path / "run", tier(tmp_path / "a", 100)
    job(root, [1], "wanted", fast=first)
    job(tmp_path / "away", [50], "left")
    shutil.move(tmp_path / "away/checkpoint-50", root)
    job(root, [2], "wanted", step=1, fast=first)
    with pytest.raises(anyshard.CheckpointError, match=r"only in a fast tier.*checkpoint-50"):
        job(root, fast=tier(tmp_path / "b"))
    assert job(root, fast=first) == ("wanted", 2)


def test_a_tier_keeps_only_the_last_branch_that_was_abandoned_there(tmp_path):
    root = tmp_path / "run"
    for start in range(0, 400, 100):
        job(root, [start + 10], fast=tier(tmp_path / "b"))
        job(root, [start + 21, start + 22], fast=tier(tmp_path / "a", 100))
    assert steps_in(tmp_path / "a") == [221, 222, 321, 322]


def test_prune_spares_what_a_job_in_its_tier_has_rolled_back_to(tmp_path):
    root = tmp_path / "run"
    job(root, [10, 20, 30])
    job(root, [11], step=10, fast=tier(tmp_path / "a", 100))
    prune_run(root, anyshard.Keep(), dry_run=False)
    assert steps_in(root) == [10, 30]
    assert job(root, fast=tier(tmp_path / "b"))[1] == 10


@pytest.mark.parametrize("compress", ["lossless", "int8"])
def test_what_was_compressed_for_a_full_tier_is_not_compressed_again(compress, tmp_path):
    model = torch.nn.Linear(300, 300)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    state["model"](torch.randn(4, 300)).square().sum().backward()
    state["optimizer"].step()
    anyshard.save(tmp_path / "direct", state, compress=compress)
    with (
        intercept(tmp_path / "fast/checkpoint-1/state", After(1, ["fsync"], failing(errno.ENOSPC))),
        anyshard.Checkpointer(
            tmp_path / "run", fast=tier(tmp_path / "fast"), compress=compress
        ) as c,
    ):
        assert c.save(1, state).result() == str(tmp_path / "run/checkpoint-1")
    assert_same(dict(anyshard.open(tmp_path / "run")), dict(anyshard.open(tmp_path / "direct")))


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
