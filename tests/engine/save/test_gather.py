"""The weight exchange for random states, against the bytes of the whole weights."""

from collections import defaultdict

import numpy as np
import pytest

from anyshard.engine.save.gather import gather_weights, needs_transport, plan_rounds
from anyshard.engine.save.plan import make_plan
from anyshard.engine.save.stage import Stager
from anyshard.engine.shards import EntrySpec
from anyshard.layout import Layout
from support import threads
from support.sharded import WINDOW_BYTES, Held, State, Tensor, region, shrink_limits


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    shrink_limits(monkeypatch)


@pytest.mark.parametrize("seed", range(60))
def test_sends_and_receives_pair_up_and_no_round_can_deadlock(seed):
    state = State(seed)
    files = make_plan(state.census(), state.per_rank, 0, single_file=seed % 5 == 0).files
    schedules = [plan_rounds(files, rank) for rank in range(state.size)]
    sends, receives = defaultdict(list), defaultdict(list)  # by pair: (round, copies), in order
    for rank, rounds in enumerate(schedules):
        for number, current in enumerate(rounds):
            arriving = [copy for copies in current.incoming.values() for copy in copies]
            assert sum(copy.nbytes for copy in arriving) == current.size <= WINDOW_BYTES
            for peer, copies in current.outgoing.items():
                assert all(
                    state.tensors[c.name].holds(rank)[region(c.place.box)].all() for c in copies
                )
                sends[rank, peer].append((number, copies))
            for peer, copies in current.incoming.items():
                if peer != rank:
                    receives[peer, rank].append((number, copies))
    assert sends.keys() == receives.keys()
    assert needs_transport(files) == bool(sends)

    # A rank leaves a round once its peers are in the rounds that have the other halves.
    needs = defaultdict(list)
    for (sender, receiver), sent in sends.items():
        for (i, ours), (j, theirs) in zip(sent, receives[sender, receiver], strict=True):
            assert ours == theirs
            needs[sender, i].append((receiver, j))
            needs[receiver, j].append((sender, i))
    at = [0] * state.size
    while unfinished := [r for r, rounds in enumerate(schedules) if at[r] < len(rounds)]:
        free = [r for r in unfinished if all(at[peer] >= n for peer, n in needs[r, at[r]])]
        assert free, "deadlock"
        at[free[0]] += 1


def check_windows(state, budget=None):
    def rank(team):
        staged = Stager(budget).stage(team, state.request(team.rank))
        assert staged.per_rank == state.per_rank
        files = staged.plan.files
        if needs_transport(files):
            team.connect()
        windows = gather_weights(plan_rounds(files, team.rank), staged.snapshot, team)
        found = team.call(lambda: [window.tobytes() for window in windows], "gathering")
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


def test_one_rank_may_supply_more_in_a_round_than_its_outbox_holds():
    state, length = State(0, size=6), 10 * WINDOW_BYTES
    lengths = [length, 0, 0, 0, 0, 0]
    held = {r: Held(Layout.flat((length,), 0, n), np.arange(n)) for r, n in enumerate(lengths)}
    specs = [EntrySpec(f"model/{key}", "uint8", "parameter", key=key) for key in "abcdef"]
    state.tensors = {spec.name: Tensor(spec, (length,), held) for spec in specs}
    check_windows(state)
