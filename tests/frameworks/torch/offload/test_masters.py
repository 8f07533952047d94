"""Master weights, against an optimizer that is given fp32 copies of the parameters."""

import copy

import pytest
import torch

import anyshard
from support.offloading import OPTIMIZERS, SHAPES, make, parameters_of, step
from support.oracle import assert_same

FILLED = [shape for shape in SHAPES if 0 not in shape]


def pair(to, name="adamw", dtype=torch.bfloat16, **options):
    shapes = FILLED if name in ("adafactor", "muon") else SHAPES
    wide = [torch.nn.Parameter(p.detach().float()) for p in make(shapes, dtype)]
    ours = OPTIMIZERS[name](make(shapes, dtype), **options)
    return anyshard.offload(ours, to=to, master_weights=True), OPTIMIZERS[name](wide, **options)


def assert_follows(ours, wide):
    saved, narrow = ours.state_dict(), parameters_of(ours)
    assert_same(list(saved.pop("master_weights").values()), [p.data for p in parameters_of(wide)])
    assert_same(saved, wide.state_dict())
    assert_same(narrow, [p.to(narrow[0].dtype) for p in parameters_of(wide)])


def step_both(ours, wide, *seeds):
    step(ours, *seeds)
    step(wide, *seeds, rounded=parameters_of(ours)[0].dtype)
    assert_follows(ours, wide)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_masters_train_as_fp32_does(name, dtype, to):
    step_both(*pair(to, name, dtype), 0, 1, 2)


def test_masters_survive_reload_and_another_offload(to):
    ours, wide = pair(to)
    step_both(ours, wide, 0)
    step_both(anyshard.reload(ours), wide, 1, 2)
    step_both(anyshard.offload(ours, to=to), wide, 3)


def test_masters_are_added_in_the_middle_of_a_run(to):
    ours = OPTIMIZERS["adamw"](make(dtype=torch.bfloat16))
    step(ours, 1)
    wide = OPTIMIZERS["adamw"]([torch.nn.Parameter(p.data.float()) for p in parameters_of(ours)])
    wide.load_state_dict(copy.deepcopy(ours.state_dict()))
    step_both(anyshard.offload(ours, to=to, master_weights=True), wide, 2)


def test_a_new_group_gets_masters_and_other_parameters_get_none(to):
    ours, wide = pair(to)
    added = make([(800,)], torch.bfloat16, seed=3)
    ours.add_param_group({"params": added})
    wide.add_param_group({"params": [torch.nn.Parameter(added[0].data.float())]})
    step_both(ours, wide, 1, 2)
    ours.add_param_group({"params": [*make([(9,)]), torch.ones(9, dtype=torch.bfloat16)]})
    ours.step()
    assert len(ours.state_dict()["master_weights"]) == len(SHAPES) + 1


def test_weights_that_are_written_to_win_over_their_masters(to):
    ours, wide = pair(to)
    step_both(ours, wide, 1)
    for optimizer in (ours, wide):
        parameters_of(optimizer)[0].data[:5] = 100  # unseen by the version counter
    step_both(ours, wide, 2)


@pytest.mark.parametrize("optimizer_first", [True, False])
def test_a_state_dict_keeps_every_bit(optimizer_first, to):
    (ours, wide), (fresh, _) = pair(to), pair(to)
    step_both(ours, wide, 1, 2)
    saved = copy.deepcopy(ours.state_dict())
    if optimizer_first:
        fresh.load_state_dict(saved)
    with torch.no_grad():
        for mine, theirs in zip(parameters_of(fresh), parameters_of(ours), strict=True):
            mine.copy_(theirs)
    if not optimizer_first:
        fresh.load_state_dict(saved)
    step_both(fresh, wide, 4)


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_with_fp16_parameters(fused, to):
    ours, wide = pair(to, dtype=torch.float16, fused=fused)
    for optimizer in (ours, wide):
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
        for factor in (0.5, torch.inf, 2.0):
            optimizer.zero_grad()
            scaler.scale(sum(p.float().sum() for p in parameters_of(optimizer)) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 32
    assert_follows(ours, wide)
