"""A run's saves over time: snapshots, damage, retention, and the end of the program."""

import errno
import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
import weakref

import numpy as np
import psutil
import pytest
import torch

import anyshard
from anyshard.storage.local import LocalStore
from anyshard.storage.local.files import FileWriter
from support.models import build, train
from support.oracle import assert_same, gathered
from support.ports import reserved
from support.ranks import run
from support.signalling import wait_until


def numbers(step):
    return {"x": np.full(3000, float(step)), "step": step}


def save_steps(root, steps, metrics=None, **options):
    with anyshard.Checkpointer(root, **options) as checkpoints:
        for step in steps:
            checkpoints.save(step, numbers(step), metrics=metrics and {"loss": metrics[step]})
    return checkpoints.steps()


def restore(root, **options):
    state = numbers(-1)
    with anyshard.Checkpointer(root) as checkpoints:
        report = checkpoints.restore(state, **options)
    assert_same(state, numbers(report.step if report.path else -1))
    return report


def flip(folder):
    (path,) = folder.glob("state/*.safetensors")
    data = bytearray(path.read_bytes())
    data[5000] ^= 1
    path.write_bytes(data)


def test_each_save_is_of_its_own_moment(tmp_path, monkeypatch):
    gate, write = threading.Semaphore(0), LocalStore.lock
    monkeypatch.setattr(LocalStore, "lock", lambda *args: gate.acquire() and write(*args))
    state, expected = {**build(), "log": {"losses": []}}, {}
    with anyshard.Checkpointer(tmp_path) as checkpoints:
        for step in range(3):
            expected[step] = gathered(state["model"], state["optimizer"])
            future = checkpoints.save(step, state)
            state["log"]["losses"] += train(state)
            state["model"].scale = state["model"].scale + 1
            assert not future.done()
            gate.release()
        for step in range(3):
            checkpoints.restore(state, step=step)
            assert_same(gathered(state["model"], state["optimizer"]), expected[step])
            assert len(state["log"]["losses"]) == step


def test_retention_over_restarts_and_a_rollback(tmp_path):
    (tmp_path / "checkpoint-3-mine").mkdir()
    (tmp_path / "checkpoint-4").mkdir()
    (tmp_path / "checkpoint-4/optimizer.pt").write_text("theirs")
    keep = anyshard.Keep(last=2, every=50, best="loss")
    losses = {10: 3, 20: 1, 50: 2, 60: float("nan"), 70: 4, 80: 5, 55: 6}
    assert save_steps(tmp_path, [10, 20, 50, 60], losses, keep=keep) == [20, 50, 60]
    (tmp_path / "checkpoint-60/notes.txt").write_text("mine")
    for age, path in enumerate(sorted(tmp_path.rglob("*"), reverse=True)):
        os.utime(path, (age, age))
    assert save_steps(tmp_path, [70, 80, 55], losses, keep=keep) == [20, 50, 55, 80]
    assert restore(tmp_path).step == 55
    assert [path.name for path in (tmp_path / "checkpoint-60").iterdir()] == ["notes.txt"]
    assert (tmp_path / "checkpoint-4/optimizer.pt").exists()
    assert (tmp_path / "checkpoint-3-mine").exists()


@pytest.mark.parametrize("damage", ["flip", "file", "manifest"])
def test_a_damaged_checkpoint_is_passed_over_and_not_counted(damage, tmp_path, caplog):
    save_steps(tmp_path, [1, 2])
    newest = tmp_path / "checkpoint-2"
    if damage == "flip":
        flip(newest)
    else:
        next(newest.glob("state/*.safetensors" if damage == "file" else "anyshard.json")).unlink()
    with pytest.raises(anyshard.CorruptCheckpointError, match="checkpoint-2"):
        restore(tmp_path, step=2)
    with anyshard.Checkpointer(tmp_path, keep=3) as checkpoints:
        report = checkpoints.restore(numbers(0))
        assert (report.step, report.skipped) == (1, [str(newest)])
        assert "passed over" in caplog.text
        checkpoints.save(3, numbers(3))
    assert 1 in save_steps(tmp_path, [4], keep=3)


def test_a_fallback_must_cover_what_was_overwritten(tmp_path):
    anyshard.save(tmp_path / "checkpoint-1", {"step": 1})
    save_steps(tmp_path, [2])
    flip(tmp_path / "checkpoint-2")
    with pytest.raises(anyshard.CorruptCheckpointError, match=r"lacks x.*partly overwritten"):
        restore(tmp_path, strict=False)


@pytest.mark.parametrize(
    "name", ["checkpoint-5/optimizer.pt", "step_5/.metadata", "last.ckpt", "a/global_step1/x.pt"]
)
def test_another_tools_root_is_no_fresh_run(name, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("theirs")
    with pytest.raises(anyshard.CheckpointError, match="not a fresh run"):
        restore(tmp_path)


def test_logs_are_no_checkpoint_and_damage_is_no_fresh_run(tmp_path):
    (tmp_path / "train.log").write_text("hello")
    assert restore(tmp_path).path is None
    save_steps(tmp_path, [1])
    (tmp_path / "checkpoint-1/anyshard.json").unlink()
    with pytest.raises(anyshard.CorruptCheckpointError, match=r"anyshard\.json is missing"):
        restore(tmp_path)


def test_usual_mistakes(tmp_path):
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/model.safetensors").write_text("theirs")
    with pytest.raises(anyshard.CheckpointError, match="did not write"):
        anyshard.save(tmp_path / "hf", numbers(1))
    assert [path.name for path in (tmp_path / "hf").iterdir()] == ["model.safetensors"]
    with pytest.raises(anyshard.CheckpointError, match="does not exist"):
        anyshard.load(tmp_path / "typo", numbers(1))
    with pytest.raises(ValueError, match="`keep` must be"):
        anyshard.Checkpointer(tmp_path, keep=0)
    with anyshard.Checkpointer(tmp_path / "run") as checkpoints:
        with pytest.raises(anyshard.CheckpointError, match=r"save\(step, state\)"):
            checkpoints.save(numbers(1), 1)
        with pytest.raises(anyshard.CheckpointError, match="must be a dict"):
            checkpoints.save(1, torch.nn.Linear(1, 1))
        with pytest.raises(anyshard.CheckpointError, match="no step 7"):
            checkpoints.restore(numbers(1), step=7)
    with pytest.raises(anyshard.CheckpointError, match="closed"):
        checkpoints.save(1, numbers(1))


def test_a_root_that_cannot_be_one_is_no_fresh_run(tmp_path):
    torch.save({}, tmp_path / "last.pth")
    (tmp_path / "scratch").symlink_to(tmp_path / "unmounted")
    anyshard.save(tmp_path / "one", numbers(1))
    for root, words in [
        ("last.pth", "is a file"),
        ("last.pth/run", "is a file"),
        ("scratch/run", "leads nowhere"),
        ("one", "is one checkpoint"),
    ]:
        with pytest.raises(anyshard.CheckpointError, match=words):
            restore(tmp_path / root)


def test_a_misspelt_metric_costs_no_checkpoint(tmp_path, caplog):
    keep = anyshard.Keep(best="val_loss")
    assert save_steps(tmp_path, [1, 2, 3], {1: 1, 2: 2, 3: 3}, keep=keep) == [1, 2, 3]
    assert caplog.text.count("the metric val_loss (they have: loss)") == 1
    with pytest.raises(ValueError, match="describe `best`"):
        anyshard.Keep(top=3)


def test_a_forgotten_restore_does_not_prune_the_earlier_run(tmp_path, caplog):
    save_steps(tmp_path, [100, 200])
    assert save_steps(tmp_path, [10, 20, 30], keep=2) == [20, 30, 100, 200]
    assert caplog.text.count("did not call `restore`") == 1
    with anyshard.Checkpointer(tmp_path, keep=2) as checkpoints:
        checkpoints.restore(numbers(0), step=20)
        checkpoints.save(40, numbers(40))
    assert checkpoints.steps() == [20, 30, 40, 100, 200]


def test_a_last_save_that_stays_in_the_fast_tier_is_warned_of(tmp_path, caplog):
    fast = anyshard.FastTier(tmp_path / "fast", durable_every=2)
    save_steps(tmp_path / "run", [1, 2], fast=fast)
    assert "fast tier" not in caplog.text
    save_steps(tmp_path / "run", [3], fast=fast)
    assert "checkpoint-3 is only in the fast tier" in caplog.text


def test_doubtful_states(tmp_path, caplog):
    state = build()
    anyshard.save(tmp_path / "fine", state)
    assert not caplog.text
    copies = {"net": state["model"].state_dict(), "opt": state["optimizer"].state_dict()}
    anyshard.save(tmp_path / "copies", copies, weights="nte")
    for words in ("['net'] is the result", "['opt'] is the result", "no key 'nte'"):
        assert words in caplog.text
    with pytest.raises(anyshard.CheckpointError, match="'master' is where"):
        anyshard.save(tmp_path / "bad", {"master": state["model"]})
    with pytest.raises(anyshard.CheckpointError, match="is the class RNG"):
        anyshard.save(tmp_path / "bad", {"rng": anyshard.RNG})
    with pytest.raises(TypeError, match="comes before the state"):
        anyshard.load(state, tmp_path / "fine")
    with pytest.raises(TypeError, match="`rename`"):  # though there is nothing to rename yet
        restore(tmp_path / "fresh", rename=3)


def test_load_expects_only_what_was_selected(tmp_path):
    first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    anyshard.save(tmp_path, {"model": first}, only="bias")
    with pytest.raises(anyshard.StateMismatchError, match="lacks model/weight"):
        anyshard.load(tmp_path, {"model": second})
    assert anyshard.load(tmp_path, {"model": second}, only="bias").missing == []
    assert_same(second.bias.detach(), first.bias.detach())


def test_a_failure_is_raised_once_by_whatever_comes_next(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    checkpoints = anyshard.Checkpointer(tmp_path)
    monkeypatch.setattr(FileWriter, "finish", full)
    assert "No space" in str(checkpoints.save(1, numbers(1)).exception())
    checkpoints.save(2, numbers(2))
    with pytest.raises(anyshard.CheckpointError, match=r"step 3 was not saved.*No space"):
        checkpoints.save(3, numbers(3))
    checkpoints.save(4, numbers(4))
    with pytest.raises(anyshard.CheckpointError, match="No space"):
        checkpoints.close()
    assert not list(tmp_path.iterdir())


def test_a_save_in_flight_does_not_keep_the_state_alive(tmp_path, monkeypatch):
    gate, lock = threading.Semaphore(0), LocalStore.lock
    monkeypatch.setattr(LocalStore, "lock", lambda *args: gate.acquire() and lock(*args))
    state = numbers(1)
    array = weakref.ref(state["x"])
    with anyshard.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, state)
        del state
        gc.collect()
        alive = array() is not None
        gate.release()
    assert not alive


def test_after_an_interrupted_close_the_save_can_still_be_waited_for(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    join = threading.Thread.join

    def interrupted(thread, *args):
        if thread.name == "anyshard-save":
            raise KeyboardInterrupt
        join(thread, *args)

    monkeypatch.setattr(FileWriter, "finish", full)
    checkpoints = anyshard.Checkpointer(tmp_path)
    checkpoints.save(1, numbers(1))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "join", interrupted)
        checkpoints.close()
    with pytest.raises(anyshard.CheckpointError, match="No space"):
        checkpoints.wait()


def _die_at(root, name):
    put = LocalStore.put

    def dying(self, path, data):
        if path == name:
            os.kill(os.getpid(), signal.SIGKILL)
        put(self, path, data)

    LocalStore.put = dying
    anyshard.save(root / "checkpoint-1", {**numbers(9), "model": torch.nn.Linear(1, 1)})


@pytest.mark.parametrize("name", ["model.safetensors.index.json", "anyshard.json"])
def test_a_kill_while_saving_or_replacing(name, tmp_path):
    run(1, _die_at, tmp_path, name, may_die=True)
    assert restore(tmp_path).path is None
    save_steps(tmp_path, [1])
    clean = sorted(tmp_path.rglob("*"))
    run(1, _die_at, tmp_path, name, may_die=True)
    assert restore(tmp_path).step == 1
    save_steps(tmp_path, [2])
    shutil.rmtree(tmp_path / "checkpoint-2")
    assert sorted(tmp_path.rglob("*")) == clean


SCRIPT = """
import sys, torch, torch.distributed as dist, anyshard
dist.init_process_group("gloo")
model = torch.nn.Linear(1000, 1000)
anyshard.declare(model, weight=anyshard.Split(0), bias=anyshard.Split(0))
first, second = (anyshard.Checkpointer(sys.argv[1] + name) for name in ("/a", "/b"))
first.save(1, {"model": model})
second.save(1, {"model": model})
dist.destroy_process_group()
if sys.argv[2] == "1":
    raise RuntimeError("the script's own")
"""


@pytest.mark.slow
def test_a_script_that_ends_right_after_save(tmp_path):
    with reserved(1) as [port]:
        env = {**os.environ, "WORLD_SIZE": "2", "MASTER_PORT": str(port)}
        command = [sys.executable, "-c", SCRIPT, tmp_path]
        ranks = [subprocess.Popen([*command, rank], env={**env, "RANK": rank}) for rank in "01"]
        try:
            assert [rank.wait(120) for rank in ranks] == [0, 1]
        finally:
            for rank in ranks:
                rank.kill()
    for name in "ab":
        assert anyshard.open(tmp_path / name)["model/weight"].shape == (2000, 1000)


def _many_saves(root):
    gc.disable()
    state, process, marks = {**build("fsdp2"), "big": torch.ones(1 << 20)}, psutil.Process(), []
    with anyshard.Checkpointer(root, keep=1) as checkpoints:
        for step in range(31):
            state["big"] = state["big"] + 1
            checkpoints.save(step, state)
            checkpoints.wait()
            anyshard.save(root / "copy", state)
            if step == 30:  # a thread that has been joined may still be on its way out
                wait_until(lambda: process.num_threads() <= marks[0][2] + 1)
            if step in (5, 30):
                marks.append((process.memory_info().rss, process.num_fds(), process.num_threads()))
    return np.subtract(marks[1], marks[0]).tolist()


def test_many_saves_with_the_collector_off(tmp_path):
    for memory, descriptors, threads in run(2, _many_saves, tmp_path):
        assert memory < 30 << 20
        assert descriptors <= 1
        assert threads <= 1


def test_links_and_a_users_files_are_never_deleted(tmp_path):
    save_steps(tmp_path / "old", [1])
    (tmp_path / "new").mkdir()
    (tmp_path / "new/checkpoint-1").symlink_to(tmp_path / "old/checkpoint-1")
    assert restore(tmp_path / "new").step == 1
    assert save_steps(tmp_path / "new", [2, 3], keep=1) == [1, 3]
    with pytest.raises(anyshard.CheckpointError, match="is a link"):
        save_steps(tmp_path / "new", [1])
    assert restore(tmp_path / "old").step == 1
    (tmp_path / "scratch").mkdir()
    (tmp_path / "out").symlink_to(tmp_path / "scratch")
    anyshard.save(tmp_path / "out", numbers(1))
    assert (tmp_path / "scratch/anyshard.json").exists()
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/state").write_text("mine")
    with pytest.raises(anyshard.CheckpointError, match="in the way"):
        anyshard.save(tmp_path / "mine", numbers(1))
    assert (tmp_path / "mine/state").read_text() == "mine"
