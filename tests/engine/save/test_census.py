"""The census of random states, against masks of what each rank holds."""

import random

import numpy as np
import pytest

from anyshard.engine.save.census import take_census
from anyshard.engine.shards import EntrySpec
from anyshard.errors import StateMismatchError
from anyshard.layout import Box, Layout
from support import threads
from support.sharded import Held, State, Tensor, numbered, region, uneven, whole


def check_holders(state, census):
    names = [spec.name for group in census.groups for spec in group.specs]
    assert sorted(names) == sorted(state.stored)
    assert {spec.name for spec in census.aliases} == state.tensors.keys() - state.stored.keys()
    for group in census.groups:
        covered = np.zeros(group.shape, int)
        holds = np.zeros((state.size, *group.shape), bool)
        for box, holders in zip(group.boxes, group.holders, strict=True):
            assert holders == sorted(set(holders))
            covered[region(box)] += 1
            holds[(holders, *region(box))] = True
        assert (covered == 1).all()
        for spec in group.specs:
            tensor = state.tensors[spec.name]
            assert (spec, group.shape, group.ranks) == (tensor.spec, tensor.shape, [*tensor.held])
            assert np.array_equal(holds, [tensor.holds(rank) for rank in range(state.size)])


def single(held, kind="parameter"):
    """A state of one tensor, given each rank's part."""
    state = State(0, len(held))
    spec = EntrySpec("w", "float32", kind)
    state.tensors = {"w": Tensor(spec, held[0].layout.shape, dict(enumerate(held)))}
    return state


@pytest.mark.parametrize("seed", range(60))
def test_every_element_has_the_holders_that_it_should(seed):
    state = State(seed)
    check_holders(state, state.census())


@pytest.mark.parametrize("seed", range(8))
def test_every_rank_of_a_team_gets_that_census(seed):
    state = State(seed)
    found = threads.run(state.size, lambda team: take_census(team, state.structure(team.rank)))
    assert found == [state.census()] * state.size


@pytest.mark.parametrize("seed", range(25))
def test_a_rank_that_leaves_out_a_tensor_is_refused_exactly_if_that_leaves_a_gap(seed):
    state = State(seed, size=3)
    for tensor in state.stored.values():
        if len(tensor.held) > 1:
            before, absent = tensor.held, state.rng.choice(list(tensor.held))
            tensor.held = {rank: held for rank, held in before.items() if rank != absent}
            if np.any([tensor.holds(rank) for rank in tensor.held], axis=0).all():
                check_holders(state, state.census())
            else:
                with pytest.raises(StateMismatchError, match=f"{tensor.spec.name},.*leave a gap"):
                    state.census()
            tensor.held = before


@pytest.mark.parametrize("kind", ["parameter", "piece"])
def test_boxes_are_refused_exactly_if_they_leave_a_gap_or_are_pieces_that_overlap(kind):
    rng, shape, verdicts = random.Random(0), (3, 3), set()
    for _ in range(200):
        boxes = []
        for _ in range(rng.randint(2, 4)):
            ends = [rng.choice([(0, 3), (0, 3), (0, 1), (0, 2), (1, 3), (2, 3)]) for _ in shape]
            boxes.append(Box(tuple(a for a, _ in ends), tuple(b - a for a, b in ends)))
        state = single(
            [Held(Layout.box(shape, b), numbered(shape)[region(b)]) for b in boxes], kind
        )
        covered = np.zeros(shape, int)
        for box in set(boxes):  # equal boxes are replicas
            covered[region(box)] += 1
        problem = None
        if covered.min() == 0:
            problem = "leave a gap"
        elif covered.max() > 1 and kind == "piece":
            problem = "overlap"
        verdicts.add(problem)
        if problem is None:
            check_holders(state, state.census())
        else:
            with pytest.raises(StateMismatchError, match=problem):
                state.census()
    assert len(verdicts) == (3 if kind == "piece" else 2)


def test_pieces_may_not_overlap_though_other_tensors_that_are_sharded_alike_do():
    rng = random.Random(1)
    halves = [Held(Layout.flat((4,), a, 2), np.arange(a, a + 2)) for a in (0, 2)]
    state = single([*halves, *whole(rng, (4,), 1)])
    state.tensors["x"] = Tensor(EntrySpec("x", "float32", "piece"), (4,), state.tensors["w"].held)
    with pytest.raises(StateMismatchError, match=r"of x,.*overlap"):
        state.census()


@pytest.mark.parametrize("kind", ["parameter", "piece", "moment", "buffer", "state", "own"])
@pytest.mark.parametrize("shape, dtype", [((5,), "float32"), ((4,), "int64")])
@pytest.mark.parametrize("sharding", [whole, uneven])
def test_ranks_may_disagree_only_on_whole_tensors_that_each_can_store(kind, shape, dtype, sharding):
    first = sharding(random.Random(0), (4,), 2)[0].layout
    assert first.is_whole == (sharding is whole)
    structures = [
        [(EntrySpec("w", "float32", kind), first)],
        [(EntrySpec("w", dtype, kind), Layout.whole(shape))],
    ]
    outcomes = threads.Job(2).outcomes(lambda team: take_census(team, structures[team.rank]))
    for outcome in outcomes:
        if kind in ("parameter", "piece") or sharding is uneven:
            assert isinstance(outcome, StateMismatchError) and "disagree" in str(outcome)
        else:
            [group] = outcome.groups
            assert (group.uneven, group.shape, group.ranks) == (True, (4,), [0, 1])
