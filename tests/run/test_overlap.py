"""With `overlap`, a later save returns before the ranks have met."""

import threading
from pathlib import Path

import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

import anyshard
from anyshard.engine.commit.catalog import Catalog
from anyshard.engine.commit.root import Root
from anyshard.engine.save import stage
from anyshard.run.saver import Saver, SaveTarget
from anyshard.state.options import SaveOptions
from anyshard.storage import open_store
from support import ranks as processes
from support import threads


class Run:
    """One rank's replica of a small model, which has been saved once."""

    def __init__(self, team, folder):
        self.rank, self.saver = team.rank, Saver(team)
        self.root = Root(team, Catalog(open_store(folder)))
        self.model = nn.Linear(2, 2)
        self.model.register_buffer("mean", torch.zeros(2000))
        for parameter in self.model.parameters():
            nn.init.ones_(parameter)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1)
        self.state = {"model": self.model, "optimizer": self.optimizer, "seen": [0]}
        self.save(0).result()

    def save(self, step):
        return self.saver.start(self.state, SaveOptions(overlap=True), SaveTarget(self.root, step))

    def train(self):
        self.model.mean += 1
        self.state["seen"][0] += 1
        self.model.weight.grad = torch.ones(2, 2)
        self.optimizer.step()

    def outcome(self, step):
        """Where a save's error is raised, and the error."""
        try:
            future = self.save(step)
        except anyshard.CheckpointError as error:
            return "call", str(error)
        self.optimizer.step()  # is not held for ever
        return "future", str(future.exception())


def values_of(path, rank):
    saved, plain = anyshard.open(path), {"seen": None}
    anyshard.load(path, plain, strict=False)
    own = load_file(next(Path(path).glob(f"state/rank-{rank:05d}-*.safetensors")))
    return saved["model/weight"][0, 0], own.get("model/mean", saved["model/mean"])[0], plain["seen"]


@pytest.mark.parametrize("change", ["nothing", "structure", "buffers"])
@pytest.mark.parametrize("early", [0, 1])
def test_a_rank_goes_on_before_another_has_called_and_saves_what_it_had(change, early, tmp_path):
    went_on = threading.Event()

    def rank(team):
        run = Run(team, tmp_path)
        if team.rank != early:
            assert went_on.wait(threads.PATIENT)
            if change == "structure":
                run.state["more"] = torch.ones(3)
            if change == "buffers":  # the early rank now has to write its own, whoever did before
                run.model.mean += 5
        future = run.save(1)
        run.model.mean += 1
        run.state["seen"][0] += 1
        went_on.set()
        run.train()
        return future.result()

    path, _ = threads.run(2, rank)
    assert values_of(path, early) == (1, 0, [0])
    assert values_of(path, 1 - early) == (1, 5 if change == "buffers" else 0, [0])
    assert ("more" in anyshard.open(path)) == (change == "structure")


def test_a_rank_with_too_much_to_copy_aside_waits_for_its_snapshot(monkeypatch, tmp_path):
    monkeypatch.setattr(stage, "_ASIDE_BYTES", 10_000)

    def rank(team):
        run = Run(team, tmp_path)
        if team.rank == 1:
            run.state["large"] = torch.zeros(1000)
        future = run.save(1)
        run.state.get("large", torch.zeros(1)).add_(1)
        run.train()
        return future.result()

    path, _ = threads.run(2, rank)
    assert not anyshard.open(path)["large"].any()
    assert values_of(path, 0) == values_of(path, 1) == (1, 0, [0])


@pytest.mark.parametrize(
    ("fault", "ranks", "where", "text"),
    [
        ("value", [0], "future", "bad"),
        ("value", [2], "future", "bad"),
        ("value", [0, 1, 2], "call", "bad"),
        ("drift", [1], "future", "drifted apart"),
        ("step", [1], "future", "different calls"),
        ("step and value", [1], "future", "different calls"),
    ],
)
def test_all_ranks_get_an_error_in_the_same_place(fault, ranks, where, text, tmp_path):
    def rank(team):
        run, step = Run(team, tmp_path), 1
        if team.rank in ranks:
            if "value" in fault:
                run.state["bad"] = object()
            if fault == "drift":
                run.model.weight.data += 1
            step += "step" in fault
        outcome = run.outcome(step)
        run.state.pop("bad", None)
        run.model.weight.data.fill_(1)
        for step in (3, 4):
            run.save(step).result()
        return outcome

    (outcome,) = set(threads.run(3, rank))
    assert outcome[0] == where
    assert text in outcome[1]
    assert sorted(path.name[-1] for path in tmp_path.glob("checkpoint-*")) == ["0", "3", "4"]


def _save_with_a_bad_step_on_rank_1(root):
    errors = []
    with anyshard.Checkpointer(root, overlap=True) as checkpoints:
        for bad in (-1, "1"):
            checkpoints.save(0, {"seen": 0}).result()
            future = checkpoints.save(bad if torch.distributed.get_rank() else 1, {"seen": 1})
            errors.append(str(future.exception()))
    return errors


def test_a_bad_step_on_one_rank_fails_the_futures_of_all(tmp_path):
    first, second = processes.run(2, _save_with_a_bad_step_on_rank_1, tmp_path)
    assert first == second
    assert "different calls" in first[0]
    assert "a step is a whole number" in first[1]


def test_an_error_that_one_rank_has_not_seen_is_raised_by_the_next_save_of_all(tmp_path):
    def rank(team):
        run = Run(team, tmp_path)
        run.model.weight.data += team.rank
        future = run.save(1)
        future.exception() if team.rank == 0 else future.wait()
        run.model.weight.data.fill_(1)
        return run.outcome(2), run.outcome(3)

    for (where, text), last in threads.run(2, rank):
        assert where == "call"
        assert "the save before it failed" in text
        assert last == ("future", "None")


def test_a_rank_that_never_calls_fails_the_future_and_frees_the_step(tmp_path):
    def rank(team):
        run = Run(team, tmp_path)
        if team.rank == 0:
            team.watchdog.timeout = threads.SHORT
            return run.outcome(1)

    where, text = threads.Job(2).results(rank)[0]
    assert where == "future"
    assert "made no progress" in text
