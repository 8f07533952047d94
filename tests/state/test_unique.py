"""The collectives that send once what ranks have in common give what plain ones would."""

import random

import pytest

from anyshard.state import unique
from anyshard.state.packing import PackedList, PartPool
from support import threads


def names_of(rank, seed):
    """Some numbered names, and more others than a rank has parts. Rank 1 has none."""
    chance = random.Random(f"{rank} {seed}")
    names = [f"layer{i}.{kind}" for i in range(5) for kind in "qkv"]
    names += [a + b for a in "abcdefghijklm" for b in "abcdefghijklm" if seed % 2]
    return [] if rank == 1 else chance.sample(names, len(names) * 2 // 3)


def test_the_reducer_gets_each_key_once_from_its_lowest_rank():
    keys = [[], [b"a", b"b"], [b"c", b"a"], [b"c"]]

    def run(team):
        parts = {key: f"{key.decode()}{team.rank}" for key in keys[team.rank]}
        return unique.reduce_unique(team, parts, str, " ".join, str)

    assert threads.run(4, run) == ["a1 b1 c2"] * 4


@pytest.mark.parametrize("seed", range(4))
def test_unions_and_bitmaps(seed):
    lowest = {name: rank for rank in (3, 2, 1, 0) for name in names_of(rank, seed)}

    def run(team):
        mine = names_of(team.rank, seed)
        names = unique.all_gather_names(team, mine)
        assert names == sorted(lowest)
        assert unique.all_gather_named(team, dict.fromkeys(mine, team.rank), int) == lowest
        flagged = {name for rank in range(4) for name in names_of(rank, seed)[:3]}
        assert unique.marked_by_any(team, names, mine[:3]) == flagged
        assert unique.marked_by_any(team, [], mine) == set()
        assert unique.first_given(team, [team.rank] * (team.rank // 2), list[int]) == [2]
        assert unique.first_given(team, [], list[int]) is None

    threads.run(4, run)


@pytest.mark.parametrize("seed", range(4))
def test_packed_lists_keep_their_order_and_repeated_names(seed):
    lists = [[(name, i) for i, name in enumerate(names_of(rank, seed) * 2)] for rank in range(3)]

    def run(team):
        pool = PartPool()
        everyones = team.all_gather(pool.pack(lists[team.rank]), PackedList)
        pool.all_gather(team)
        return [pool.unpack(packed, int) for packed in everyones]

    assert threads.run(3, run) == [lists] * 3
