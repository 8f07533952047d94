"""The comparison of replicas from save to save, against the values that the ranks were given."""

import random

import numpy as np
import pytest

from anyshard.engine.save.stage import Stager
from anyshard.engine.shards import EntrySpec, LocalShard, SaveRequest, WriteItem
from anyshard.errors import StateMismatchError
from anyshard.layout import Box, Layout
from support import threads


def item(name, kind, value, layout=None):
    layout = layout or Layout.whole((3,))
    local = LocalShard(np.full(layout.local_shape, value, np.uint32), "float32", layout)
    return WriteItem(EntrySpec(name, "float32", kind), local)


def stage_each(team, states):
    """For each list of write items: the per-rank entries, and the rounds that staging took."""
    stager, found = Stager(None), []
    for items in states:
        before = team.rounds_met
        staged = stager.stage(team, SaveRequest(items=items))
        found.append((staged.per_rank, team.rounds_met - before))
    return found


@pytest.mark.parametrize("size", [2, 5])
def test_a_later_save_takes_one_round_though_buffers_and_generators_differ(size):
    def state(rank, step):
        return [
            item("weight", "parameter", step),
            item("mean", "buffer", 10 * step + rank),
            item("batches", "buffer", step),
            item("rng", "own", rank),
        ]

    for found in threads.run(size, lambda t: stage_each(t, [state(t.rank, i) for i in range(4)])):
        assert found[1:] == [({"mean", "rng"}, 1)] * 3


@pytest.mark.parametrize("seed", range(12))
def test_exactly_what_differs_at_a_save_is_stored_by_each_rank(seed):
    rng, names = random.Random(seed), "abcd"
    size = rng.randint(2, 5)
    knowers = {name: rng.sample(range(size), rng.randint(2, size)) for name in names}
    values, history = {name: dict.fromkeys(knowers[name], 0) for name in names}, []
    for _ in range(15):  # from two values, so that ranks often agree in pairs
        name = rng.choice(names)
        values = values | {name: {rank: int(rng.random() < 0.3) for rank in knowers[name]}}
        history.append(values)

    def rank(team):
        known = [name for name in names if team.rank in knowers[name]]
        states = [[item(n, "buffer", now[n][team.rank]) for n in known] for now in history]
        return [per_rank for per_rank, _ in stage_each(team, states)]

    expected = [{name for name in names if len(set(now[name].values())) > 1} for now in history]
    assert threads.run(size, rank) == [expected] * size


@pytest.mark.parametrize("drifted", [[0], [3], [5], [2, 4], [2, 3]], ids=str)
@pytest.mark.parametrize("kind, shards", [("parameter", 1), ("parameter", 2), ("moment", 2)])
def test_a_drift_at_a_later_save_is_refused_by_name(drifted, kind, shards):
    def rank(team):
        layout = Layout.box((3 * shards,), Box((3 * (team.rank % shards),), (3,)))
        others = [item("sound", kind, 0, layout), item("mean", "buffer", team.rank)]
        values = [0, 0, team.rank in drifted]
        stage_each(team, [[*others, item("drifting", kind, v, layout)] for v in values])

    for outcome in threads.Job(6).outcomes(rank):
        assert isinstance(outcome, StateMismatchError)
        assert "different values for drifting, and" in str(outcome)


@pytest.mark.parametrize("changed", range(3))
def test_a_change_of_structure_on_one_rank_is_planned_for_by_all(changed):
    def rank(team):
        stager, items = Stager(None), [item("mean", "buffer", team.rank)]
        stager.stage(team, SaveRequest(items=items))
        more = [item("new", "state", 0)] if team.rank == changed else []
        staged = stager.stage(team, SaveRequest(items=items + more))
        return list(staged.plan.tensors), staged.per_rank

    assert threads.run(3, rank) == [(["mean", "new"], {"mean"})] * 3
