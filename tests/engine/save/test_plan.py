"""The save plans of random states, against masks of what each rank holds."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from anyshard.engine.save.plan import make_plan
from anyshard.layout import Box
from support.sharded import FILE_BYTES, State, region, shrink_limits

pytestmark = pytest.mark.parametrize("seed", range(40))


@pytest.fixture
def planned(seed, monkeypatch):
    """A state and each rank's plan. Every fifth has one model file."""
    if seed % 4:
        shrink_limits(monkeypatch)
    state = State(seed)
    census, single_file = state.census(), seed % 5 == 0
    return state, [make_plan(census, state.per_rank, r, single_file) for r in range(state.size)]


def test_all_ranks_derive_the_same_plan(planned, seed):
    state, plans = planned

    def common(plan):  # only its writer knows a state file's shards
        return replace(plan, rank=0, files=[replace(file, shards=[]) for file in plan.files])

    first = plans[0]
    assert all(common(plan) == common(first) for plan in plans)
    assert len({file.stem for file in first.files}) == len(first.files)
    assert [file.writer for file in first.files[: state.size]] == list(range(state.size))
    assert list(first.tensors) == sorted(state.tensors)
    for name, entry in first.tensors.items():
        tensor = state.tensors[name]
        assert (entry.dtype, entry.shape) == (tensor.spec.dtype, tensor.shape)
        assert entry.alias == tensor.spec.alias
    model_files = [file for file in first.files if file.weights]
    if seed % 5 == 0:
        assert len(model_files) == 1
    elif seed % 4:
        for file in model_files:
            assert len(file.weights) == 1 or sum(w.nbytes for w in file.weights) <= FILE_BYTES


def test_every_element_is_written_once_by_a_holder_and_where_the_manifest_says(planned):
    state, plans = planned
    written = {name: np.zeros(tensor.shape, int) for name, tensor in state.stored.items()}
    copies, places = defaultdict(list), defaultdict(set)
    for rank, plan in enumerate(plans):
        for file, shard in plan.provided_shards():
            tensor = state.stored[shard.name]
            assert file.weights or file.writer == rank
            assert tensor.spec.frozen or not file.frozen  # or a later save would keep old values
            if shard.box is None:
                copies[shard.name].append(rank)
                continue
            assert tensor.holds(rank)[region(shard.box)].all()
            assert not tensor.per_rank or rank == min(tensor.held)
            written[shard.name][region(shard.box)] += 1
            places[shard.name].add(
                (file.stem, Box.whole(tensor.shape) if file.weights else shard.box)
            )
        for file in plan.files:
            assert len({shard.key for shard in file.shards}) == len(file.shards)

    plan = plans[0]
    for name, tensor in state.stored.items():
        entry = plan.tensors[name]
        assert entry.key == tensor.spec.key
        if tensor.per_rank:
            assert copies[name] == plan.rank_sets[entry.ranks] == list(tensor.held)
        else:
            assert not copies[name] and entry.ranks is None
        if tensor.per_rank and tensor.spec.key is None:
            assert not written[name].any() and entry.cut is None
            continue
        assert (written[name] == 1).all()
        cut = [(plan.files[s.file].stem, Box(s.offset, s.shape)) for s in plan.cuts[entry.cut]]
        assert sorted(place for place in cut if place[1].size) == sorted(places[name])
