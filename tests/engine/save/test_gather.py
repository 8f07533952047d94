"""The weight exchange for random states, against the bytes of the whole weights."""

from collections import deque
from itertools import chain
from unittest import mock

import numpy as np
import pytest

from anyshard.engine.save import gather, plan, schedule
from anyshard.engine.save.gather import GatherPlan, gather_weights
from anyshard.engine.save.plan import make_plan
from anyshard.engine.save.snapshot import Snapshot
from anyshard.engine.save.stage import Stager
from anyshard.engine.shards import EntrySpec, MappedBox
from anyshard.layout import Box, Layout
from anyshard.layout.strided import StridedBox
from support import threads
from support.sharded import WINDOW_BYTES, Held, State, Tensor, padded, region, shrink_limits


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    shrink_limits(monkeypatch)


@pytest.mark.parametrize("seed", range(60))
def test_every_rank_sends_what_the_schedule_says_and_stays_within_its_bounds(seed):
    state = State(seed)
    files = make_plan(state.census(), state.per_rank, 0, single_file=seed % 5 == 0).files
    plans = [GatherPlan(files, rank, state.size) for rank in range(state.size)]
    steps = list(schedule.steps_backwards(files, state.size))[::-1]
    fetched = [set() for _ in plans]
    for step, *sides in zip(steps, *(one.steps for one in plans), strict=True):
        traffic = np.zeros((state.size, state.size), int)
        for rank, side in enumerate(sides):
            for writer, boxes in side.outgoing.items():
                for part, box in boxes:
                    assert state.tensors[part.entry.spec.name].holds(rank)[region(box)].all()
                    traffic[rank, writer] += box.size * part.width
            fetched[rank].update(side.fetches)
            assert len(fetched[rank]) <= schedule.MOST_FETCHED
            fetched[rank].difference_update(side.writes)
        assert not traffic.diagonal().any()
        assert (traffic.sum(axis=1) == step.sent).all()
        assert (traffic.sum(axis=0) == step.received).all()
        assert max(*step.sent, *step.received) <= schedule.FETCHES_IN_STEP * WINDOW_BYTES
        assert {side.exchanges for side in sides} == {traffic.any()}
    assert not any(fetched)


def written_late(windows):
    """Each window's bytes, as a writer with three in flight reads them."""
    found, in_flight = [], deque()
    for window in chain(windows, [None] * 3):
        in_flight.append(window)
        if len(in_flight) > 3 and (oldest := in_flight.popleft()):
            found.append(oldest.data.tobytes())
            oldest.release()
    return found


def check_windows(state, budget=None):
    def rank(team):
        staged = Stager(budget).stage(team, state.request(team.rank))
        assert staged.per_rank == state.per_rank
        files = staged.plan.files
        team.connect()
        windows = gather_weights(GatherPlan(files, team.rank, team.size), staged.snapshot, team)
        found = team.call(lambda: written_late(windows), "gathering")
        assert all(len(window) <= WINDOW_BYTES for window in found)
        mine = [w for file in files if file.writer == team.rank for w in file.weights]
        names = [entry.spec.name for weight in mine for entry, _ in weight.parts]
        assert b"".join(found) == b"".join(state.tensors[n].values().tobytes() for n in names)
        return names

    gathered = [name for names in threads.run(state.size, rank) for name in names]
    assert sorted(gathered) == sorted(n for n, t in state.stored.items() if t.spec.key is not None)


@pytest.mark.parametrize("seed", range(25))
def test_the_windows_add_up_to_the_whole_weights(seed):
    state = State(seed)
    # What exceeds the budget is read from the live state.
    check_windows(state, budget=state.rng.choice([None, None, 0, 100]))


def test_one_rank_may_supply_all_writers():
    state, length = State(0, size=6), 10 * WINDOW_BYTES
    lengths = [length, 0, 0, 0, 0, 0]
    held = {r: Held(Layout.flat((length,), 0, n), np.arange(n)) for r, n in enumerate(lengths)}
    specs = [EntrySpec(f"model/{key}", "uint8", "parameter", key=key) for key in "abcdef"]
    state.tensors = {spec.name: Tensor(spec, (length,), held) for spec in specs}
    check_windows(state)


@pytest.mark.parametrize("size, copied", [(1, 0), (2, 1 / 2), (4, 1 / 4)])
def test_rows_are_sent_and_whole_weights_are_written_without_a_copy(size, copied, monkeypatch):
    monkeypatch.setattr(plan, "MODEL_FILE_BYTES", 1 << 20)
    state, shape = State(0, size=size), (WINDOW_BYTES // 2,)
    held = dict(enumerate(padded(None, shape, size)))
    keys = [f"{number:02d}" for number in range(24)]
    specs = [EntrySpec(f"model/{key}", "uint8", "parameter", key=key) for key in keys]
    state.tensors = {spec.name: Tensor(spec, shape, held) for spec in specs}
    with mock.patch.object(Snapshot, "read", autospec=True, side_effect=Snapshot.read) as read:
        check_windows(state)
    # A writer copies its own rows into windows that also have other ranks'.
    assert sum(call.args[-1].nbytes for call in read.call_args_list) == copied * 24 * shape[0]


@pytest.mark.parametrize("zeros", [8, WINDOW_BYTES, WINDOW_BYTES + 8])
def test_a_window_may_hold_padding_alone_or_beside_a_plain_weight(zeros, monkeypatch):
    monkeypatch.setattr(gather, "PAGE", 1)  # so that any window is in step with the file
    state, box = State(0, size=1), Box.whole((WINDOW_BYTES,))
    place = StridedBox.contiguous(box)
    mapped = (MappedBox(key="a", shape=(box.size + zeros,), place=place, zeros=zeros),)
    state.tensors = {}
    for key, shape, boxes in [("a", box.shape, mapped), ("b", (8,), ())]:
        spec = EntrySpec(f"model/{key}", "uint8", "parameter", key=key, mapped=boxes)
        state.tensors[spec.name] = Tensor(spec, shape, dict(enumerate(padded(None, shape, 1))))

    def rank(team):
        staged = Stager(None).stage(team, state.request(0))
        windows = gather_weights(GatherPlan(staged.plan.files, 0, 1), staged.snapshot, team)
        return b"".join(written_late(windows))

    a, b = (tensor.values().tobytes() for tensor in state.tensors.values())
    assert threads.run(1, rank) == [a + bytes(zeros) + b]
