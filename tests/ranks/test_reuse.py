"""Names in the key-value store are used again, and what an earlier use has left misleads nobody."""

import threading
import time
from contextlib import suppress
from unittest import mock

import pytest

from anyshard.errors import CheckpointError
from anyshard.ranks import rounds
from anyshard.ranks.team import Team
from support.threads import Fault, Job


def interrupt(*_, **__):
    raise KeyboardInterrupt


def test_a_rank_that_is_interrupted_in_a_round_takes_no_earlier_result_for_the_next():
    def rank(team):
        team.all_gather("first", str)
        if team.rank == 1:
            with mock.patch.object(team._rounds, "_wait", interrupt), suppress(KeyboardInterrupt):
                team.all_gather("second", str)
            return team.all_gather("third", str)

    outcome = Job(2).outcomes(rank)[1]
    assert type(outcome) is CheckpointError and "rank 1 was interrupted" in str(outcome)


def test_a_team_is_broken_if_rank_0_is_interrupted_while_it_ends_a_call():
    def rank(team):
        team.barrier()
        if team.rank == 0:
            team._rounds._wait = interrupt
            with pytest.raises(KeyboardInterrupt):
                team.end_call()  # its count stays, and would end the next call too early
        return team.watchdog.failure

    assert "rank 0 was interrupted" in str(Job(2).outcomes(rank)[0])


def test_a_rank_that_gives_up_after_it_has_left_a_session_does_not_fail_the_next_call():
    job, left = Job(2), threading.Barrier(2)

    def rank(team):
        first = Team(job.communicators[team.rank], one_call=True)
        first.barrier()
        first._rounds.end_call(finished=True)
        if team.rank == 1:
            first.abort("the store answered too late")
        left.wait()
        second = Team(job.communicators[team.rank], one_call=True)
        second.barrier()
        return second._rounds.abort_reason()

    assert job.results(rank) == [None, None]


def test_a_parent_does_not_trust_the_count_that_a_killed_job_has_left(monkeypatch):
    monkeypatch.setattr(rounds, "FAN_IN", 2)
    job = Job(4)
    job.hub.values |= {"open": b"killed", "killed/count/2": b"1"}
    parent, look = job.teams[2].watchdog, (2, "kv.add", ("killed/count/2", 0))

    def rank(team):
        while team.rank != 2 and job.calls.count(look) < 2 and not parent.failure:
            time.sleep(0.001)
        if parent.failure is None:
            return team.all_gather(team.rank, int)

    assert job.results(rank) == [[0, 1, 2, 3]] * 4


def test_a_call_that_was_given_up_on_does_not_join_the_next_when_the_store_answers():
    job = Job(2, faults=[Fault(1, "stall", on="kv.has", noticed_by=[1])])

    def rank(team):
        if team.rank == 1:
            with pytest.raises(CheckpointError, match="no answer"):
                team.all_gather("stale", str)
            job.hub.values["open"] = b"next"
            job.release()
            job.communicators[1].cache.thread.call(lambda: None, lambda: 60)

    job.results(rank)
    assert job.hub.values == {"open": b"next"}
