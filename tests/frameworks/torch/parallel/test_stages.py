"""Several stages on a rank, each with an optimizer and a schedule of its own."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import SplitPoint, pipeline
from torch.optim import lr_scheduler

import anyshard
from support.models import Net
from support.oracle import assert_same, gathered
from support.ranks import run

SCHEDULES = {
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 9),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "cycle": lambda o: lr_scheduler.CyclicLR(o, 1e-4, [g["lr"] for g in o.param_groups], 3),
    "sequence": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=3), lr_scheduler.CosineAnnealingLR(o, 9)], [3]
    ),
    "chain": lambda o: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ConstantLR(o), lr_scheduler.ExponentialLR(o, 0.9)]
    ),
}


def stages(cut, schedule="cosine", seed=0):
    """`cut` has the layers of each stage. Every layer has its own rate."""
    state = {"model": [], "optimizer": [], "scheduler": []}
    for numbers in cut:
        stage = nn.ModuleDict()
        for number in numbers:
            torch.manual_seed(seed + number)
            stage[str(number)] = nn.Linear(2, 2)
        groups = [
            {"params": stage[str(n)].parameters(), "lr": (1 + n + seed) / 99} for n in numbers
        ]
        state["model"].append(stage)
        state["optimizer"].append(torch.optim.AdamW(groups))
        state["scheduler"].append(SCHEDULES[schedule](state["optimizer"][-1]))
    return state


def trained(state, steps):
    for stage, optimizer, scheduler in zip(*state.values(), strict=True):
        for _ in range(steps):
            sum(layer(torch.ones(2)).square().sum() for layer in stage.values()).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return [
        (gathered(stage, optimizer), scheduler.get_last_lr())
        for stage, optimizer, scheduler in zip(*state.values(), strict=True)
    ]


def _save(root):
    for schedule in SCHEDULES:
        state = stages([[[0], [2]], [[1], [3, 4]]][dist.get_rank()], schedule)
        trained(state, 2)
        anyshard.save(root / schedule, state)


def _resume(root):
    cut = [[[4, 0]], [[3], [2]], [[1]]][dist.get_rank()]
    for schedule in SCHEDULES:
        state = stages(cut, schedule, seed=9)
        anyshard.load(root / schedule, state)
        assert_same(trained(state, 3), trained(stages(cut, schedule), 5), schedule)


def test_every_layer_keeps_its_moments_and_its_rate_when_the_stages_change(tmp_path):
    run(2, _save, tmp_path)
    run(3, _resume, tmp_path)


def test_layers_with_different_rates_cannot_share_a_group(tmp_path):
    anyshard.save(tmp_path, stages([[0], [1]]))
    (model,) = stages([[0, 1]])["model"]
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    with pytest.raises(anyshard.StateMismatchError, match="different settings"):
        anyshard.load(tmp_path, state)


def test_schedules_at_different_steps_cannot_be_joined(tmp_path):
    state = stages([[0], [1]])
    state["optimizer"][0].step()
    state["scheduler"][0].step()
    anyshard.save(tmp_path, state)
    with pytest.raises(anyshard.StateMismatchError, match="different values of last_epoch"):
        anyshard.load(tmp_path, stages([[0, 1]]))


def _ends(shared):
    first, last = (
        nn.ModuleDict({"embed": nn.Linear(2, 2)}),
        nn.ModuleDict({"head": nn.Linear(2, 2)}),
    )
    if shared:
        last["head"].weight = first["embed"].weight
    return [first, last]


def test_a_tie_between_two_stages_of_one_rank(tmp_path):
    tied, apart = _ends(shared=True), _ends(shared=False)
    anyshard.save(tmp_path / "tied", {"model": tied})
    anyshard.save(tmp_path / "apart", {"model": apart})
    with pytest.raises(anyshard.StateMismatchError, match="tied here but differ"):
        anyshard.load(tmp_path / "apart", {"model": tied})
    anyshard.load(tmp_path / "tied", {"model": apart})
    assert_same([gathered(stage) for stage in apart], [gathered(stage) for stage in tied])


def test_stages_that_the_tracer_cut(tmp_path):
    def traced(model):
        tokens, points = torch.zeros(2, 3, dtype=int), {"blocks.1": SplitPoint.BEGINNING}
        pipe = pipeline(model, (tokens,), split_spec=points)
        return [pipe.get_stage_module(i) for i in range(pipe.num_stages)]

    source, target = Net(tied=False), Net(tied=False)
    anyshard.save(tmp_path, {"model": traced(source)})
    anyshard.load(tmp_path, {"model": target})
    assert_same(gathered(target), gathered(source))
