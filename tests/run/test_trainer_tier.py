"""A fast tier and an object store behind the saves of trainers, whatever they name them."""

import os
import shutil
import threading
from functools import partial

import numpy as np
import pytest

import anyshard
from anyshard.run import tiers
from anyshard.run.resume import finished_checkpoints
from anyshard.run.retention import over_limit
from anyshard.run.trainers import Best, PathSaver, is_foreign, put_file, small_file
from anyshard.storage import open_store
from support.ranks import run

NAMES = ["checkpoint-{}", "epoch={}.ckpt", "checkpoint_{}"]


def state(step):
    return {"x": np.full(3000, step)}


def step_at(path):
    loaded = state(-1)
    anyshard.load(path, loaded)
    return int(loaded["x"][0])


def tiered(folder, every=1, root=None):
    fast = anyshard.FastTier(folder / "fast", durable_every=every)
    return PathSaver({"fast": fast}, root or str(folder / "run"))


def save(saver, name, step, **options):
    path = os.path.join(saver.root, name.format(step))
    saver.save(path, step, state(step), **options)
    return path


def folders(root):
    return sorted(name for name, item in open_store(root).list().items() if item.is_folder)


def train_then_resume(folder, name):
    """As a trainer that keeps one: it drops each checkpoint when it has saved the next."""
    saver, root, last = tiered(folder, every=3), folder / "run", None
    for step in range(1, 7):
        path = save(saver, name, step)
        if last is not None:
            saver.delete(last, is_first_rank=True)
        last = path
    saver.close()
    resumed = tiered(folder, every=3)
    paths = resumed.with_tier([str(root / name.format(4))])
    resumed.close()
    return [step_at(path) for path in paths]


@pytest.mark.parametrize("name", NAMES)
def test_the_root_keeps_its_last_until_a_later_one_arrives_and_a_resume_sees_the_tier(
    tmp_path, name
):
    assert run(2, train_then_resume, tmp_path, name) == [[6, 5, 4]] * 2
    assert folders(tmp_path / "run") == [name.format(4)]


@pytest.mark.parametrize("name", NAMES)
def test_the_best_the_last_and_what_cannot_resume_reach_their_paths(tmp_path, name):
    saver = tiered(tmp_path, every=100)
    for step in range(1, 8):
        ranked = {"metrics": {"loss": 1}, "best": Best("loss", "min")} if step == 3 else {}
        save(saver, name, step, resumable=step != 5, **ranked)
    saver.flush()
    saver.close()
    assert folders(tmp_path / "run") == [name.format(step) for step in (1, 3, 5, 7)]
    assert [step_at(tmp_path / "run" / name.format(step)) for step in (1, 3, 5, 7)] == [1, 3, 5, 7]


def test_all_names_of_a_step_are_sent_on_together(tmp_path):
    saver = tiered(tmp_path, every=2)
    for step in range(1, 5):
        save(saver, "epoch={}.ckpt", step)
        save(saver, "last.ckpt", step)
    saver.close()
    assert folders(tmp_path / "run") == ["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"]
    assert step_at(tmp_path / "run/last.ckpt") == 3


@pytest.mark.parametrize("name", NAMES)
def test_nothing_is_deleted_for_a_copy_that_fails(tmp_path, name, monkeypatch):
    saver, gate = tiered(tmp_path), threading.Event()
    first = save(saver, name, 1)
    saver.flush()

    def fail(*_):
        gate.wait(60)
        raise OSError("the root is out of reach")

    monkeypatch.setattr(tiers, "mirror", fail)
    save(saver, name, 2)
    saver.delete(first, is_first_rank=True)
    saver.wait()
    gate.set()
    with pytest.raises(anyshard.CheckpointError, match="out of reach"):
        saver.flush()
    saver.delete(first, is_first_rank=True)
    saver.close()
    assert step_at(first) == 1


@pytest.mark.parametrize("name", NAMES)
def test_a_save_that_the_tier_cannot_take_goes_to_its_path(tmp_path, name):
    saver = tiered(tmp_path, every=100)
    first = save(saver, name, 1)
    saver.flush()
    (tmp_path / "fast/checkpoint-2").touch()
    second = save(saver, name, 2)
    saver.delete(first, is_first_rank=True)
    saver.close()
    assert (folders(tmp_path / "run"), step_at(second)) == ([name.format(2)], 2)


@pytest.mark.parametrize("name", NAMES)
def test_a_root_that_was_emptied_is_not_resumed_from_its_old_tier(tmp_path, name):
    saver = tiered(tmp_path, every=2)
    first, _ = save(saver, name, 1), save(saver, name, 2)
    saver.close()
    shutil.rmtree(first)
    assert tiered(tmp_path).with_tier([]) == []


@pytest.mark.parametrize("has_tier", [False, True])
def test_a_run_in_a_bucket_is_pruned_and_found(server, tmp_path, has_tier):
    root = server.url()
    saver = tiered(tmp_path, root=root) if has_tier else PathSaver(root=root)
    options = {"assets": {"state.json": b"{}"}, "retention": partial(over_limit, 2, "")}
    put_file(root, "stock.ckpt", b"another tool's")
    assert is_foreign(f"{root}/stock.ckpt")
    for step in (1, 2, 3):
        path = save(saver, "checkpoint-{}", step, **options)
        saver.flush()
        put_file(path, "plots/loss.png", b"")
    saver.delete(f"{root}/stock.ckpt", is_first_rank=True)
    saver.close()
    files = [open_store(root).list(f"checkpoint-1{inner}") for inner in ("/plots", "/state")]
    assert files == [{}, {}] and not is_foreign(f"{root}/stock.ckpt")
    found = finished_checkpoints(root, "state.json")
    assert [step_at(path) for path in found] == [3, 2]
    assert (small_file(found[0], "state.json"), small_file(found[0], "none")) == (b"{}", None)
