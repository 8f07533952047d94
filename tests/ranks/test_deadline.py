"""Calls to a key-value store that does not answer."""

import threading
import time
from types import SimpleNamespace

import pytest

from anyshard.errors import CheckpointError
from anyshard.ranks import clock as clock_module
from anyshard.ranks import deadline
from anyshard.ranks.deadline import StoreThread
from support.threads import Fault, Job

LIMIT = 0.01


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(deadline, "awake", lambda: clock.now)
    return clock


def test_results_and_errors_come_back():
    thread = StoreThread()
    assert thread.call(lambda: 7, lambda: 60) == 7
    with pytest.raises(ZeroDivisionError):
        thread.call(lambda: 1 / 0, lambda: 60)


def test_calls_behind_a_stalled_one_wait_out_no_second_deadline_and_run_later(clock):
    thread, answered, ran = StoreThread(), threading.Event(), []

    def stall():
        clock.now += 2 * LIMIT
        answered.wait()

    for task in (stall, lambda: ran.append("abort")):  # the clock stands still for the second
        with pytest.raises(TimeoutError):
            thread.call(task, lambda: LIMIT)
    answered.set()
    assert thread.call(ran.copy, lambda: 60) == ["abort"]


def test_the_thread_ends_with_its_owner():
    thread = StoreThread()
    running = thread.call(threading.current_thread, lambda: 60)
    del thread
    running.join(60)
    assert not running.is_alive()


@pytest.mark.parametrize("on", ["kv.put", "kv.has", "kv.get", "kv.add", "kv.delete"])
def test_a_store_that_stalls_in_any_call_is_an_error(on):
    def rank(team):
        with team.together("save"):
            team.barrier()

    job = Job(2, faults=[Fault(1, "stall", on=on, noticed_by=[0, 1])])
    outcomes = job.outcomes(rank)
    assert all(isinstance(error, CheckpointError) for error in outcomes)
    assert "rank 1 had no answer from the key-value store" in str(outcomes[1])


def test_the_time_for_which_a_job_was_suspended_does_not_count(monkeypatch):
    real, skipped, polls = time.monotonic, [0], []
    monkeypatch.setattr(
        clock_module, "time", SimpleNamespace(monotonic=lambda: real() + skipped[0])
    )
    monkeypatch.setattr(clock_module, "_last", clock_module._last)
    asked, answered = threading.Event(), threading.Event()

    def ask():
        asked.set()
        return answered.wait(60)

    def limit():
        if asked.is_set():
            skipped[0] = 3600
            polls.append(None)
        if len(polls) == 4:  # the store's host continues a little later than ours
            answered.set()
        return 600

    assert StoreThread().call(ask, limit)
