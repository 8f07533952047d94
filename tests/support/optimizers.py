"""Optimizers with state dicts of their own, and a small job to resume them in."""

import torch
from torch import nn, optim

import anyshard
from support.oracle import assert_same

INPUT = torch.randn(8, 6, generator=torch.Generator().manual_seed(3))


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))


def job(make, seed, change=lambda model: model):
    model = change(network(seed))
    return {"model": model, "optimizer": make(list(model.parameters()))}


def advance(state, steps=3):
    """Returns the weights."""
    model, optimizer = state["model"], state["optimizer"]

    def closure():
        model.zero_grad()
        dtype = next(model.parameters()).dtype
        loss = (model(INPUT.to(dtype)) - 1).square().mean()
        loss.backward()
        return loss

    for _ in range(steps):
        if isinstance(optimizer, optim.LBFGS):
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
    return model.state_dict()


def write(state, folder, how):
    """`how` is "anyshard" or "torch". Returns the path to load."""
    if how == "anyshard":
        return anyshard.save(folder / "saved", state)
    torch.save({key: value.state_dict() for key, value in state.items()}, folder / "saved.pt")
    return folder / "saved.pt"


def check_resume(make, folder, how, change=lambda model: model):
    """A resumed run equals an unbroken one. Returns both states."""
    unbroken, resumed = job(make, 0, change), job(make, 1, change)
    advance(unbroken)
    anyshard.load(write(unbroken, folder, how), resumed)
    assert_same(advance(resumed), advance(unbroken))
    return unbroken, resumed


class Boxing(optim.AdamW):
    """Wraps each parameter's fields, and keeps the size of its steps under a key of its own."""

    def __init__(self, parameters, **settings):
        super().__init__(parameters, **settings)
        self.calls, self.scale = [], 1.0

    def step(self, closure=None):
        self.scale *= 0.9
        self.param_groups[0]["lr"] = 0.01 * self.scale
        super().step()

    def state_dict(self):
        self.calls.append("save")
        saved = super().state_dict()
        boxed = {i: {"box": (fields,)} for i, fields in saved["state"].items()}
        return saved | {"state": boxed, "scale": self.scale}

    def load_state_dict(self, saved):
        self.calls.append("load")
        self.scale = saved["scale"]
        super().load_state_dict(
            saved | {"state": {i: s["box"][0] for i, s in saved["state"].items()}}
        )


class Averaging(optim.Optimizer):
    """Wraps an AdamW. Its state dict has a form of its own, with a list of slow weights."""

    def __init__(self, parameters):
        self.inner = optim.AdamW(parameters, lr=0.01)
        self.param_groups, self.slow = self.inner.param_groups, []

    @torch.no_grad()
    def step(self):
        self.inner.step()
        parameters = self.param_groups[0]["params"]
        self.slow = self.slow or [parameter.clone() for parameter in parameters]
        for parameter, slow in zip(parameters, self.slow, strict=True):
            parameter.copy_(slow.lerp_(parameter, 0.5))

    def state_dict(self):
        return {"fast": self.inner.state_dict(), "slow": self.slow}

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved["fast"])
        self.slow = saved["slow"]


class Anchored(optim.SGD):
    """Pulls towards the first weights, which it keeps in a dict by parameter beside a counter."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.05, momentum=0.9)

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        anchors = self.state.setdefault("anchors", {p: p.clone() for p in parameters})
        self.state["count"] = self.state.get("count", 0) + 1
        super().step()
        for parameter in parameters:
            parameter.lerp_(anchors[parameter], 0.5 / self.state["count"])


class Container(optim.Optimizer):
    """Has its state in two other optimizers, and one group of all their parameters."""

    def __init__(self, parameters):
        self.optimizers = [optim.AdamW(parameters[:2]), optim.AdamW(parameters[2:], lr=0.02)]
        super().__init__(parameters, {})

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def state_dict(self):
        return {f"part {i}": part.state_dict() for i, part in enumerate(self.optimizers)}

    def load_state_dict(self, saved):
        for i, part in enumerate(self.optimizers):
            part.load_state_dict(saved[f"part {i}"])
