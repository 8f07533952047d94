"""A saved state dict's `_metadata` is found under the modules' names without wrappers."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from anyshard.format import values
from anyshard.ranks.team import Team
from anyshard.run.newest import read_newest
from anyshard.state.tree import build_tree


class Versioned(nn.Identity):
    _version = 7


def build(outer=lambda module: module, inner=lambda module: module):
    block = nn.ModuleDict({"norm": inner(nn.BatchNorm1d(2)), "module": Versioned()})
    return outer(nn.ModuleDict({"module": inner(block), "last": nn.Linear(2, 2)}))


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("inner", [nn.DataParallel, checkpoint_wrapper])
def test_versions_follow_their_modules(inner, keyed, tmp_path):
    saved, live = build(nn.DataParallel, inner).state_dict(), build()
    torch.save({"model": saved} if keyed else saved, tmp_path / "a.pt")
    source = read_newest(tmp_path / "a.pt", lambda source: source).fit(
        Team(), build_tree({"model": live}).outline
    )
    found = {name: values.decode(text.encode(), name) for name, text in source.modules.items()}
    assert found == {f"model/{path}": item for path, item in live.state_dict()._metadata.items()}


def test_a_plain_dict_has_none(tmp_path):
    torch.save(dict(build().state_dict()), tmp_path / "a.pt")
    assert read_newest(tmp_path / "a.pt", lambda source: source.modules) is None
