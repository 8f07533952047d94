"""What `follow` yields, and that every deleter leaves what it holds."""

import errno
import itertools
import json
import os
import threading
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import pytest

import anyshard
from anyshard.run import follower, step_folders
from anyshard.run.retention import over_limit
from anyshard.run.trainers import PathSaver, step_path
from anyshard.storage.local.store import LocalStore
from support.shell import cli, report
from support.shrinking import kills


def state_at(value):
    return {"a": np.full(100, value), "b": np.full(100, value)}


def save(root, *steps, value=None, **options):
    with anyshard.Checkpointer(root, **options) as run:
        for step in steps:
            run.save(step, state_at(step if value is None else value)).result()


def value_in(path):
    (value,) = {int(x) for array in anyshard.open(path).values() for x in array}
    return value


def names(root):
    return sorted(os.listdir(root))


def folders(root):
    return [name for name in names(root) if not name.startswith(".")]


def following(root):
    return closing(anyshard.follow(root, timeout=0))


def test_it_starts_at_the_newest_and_then_yields_each_in_order(tmp_path):
    save(tmp_path, 1, 2)
    with following(tmp_path) as paths:
        assert next(paths) == str(tmp_path / "checkpoint-2")
        save(tmp_path, 9, 10, 11)
        assert [value_in(path) for path in paths] == [9, 10, 11]
    assert names(tmp_path) == folders(tmp_path)


def test_it_waits_for_a_root_and_does_not_make_one(tmp_path):
    root = tmp_path / "run"
    assert list(anyshard.follow(root, timeout=0.1)) == [] and not root.exists()
    writer = threading.Timer(0.1, save, (root, 1))
    writer.start()
    assert value_in(next(anyshard.follow(root, timeout=60))) == 1
    writer.join()


def test_what_is_no_root_or_no_timeout_is_refused(tmp_path):
    save(tmp_path, 1)
    for timeout in (-1, float("nan"), "5", True):
        with pytest.raises(ValueError, match="`timeout` must be"):
            anyshard.follow(tmp_path, timeout)
    with pytest.raises(anyshard.CheckpointError, match="is a file"):
        anyshard.follow(tmp_path / "checkpoint-1/anyshard.json")
    with pytest.raises(anyshard.CheckpointError, match="is one checkpoint"):
        next(anyshard.follow(tmp_path / "checkpoint-1"))


def test_a_checkpoint_stays_until_its_last_follower_has_moved_on(tmp_path):
    with anyshard.Checkpointer(tmp_path, keep=1) as run, following(tmp_path) as slow:
        run.save(1, state_at(1)).result()
        path = next(slow)
        for _ in anyshard.follow(tmp_path, timeout=0):
            run.save(2, state_at(2)).result()
            break
        run.save(3, state_at(3)).result()
        assert folders(tmp_path) == ["checkpoint-1", "checkpoint-3"] and value_in(path) == 1
        assert cli("verify", path) and not list(tmp_path.glob("*/.anyshard-*"))
        assert value_in(next(slow)) == 3
        run.save(4, state_at(4)).result()
        assert folders(tmp_path) == ["checkpoint-3", "checkpoint-4"]


def test_after_a_roll_back_the_new_saves_come_in_their_order(tmp_path, monkeypatch):
    monkeypatch.setattr(follower, "_SCAN_SHARE", 1e-9)  # as in a root of very many folders
    save(tmp_path, 1, 2, 3)
    with closing(anyshard.follow(tmp_path, timeout=60)) as paths:
        assert value_in(next(paths)) == 3
        with anyshard.Checkpointer(tmp_path) as run:
            run.restore(state_at(0), step=1)
            for step in (2, 3, 4):
                run.save(step, state_at(10 * step))
        assert [value_in(path) for path in itertools.islice(paths, 3)] == [20, 30, 40]


@pytest.mark.parametrize("name", ["checkpoint-1", "last.ckpt"])
def test_a_reader_outlasts_saves_over_its_folder(tmp_path, name):
    anyshard.save(tmp_path / name, state_at(1))
    count = len(list(tmp_path.rglob("*.safetensors")))
    with following(tmp_path) as paths:
        arrays = anyshard.open(next(paths))
        for value in (2, 3):
            anyshard.save(tmp_path / name, state_at(value))
        cli("prune", tmp_path)
        assert arrays["a"][0] == 1
        assert value_in(next(paths)) == 3
        cli("prune", tmp_path)
        assert len(list(tmp_path.rglob("*.safetensors"))) == count


@contextmanager
def interrupted(at, action):
    """Run `action` before the store's call number `at`. Yields a list that then has its result."""
    calls, results = itertools.count(), []

    def wrapped(original, *args, **kwargs):
        if next(calls) == at:
            results.append(action())
        return original(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("list", "open", "put", "touch", "delete", "remove_folder"):
            method = partial(wrapped, getattr(LocalStore, name))
            patch.setattr(LocalStore, name, lambda *args, _m=method, **kw: _m(*args, **kw))
        yield results


def prune_first(root):
    """Remove checkpoint-1 as every deleter does, whatever else is there."""
    step_folders._delete(LocalStore(str(root)), "checkpoint-1")
    return True


@pytest.mark.parametrize("inner", ["prune", "follow"])
def test_however_a_hold_and_a_removal_interleave_what_is_yielded_stays(
    tmp_path, monkeypatch, inner
):
    monkeypatch.setattr(follower, "_PATIENCE", 0)
    outcomes = set()
    for at in itertools.count():
        save(root := tmp_path / str(at), 1)
        with following(root) as paths:
            take, prune = partial(next, paths, None), partial(prune_first, root)
            with interrupted(at, prune if inner == "prune" else take) as results:
                outer = take() if inner == "prune" else prune()
            if not results:
                break
            path = outer if inner == "prune" else results[0]
            assert path is None or value_in(path) == 1
            outcomes.add(path is None)
        assert names(root) == folders(root)
    assert outcomes == {True, False}


def test_the_prune_command_leaves_what_is_held_and_says_so(tmp_path):
    save(tmp_path, 1)
    with following(tmp_path) as paths:
        next(paths)
        save(tmp_path, 2, 3)
        for flags in (["--dry-run"], []):
            result = report("prune", tmp_path, "--keep", 1, *flags)
            assert (result["removed"], result["failed"]) == (["checkpoint-2"], [])
        assert "a follower holds it" in cli("prune", tmp_path, "--keep", 1).stdout
    assert report("prune", tmp_path, "--keep", 1)["removed"] == ["checkpoint-1"]


@pytest.mark.parametrize("place", ["fast", "root"])
def test_either_tier_can_be_followed(tmp_path, place):
    options = {"keep": 1, "fast": anyshard.FastTier(tmp_path / "fast", keep=1)}
    save(tmp_path / "root", 1, **options)
    with following(tmp_path / place) as paths:
        path = next(paths)
        save(tmp_path / "root", 2, 3, **options)
        assert value_in(path) == 1
    save(tmp_path / "root", 4, **options)
    assert folders(tmp_path / place) == ["checkpoint-4"]


def under_a_total_limit(saver, root, step):
    saver.save(step_path(root, step), step, state_at(step), retention=partial(over_limit, 1, ""))


def as_lightning_does(saver, root, step):
    saver.save(f"{root}/step={step}.ckpt", step, state_at(step))
    if step > 1:
        saver.delete(f"{root}/step={step - 1}.ckpt", is_first_rank=True)


def as_torchtitan_does(_, root, step):
    anyshard.save(f"{root}/step-{step}", state_at(step))
    step_folders.prune(root, saved=step, keep=1, damaged=(), is_exempt=lambda _: False)


@pytest.mark.parametrize("rotate", [under_a_total_limit, as_lightning_does, as_torchtitan_does])
def test_a_trainer_deletes_a_held_checkpoint_only_later(tmp_path, rotate):
    with closing(PathSaver()) as saver:

        def step(number):
            rotate(saver, str(tmp_path), number)
            saver.wait()

        step(1)
        with following(tmp_path) as paths:
            path = next(paths)
            step(2)
            step(3)
            assert value_in(path) == 1 and len(folders(tmp_path)) == 2
        step(4)
        assert [value_in(tmp_path / name) for name in names(tmp_path)] == [4]


def test_lightnings_last_checkpoint_is_no_second_one(tmp_path):
    with closing(PathSaver()) as saver:
        for name in ("step=5.ckpt", "last.ckpt"):
            saver.save(f"{tmp_path}/{name}", 5, state_at(5))
    assert list(anyshard.follow(tmp_path, timeout=0)) == [f"{tmp_path}/step=5.ckpt"]


def test_a_read_only_root_is_followed_with_one_warning(tmp_path, monkeypatch, caplog):
    def read_only(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(LocalStore, "touch", read_only)
    save(tmp_path, 1)
    with following(tmp_path) as paths:
        arrays = anyshard.open(next(paths))
        save(tmp_path, 2, keep=1)
        with pytest.raises(anyshard.CheckpointError, match="removed or replaced") as caught:
            arrays["a"]
        assert "damaged" not in str(caught.value) and value_in(next(paths)) == 2
    assert caplog.text.count("checkpoints are not held") == 1


def test_a_checkpoint_that_lacks_files_is_passed_over(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(follower, "_PATIENCE", 0.1)
    save(tmp_path, 1, 2)
    next(tmp_path.glob("checkpoint-2/state/*.safetensors")).unlink()
    assert [value_in(path) for path in anyshard.follow(tmp_path, timeout=0)] == [1]
    assert "checkpoint-2 lacks files on this host" in caplog.text


@pytest.mark.parametrize("left", ["eval.json", "outputs.pt", "export/model.safetensors"])
def test_an_evaluators_files_stay_and_are_no_checkpoint(tmp_path, left, caplog):
    save(tmp_path, 1, 5)
    (file := tmp_path / "checkpoint-5" / left).parent.mkdir(parents=True, exist_ok=True)
    file.write_text("{}")
    with anyshard.Checkpointer(tmp_path, keep=1) as run:
        run.restore(state_at(0), step=1)  # so that the pruned folder has the highest step
        for step in (2, 3):
            run.save(step, state_at(step))
    assert not list(tmp_path.glob("checkpoint-5/anyshard.json"))
    assert [c["name"] for c in report("ls", tmp_path)["checkpoints"]] == ["checkpoint-3"]
    assert "checkpoint-5" not in cli("prune", tmp_path, "--keep", 1).stdout
    assert anyshard.load(tmp_path, state_at(0)).step == 3
    with anyshard.Checkpointer(tmp_path) as run:
        restored = run.restore(state_at(0))
        assert (restored.step, restored.skipped, caplog.text) == (3, [], "")
        run.save(5, state_at(5))
    assert json.loads(file.read_text()) == {} and value_in(tmp_path) == 5
    assert not list(tmp_path.glob("*/.anyshard-*"))


def test_a_pruned_folder_may_get_another_tools_checkpoint_or_be_emptied(tmp_path):
    def statuses():
        return [row["status"] for row in report("ls", tmp_path)["checkpoints"]]

    save(tmp_path, 1, 2)
    (folder := tmp_path / "checkpoint-1").joinpath("outputs.pt").touch()
    with kills(tmp_path, tmp_path.with_name(f"{tmp_path.name}-kills")) as copies:
        cli("prune", tmp_path, "--keep", 1)
    for copy in copies:
        cli("prune", copy, "--keep", 1)
        assert [row["name"] for row in report("ls", copy)["checkpoints"]] == ["checkpoint-2"]
    (folder / "trainer_state.json").touch()
    assert statuses() == ["foreign", "committed"]
    with pytest.raises(anyshard.CheckpointError, match="did not write"):
        save(tmp_path, 1)
    for name in ("outputs.pt", "trainer_state.json"):
        (folder / name).unlink()
    cli("prune", tmp_path)
    assert not folder.exists()


def test_a_subfolder_that_may_be_state_is_still_foreign(tmp_path):
    (tmp_path / "checkpoint-1/params/d").mkdir(parents=True)
    (tmp_path / "checkpoint-1/params/d/0a1b").touch()
    assert [c["status"] for c in report("ls", tmp_path)["checkpoints"]] == ["foreign"]


def test_a_held_checkpoint_is_shrunk_later_and_not_yielded_again(tmp_path):
    def save_with_state(step):
        run.save(step, {"model": {"w": np.full(4, step)}, "buffer": np.ones(9)}).result()

    keep = anyshard.Keep(weights_every=1)
    with anyshard.Checkpointer(tmp_path, keep=keep) as run, following(tmp_path) as paths:
        save_with_state(1)
        first = next(paths)
        save_with_state(2)
        save_with_state(3)
        assert anyshard.open(first)["buffer"].all()
        steps = [anyshard.open(next(paths))["model/w"][0]]
        save_with_state(4)
        assert list(anyshard.open(first)) == ["model/w"]
        assert steps + [anyshard.open(path)["model/w"][0] for path in paths] == [2, 3, 4]
