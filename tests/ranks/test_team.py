"""The collectives, and errors that leave the team usable."""

import random
import time
from dataclasses import dataclass

import numpy as np
import pytest

from anyshard.errors import CheckpointError, CorruptCheckpointError, StateMismatchError
from anyshard.ranks.team import Team
from support import threads
from support.threads import Job


@pytest.mark.parametrize("size", [1, 2, 5])
def test_collectives_agree_with_numpy(size):
    numbers = np.random.default_rng(size).integers(100, size=(size, size))

    def rank(team):
        row = numbers[team.rank].tolist()
        assert team.all_gather(row, list[int]) == numbers.tolist()
        assert team.all_reduce(row[0], int, sum, int) == numbers[:, 0].sum()
        assert team.broadcast(lambda: row, list[int]) == numbers[0].tolist()
        assert (team.any(team.rank == size - 1), team.any(False)) == (True, False)
        for sent in (numbers, numbers.T):  # twice, so that a message left over would show
            came = team.all_to_all(dict(enumerate(sent[team.rank].tolist())), int)
            assert list(came.items()) == list(enumerate(sent[:, team.rank]))
        assert team.all_to_all({}, int) == {}
        merged = team.all_gather_dicts({"all": team.rank, str(team.rank): 0}, int)
        assert merged == {"all": size - 1} | {str(r): 0 for r in range(size)}

    threads.run(size, rank)


def test_a_unique_value_is_made_once_by_the_first_rank_that_has_it():
    keys, made = [["a"], ["a", "b"], ["c", "b"], []], []

    def rank(team):
        return team.all_gather_unique(keys[team.rank], lambda k: made.append(k) or team.rank, int)

    assert threads.run(4, rank) == [{"a": 0, "b": 1, "c": 2}] * 4
    assert sorted(made) == ["a", "b", "c"]


def test_ranks_outside_to_do_not_read_the_result():
    job = Job(3)
    results = job.results(lambda team: team.all_gather(team.rank, int, to={1}))
    assert results == [[], [0, 1, 2], []]
    assert {r for r, name, args in job.calls if name == "kv.get" and "body" in str(args)} == {1}


def test_an_error_on_rank_0_reaches_a_rank_that_gathers_to_some():
    def rank(team):
        with team.together("save"):
            if team.rank == 0:
                raise CheckpointError("the disk is full")
            team.all_gather(team.rank, int, to={1})

    assert [str(error) for error in Job(2).outcomes(rank)] == ["the disk is full"] * 2


@dataclass
class Unhashable(Exception):
    pass


ERRORS = [ValueError, OSError, CheckpointError, CorruptCheckpointError, StateMismatchError]


@pytest.mark.parametrize("seed", range(25))
def test_the_first_error_is_raised_on_all_ranks_and_the_team_goes_on(seed):
    rng = random.Random(seed)
    size = rng.randint(1, 4)
    failing = rng.sample(range(size), rng.randint(1, size))
    fails = {rank: (rng.randrange(4), rng.choice(ERRORS)) for rank in failing}

    def rank(team):
        step, kind = fails.get(team.rank, (None, None))
        collectives = [team.barrier, lambda: team.all_to_all({0: 1}, int), lambda: team.any(True)]
        with pytest.raises(CheckpointError) as raised, team.together("save"), team.together():
            for number, collective in enumerate([*collectives, lambda: None]):
                if number == step:
                    raise kind(f"from {team.rank}")
                collective()
        team.end_call()
        assert team.all_to_all({team.rank: 2}, int) == {team.rank: 2}
        assert team.all_gather(team.rank, int) == list(range(size))
        return raised.type, str(raised.value)

    first = min(fails, key=lambda rank: (fails[rank][0], rank))
    kind, where = fails[first][1], f" on rank {first}" if size > 1 else ""
    expected = kind, f"from {first}"
    if not issubclass(kind, CheckpointError):
        expected = CheckpointError, f"save failed{where}: {kind.__name__}: from {first}"
    assert Job(size).results(rank) == [expected] * size


def test_only_the_failing_rank_has_the_cause():
    cause = Unhashable()

    def rank(team):
        with team.together("save"):
            if team.rank == 1:
                raise cause

    assert [error.__cause__ for error in Job(2).outcomes(rank)] == [None, cause]


def test_an_error_that_all_ranks_have_takes_no_second_round():
    def rank(team):
        with team.together("load"), team.together(), team.together():
            team.broadcast(lambda: 1 / 0, float)

    job = Job(2)
    expected = "load failed on rank 0: ZeroDivisionError: division by zero"
    assert [str(error) for error in job.outcomes(rank)] == [expected] * 2
    assert sum(name == "kv.put" and args[0].endswith("/result") for _, name, args in job.calls) == 1


def test_the_error_of_another_team_is_brought_to_the_next_round():
    def rank(team):
        with team.together("load"):
            if team.rank == 1:
                with Team().together("open"):
                    raise CorruptCheckpointError("damaged")

    assert [repr(error) for error in Job(2).outcomes(rank)] == [
        "CorruptCheckpointError('damaged')"
    ] * 2


def test_a_late_error_reaches_the_others_in_their_next_round():
    def rank(team):
        with team.together("save", meet_at_end=False):
            if team.rank == 1:
                raise CheckpointError("late")
        team.barrier()

    assert [str(error) for error in Job(3).outcomes(rank)] == ["late"] * 3


def test_different_calls_are_refused():
    def rank(team):
        with team.together(f"save(step={team.rank // 2})"):
            pass

    for error in Job(3).outcomes(rank):
        assert "save(step=0) on rank 0, but save(step=1) on rank 2" in str(error)


def test_a_value_of_the_wrong_type_is_refused():
    for error in Job(2).outcomes(lambda team: team.all_gather("one" if team.rank else 0, int)):
        assert isinstance(error, CheckpointError) and "Expected `int`" in str(error)


def test_any_rank_can_ask_for_the_next_round():
    def rank(team):
        team.barrier()
        unasked = team.round_requested(False)
        team.barrier()
        while not team.round_requested(team.rank == 2):
            time.sleep(0.001)
        team.barrier()
        return unasked, team.round_requested(False)

    assert Job(3).results(rank) == [(False, False)] * 3
