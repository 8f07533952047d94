"""Wrappers in a file's names, in the live model, or in both."""

import random

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.swa_utils import AveragedModel

import anyshard
from anyshard.interop.translate.wrappers import plain_paths
from support.oracle import assert_same
from support.ranks import run
from support.seeded import SEED


def _model(shape, chance, depth=3):
    """`shape` chooses the children, some of which are called `module`, and `chance` wrappers."""
    module = nn.Linear(2, 2) if depth == 0 or shape.random() < 0.3 else nn.Module()
    for name in shape.sample(["module", "a", "b"], shape.randint(1, 2) if depth else 0):
        module.add_module(name, _model(shape, chance, depth - 1))
    while chance.random() < 0.35:
        module = nn.DataParallel(module)
    return module


def test_random_models_with_children_called_module(tmp_path):
    for seed in range(SEED, SEED + 40):
        chance = random.Random(seed + 1)
        old, new = (_model(random.Random(seed), chance) for _ in range(2))
        torch.save(old.state_dict(), tmp_path / "a.pt")
        anyshard.load(tmp_path / "a.pt", {"model": new})
        assert_same(list(new.parameters()), list(old.parameters()))


def _wrapped(kinds):
    from lightning.fabric import Fabric
    from torch.distributed.fsdp import FullyShardedDataParallel

    wrappers = {
        "plain": lambda module: module,
        "ddp": nn.parallel.DistributedDataParallel,
        "compile": torch.compile,
        "checkpoint": checkpoint_wrapper,
        "fabric": Fabric(accelerator="cpu", devices=1).setup_module,
        "fsdp": lambda module: FullyShardedDataParallel(
            module, device_id=torch.device("cpu"), use_orig_params=True
        ),
    }
    outer, inner = (wrappers[kind] for kind in kinds)
    first, last = nn.Linear(2, 3), nn.Linear(3, 2)
    model = outer(nn.Sequential(inner(nn.Sequential(first)), last))
    return {"model": model, "optimizer": torch.optim.Adam(model.named_parameters())}


def _each_into_each(folder):
    kinds = ["ddp", "compile", "checkpoint", "fabric", "fsdp"]
    pairs = [("plain", "plain"), *zip(kinds, kinds[1:] + kinds[:1], strict=True)]
    for saved in pairs:
        old = _wrapped(saved)
        for parameter in old["model"].parameters():
            parameter.grad = torch.rand_like(parameter)
        old["optimizer"].step()
        # Some wrappers hide from `state_dict`, but not from `named_parameters`.
        for weights in (old["model"].state_dict(), dict(old["model"].named_parameters())):
            file = {"model": weights, "optimizer": old["optimizer"].state_dict()}
            torch.save(file, folder / "a.pt")
            for live in pairs[:4]:
                anyshard.load(folder / "a.pt", new := _wrapped(live))
                assert_same(list(new["model"].parameters()), list(old["model"].parameters()))
                assert_same(new["optimizer"].state_dict()["state"], file["optimizer"]["state"])


@pytest.mark.lightning
def test_real_wrappers_at_two_depths(tmp_path):
    run(1, _each_into_each, tmp_path)


@pytest.mark.parametrize("nested", [False, True])
def test_averaged_models(nested, tmp_path):
    def build(*wrappers):
        module = nn.Sequential(nn.Linear(2, 2))
        for wrap in wrappers:
            module = wrap(module)
        return nn.ModuleDict({"ema": module, "head": nn.Linear(2, 1)}) if nested else module

    old, count = build(nn.DataParallel, AveragedModel), "ema." * nested + "n_averaged"
    old.get_buffer(count).fill_(7)
    torch.save(old.state_dict(), tmp_path / "averaged.pt")
    for new in (build(), build(AveragedModel)):
        anyshard.load(tmp_path / "averaged.pt", {"model": new})
        assert_same(list(new.parameters()), list(old.parameters()))
    assert new.get_buffer(count) == 7

    torch.save((plain := build()).state_dict(), tmp_path / "plain.pt")
    report = anyshard.load(tmp_path / "plain.pt", {"model": new}, strict=False)
    assert report.missing == [f"model/{count}"]
    assert_same(list(new.parameters()), list(plain.parameters()))


@pytest.mark.parametrize(
    ("saved", "live", "expected"),
    [
        ("module.w module.module.w", "w module.w", "w module.w"),
        ("module.w", "w module.w", "module.w"),
        ("a.module.w a.v", "a.w a.v", "a.module.w a.v"),  # a wrapper has nothing of its own
        ("module.a.module.w", None, "a.module.w"),
        ("submodule.w my_orig_mod.w", "w", "submodule.w my_orig_mod.w"),
        ("module", "w", "module"),
    ],
)
def test_what_is_taken_for_a_wrapper(saved, live, expected):
    assert list(plain_paths(saved.split(), live and live.split()).values()) == expected.split()
