"""Runs whose folders a trainer has named, as Lightning's are. Each is saved as the trainer does."""

import threading
from unittest import mock

import numpy as np
import pytest

import anyshard
from anyshard.engine.commit import folder
from anyshard.run.trainers import PathSaver
from anyshard.storage.local.lock import FileLock
from support.shell import cli, error, files, flip, report


def save(path, step, best="", resumable=True):
    callback = {"best_model_path": best, "kth_value": np.ones(1)}
    record = {"callbacks": {"ModelCheckpoint": callback}} if resumable else {}
    saver = PathSaver()
    saver.save(str(path), step, {"model": {"w": np.full(2, step)}, "lightning": record})
    saver.close()


def make_run(root, steps=(8, 9, 10, 11), name="step={}.ckpt", **options):
    for step in steps:
        save(root / name.format(step), step, **options)
    return root


def listed(root):
    return [(row["name"], row["step"], row["status"]) for row in report("ls", root)["checkpoints"]]


def step_of(root):
    return anyshard.open(root)["model/w"][0]


def test_ls_orders_by_saves_and_shows_what_else_is_there(tmp_path):
    make_run(tmp_path, (9, 10))
    save(tmp_path / "last.ckpt", 10)
    (tmp_path / "step=3.ckpt").write_bytes(b"the stock Trainer's")
    (tmp_path / "step=11.ckpt").mkdir()
    (tmp_path / "best.ckpt").symlink_to("step=9.ckpt")
    assert listed(tmp_path) == [
        ("step=3.ckpt", 3, "foreign"),
        ("step=11.ckpt", 11, "unfinished"),
        ("step=9.ckpt", 9, "committed"),
        ("step=10.ckpt", 10, "committed"),
        ("last.ckpt", 10, "committed"),
    ]
    assert "best.ckpt links to it" in cli("ls", tmp_path).stdout
    assert report("verify", tmp_path)["path"] == str(tmp_path / "last.ckpt")


def test_the_run_stands_for_its_newest_checkpoint(tmp_path, caplog):
    run = make_run(tmp_path / "run")
    save(run / "last.ckpt", 11)
    cli("convert", run, tmp_path / "out", "--to", "hf")
    assert step_of(run) == step_of(tmp_path / "out") == 11
    flip(run / "last.ckpt" / "anyshard.json", 30)
    assert not report("verify", run, status=1)["ok"]  # its name does not say that it is older
    state = {"model": {"w": np.zeros(2, int)}}
    assert anyshard.load(run, state).path == str(run / "step=11.ckpt")
    assert "last.ckpt" in caplog.text


def test_steps_that_were_rolled_back_are_neither_taken_nor_pruned(tmp_path):
    make_run(tmp_path, (1, 2, 7, 3))
    assert step_of(tmp_path) == 3
    assert report("prune", tmp_path, "--keep", 1)["removed"] == ["step=1.ckpt", "step=2.ckpt"]


def test_a_slash_in_a_metrics_name_makes_no_other_run(tmp_path):
    name = "step={}-val/loss=0.5-val/acc=1.ckpt"
    make_run(tmp_path, (1, 2), name)
    for other in ("last.ckpt", "step=5.ckpt"):
        save(tmp_path / "epoch=9-lr=0.1" / other, 5)
    assert step_of(tmp_path) == 2
    assert report("prune", tmp_path, "--keep", 1)["removed"] == [name.format(1)]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["epoch=9-lr=0.1", "step=2-val"]


def test_prune_leaves_what_model_checkpoint_or_a_link_refers_to(tmp_path):
    make_run(tmp_path, range(1, 7), best="/where/it/was/step=1.ckpt")
    save(tmp_path / "last.ckpt", 6, best="/where/it/was/step=1.ckpt")
    (tmp_path / "pinned.ckpt").symlink_to("step=3.ckpt")
    (tmp_path / "step=0.ckpt").write_bytes(b"the stock Trainer's")
    before = files(tmp_path)
    text = cli("prune", tmp_path, "--keep", 2, "--dry-run").stdout
    assert "best_model_path" in text and "pinned.ckpt links to it" in text
    assert files(tmp_path) == before
    assert report("prune", tmp_path, "--keep", 2)["removed"] == ["step=2.ckpt", "step=4.ckpt"]
    gone = ("step=2.ckpt", "step=4.ckpt")
    assert files(tmp_path) == {k: v for k, v in before.items() if not k.startswith(gone)}


def test_prune_leaves_one_that_the_run_can_resume_from(tmp_path):
    make_run(tmp_path, (1, 2))
    make_run(tmp_path, (3, 4), resumable=False)
    assert report("prune", tmp_path, "--keep", 1)["kept"] == ["step=2.ckpt", "step=4.ckpt"]


def test_prune_clears_a_killed_save_and_waits_for_a_running_one(tmp_path):
    make_run(tmp_path, (1, 2))
    (tmp_path / "step=2.ckpt" / "anyshard.json").unlink()
    (tmp_path / "step=2.ckpt" / folder.marker("0" * 12)).write_text(
        '["model.safetensors.index.json"]'
    )
    (tmp_path / "step=4.ckpt").mkdir()  # its name is taken, and its save is about to begin
    written, waiting = threading.Event(), threading.Event()
    publish, take = folder.publish, FileLock.try_take

    def held(*args):
        written.set()
        assert waiting.wait(60)
        publish(*args)

    def try_take(lock):
        return take(lock) or waiting.set()

    with (
        mock.patch.object(folder, "publish", held),
        mock.patch.object(FileLock, "try_take", try_take),
    ):
        saving = threading.Thread(target=save, args=(tmp_path / "step=3.ckpt", 3))
        saving.start()
        assert written.wait(60)
        assert report("prune", tmp_path)["removed"] == ["step=2.ckpt"]
        saving.join()
    assert sorted(p.name for p in tmp_path.iterdir()) == [f"step={n}.ckpt" for n in (1, 3, 4)]
    assert report("verify", tmp_path)["ok"] and step_of(tmp_path) == 3


def test_a_checkpointer_neither_restores_nor_prunes_them(tmp_path):
    before, state = files(make_run(tmp_path)), {"model": {"w": np.zeros(2, int)}}
    with anyshard.Checkpointer(tmp_path, keep=1) as checkpoints:
        with pytest.raises(anyshard.CheckpointError, match="not a fresh run"):
            checkpoints.restore(state)
        for step in (1, 2):
            checkpoints.save(step, state)
    save(tmp_path / "later.ckpt", 20)
    assert listed(tmp_path) == [("checkpoint-2", 2, "committed")]
    assert report("prune", tmp_path, "--keep", 1)["removed"] == []
    assert step_of(tmp_path) == 0 and files(tmp_path).items() >= before.items()


def test_a_model_or_a_checkpoint_with_such_folders_in_it_is_still_itself(tmp_path):
    save(tmp_path / "one", 1)
    cli("convert", tmp_path / "one", tmp_path / "model", "--to", "hf")
    assert step_of(make_run(tmp_path / "one")) == step_of(make_run(tmp_path / "model")) == 1
    assert "is one checkpoint" in error("prune", tmp_path / "one", "--keep", 1)


def test_the_automatic_names_of_accelerate_make_a_run(tmp_path):
    make_run(tmp_path, (9, 10), name="checkpoint_{}")
    assert [row[:2] for row in listed(tmp_path)] == [("checkpoint_9", 9), ("checkpoint_10", 10)]
    assert step_of(tmp_path) == 10
