"""A checkpoint that a release wrote opens, whole, in every later one."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from specimen import KINDS, VALUES, build, pattern

import anyshard
from support.oracle import assert_same, whole
from support.ranks import run

VERSIONS = sorted(Path(__file__).parent.glob("v[0-9]*"))
TOLERANCE = {"int8": 0.01, "int4": 0.15}


def check(state, kind):
    model, optimizer = state["model"], state["optimizer"]
    assert model[0]["head"].weight is model[0]["embed"].weight
    assert_same([model[0].count, state["values"]], [torch.tensor(7), VALUES])
    assert state["scheduler"].get_last_lr() == [optimizer.param_groups[0]["lr"]] == [0.25]
    for i, parameter in enumerate(model.parameters()):
        assert_same(whole(parameter), pattern(parameter.shape, i).to(parameter.dtype))
        expected = {
            "step": torch.tensor(3.0),
            "exp_avg": -pattern(parameter.shape, i + 2),
            "exp_avg_sq": pattern(parameter.shape, i + 4),
        }
        found = {field: whole(value) for field, value in optimizer.state[parameter].items()}
        torch.testing.assert_close(found, expected, rtol=0, atol=TOLERANCE.get(kind, 0) / 2)


def _on_the_ranks_that_saved(version):
    for kind in KINDS:
        state = build(kind, sharded=True) | {"own": None, "generator": np.random.default_rng()}
        anyshard.load(version / kind, state)
        check(state, kind)
        assert_same(state["own"], {"rank": dist.get_rank(), "t": torch.arange(dist.get_rank() + 1)})
        assert state["generator"].random() == np.random.default_rng(5).random()


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_released_checkpoints_load(version):
    run(2, _on_the_ranks_that_saved, version)
    for kind in KINDS:
        for target in (kind, "sharded"):  # an fp32 model gets the masters
            state = build(target)
            anyshard.load(version / kind, state)
            check(state, kind)


def test_version_one_is_among_them():
    assert VERSIONS[0].name == "v1"
