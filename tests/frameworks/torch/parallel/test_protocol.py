"""A library that anyshard has never heard of takes one `Parallelism`, and no other change."""

import pytest
import torch
from torch import nn

import anyshard
from anyshard.frameworks.torch import FRAMEWORK, parallel, tensors
from anyshard.frameworks.torch.parallel import KnownClass, Parallelism
from anyshard.frameworks.torch.parallel.flat import FlatBuffer, FlatMember, FlatOptimizer, FlatShard
from anyshard.layout import Layout
from support.oracle import assert_same

PADDING = 3


class Boosted(nn.Module):
    """A model's wrapper, which keeps a flat and padded fp32 master of each parameter."""

    def __init__(self, model):
        super().__init__()
        self.wrapped = model
        flat = {id(p): p.detach().float().flatten() for p in model.parameters()}
        self.masters = {key: nn.functional.pad(t, (0, PADDING)) for key, t in flat.items()}


class BoostedOptimizer:
    """Steps the masters. It derives from none of torch's classes."""

    def __init__(self, model):
        self.parameters, self.masters = list(model.parameters()), model.masters
        self.inner = torch.optim.AdamW(self.masters.values(), lr=0.1)

    @torch.no_grad()
    def step(self):
        for p in self.parameters:
            self.masters[id(p)].grad = nn.functional.pad(p.grad.float().flatten(), (0, PADDING))
        self.inner.step()
        for p in self.parameters:
            p.copy_(self.masters[id(p)][:-PADDING].view_as(p))
            p.grad = None


class Booster(Parallelism):
    libraries = (__name__.partition(".")[0],)
    classes = (
        KnownClass(__name__, "Boosted", "module", inner="wrapped", label="Booster"),
        KnownClass(__name__, "BoostedOptimizer", "optimizer"),
    )

    def __init__(self, name):
        super().__init__(name)
        self._masters = {}

    def enter(self, module):
        self._masters |= module.masters

    def describe(self, owner, tensor, path):
        if (master := self._masters.get(id(tensor))) is None:
            return None
        shard = FlatShard(FlatBuffer(master), 0, Layout.flat(tuple(tensor.shape), 0, len(master)))
        member = FlatMember(path, id(tensor), tensor, tensors.local_of(tensor, path), shard)
        member.master = shard.cut(shard.buffer.local(path))
        return member

    @classmethod
    def optimizer_view(cls, optimizer, inner):
        if not isinstance(optimizer, BoostedOptimizer):
            return inner(optimizer)
        return FlatOptimizer(inner(optimizer.inner), [list(optimizer.masters)])


@pytest.fixture
def booster(monkeypatch):
    listed = [Booster, *parallel.implementations()]
    monkeypatch.setattr(parallel, "implementations", lambda: listed)
    monkeypatch.setattr(FRAMEWORK, "libraries", FRAMEWORK.libraries | set(Booster.libraries))


def _boosted(seed):
    torch.manual_seed(seed)
    model = Boosted(nn.Linear(4, 3, dtype=torch.bfloat16))
    return {"model": model, "optimizer": BoostedOptimizer(model)}


def _train(state):
    for _ in range(3):
        state["model"].wrapped(torch.ones(4, dtype=torch.bfloat16)).square().sum().backward()
        state["optimizer"].step()
    return list(state["model"].masters.values())


def test_a_new_parallelism_resumes_exactly_and_loads_into_a_plain_model(booster, tmp_path):
    state, resumed = _boosted(0), _boosted(1)
    master = _train(state)[0]
    anyshard.save(tmp_path, state)

    model = nn.Linear(4, 3)
    optimizer = torch.optim.AdamW(model.parameters())
    anyshard.load(tmp_path, {"model": model, "optimizer": optimizer})
    moment = state["optimizer"].inner.state[master]["exp_avg"]
    assert_same(model.weight.detach(), master[:-PADDING].view(3, 4))
    assert_same(optimizer.state[model.weight]["exp_avg"], moment[:-PADDING].view(3, 4))

    anyshard.load(tmp_path, resumed)
    assert all(map(torch.equal, _train(resumed), _train(state)))
