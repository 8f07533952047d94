"""Overlap, the memory budget, the prepared first save, and frozen weights."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import anyshard
from anyshard.engine.save import snapshot, stage
from support.models import build, train
from support.oracle import assert_same, gathered
from support.ranks import run


def _train_and_save(root, **options):
    take_rest = snapshot.Snapshot.take_rest
    snapshot.Snapshot.take_rest = lambda self: (time.sleep(0.2), take_rest(self))
    state, expected, losses = build("fsdp2"), {}, []
    with anyshard.Checkpointer(root, **options) as checkpoints:
        for step in range(3):
            expected[step] = gathered(state["model"], state["optimizer"])
            checkpoints.save(step, state)
            state["model"].scale.mul_(1.5)
            losses += train(state)
        staged_bytes = checkpoints._saver.stager.staged.snapshot.nbytes
    return expected, losses, staged_bytes


def test_overlap_and_a_budget_change_nothing_that_is_saved_or_trained(tmp_path):
    results = {}
    for name, options in {
        "plain": {},
        "overlap": {"overlap": True},
        "budget": {"memory": 500},
    }.items():
        expected, losses, staged_bytes = results[name] = run(
            2, _train_and_save, tmp_path / name, **options
        )[0]
        assert losses == results["plain"][1]
        for step, state in expected.items():
            assert_same(dict(anyshard.open(tmp_path / name / f"checkpoint-{step}")), state)
    assert staged_bytes <= 500 + 4096 < results["plain"][2] + 4096


@pytest.fixture
def gate(monkeypatch):
    opened, take_rest = threading.Event(), snapshot.Snapshot.take_rest
    monkeypatch.setattr(snapshot.Snapshot, "take_rest", lambda s: opened.wait(60) and take_rest(s))
    return opened


@pytest.mark.parametrize("what", ["parameter", "moment", "rebound"])
def test_overlap_and_changes_outside_the_step(what, gate, tmp_path):
    state = build()
    train(state)
    weight, expected = state["model"].gate.weight, gathered(state["model"], state["optimizer"])
    with anyshard.Checkpointer(tmp_path, overlap=True) as checkpoints:
        future = checkpoints.save(1, state)
        if what == "rebound":
            weight.data = weight.data + 1
        else:
            changed = weight if what == "parameter" else state["optimizer"].state[weight]["exp_avg"]
            changed.detach().add_(1)
        gate.set()
        if what == "rebound":
            assert_same(dict(anyshard.open(future.result())), expected)
        else:
            assert "gate.weight" in str(future.exception())
            assert checkpoints.steps() == []
        train(state)  # the step is not held for ever


def test_overlap_copies_at_once_what_a_forward_or_an_average_changes(gate, tmp_path):
    model, average = nn.Embedding(4, 4, max_norm=0.1), nn.Linear(2, 2).requires_grad_(False)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "average": average}
    expected = [model.weight.clone(), average.weight.clone()]
    with anyshard.Checkpointer(tmp_path, overlap=True) as checkpoints:
        checkpoints.save(1, state)
        model(torch.arange(4))
        average.weight.data.add_(1)
        gate.set()
    saved = anyshard.open(tmp_path)
    assert_same([saved["model/weight"], saved["average/weight"]], expected)


def _first_save(root, stepping):
    threads, make_plan = [], stage.make_plan
    stage.make_plan = lambda *args: (
        threads.append(threading.current_thread().name) or make_plan(*args)
    )
    torch.manual_seed(0)
    model = nn.Linear(3, 3)
    state = {
        "model": model,
        "optimizer": torch.optim.Adam(model.parameters()),
        "rng": anyshard.RNG(),
    }
    with anyshard.Checkpointer(root, timeout=60) as checkpoints:
        checkpoints.restore(state)
        if dist.get_rank() in stepping:
            model(torch.ones(3)).sum().backward() if len(stepping) == 2 else None
            state["optimizer"].step()
        checkpoints.save(1, state)
    return threads


def test_the_first_save_is_planned_in_the_background(tmp_path):
    assert run(2, _first_save, tmp_path / "a", [0, 1]) == [["anyshard-warmup"]] * 2
    assert run(2, _first_save, tmp_path / "b", [1], deadline=40) == [["MainThread"]] * 2


def _frozen(root):
    torch.manual_seed(0)
    model = fully_shard(nn.Sequential(nn.Linear(800, 801).requires_grad_(False), nn.Linear(3, 3)))
    state, expected = {"model": model, "reference": nn.Linear(9, 9).requires_grad_(False)}, {}
    for step in range(1, 6):
        model[1].weight.data.add_(1)
        if step == 3:
            model[0].weight.data.to_local()[0, 0] += dist.get_rank()
        if step == 5 and dist.get_rank() == 0:
            with max(root.glob("checkpoint-4/model-*"), key=lambda p: p.stat().st_size).open(
                "r+b"
            ) as file:
                file.seek(50_000)
                file.write(b"rot")
        with anyshard.Checkpointer(root) as checkpoints:
            checkpoints.save(step, state)
        expected[step] = gathered(model)
    return expected


def test_frozen_weights_are_linked_while_they_are_the_same_and_sound(tmp_path):
    expected = run(2, _frozen, tmp_path)[0]
    largest = [
        max(tmp_path.glob(f"checkpoint-{step}/model-*"), key=lambda path: path.stat().st_size)
        for step in expected
    ]
    inodes = [path.stat().st_ino for path in largest]
    assert [inodes.index(inode) for inode in inodes] == [0, 0, 2, 2, 4]
    for step in (1, 2, 5):
        saved = anyshard.open(tmp_path / f"checkpoint-{step}")
        assert_same({name: saved[name] for name in expected[step]}, expected[step])
