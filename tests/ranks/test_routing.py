"""Exchanges, direct and through hosts, and the connections that they make."""

import random

import numpy as np
import pytest

from anyshard.errors import CheckpointError
from anyshard.ranks import routing
from anyshard.ranks.team import Team
from support.threads import Fault, Job


def peers(job, rank):
    return [args[0] for r, name, args in job.calls if (r, name) == (rank, "transport.connect")]


def sets_made(job):
    return sum(name == "kv.listen" for _, name, _ in job.calls) / job.size


def exchange(team, messages):
    """Deliver `messages`, which are by sender and receiver, and check what comes."""
    outgoing = {
        to: np.frombuffer(m, np.uint8) for (by, to), m in messages.items() if by == team.rank
    }
    expected = {by: m for (by, to), m in messages.items() if to == team.rank}
    incoming = {by: np.zeros(len(m), np.uint8) for by, m in expected.items()}
    team.connect()
    team.call(lambda: team.exchange(outgoing, incoming), "exchanging")
    assert {by: into.tobytes() for by, into in incoming.items()} == expected


def to_all(team):
    team.all_to_all(dict.fromkeys(range(team.size), 0), int)


@pytest.mark.parametrize("seed", range(12))
def test_any_messages_arrive_by_any_route(seed, monkeypatch):
    rng = random.Random(seed)
    size, on_host = rng.randint(1, 11), rng.randint(1, 4)
    monkeypatch.setattr(routing, "DIRECT_RANKS", rng.choice([0, 0, 256]))
    monkeypatch.setattr(routing, "_MOST_ROWS", rng.choice([2, 512]))
    pairs = [(a, b) for a in range(size) for b in range(size)]
    steps = [
        {pair: rng.randbytes(rng.randrange(9)) for pair in pairs if rng.random() < share}
        for share in (0.2, 0, 1, 0.5)
    ]

    def rank(team):
        for messages in steps:
            exchange(team, messages)
        return team.all_to_all(
            {to: m for (by, to), m in steps[0].items() if by == team.rank}, bytes
        )

    came = Job(size, hosts=[r // on_host for r in range(size)]).results(rank)
    assert {(by, to): m for to in range(size) for by, m in came[to].items()} == steps[0]


@pytest.mark.parametrize(("size", "on_host", "direct"), [(5, 2, 256), (9, 3, 0), (11, 4, 0)])
def test_connecting_ahead_makes_just_the_connections_of_any_exchange(
    size, on_host, direct, monkeypatch
):
    monkeypatch.setattr(routing, "DIRECT_RANKS", direct)
    ahead, lazy = (Job(size, hosts=[r // on_host for r in range(size)]) for _ in range(2))
    ahead.results(Team.connect_ahead)
    lazy.results(to_all)
    assert all(sorted(peers(ahead, r)) == sorted(peers(lazy, r)) for r in range(size))


def test_only_ranks_that_exchange_data_connect_and_only_once():
    job = Job(6)
    job.results(lambda team: [exchange(team, {(0, 3): b"a", (4, 0): b"b"}) for _ in range(2)])
    assert [sorted(peers(job, rank)) for rank in range(6)] == [[3, 4], [], [], [0], [0], []]


def test_in_a_large_job_a_rank_connects_to_its_host_and_one_rank_of_each_other(monkeypatch):
    monkeypatch.setattr(routing, "DIRECT_RANKS", 8)
    job = Job(12, hosts=[rank // 4 for rank in range(12)])
    job.results(to_all)
    assert sorted(peers(job, 5)) == [1, 4, 6, 7, 9]


@pytest.mark.parametrize("on_host", [1, 3, 8, 16, 4096])
@pytest.mark.parametrize("size", [257, 1000, 4096, 16384])
def test_a_row_and_a_column_have_under_a_thousand_ranks(size, on_host):
    width = routing.row_width([rank - rank % on_host for rank in range(size)])
    assert width + size / width < 600


def test_hosts_are_named_by_their_lowest_ranks():
    assert Job(4, hosts="abab").results(Team.hosts) == [[0, 1, 0, 1]] * 4
    assert Team().hosts() == [0]


@pytest.mark.parametrize("needing", [None, 3])
def test_the_early_check_connects_each_host_to_its_neighbours_if_any_rank_asks(needing):
    job = Job(5, hosts="abccd")
    job.results(lambda team: team.check_hosts(team.rank == needing))
    ring = [[1, 4], [0, 2], [1, 4], [], [0, 2]]
    assert [sorted(peers(job, rank)) for rank in range(5)] == (ring if needing else [[]] * 5)


def test_later_teams_use_the_same_connections_and_calls_side_by_side_do_not():
    job = Job(3)

    def rank(first):
        second, third = (Team(job.communicators[first.rank]) for _ in range(2))
        for team in (first, second, first):
            to_all(team)
            team.end_call()
        first.barrier()
        made = sets_made(job)
        to_all(second)
        to_all(third)
        return made

    assert job.results(rank) == [1] * 3
    assert sets_made(job) == 2


def test_after_a_failure_on_some_ranks_all_make_new_connections():
    job = Job(3)

    def rank(team):
        to_all(team)
        team.barrier()
        if team.rank == 1:
            team.abort("late")
        team.end_call()
        to_all(Team(job.communicators[team.rank]))

    job.results(rank)
    assert sets_made(job) == 2


def test_a_rank_that_cannot_connect_frees_those_that_wait_for_it():
    outcomes = Job(3, faults=[Fault(1, "fail", on="transport.connect")]).outcomes(to_all)
    assert all(isinstance(error, CheckpointError) for error in outcomes)
    assert all("injected into transport.connect on rank 1" in str(error) for error in outcomes)
