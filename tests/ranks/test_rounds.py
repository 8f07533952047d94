"""The round protocol when ranks die, stall or lose the key-value store, and what it leaves there.

Where a test expects a certain message, only one rank has a short timeout, and only from the moment
at which it waits for something that will never come. So load on the machine changes nothing.
"""

import random
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from anyshard.errors import CheckpointError
from anyshard.ranks import rounds
from anyshard.ranks.rounds import Message, Rounds
from anyshard.ranks.watchdog import Stalled, Watchdog
from support.inprocess import InProcessCommunicator
from support.threads import DEAD, PATIENT, SHORT, Fault, Job


def call(team):
    """A whole call, with each kind of traffic."""
    try:
        with team.together("save"):
            total = team.all_reduce(team.rank, int, sum, int)
            team.all_gather(team.rank, int, to={1})
            after, before = (team.rank + 1) % team.size, (team.rank - 1) % team.size
            came = team.all_to_all({after: team.rank}, int)
            mine, byte = np.full(1, team.rank, np.uint8), np.zeros(1, np.uint8)
            team.call(lambda: team.exchange({after: mine}, {before: byte}), "exchanging")
            return total, came[before], byte[0]
    finally:
        team.end_call()


def expected(size):
    return [(sum(range(size)), (rank - 1) % size, (rank - 1) % size) for rank in range(size)]


@pytest.mark.parametrize("seed", range(45))
def test_a_fault_at_any_call_ends_in_an_error_or_the_right_result(seed):
    rng = random.Random(seed)
    size, action = rng.randint(2, 4), rng.choice(["kill", "stall", "fail", "fail on"])
    # Calls that are not polls, so that a seed names the same point in every run.
    on, calls = rng.choice([("kv.put", 6), ("kv.put", 6), ("kv.delete", 2), ("transport", 2)])
    fault = Fault(rng.randrange(size), action, rng.randrange(calls), on, noticed_by=range(size))
    outcomes = Job(size, [fault]).outcomes(call)
    for outcome, right in zip(outcomes, expected(size), strict=True):
        assert outcome in (right, DEAD) or type(outcome) is CheckpointError
    if on == "transport" and action != "stall":  # the last round cannot have been passed
        assert not set(outcomes) & set(expected(size))


def test_calls_leave_no_keys_behind():
    job = Job(3)
    assert job.results(lambda team: [call(team) for _ in range(3)][-1]) == expected(3)
    assert job.hub.values == {"open": b"-"}


def test_what_a_killed_job_left_in_the_store_misleads_nobody():
    def alone(team):
        team.watchdog.timeout = SHORT
        if team.rank == 0:
            team.barrier()

    killed = Job(3, faults=[Fault(0, "kill", at=2, on="kv.put")])  # before it withdraws its offer
    assert killed.outcomes(alone)[0] == DEAD
    stale = killed.hub.values["open"].decode()
    killed.hub.values[f"{stale}/abort"] = b"\0\1an old error"

    def rank(team):
        while team.rank == 0 and not all(f"{stale}/1/{r}" in killed.hub.values for r in (1, 2)):
            time.sleep(0.001)
        return call(team)

    assert Job(3, hub=killed.hub).results(rank) == expected(3)


@pytest.mark.parametrize("impatient", [0, 1])
def test_all_ranks_learn_who_did_not_come_and_the_team_stays_broken(impatient):
    job, joined = Job(3), threading.Barrier(3)

    def rank(team):
        team.task = "save"
        team.barrier()
        joined.wait()
        if team.rank == 2:
            return None
        if team.rank == impatient:
            while not any(key.endswith(f"/0/{1 - impatient}") for key in list(job.hub.values)):
                time.sleep(0.001)
            team.watchdog.timeout = SHORT
        with pytest.raises(CheckpointError) as first:
            team.barrier()
        with pytest.raises(CheckpointError) as second:
            team.barrier()
        assert second.value is first.value
        return str(first.value)

    first, second, _ = job.results(rank)
    assert first == second and first.startswith("save failed: rank 2 made no progress")


def test_a_rank_that_stalls_tells_the_others_what_it_was_doing():
    job = Job(3, faults=[Fault(1, "stall", on="disk", noticed_by=[1])])

    def rank(team):
        with team.together("save"):
            team.barrier()
            if team.rank == 1:
                team.call(lambda: job.point(1, "disk"), "writing")

    reason = f"save failed: rank 1 made no progress within the timeout of {SHORT} s while writing"
    assert [str(error) for error in job.outcomes(rank)] == [reason] * 3


def test_an_interrupt_breaks_the_team_without_a_timeout():
    def rank(team):
        with team.together("save"):
            team.barrier()
            if team.rank == 1:
                raise KeyboardInterrupt

    other, interrupted = Job(2).outcomes(rank)
    assert isinstance(interrupted, KeyboardInterrupt)
    assert str(other) == "rank 1 was interrupted by KeyboardInterrupt"


def test_a_rank_takes_a_result_that_came_before_another_rank_gave_up():
    looked, gave_up = threading.Event(), threading.Event()

    def rank(team):
        team.barrier()
        peers_moved = team._rounds.peers_moved

        def after_a_stall():
            looked.set()
            assert gave_up.wait(PATIENT)
            team._rounds._next_look = 0
            return peers_moved()

        if team.rank == 2:
            team._rounds.peers_moved = after_a_stall
        else:
            assert looked.wait(PATIENT)
        found = team.all_gather(team.rank, int)
        if team.rank == 0:
            team.abort("late")
            gave_up.set()
        with pytest.raises(CheckpointError, match="late"):
            team.barrier()
        return found

    assert Job(3).outcomes(rank) == [[0, 1, 2]] * 3


def test_an_error_in_lockstep_frees_the_ranks_that_wait_for_data():
    outcomes = Job(3, faults=[Fault(1, "fail", on="transport.send")]).outcomes(call)
    reason = "rank 1 lost touch with its peers: injected into transport.send on rank 1"
    assert [str(error) for error in outcomes] == [f"save failed: {reason}"] * 3


def test_a_death_after_the_last_round_does_not_fail_the_call_but_breaks_the_team():
    def rank(team):
        with team.together("save"):
            pass
        if team.rank == 0:
            team.watchdog.timeout = SHORT
            team.end_call()
        return str(team.watchdog.failure)

    assert Job(2).outcomes(rank)[0].startswith("after save, a rank made no progress")


@pytest.mark.parametrize("peer_works", [True, False])
def test_a_rank_waits_for_as_long_as_a_peer_makes_progress(monkeypatch, peer_works):
    job = Job(2)
    watchdogs = [Watchdog(PATIENT) for _ in range(2)]
    leader, peer = (Rounds(InProcessCommunicator(job.hub, r, 2), watchdogs[r]) for r in range(2))
    meet = [
        lambda: leader.lead(lambda _: Message(""), None),
        lambda: peer.follow(Message(""), None),
    ]
    job.results(lambda team: meet[team.rank]())

    def sleep(_):
        """Each of the leader's pauses takes a quarter of the timeout. It works itself, too."""
        clock.now += PATIENT / 4
        watchdogs[0].tick()
        if peer_works:
            watchdogs[1].tick()
        peer.peers_moved()
        if clock.now > began + 5 * PATIENT:
            raise InterruptedError

    began = time.monotonic()
    clock = SimpleNamespace(now=began, monotonic=lambda: clock.now, sleep=sleep)
    monkeypatch.setattr(rounds, "time", clock)
    monkeypatch.setattr(rounds, "awake", clock.monotonic)
    with pytest.raises(InterruptedError if peer_works else Stalled):
        meet[0]()
