"""Factored and 8-bit optimizer state: exact on the same layout, else right or refused by name."""

import pytest
import torch

import anyshard
from support.engine_runs import build, train
from support.engines import gathered
from support.oracle import assert_same
from support.ranks import run
from support.unusual import Blockwise, Factored, OneScale, Subclassed, every_pair, local

OPTIMIZERS = [torch.optim.Adafactor, Factored, Blockwise, OneScale, Subclassed]
WHOLE = ["ddp", "zero-redundancy"]


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_state_is_exact_on_its_own_layout_and_never_wrong_on_another(optimizer, tmp_path):
    layouts = [*WHOLE, "fsdp2", "fsdp1-full", "fsdp1-full-orig"]
    if optimizer is torch.optim.Adafactor:
        layouts.remove("fsdp2")  # it cannot step DTensors
    outcomes = run(2, every_pair, optimizer, layouts, tmp_path)[0]
    assert {outcomes[a, b] for a in WHOLE for b in WHOLE} == {"loaded"}
    assert outcomes["fsdp1-full", "ddp"] == outcomes["ddp", "fsdp1-full-orig"] == "refused"
    if optimizer is Factored:
        assert outcomes["fsdp2", "ddp"] == outcomes["ddp", "fsdp2"] == "loaded"


class OnShards(torch.optim.Optimizer):
    """Keeps plain tensors for DTensor parameters, as fused kernels need."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            momentum = self.state[p].setdefault("momentum", torch.zeros_like(local(p)))
            local(p).sub_(0.01 * momentum.add_(local(p.grad)))


def _on_shards(path):
    state, resumed, whole = (build(n, len(n), OnShards) for n in ("fsdp2", "fsdp2", "single"))
    train(state, range(2))
    anyshard.save(path, state)
    anyshard.load(path, resumed)
    anyshard.load(path, whole)
    assert [list(fields) for fields in whole["optimizer"].state.values()] == [["momentum"]] * 15
    unbroken = train(state, range(2, 4))
    assert train(resumed, range(2, 4)) == unbroken
    assert train(whole, range(2, 4)) == pytest.approx(unbroken)


def test_plain_state_of_a_dtensor_stays_plain(tmp_path):
    run(2, _on_shards, tmp_path)


class Kernel(torch.optim.AdamW):
    """Stands in for DeepSpeed's fused Adam, which counts its steps in ints and needs compiling."""

    def step(self):
        raise NotImplementedError

    step.__module__ = "deepspeed.ops.adam"


def test_steps_take_the_type_that_the_optimizer_counts_in(tmp_path):
    state, fused, back = build("single"), build("single", 1, Kernel), build("single", 2)
    train(state, range(3))
    anyshard.save(tmp_path / "tensors", state)
    anyshard.load(tmp_path / "tensors", fused)
    assert_same(gathered(fused)["optimizer/model/gate.bias/step"], 3)
    anyshard.save(tmp_path / "ints", fused)
    anyshard.load(tmp_path / "ints", back)
    assert_same(gathered(back), gathered(state))
