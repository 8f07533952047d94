"""A module that is cut by hand, for layouts that shard it again."""

import torch
import torch.distributed as dist
from torch import nn

import anyshard
from support import engines
from support.oracle import assert_same

_COLUMNS = [[0, 1, 2, 6], [3, 4, 5, 7]]  # fused parts of 6 and 2, on each of two ranks
_EXPERTS = [[2, 0], [1, 3]]


class _Cut(nn.Module):
    """Its loss is a sum over elements, so each rank's share trains as it does in the whole."""

    def __init__(self, seed, group=None):
        super().__init__()
        torch.manual_seed(seed)
        fused, experts = torch.randn(5, 8), [nn.Linear(3, 3) for _ in range(4)]
        if group is not None:
            rank = dist.get_rank(group)
            fused, experts = fused[:, _COLUMNS[rank]], [experts[i] for i in _EXPERTS[rank]]
        self.fused, self.experts = nn.Parameter(fused.contiguous()), nn.ModuleList(experts)
        if group is not None:
            split = anyshard.Split(1, group=group, parts=[6, 2])
            anyshard.declare(self, fused=split, experts=anyshard.Numbered(_EXPERTS[rank]))

    def forward(self, x):
        return self.fused.square().sum() + sum(expert(x).square().sum() for expert in self.experts)


def _train(state):
    for _ in range(2):
        engines.step(state, state["model"](torch.ones(1, 3)))


def check_declared(layout, mesh, options, root):
    """On every rank of a ("dp", "tp") mesh: a whole run moves in, trains on, and moves out."""
    model = _Cut(0)
    whole = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    _train(whole)
    anyshard.save(root / "whole", whole)
    options = dict(options)
    if layout == "zero-redundancy":
        state = engines.wrap(_Cut(1, mesh["tp"].get_group()), layout, options=options, **options)
    else:
        state = engines.wrap(_Cut(1, mesh["tp"].get_group()), layout, options=options)
    anyshard.load(root / "whole", state)
    anyshard.save(root / "moved", state)
    assert_same(dict(anyshard.open(root / "moved")), engines.gathered(whole))
    _train(whole), _train(state)
    anyshard.save(root / "trained", state)
    found = anyshard.open(root / "trained")
    for name, expected in engines.gathered(whole).items():
        torch.testing.assert_close(torch.tensor(found[name]), expected, msg=name)
