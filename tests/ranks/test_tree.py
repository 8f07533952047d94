"""Rounds of more ranks than one parent has, and what they cost the key-value store."""

import threading
import time
from collections import Counter

import pytest

from anyshard.errors import CheckpointError
from anyshard.ranks import keyvalue, rounds
from anyshard.ranks.team import Team
from support.threads import SHORT, Job


@pytest.fixture(autouse=True)
def small_fan_in(monkeypatch):
    monkeypatch.setattr(rounds, "FAN_IN", 4)


def call(team):
    with team.together("save"):
        everyone = team.all_gather(f"rank {team.rank}", str)
        team.round_requested(team.rank == 1)
        assert team.all_gather(0, int, to={1}) == ([0] * team.size if team.rank == 1 else [])
    team.end_call()
    return everyone


@pytest.mark.parametrize("size", [4, 5, 11, 22])
def test_messages_keep_their_order_and_leave_no_keys(size, monkeypatch):
    monkeypatch.setattr(keyvalue, "_PART_BYTES", 32)
    job = Job(size)
    assert job.results(call) == [[f"rank {rank}" for rank in range(size)]] * size
    assert job.hub.values == {"open": b"-"}


def test_rank_0_makes_no_call_for_each_rank():
    def work(size):
        job = Job(size)
        job.results(call)
        mine = [(name, args) for rank, name, args in job.calls if rank == 0]
        keys_read = sum(len(args[0]) for name, args in mine if name == "kv.get")
        calls = Counter(name for name, _ in mine if name not in ("kv.add", "kv.has"))  # no polls
        return calls, keys_read

    (few, _), (many, keys_read) = work(4), work(16)
    assert few == many
    assert keys_read == 3 * len(rounds.children_of(0, 16)) == 3 * 6


@pytest.mark.parametrize("absent", [2, 4, 6])
def test_the_rank_that_did_not_come_is_named_and_not_its_parent(absent):
    job, joined = Job(9), threading.Barrier(9)
    able = {1, 2, 3, 5, 6, 7, 8, *([4] if absent == 2 else [])} - {absent}

    def rank(team):
        team.barrier()
        joined.wait()
        if team.rank == absent:
            return None
        if team.rank == 0:
            while not all(any(k.endswith(f"/0/{r}") for k in list(job.hub.values)) for r in able):
                time.sleep(0.001)
            team.watchdog.timeout = SHORT
        with pytest.raises(CheckpointError, match=f"rank {absent} made no progress"):
            team.barrier()
        return "raised"

    assert job.results(rank).count("raised") == 8


def test_one_call_after_another_uses_the_same_keys():
    job = Job(6)

    def keys_after(count):
        def rank(team):
            for _ in range(count):
                call(Team(job.communicators[team.rank], one_call=True))

        job.results(rank)
        return {args[0] for _, name, args in job.calls if name in ("kv.put", "kv.add")}

    assert {key for key in keys_after(1) ^ keys_after(4) if "progress" not in key} == set()


def test_a_session_that_any_rank_may_use_again_goes_to_no_other_team():
    job = Job(3)
    job.results(lambda team: call(Team(job.communicators[team.rank], one_call=team.rank != 2)))
    assert job.communicators[0].cache.sessions == []


def test_a_closed_team_does_not_go_on_alone():
    job = Job(2)

    def rank(team):
        call(team := Team(job.communicators[team.rank], one_call=True))
        with pytest.raises(CheckpointError, match="ended"):
            team.any(False)

    job.results(rank)


def test_a_branch_meets_apart_from_its_team():
    def rank(team):
        team.barrier()
        side, found = team.branch("side"), []
        thread = threading.Thread(target=lambda: found.append(side.all_gather(-team.rank, int)))
        thread.start()
        found.append(team.all_gather(team.rank, int))
        thread.join()
        side.abort("over")
        team.barrier()
        return sorted(found)

    assert Job(3).results(rank) == [[[0, -1, -2], [0, 1, 2]]] * 3
