"""Every optimizer of three libraries resumes exactly, wherever torch's own resume does."""

import inspect
import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import optim

import anyshard
from support.optimizers import INPUT, network
from support.oracle import assert_same
from support.ranks import run
from support.seeded import SEED

_PARTS = 8  # of pytorch_optimizer's; one runs by default
# Their state has objects of their own classes, which only a pickle could rebuild.
_PICKLED = {"Conda", "ScalableShampoo", "GaLore with a rank", "Fira with a rank"}
_PICKLED_IN_TORCHS_FILE = {"SCION", "SCIONLight"}


def _on_parameters(kind, **settings):
    return lambda model: kind(model.parameters(), **settings)


def _of_torch():
    kinds = (k for k in vars(optim).values() if isinstance(k, type) and k is not optim.Optimizer)
    makers = {k.__name__: _on_parameters(k) for k in kinds if issubclass(k, optim.Optimizer)}
    return makers | {"Muon": lambda model: optim.Muon([model[0].weight, model[2].weight])}


def _of_bitsandbytes():
    import bitsandbytes

    def make(kind, model):
        takes = inspect.signature(kind).parameters
        settings = {"lr": 0.01, "min_8bit_size": 16, "momentum": 0.9}
        return kind(model.parameters(), **{k: v for k, v in settings.items() if k in takes})

    kinds = vars(bitsandbytes.optim).items()
    return {name: partial(make, kind) for name, kind in kinds if name.endswith("8bit")}


def _of_pytorch_optimizer():
    import pytorch_optimizer

    def make(kind, model):
        takes, parameters = inspect.signature(kind).parameters, list(model.parameters())
        known = {
            "params": parameters,
            "model": model,
            "base_optimizer": optim.AdamW,
            "optimizer": optim.AdamW(parameters),
            "num_iterations": 20,
            "num_data": 8,
            "rho_scheduler": SimpleNamespace(step=lambda: 0.05),
        }
        if "use_muon" in inspect.getsource(kind):
            known["params"] = [
                {"params": parameters[::2], "use_muon": True},
                {"params": parameters[1::2], "use_muon": False},
            ]
        if kind.__name__ == "SpectralSphere":
            known["params"] = parameters[::2]
        if kind.__name__ == "GSAM":
            known["base_optimizer"] = known["optimizer"]
        needed = [n for n, p in takes.items() if p.default is p.empty and n in known]
        return kind(**{name: known[name] for name in needed})

    found = [*vars(pytorch_optimizer).values(), *pytorch_optimizer.optimizer.OPTIMIZERS.values()]
    kinds = (k for k in found if isinstance(k, type) and issubclass(k, optim.Optimizer))
    ours = (k for k in kinds if k.__module__.startswith("pytorch_optimizer."))
    projecting = {
        f"{kind.__name__} with a rank": _on_parameters(
            kind, rank=2, update_proj_gap=4, scale=1.0, projection_type="std"
        )
        for kind in (pytorch_optimizer.GaLore, pytorch_optimizer.Fira)
    }
    return {kind.__name__: partial(make, kind) for kind in ours} | projecting


def _build(make, seed):
    model = network(seed)
    return {"model": model, "optimizer": make(model)}


def _advance(state, steps):
    """Some optimizers draw random numbers, and some need a second backward pass."""
    model, optimizer = state["model"], state["optimizer"]
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(steps)
    second_order = type(optimizer).__name__ in ("AdaHessian", "SophiaH")

    @torch.enable_grad()
    def closure():
        model.zero_grad()
        loss = (model(INPUT) - 1).square().mean()
        loss.backward(create_graph=second_order)
        for parameter in model.parameters() if isinstance(optimizer, optim.SparseAdam) else ():
            parameter.grad = parameter.grad.to_sparse()
        return (None, loss) if type(optimizer).__name__ == "GSAM" else loss

    if hasattr(optimizer, "train"):
        optimizer.train()
    for _ in range(steps):
        if hasattr(optimizer, "fused_backward"):
            optimizer.fused_backward((model(INPUT) - 1).square().mean(), 0.01)
            continue
        closure()
        if "closure" in inspect.signature(optimizer.step).parameters:
            optimizer.step(closure)
        else:
            optimizer.step()
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def _is_same(actual, expected):
    try:
        assert_same(actual, expected)
    except AssertionError:
        return False
    return True


def outcomes(make, folder):
    """What torch's resume gives, and ours from our format and from torch's."""
    folder.mkdir()
    try:
        unbroken = _build(make, 0)
        _advance(unbroken, 7)
        torch.save({key: value.state_dict() for key, value in unbroken.items()}, folder / "a.pt")
    except Exception as error:
        return [f"does not run: {error!r}"]
    try:
        paths = [anyshard.save(folder / "a", unbroken), folder / "a.pt"]
    except anyshard.CheckpointError as error:
        paths = [error, folder / "a.pt"]
    expected, resumed = _advance(unbroken, 6), _build(make, 1)
    try:
        for key, saved in torch.load(folder / "a.pt", weights_only=False).items():
            resumed[key].load_state_dict(saved)
        found = ["exact" if _is_same(_advance(resumed, 6), expected) else "inexact"]
    except Exception as error:
        return [f"inexact: {error!r}"]
    for path in paths:
        try:
            if isinstance(path, Exception):
                raise path
            anyshard.load(path, resumed := _build(make, 1))
        except anyshard.CheckpointError as error:
            found.append(f"refused: {error}")
        else:
            found.append("exact" if _is_same(_advance(resumed, 6), expected) else "inexact")
    return found


def _check(makers, folder):
    found = {name: outcomes(make, folder / name) for name, make in makers.items()}
    print(*(f"{name}: {results}" for name, results in found.items()), sep="\n", flush=True)
    assert not [name for name, results in found.items() if results[0].startswith("does not run")]
    for name, (by_torch, *ours) in found.items():
        if by_torch == "exact":
            pickled = [name in _PICKLED, name in _PICKLED | _PICKLED_IN_TORCHS_FILE]
            for result, is_refused in zip(ours, pickled, strict=True):
                assert "pytorch_optimizer." in result if is_refused else result == "exact", name


def test_torchs(tmp_path):
    _check(_of_torch(), tmp_path)


@pytest.mark.bitsandbytes
def test_bitsandbytes_in_8_bits(tmp_path):
    _check(_of_bitsandbytes(), tmp_path)


def _check_part(part, folder):
    makers = sorted(_of_pytorch_optimizer().items())
    random.Random(SEED).shuffle(makers)
    _check(dict(makers[part::_PARTS]), folder)


@pytest.mark.pytorch_optimizer
@pytest.mark.parametrize(
    "part", [0, *(pytest.param(i, marks=pytest.mark.exhaustive) for i in range(1, _PARTS))]
)
def test_pytorch_optimizers(part, tmp_path):
    run(1, _check_part, part, tmp_path)  # two of them need a process group
