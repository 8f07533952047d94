"""The watchdog, on a clock that moves only when the watchdog polls."""

import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from anyshard.errors import CheckpointError
from anyshard.ranks import watchdog as module
from anyshard.ranks.watchdog import Stalled, Watchdog, note_progress, worker_tasks

TIMEOUT = 0.01
POLLS = 16  # in one timeout


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(polls=0)
    clock.monotonic = lambda: clock.polls * TIMEOUT / POLLS
    monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(module, "awake", clock.monotonic)
    return clock


def watch(clock, waiting, ticking=False, peers_move=False):
    """Run blocked tasks for three timeouts. `waiting` says of each whether it waits for peers."""
    watchdog, done = Watchdog(TIMEOUT), threading.Event()
    started = threading.Barrier(len(waiting) + 1)

    def task(for_peers):
        with watchdog.waiting_for(3) if for_peers else nullcontext():
            started.wait()
            done.wait()

    def poll():
        if clock.polls == 0:
            started.wait()
        if clock.polls == 3 * POLLS:
            done.set()
            return True
        clock.polls += 1
        if ticking:
            watchdog.tick()
        return peers_move

    watchdog.tick("writing")
    try:
        watchdog.run([lambda w=w: task(w) for w in waiting], poll)
    finally:
        done.set()


def test_work_that_ticks_may_take_longer_than_the_timeout(clock):
    watch(clock, [False], ticking=True)


def test_the_peers_progress_counts_for_a_task_that_waits_for_them(clock):
    watch(clock, [True], peers_move=True)


@pytest.mark.parametrize("waiting", [[False], [True, False]])
def test_the_peers_progress_does_not_hide_a_stall_of_our_own(clock, waiting):
    with pytest.raises(Stalled, match=r"^writing$"):
        watch(clock, waiting, peers_move=True)


def test_a_stalled_rank_gives_up_before_those_that_wait_for_it(clock):
    with pytest.raises(Stalled, match="writing"):
        watch(clock, [False])
    own, clock.polls = clock.polls, 0
    with pytest.raises(Stalled, match="waiting for rank 3"):
        watch(clock, [True])
    assert POLLS / 2 < own < clock.polls <= POLLS


def test_tasks_run_side_by_side_and_results_keep_their_order(clock):
    second_ran = threading.Event()
    tasks = [lambda: second_ran.wait(60), second_ran.set]
    assert Watchdog(TIMEOUT).run(tasks, lambda: False) == [True, None]


def test_an_error_is_raised_only_after_all_tasks_have_ended(clock):
    polled, ended = threading.Event(), []
    with pytest.raises(ZeroDivisionError):
        Watchdog(TIMEOUT).run([lambda: 1 / 0, lambda: ended.append(polled.wait(60))], polled.set)
    assert ended == [True]


def test_a_worker_that_was_given_up_on_stops_at_its_next_tick(clock):
    watchdog = Watchdog(TIMEOUT)
    note_progress()  # on a thread that nobody watches
    watchdog.run([note_progress], lambda: False)
    assert watchdog.ticks == 1
    watchdog.failure = CheckpointError("given up")
    with pytest.raises(CheckpointError, match="given up"):
        watchdog.run([note_progress], lambda: False)


def test_shared_items_are_each_taken_once(clock):
    taken = []
    Watchdog(TIMEOUT).run(worker_tasks(taken.append, range(500), threads=4), lambda: False)
    assert sorted(taken) == list(range(500))
    assert [len(worker_tasks(print, range(n), threads=4)) for n in (0, 2, 9)] == [0, 2, 4]


def test_a_failing_item_stops_the_other_tasks():
    taken = []

    def work(item):
        taken.append(item)
        if item == 2:
            raise IndexError  # which must not be taken for the end of the queue

    first, second = worker_tasks(work, range(9), threads=2)
    with pytest.raises(IndexError):
        first()
    second()
    assert taken == [0, 1, 2]


@pytest.mark.parametrize(
    "timeout, waited, spent", [(600, 100, 100), (600, 570, 480), (2, 2, 0.8), (0.5, 1, 0)]
)
def test_a_wait_for_another_team_leaves_a_part_of_the_timeout(clock, timeout, waited, spent):
    watchdog = Watchdog(timeout)
    watchdog.count_wait(since=clock.monotonic() - waited)
    assert watchdog.spent == pytest.approx(spent)
