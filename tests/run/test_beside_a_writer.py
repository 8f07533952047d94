"""A checkpoint that is pruned or replaced under its reader is never called damaged."""

import json
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import anyshard
from anyshard.engine.commit import folder as folders
from anyshard.engine.read.removal import ATTEMPTS
from anyshard.engine.read.scan import Progress
from anyshard.run.loading import LoadOptions, load_newest
from anyshard.run.sources import resolve
from anyshard.storage import open_store
from anyshard.storage.local import LocalStore
from anyshard.tools.convert import convert
from anyshard.tools.verify import verify
from support import threads
from support.shell import cli, error, flip
from support.standin import StandIn

REMOVED = "was removed or replaced while it was being read"


def state_at(step):
    return {"a": np.full(100, step), "b": np.full(100, step), "epoch": step}


def steps_in(state):
    return {int(number) for value in state.values() for number in np.unique(value)}


def save(root, step, values=None, keep=1):
    with anyshard.Checkpointer(root, keep=keep, assets={"note.txt": str(values).encode()}) as run:
        run.restore(state_at(0))
        run.save(step, state_at(values or step))


class Interference:
    """Runs `action` just before the reader's use number `at` of a store, counted from 0."""

    def __init__(self, monkeypatch):
        self.at, self.action = -1, None
        for method in ("open", "list"):
            monkeypatch.setattr(LocalStore, method, self._counted(getattr(LocalStore, method)))

    def _counted(self, real):
        def call(*args, **options):
            self.at -= 1
            if self.at == -1:
                self.action()
            return real(*args, **options)

        return call

    def at_every_point(self, prepare, action, read):
        """What `read` gives with the action before each of its uses of a store, and after all."""
        outcomes, self.action = [], action
        while self.at < 0:
            prepare()
            self.at = len(outcomes)
            outcomes.append(read())
        self.at = -1
        return outcomes


@pytest.fixture
def interference(monkeypatch):
    return Interference(monkeypatch)


def by_load(path):
    report = anyshard.load(path, state := state_at(0))
    assert not report.skipped
    return steps_in(state)


def by_restore(path, step=None):
    with anyshard.Checkpointer(path) as run:
        report = run.restore(state := state_at(0), step=step)
    assert report.path and not report.skipped
    return steps_in(state)


def by_open(path):
    return steps_in({"a": anyshard.open(path)["a"]})


def by_verify(path):
    found = verify(path)
    assert found.ok, found.damaged
    return {int(found.path[-1])}


def by_inspect(path):
    text = cli("inspect", path, "--stats").stdout
    assert "unreadable" not in text and "missing" not in text
    return {step for step in (1, 2) if f"checkpoint-{step}" in text}


def by_diff(path):
    found = json.loads(cli("diff", path, path.parent / "other", "--json", status=1).stdout)
    return {9 - int(d["largest"] or 9 - int(d["a"])) for d in found["differences"]}


def by_convert(path):
    shutil.rmtree(out := path.parent / "out", ignore_errors=True)
    cli("convert", path, out)
    return out


@pytest.fixture
def run(tmp_path):
    """A root, and functions that put step 1 in it, and step 2 in the place of that."""
    root, kept = tmp_path / "run", tmp_path / "kept"
    for step in (1, 2):
        save(root, step)
        shutil.copytree(root / f"checkpoint-{step}", kept / f"checkpoint-{step}")
    anyshard.save(tmp_path / "other", state_at(9))

    def start():
        shutil.rmtree(root)
        shutil.copytree(kept / "checkpoint-1", root / "checkpoint-1")

    def advance():
        shutil.copytree(kept / "checkpoint-2", root / "checkpoint-2")
        shutil.rmtree(root / "checkpoint-1")

    return root, start, advance


@pytest.mark.parametrize("read", [by_load, by_restore, by_open, by_verify, by_inspect, by_diff])
def test_a_root_gives_one_whole_step_whenever_the_writer_prunes(run, interference, read):
    root, start, advance = run
    outcomes = interference.at_every_point(start, advance, lambda: read(root))
    assert {frozenset(steps) for steps in outcomes} == {frozenset({1}), frozenset({2})}


def test_convert_moves_on(run, interference):
    root, start, advance = run

    def read():
        out, at = by_convert(root), interference.at
        interference.at = -2
        steps, interference.at = by_load(out), at
        return frozenset(steps)

    assert set(interference.at_every_point(start, advance, read)) == {
        frozenset({n}) for n in (1, 2)
    }


@pytest.mark.parametrize("read", [by_load, by_open, by_verify, lambda p: by_restore(p.parent, 1)])
def test_one_checkpoint_is_said_to_be_removed(run, interference, read):
    root, start, advance = run

    def attempt():
        try:
            return str(read(root / "checkpoint-1"))
        except anyshard.CheckpointError as failure:
            return str(failure)

    outcomes = interference.at_every_point(start, advance, attempt)
    expected = ("{1}", REMOVED, "does not exist", "has no step 1")
    assert not [text for text in outcomes if not any(part in text for part in expected)]
    assert any(REMOVED in text for text in outcomes)


def once(action):
    """A `rename` that runs the action when the load has chosen its checkpoint."""
    actions = [action]

    def rename(name):
        if actions:
            actions.pop()()
        return name

    return rename


def test_a_replaced_step(tmp_path):
    save(tmp_path, 1)
    rename = once(lambda: save(tmp_path, 1, values=5))
    with pytest.raises(anyshard.CorruptCheckpointError, match=REMOVED):
        anyshard.load(tmp_path / "checkpoint-1", state_at(0), rename=rename)
    anyshard.load(tmp_path, state := state_at(0), rename=once(lambda: save(tmp_path, 1, values=7)))
    assert steps_in(state) == {7}


def test_a_removal_that_is_under_way(tmp_path, monkeypatch):
    save(tmp_path, 1)
    store = open_store(path := tmp_path / "checkpoint-1")
    monkeypatch.setattr(folders, "clean", lambda *_, **__: None)
    folders.remove(store, folders.read_summary(store))
    for command in ("inspect", "verify"):
        assert REMOVED in error(command, path)


def test_a_reader_that_never_catches_up_gives_up(tmp_path):
    save(tmp_path, 1)
    steps = [1]

    def overtake(name):
        if name == "a":
            steps.append(steps[-1] + 1)
            writer.save(steps[-1], state_at(steps[-1])).result()
        return name

    with anyshard.Checkpointer(tmp_path, keep=1) as writer:
        writer.restore(state_at(0))
        with pytest.raises(anyshard.CorruptCheckpointError, match=REMOVED):
            anyshard.load(tmp_path, state_at(0), rename=overtake)
    assert len(steps) == 1 + ATTEMPTS


def test_a_root_that_is_deleted_under_a_restore_is_no_fresh_run(tmp_path):
    save(root := tmp_path / "run", 1)
    with anyshard.Checkpointer(root) as run, pytest.raises(anyshard.CheckpointError, match=REMOVED):
        run.restore(state_at(0), rename=once(lambda: shutil.rmtree(root)))


def test_a_mapping_moves_on_only_until_it_has_given_an_array(tmp_path):
    save(tmp_path, 1)
    arrays = anyshard.open(tmp_path)
    save(tmp_path, 2)
    assert (arrays["a"] == 2).all()
    save(tmp_path, 3)
    with pytest.raises(anyshard.CorruptCheckpointError, match=f"checkpoint-2 {REMOVED}"):
        arrays["b"]


def test_another_tools_file_that_is_rewritten(tmp_path):
    def write(number):
        save_file({key: np.full(4, number) for key in "ab"}, tmp_path / "new")
        os.utime(tmp_path / "new", (number, number))  # a file's time is coarser than the clock
        path.unlink(missing_ok=True)
        (tmp_path / "new").rename(path)

    path = tmp_path / "weights.safetensors"
    write(1)
    arrays = anyshard.open(path)
    path.chmod(0o600)
    (tmp_path / "log.txt").write_text("neither changes the weights")
    assert (arrays["model/a"] == 1).all()
    write(2)
    with pytest.raises(anyshard.CorruptCheckpointError, match=REMOVED):
        arrays["model/b"]
    state = {"model": {key: np.zeros(4, int) for key in "ab"}}
    with pytest.raises(anyshard.CorruptCheckpointError, match=REMOVED):
        anyshard.load(path, state, rename=once(lambda: write(3)))


@pytest.mark.parametrize(
    ("to", "destination"),
    [("anyshard", "run/checkpoint-1"), ("anyshard", "s3://runs/out"), ("torch", "s3://runs/a.pt")],
)
def test_convert_publishes_no_mixture_of_a_file_that_is_rewritten(
    tmp_path, monkeypatch, to, destination
):
    """These results are not renamed into place, so they count as soon as they are written."""

    def write(number):
        save_file({key: np.full(4, number) for key in "ab"}, path)
        os.utime(path, (number, number))

    class Rewriting(Progress):
        def advance(self, nbytes):
            write(2)

    monkeypatch.chdir(tmp_path)
    path = tmp_path / "weights.safetensors"
    write(1)
    with StandIn() as server:
        server.confine(monkeypatch)
        with pytest.raises(anyshard.CorruptCheckpointError, match=REMOVED):
            convert(str(path), destination, to=to, progress=Rewriting())
        with pytest.raises(anyshard.CheckpointError, match="there is no checkpoint"):
            anyshard.open(destination)


@pytest.mark.parametrize("harm", [lambda file: flip(file, 4096), Path.unlink])
def test_damage_under_a_reader_is_still_damage(tmp_path, harm):
    for step in (1, 2):
        save(tmp_path, step, keep=2)
    arrays = anyshard.open(tmp_path)
    (file,) = tmp_path.glob("checkpoint-2/state/*.safetensors")
    report = anyshard.load(tmp_path, state_at(0), rename=once(lambda: harm(file)))
    assert (report.step, report.skipped) == (1, [str(tmp_path / "checkpoint-2")])
    with pytest.raises(anyshard.CorruptCheckpointError, match="is damaged"):
        arrays["a"]
    assert not verify(tmp_path).ok


def test_ranks_keep_the_same_candidates_if_one_fails_to_look_again(tmp_path):
    for step in (1, 2):
        save(tmp_path / "run", step, keep=2)
    save(tmp_path / "newer", 3)
    flip(next(tmp_path.glob("run/checkpoint-2/state/*.safetensors")), 4096)

    def rank(team):
        def look_again():
            found = resolve(team, tmp_path / "newer")
            if team.rank == 1:
                raise OSError("the mount has a bad moment")
            return found

        options = LoadOptions(True, False, None, None, False, None)
        with team.together("load"):
            found = resolve(team, tmp_path / "run")
            return load_newest(team, found, state_at(0), options, look_again).step

    assert threads.Job(2).results(rank) == [1, 1]


def test_all_ranks_move_on_when_one_of_them_finds_it_gone(tmp_path):
    """Rank 0 has read all of step 1 before the writer prunes it."""
    save(tmp_path, 1)
    job, has_read, pruned = threads.Job(2), threading.Event(), []

    def rank(team):
        def interfere(source):
            fetch = source.fetch

            def late(team, blocks):
                if any(block.name == "a" for block in blocks) and not pruned:
                    source.fetcher.reader.load = waiting(source.fetcher.reader.load, team.rank)
                fetch(team, blocks)

            source.fetch = late
            return source

        def find():
            found = resolve(team, tmp_path)
            return [one._replace(open=lambda one=one: interfere(one.open())) for one in found]

        state, options = state_at(0), LoadOptions(True, False, None, None, False, None)
        with team.together("load"):
            report = load_newest(team, find(), state, options, find)
        return report.step, report.skipped, steps_in(state)

    def waiting(load, rank):
        def in_turn(blocks):
            if rank == 1 and not pruned:
                has_read.wait(threads.PATIENT)
                pruned.append(save(tmp_path, 2))
            load(blocks)
            has_read.set()

        return in_turn

    assert job.results(rank) == [(2, [], {2})] * 2
