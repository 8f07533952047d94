"""Experts return under their global numbers, and travel only to the ranks that hold them."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyshard
from anyshard.frameworks.torch.communicator import GlooTransport
from support.oracle import assert_same, gathered
from support.ranks import run

IDLE = 2  # the expert that no token is routed to
BLOCK = 1 << 20  # of a checksum


def listed(numbers, seed, declared=True):
    model = nn.ModuleDict({"experts": nn.ModuleList()})
    for number in numbers:
        torch.manual_seed(seed + number)
        model["experts"].append(nn.Linear(3, 3))
    if declared:
        anyshard.declare(model, experts=anyshard.Numbered(numbers))
    optimizer = torch.optim.AdamW([{"params": model.parameters()}])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def routed(numbers):
    """Each expert takes another number of steps."""
    state = listed(numbers, seed=0)
    for step in range(4):
        for number, expert in zip(numbers, state["model"]["experts"], strict=True):
            if number != IDLE and step <= number:
                expert(torch.ones(3)).square().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
    return state


def _save(path):
    anyshard.save(path, routed([[0, 1], [2, 3]][dist.get_rank()]))


def _load(path):
    numbers = [[3, 0, 1], [], [2]][dist.get_rank()]
    state, expected = listed(numbers, seed=9), routed(numbers)
    anyshard.load(path, state)
    assert_same(*(gathered(s["model"], s["optimizer"]) for s in (state, expected)))
    assert state["scheduler"].last_epoch == 4
    with pytest.raises(anyshard.StateMismatchError, match=r"state lacks model/experts\.2"):
        anyshard.load(path, listed([0, 1], seed=9, declared=False))


def test_each_expert_keeps_its_own_state_or_its_lack_of_one(tmp_path):
    run(2, _save, tmp_path)
    whole = routed([0, 1, 2, 3])
    assert_same(dict(anyshard.open(tmp_path)), gathered(whole["model"], whole["optimizer"]))
    assert not any(f"optimizer/model/experts.{IDLE}." in name for name in anyshard.open(tmp_path))
    run(3, _load, tmp_path)


def _plateau(path):
    def build(best):
        state = listed([dist.get_rank()], seed=0)
        state["model"]["router"] = nn.Linear(1, 1, bias=False)
        nn.init.ones_(state["model"]["router"].weight)
        state["optimizer"] = torch.optim.SGD(state["model"].parameters())
        state["scheduler"] = torch.optim.lr_scheduler.ReduceLROnPlateau(state["optimizer"])
        state["scheduler"].step(best)
        return state

    anyshard.save(path, build(best=dist.get_rank()))
    anyshard.load(path, state := build(best=9))
    return state["scheduler"].best


def test_a_schedule_that_follows_each_ranks_own_loss_returns_to_it(tmp_path):
    assert run(2, _plateau, tmp_path) == [0, 1]


def _bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def _expert(number):
    return torch.full((1100, 1000), number + 1.0)


def _measure(path, stacked):
    """Two replicas of two ranks with three experts each."""
    pair, _ = dist.new_subgroups(2)
    numbers = range(3 * pair.rank(), 3 * pair.rank() + 3)
    model = nn.Module()
    if stacked:
        model.experts = nn.Parameter(torch.empty(3, 1100, 1000))
    else:
        model.experts = nn.ModuleList(nn.Linear(1000, 1100, bias=False) for _ in numbers)
    layout = anyshard.Split(0, group=pair) if stacked else anyshard.Numbered(numbers)
    anyshard.declare(model, experts=layout)
    received, receive = [], GlooTransport.receive

    def counted(self, peer, into):
        received.append(into.nbytes)
        return receive(self, peer, into)

    GlooTransport.receive = counted
    anyshard.load(path, {"model": model}, share_reads=True)  # imports count as reading too
    traffic = {}
    for share in (False, True):
        for parameter in model.parameters():
            parameter.data.zero_()
        received.clear()
        before = _bytes_read()
        anyshard.load(path, {"model": model}, share_reads=share)
        traffic[share] = _bytes_read() - before, sum(received)
        held = model.experts if stacked else [expert.weight for expert in model.experts]
        assert all(torch.equal(t, _expert(n)) for t, n in zip(held, numbers, strict=True))
    return traffic


@pytest.mark.parametrize("stacked", [False, True])
def test_no_rank_reads_or_receives_the_experts_of_another(stacked, tmp_path):
    model = nn.Module()
    if stacked:
        model.experts = nn.Parameter(torch.stack([_expert(n) for n in range(6)]))
    else:
        model.experts = nn.ModuleList(nn.Linear(1000, 1100, bias=False) for _ in range(6))
        for number, expert in enumerate(model.experts):
            expert.weight.data = _expert(number)
    anyshard.save(tmp_path, {"model": model})
    own, edges = 3 * _expert(0).nbytes, BLOCK * stacked + 100_000  # and metadata
    ranks = run(4, _measure, tmp_path, stacked)
    for traffic in ranks:
        assert own <= sum(traffic[False]) <= own + edges
        assert own <= sum(traffic[True]) <= own + edges
    assert sum(traffic[True][0] for traffic in ranks) <= 1.1 * 2 * own
