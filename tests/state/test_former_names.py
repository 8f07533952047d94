"""Checkpoints whose names have the attribute of a wrapper that is now looked through."""

import pytest
import torch
from torch import nn

import anyshard


def _trained(seed):
    torch.manual_seed(seed)
    model = nn.Linear(3, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(3)).pow(2).sum().backward()
    optimizer.step()
    return model, optimizer


def _within(model, *attributes):
    return nn.ModuleDict(dict.fromkeys(attributes, model))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: _within(model, "module"),
        lambda model: _within(_within(model, "module"), "module"),
        lambda model: _within(model, "_forward_module", "_original_module"),
    ],
)
def test_they_load_with_their_optimizer(tmp_path, wrap):
    (old, old_optimizer), (new, optimizer) = _trained(0), _trained(1)
    anyshard.save(tmp_path, {"model": wrap(old), "optimizer": old_optimizer})
    anyshard.load(tmp_path, {"model": new, "optimizer": optimizer})
    assert new.weight.equal(old.weight)
    assert optimizer.state[new.bias]["exp_avg"].equal(old_optimizer.state[old.bias]["exp_avg"])


def test_a_module_with_more_than_the_wrapped_one_is_no_wrapper(tmp_path):
    anyshard.save(tmp_path, {"model": _within(_trained(0)[0], "module", "other")})
    with pytest.raises(anyshard.StateMismatchError, match="no name matches"):
        anyshard.load(tmp_path, {"model": _trained(1)[0]})
