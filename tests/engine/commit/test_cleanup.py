"""What a save deletes and what it spares, on storage that is slow, full, shared or untidy."""

import errno
import os
import shutil
import threading
from collections import Counter
from functools import partial

import pytest
import torch

import anyshard
from anyshard.engine.commit.catalog import Catalog
from anyshard.engine.commit.root import Root
from anyshard.run.retention import over_limit
from anyshard.run.trainers import PathSaver, step_path
from anyshard.storage import open_store
from anyshard.storage.local import LocalStore
from anyshard.tools.prune import prune_run
from support import threads
from support.faults import After, failing, intercept
from support.runs import cut_short, job, state_of, steps_in
from torture.histories import Ranks


@pytest.fixture(autouse=True)
def no_syncs(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


def files_in(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("name", [".safetensors", ".sums.json", "notes.txt"])
@pytest.mark.parametrize("spoil", [os.unlink, partial(os.truncate, length=3)])
def test_a_file_that_the_storage_lost_without_an_error_fails_the_save(
    step, name, spoil, tmp_path, monkeypatch
):
    options, opened = {"keep": 1, "assets": {"notes.txt": b"the same"}}, LocalStore.open
    job(tmp_path, [1], "good", **options)
    before = set(files_in(tmp_path)) - {tmp_path / "checkpoint-1/notes.txt"}

    def spoiled(store, path, *args):
        full = tmp_path / f"checkpoint-{step}" / path
        if path.endswith(name) and full not in before and full.exists():
            spoil(full)
        return opened(store, path, *args)

    with monkeypatch.context() as patch, pytest.raises(anyshard.CheckpointError, match="took its"):
        patch.setattr(LocalStore, "open", spoiled)
        job(tmp_path, [step], "bad", resume=False, **options)
    assert job(tmp_path) == ("good", 1)


def _calls_of_each_save(save, monkeypatch):
    calls, counts = [], []
    for name in ("list", "open", "put", "create", "delete", "sync", "remove_folder"):
        method = getattr(LocalStore, name)
        counted = lambda *a, n=name, m=method, **k: (calls.append(n), m(*a, **k))[1]  # noqa: E731
        monkeypatch.setattr(LocalStore, name, counted)
    for step in range(1, 61):
        calls.clear()
        save(step)
        counts.append(Counter(calls))
    return counts


@pytest.mark.parametrize("keep", [None, 1000, anyshard.Keep(last=2, every=2, best="loss")], ids=str)
def test_a_later_saves_calls_do_not_grow_with_what_is_kept(keep, tmp_path, monkeypatch):
    with anyshard.Checkpointer(tmp_path, keep=keep) as checkpoints:

        def save(step):
            checkpoints.save(step, {"x": step}, metrics={"loss": step}).result()

        counts = _calls_of_each_save(save, monkeypatch)
    assert len(steps_in(tmp_path)) > 30 and counts[-2:] == counts[20:22]


@pytest.mark.parametrize("by", ["function", "trainer"])
def test_nor_do_those_of_saves_by_path(by, tmp_path, monkeypatch):
    saver = PathSaver()

    def save(step):
        if by == "function":
            anyshard.save(step_path(tmp_path, step), {"x": step})
        else:
            saver.save(step_path(tmp_path, step), step, {"x": step})
            saver.wait()

    counts = _calls_of_each_save(save, monkeypatch)
    assert len(steps_in(tmp_path)) == 60 and counts[-1] == counts[5]


@pytest.mark.parametrize("harm", [cut_short, shutil.rmtree])
@pytest.mark.parametrize("step, kept", [(1, [2, 3, 4]), (3, [1, 2, 4])])
def test_a_checkpoint_that_is_harmed_between_saves_is_not_counted(harm, step, kept, tmp_path):
    with anyshard.Checkpointer(tmp_path, keep=anyshard.Keep(last=2, best="loss")) as checkpoints:
        for number in (1, 2, 3, 4):
            if number == 4:
                harm(tmp_path / f"checkpoint-{step}")
            checkpoints.save(number, state_of(), metrics={"loss": number}).result()
    assert [number for number in steps_in(tmp_path) if number != step] == kept


def test_a_folder_that_was_swapped_between_saves_is_not_taken_for_the_old_one(tmp_path):
    job(tmp_path / "away", [1], "away")
    root, saver, retention = tmp_path / "run", PathSaver(), partial(over_limit, 20, "")
    for step in range(1, 23):
        if step == 21:
            shutil.rmtree(root / "checkpoint-1")
            shutil.move(tmp_path / "away/checkpoint-1", root)
        saver.save(step_path(root, step), step, state_of(), retention=retention)
        saver.wait()
    assert steps_in(root) == [1, *range(3, 23)]


def test_files_are_deleted_side_by_side(tmp_path, monkeypatch):
    job(tmp_path, [1, 2, 3])
    together, delete = threading.Barrier(4), LocalStore.delete

    def meeting(store, path):
        if path.startswith("state/rank"):  # a file and a sidecar, in each of two folders
            together.wait(60)
        delete(store, path)

    monkeypatch.setattr(LocalStore, "delete", meeting)
    assert len(prune_run(tmp_path, anyshard.Keep(), dry_run=False).removed) == 2


def test_prune_frees_a_full_disk(tmp_path):
    job(tmp_path, [1, 2, 3], assets={"code/a.py": b"a"})
    with intercept(tmp_path, After(0, ["write", "mkdir"], failing(errno.ENOSPC))):
        assert len(prune_run(tmp_path, anyshard.Keep(), dry_run=False).removed) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-3"]


def test_what_macos_and_killed_jobs_leave_is_no_obstacle(tmp_path):
    job(tmp_path, [1], assets={"code/a.py": b"a"})
    for path in list(tmp_path.glob("*/**/*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
    for name in ("checkpoint-1/.DS_Store", ".anyshard-tmp-0123", ".anyshard-probe-0123"):
        (tmp_path / name).touch()
    job(tmp_path, [2], keep=1)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-2"]
    (tmp_path / "checkpoint-3/state").mkdir(parents=True)
    for name in ("._model.safetensors", "state/._rank-00000-0123456789ab.safetensors"):
        (tmp_path / "checkpoint-3" / name).touch()
    assert job(tmp_path, [3], "third")[1] == 2 and job(tmp_path) == ("third", 3)


def forbidden(folder):
    return intercept(folder, After(0, ["scandir", "open", "create"], failing(errno.EACCES)))


def test_folders_that_this_user_may_not_read(tmp_path):
    (tmp_path / "lost+found").mkdir()
    with forbidden(tmp_path / "lost+found"):
        assert job(tmp_path, [1, 2]) == ("", 0)
    with forbidden(tmp_path / "checkpoint-1"):
        assert job(tmp_path, [3], keep=1)[1] == 2
    assert steps_in(tmp_path) == [1, 3]
    with forbidden(tmp_path / "checkpoint-3"):
        with pytest.raises(anyshard.CheckpointError, match=r"-3 cannot be read.*may be the newest"):
            job(tmp_path)
        assert job(tmp_path, step=1)[1] == 1


def test_a_write_back_mount_is_warned_of_once_and_pruned_a_save_late(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(LocalStore, "write_back", True)
    with anyshard.Checkpointer(tmp_path, keep=1) as checkpoints:
        for step, kept, data_files in [(1, [1], 1), (2, [1, 2], 2), (3, [2, 3], 2), (3, [2, 3], 3)]:
            checkpoints.save(step, state_of()).result()
            assert steps_in(tmp_path) == kept
            assert len(list(tmp_path.rglob("*.safetensors"))) == data_files
        checkpoints.save(4, state_of())
    assert (steps_in(tmp_path), len(list(tmp_path.rglob("*.safetensors")))) == ([3, 4], 2)
    assert caplog.text.count("pruned a save late") == 1


def test_so_is_what_a_trainer_deletes_there(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(LocalStore, "write_back", True)
    saver, before = PathSaver(), None
    for name, kept in [("a", "a"), ("b", "ab"), ("c", "bc"), ("b", "bc"), ("d", "bd")]:
        saver.save(str(tmp_path / name), 1, state_of())
        if before:
            saver.delete(str(tmp_path / before), is_first_rank=True)
        saver.wait()
        before = name
        assert sorted(path.name for path in tmp_path.iterdir()) == list(kept)
    saver.close()
    assert caplog.text.count("pruned a save late") == 1 and "/b stays" in caplog.text


def test_a_host_without_the_shared_mount_costs_no_whole_checkpoint(tmp_path, caplog):
    shared = tmp_path / "shared"
    job(shared, [1, 2], "whole", keep=2)
    ranks = Ranks([shared, tmp_path / "local"], [None, None], keep=2)
    ranks.call(lambda checkpoints, _: checkpoints.restore(state_of()).step)
    for step in (3, 4, 5, 2):
        ranks.call(
            lambda checkpoints, _, step=step: checkpoints.save(step, state_of()).result()[-1]
        )
    assert "nothing was saved" in str(ranks.error) and "would replace" in str(ranks.error)
    assert caplog.text.count("Those older ones are not pruned") == 1
    assert "rank 1 cannot see rank 0's files" in caplog.text
    assert steps_in(shared) == [1, 2, 4, 5] and job(shared) == ("whole", 2)


def test_one_bucket_on_two_mounts_is_one_disk(tmp_path, monkeypatch):
    def everyone_wins(store, path, text):
        (tmp_path / path).write_text(text)
        return text.partition("/")[0]

    def leaders(team):
        root = Root(team, Catalog(open_store(tmp_path)))
        root.find_leaders()
        return root.leaders

    monkeypatch.setattr(LocalStore, "claim", everyone_wins)
    assert threads.run(3, leaders) == [[0, 0, 0]] * 3


def test_rewriting_an_adapters_file_leaves_the_checkpoint_whole(tmp_path):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(
        torch.nn.Sequential(torch.nn.Linear(4, 4)), LoraConfig(target_modules=["0"])
    )
    anyshard.save(tmp_path, {"model": model}, only="trainable")
    expected = {name: array.tobytes() for name, array in anyshard.open(tmp_path).items()}
    assert (tmp_path / "adapter_model.safetensors").exists()
    (tmp_path / "adapter_model.safetensors").write_bytes(b"another adapter")
    assert {name: a.tobytes() for name, a in anyshard.open(tmp_path).items()} == expected
