"""A disk on each node, replicas and tiers. A node is a folder that only its ranks are given."""

import shutil
import threading

import numpy as np
import pytest
import torch.distributed as dist

import anyshard
from anyshard.run import tiers
from support.models import build, train
from support.oracle import assert_same, gathered
from support.ranks import run


def _save(roots, steps, **options):
    state, saved = build("fsdp2"), {}
    with anyshard.Checkpointer(roots[dist.get_rank()], **options) as checkpoints:
        for step in steps:
            train(state)
            checkpoints.save(step, state)
            saved[step] = gathered(state["model"], state["optimizer"])
    return saved


def _restore(roots, layout, share_reads=None, **options):
    state = build(layout, seed=1)
    with anyshard.Checkpointer(roots[dist.get_rank()], **options) as checkpoints:
        report = checkpoints.restore(state, share_reads=share_reads)
    return report.step, len(report.skipped), gathered(state["model"], state["optimizer"])


def check(roots, layout, saved, step, skipped=0, **options):
    for found in run(len(roots), _restore, roots, layout, **options):
        assert_same(found, (step, skipped, saved[step]))


def flip_all(folder):
    for path in folder.rglob("*.safetensors"):
        data = bytearray(path.read_bytes())
        data[-1] ^= 1
        path.write_bytes(data)


def test_node_local_disks(tmp_path):
    a, b, c = (tmp_path / name for name in "abc")
    (tmp_path / "link").symlink_to(tmp_path)
    saved = run(3, _save, [a, b, tmp_path / "link/a"], [1, 2, 3], keep=2)[0]
    for disk, files in ((a, 2), (b, 1)):
        assert sorted(path.name for path in disk.iterdir()) == ["checkpoint-2", "checkpoint-3"]
        assert len(list(disk.glob("checkpoint-3/state/*.safetensors"))) == files
    manifests = [(disk / "checkpoint-3/anyshard.json").read_bytes() for disk in (a, b)]
    assert manifests[0] == manifests[1]
    check([c, b, a, a], "fsdp2+tp", saved, 3, share_reads=True)
    for disk in (a, b):
        shutil.copytree(disk, tmp_path / "all", dirs_exist_ok=True)
    assert_same(dict(anyshard.open(tmp_path / "all")), saved[3])
    check([c, tmp_path / "all"], "tp", saved, 3)
    (b / "checkpoint-3/anyshard.json").unlink()  # killed between the two disks' commits
    check([b, a], "ddp", saved, 3)
    shutil.rmtree(b / "checkpoint-3")
    check([b, a], "ddp", saved, 2, skipped=1)


def test_any_one_of_three_nodes_may_be_lost(tmp_path):
    roots = [tmp_path / name for name in "abc"]
    saved = run(3, _save, roots, [1], replicas=2)[0]
    names = [path.name for path in tmp_path.rglob("*.safetensors")]
    assert {names.count(name) for name in names} == {2}
    for lost in roots:
        check([root for root in roots if root != lost], "tp", saved, 1)
    flip_all(roots[0])
    check(roots, "fsdp2", saved, 1)


def _save_tiered(root, fast):
    tier = anyshard.FastTier(fast[dist.get_rank()], durable_every=2, keep=2)
    return _save([root, root], [1, 2, 3, 4, 5], fast=tier, keep=5)


def test_a_fast_tier_on_each_node(tmp_path):
    root, fast = tmp_path / "durable", [tmp_path / "a", tmp_path / "b"]
    saved = run(2, _save_tiered, root, fast)[0]
    assert anyshard.Checkpointer(root).steps() == [2, 4]
    assert anyshard.Checkpointer(fast[1]).steps()[-2:] == [4, 5]
    shutil.copytree(fast[1], fast[0], dirs_exist_ok=True)
    tier = anyshard.FastTier(fast[0])
    check([root], "single", saved, 5, fast=tier)
    flip_all(fast[0])  # step 5 is lost, and step 4 is mended from the other tier
    check([root], "single", saved, 4, skipped=1, fast=tier)
    shutil.rmtree(fast[0])
    run(2, _save, [root, root], [3], fast=anyshard.FastTier(fast[0], durable_every=100))
    assert run(1, _restore, [root], "single", fast=tier)[0][0] == 3


def test_a_slow_durable_root_holds_up_no_save_and_its_source_is_kept(tmp_path, monkeypatch):
    gate, mirror = threading.Event(), tiers.mirror
    monkeypatch.setattr(tiers, "mirror", lambda *args: gate.wait(60) and mirror(*args))
    tier = anyshard.FastTier(tmp_path / "fast", durable_every=100, keep=1)
    with anyshard.Checkpointer(tmp_path / "slow", fast=tier) as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step, {"x": np.full(2, step)}, durable=step == 1).result()
        assert checkpoints.steps() == [1, 3]
        gate.set()
    assert anyshard.open(tmp_path / "slow")["x"].tolist() == [1, 1]


def test_a_failed_copy_is_raised(tmp_path, monkeypatch):
    monkeypatch.setattr(tiers, "mirror", lambda *_: open(tmp_path / "gone"))  # noqa: SIM115
    checkpoints = anyshard.Checkpointer(
        tmp_path / "slow", fast=anyshard.FastTier(tmp_path / "fast")
    )
    checkpoints.save(1, {"x": 1}).result()
    with pytest.raises(anyshard.CheckpointError, match=r"to the durable root.*gone"):
        checkpoints.close()


def test_a_fast_tier_serves_one_run(tmp_path):
    tier = anyshard.FastTier(tmp_path / "fast")
    with anyshard.Checkpointer(tmp_path / "first", fast=tier) as checkpoints:
        checkpoints.save(7, {"x": 1})
    with pytest.raises(anyshard.CheckpointError, match=r"fast tier of the run in .*first"):
        anyshard.Checkpointer(tmp_path / "second", fast=tier).restore({"x": 0})
