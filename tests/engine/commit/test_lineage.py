"""Which checkpoint a run resumes, and which it may prune, when a root holds several lineages."""

import json
import shutil
import time

import pytest

import anyshard
from anyshard.engine.commit import lineage
from anyshard.run.resume import finished_checkpoints
from anyshard.run.trainers import PathSaver, step_path
from anyshard.tools.ls import list_run
from anyshard.tools.prune import prune_run
from support.runs import cut_short, edit_manifest, job, state_of, steps_in


@pytest.fixture
def home(tmp_path):
    job(tmp_path / "home", range(100, 1100, 100), "home", keep=2)
    return tmp_path / "home"


def bring(home, step, *, copied=False):
    """Move in a checkpoint of another root, which may have begun as a copy of this one."""
    away = home.with_name("away")
    if copied:
        shutil.copytree(home, away)
    job(away, [step], "away")
    return lambda: shutil.move(away / f"checkpoint-{step}", home)


@pytest.mark.parametrize("step", [None, 3000])
def test_a_later_checkpoint_that_was_moved_in_is_resumed(home, step, caplog):
    bring(home, 3000)()
    assert job(home, [3100, 3200], step=step, keep=2) == ("away", 3000)
    assert "Taking checkpoint-3000" in caplog.text and "checkpoint-1000" in caplog.text
    assert steps_in(home) == [900, 1000, 3100, 3200]


def test_one_that_continues_this_root_supersedes_its_checkpoints(home, caplog):
    bring(home, 3000, copied=True)()
    assert job(home, [3100], keep=2) == ("away", 3000)
    assert (steps_in(home), caplog.text) == ([3000, 3100], "")


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("resume", [False, True])
def test_one_that_this_run_does_not_continue_is_kept(home, copied, resume, caplog):
    move = bring(home, 3000, copied=copied)
    job(home, [1100], "home", keep=2)
    move()
    job(home, [1150], "home", keep=2, step=1100)
    for steps in ([1200, 1300], [1400]):
        job(home, steps, "home", keep=2, resume=resume)
    assert steps_in(home) == [1300, 1400, 3000]
    assert "holds checkpoint-3000, which this run does not continue" in caplog.text
    assert anyshard.load(home, state_of()).step == 1400
    assert prune_run(home, anyshard.Keep(), dry_run=False).failed == []
    shown = [(folder.step, folder.problem) for folder in list_run(home)[1]]
    assert shown == [(3000, "of another lineage than the newest"), (1400, "")]


def test_one_that_is_moved_in_while_the_job_runs_is_kept(home):
    with anyshard.Checkpointer(home, keep=1) as checkpoints:
        checkpoints.restore(state_of())
        checkpoints.save(1100, state_of()).result()
        bring(home, 50)()
        checkpoints.save(1200, state_of())
    assert steps_in(home) == [50, 1200]


@pytest.mark.parametrize("step, expected", [(50, ("home", 1000)), (3000, ("away", 3000))])
@pytest.mark.parametrize("saved_last", ["home", "away"])
def test_of_two_unrelated_runs_the_one_that_is_further_on_is_resumed(
    home, step, expected, saved_last
):
    move = bring(home, step)
    if saved_last == "home":
        job(home, [1000], "home")
    move()
    assert job(home) == expected
    assert list_run(home)[1][-1].step == expected[1]
    assert job(home, [1001], "chosen", step=1000) == ("home", 1000)
    assert job(home) == ("chosen", 1001)


def test_an_unrelated_one_that_is_not_whole_stops_no_restore(home):
    move = bring(home, 3000)
    job(home, [1100], "home")
    move()
    cut_short(home / "checkpoint-3000")
    assert job(home) == ("home", 1100)


def test_a_run_that_was_left_is_not_taken_up_again_after_a_stay_elsewhere(home, tmp_path):
    bring(home, 3000)()
    job(home, [3100], "away")
    job(home, [1100], "home", step=1000)
    shutil.copytree(home / "checkpoint-1100", tmp_path / "third/checkpoint-1100")
    job(tmp_path / "third", [1200], "third")
    shutil.move(tmp_path / "third/checkpoint-1200", home)
    shutil.rmtree(home / "checkpoint-3100")
    assert job(home) == ("third", 1200)


def test_a_roll_back_keeps_ancestors_to_fall_back_to(tmp_path):
    job(tmp_path, [10, 20, 30], keep=3)
    for step, kept in [(11, [10, 11, 20, 30]), (12, [10, 11, 12, 30]), (13, [11, 12, 13])]:
        job(tmp_path, [step], step=step - 1, keep=3)
        assert steps_in(tmp_path) == kept


def test_a_script_that_runs_again_in_its_root_stays_one_lineage(tmp_path):
    for _ in range(2):
        for step in range(1, 6):
            anyshard.save(tmp_path / f"checkpoint-{step}", state_of(step=step))
        prune_run(tmp_path, anyshard.Keep(last=2), dry_run=False)
        assert steps_in(tmp_path) == [4, 5]


def test_a_trainer_says_what_it_has_resumed(tmp_path):
    job(tmp_path, [100, 200, 300])
    saver = PathSaver()
    saver.resumed = step_path(tmp_path, 100)
    saver.save(step_path(tmp_path, 350), 350, state_of())
    saver.close()
    cut_short(tmp_path / "checkpoint-350")
    assert job(tmp_path)[1] == 100


def test_a_save_by_hand_does_not_hide_a_trainers_checkpoints(tmp_path):
    job(tmp_path, [100, 200], assets={"trainer_state.json": b"{}"})
    anyshard.save(tmp_path / "checkpoint-0", state_of())
    found = finished_checkpoints(str(tmp_path), "trainer_state.json")
    assert found == [step_path(tmp_path, 200), step_path(tmp_path, 100)]


def test_a_job_that_did_not_restore_guesses_nothing_between_two_lineages(home):
    bring(home, 950)()
    job(home, [1100, 1200], resume=False, keep=1)
    assert steps_in(home) == [900, 950, 1000, 1200]


def test_a_fallback_never_goes_to_what_was_rolled_back(tmp_path):
    job(tmp_path, [1, 2, 3], "diverged")
    job(tmp_path, [4], "repaired", step=1)
    cut_short(tmp_path / "checkpoint-4")
    assert job(tmp_path) == ("diverged", 1)
    cut_short(tmp_path / "checkpoint-1")
    for restore in (job, lambda root: anyshard.load(root, state_of())):
        with pytest.raises(anyshard.CorruptCheckpointError, match="not continued checkpoint-3, "):
            restore(tmp_path)
    assert job(tmp_path, step=3) == ("diverged", 3)


def test_a_host_whose_time_is_wrong_does_not_reorder_a_run(tmp_path, monkeypatch, caplog):
    now = time.time_ns()
    for step, days in enumerate([400, 0, -400], 1):
        monkeypatch.setattr(time, "time_ns", lambda days=days: now + days * 86_400 * 10**9)
        assert job(tmp_path, [step], keep=1)[1] == step - 1
    assert (steps_in(tmp_path), caplog.text) == ([3], "")


def test_a_manifest_lists_few_jobs_and_the_older_are_still_pruned(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(lineage, "_MOST_PRESENT", 3)
    monkeypatch.setattr(lineage, "_MOST_ABSENT", 1)
    for step in range(1, 13):
        job(tmp_path, [step])
    assert len(ancestors_of(tmp_path / "checkpoint-12")) == 3
    for step in range(13, 23):
        job(tmp_path, [step], keep=anyshard.Keep(every=13))
    assert (steps_in(tmp_path), caplog.text) == ([13, 22], "")
    assert len(ancestors_of(tmp_path / "checkpoint-22")) == 3


def test_a_loop_of_save_calls_is_one_job(tmp_path):
    job(tmp_path, [1])
    for step in range(2, 6):
        anyshard.save(tmp_path / f"checkpoint-{step}", state_of(step=step))
    assert len(ancestors_of(tmp_path / "checkpoint-5")) == 1
    job(tmp_path, [6], keep=1)
    assert steps_in(tmp_path) == [6]


def ancestors_of(folder):
    return json.loads((folder / "anyshard.json").read_bytes())["lineage"]["ancestors"]


def as_first_released(root, **times):
    """Drop the lineages. `times` gives the hour at which each step was saved."""
    for name, hour in times.items():
        created = f"2020-01-01T{hour:02}:00:00+00:00"
        edit_manifest(root / f"checkpoint-{name[1:]}", lineage=None, created=created)


def test_checkpoints_without_a_lineage_go_by_their_sequence(tmp_path, caplog):
    job(tmp_path, [1, 3, 2, 4], resume=False)
    as_first_released(tmp_path, s1=9, s3=2, s2=3, s4=1)
    assert [folder.step for folder in list_run(tmp_path)[1]] == [1, 3, 2, 4]
    assert job(tmp_path, [5], keep=3)[1] == 4
    assert job(tmp_path, [6], keep=1)[1] == 5
    assert (steps_in(tmp_path), caplog.text) == ([6], "")


@pytest.mark.parametrize("hour", [0, 3])
def test_a_higher_step_without_a_lineage_is_kept(home, hour):
    bring(home, 3000)()
    as_first_released(home, s900=1, s1000=2, s3000=hour)
    assert job(home)[1] == (3000 if hour > 2 else 1000)  # else it may have been rolled back
    assert job(home, [1100, 1200], step=1000, keep=1) == ("home", 1000)
    job(home, [1300], keep=1)
    assert steps_in(home) == [1300, 3000]


def test_one_without_a_lineage_that_is_moved_in_after_an_upgrade_is_kept(home):
    move = bring(home, 50)
    as_first_released(home.with_name("away"), s50=0)
    as_first_released(home, s900=1, s1000=2)
    job(home, [1100], keep=1)
    move()
    assert job(home, [1200], keep=1)[1] == 1100
    assert steps_in(home) == [50, 1200]
    job(home, [60], step=50, keep=1)
    assert steps_in(home) == [60, 1200]
