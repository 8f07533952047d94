"""A checkpoint that a release wrote opens, whole, in every later one."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import anyshard
from support.oracle import assert_same, whole
from support.ranks import run

from . import single_specimens as single
from .specimen import KINDS, VALUES, build, pattern

# Those with a whole set. The states of a set need nothing that version 2 added, so it has none.
VERSIONS = sorted(path.parent for path in Path(__file__).parent.glob("v[0-9]*/sharded"))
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


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_released_objects_load(version):
    def draws():
        return random.random(), np.random.random(), torch.rand(1).item()

    state = single.objects(0.0)
    anyshard.load(version / "objects", state)
    drawn = draws()
    single.seed(5)
    assert drawn == draws()
    assert_same(state["model"].state_dict(), single.objects(0.25)["model"].state_dict())
    assert next(state["data"].batches()) == [2, 3]
    assert state["packed"] == single.PACKED
    assert_same(state["sparse"].to_dense(), torch.eye(2))


def _resume(name, version, folder):
    for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[variable]
    train = getattr(single, f"with_{name}")
    unbroken, _ = train(str(folder / "unbroken"))
    resumed, steps = train(str(folder / "resumed"), str(version / name))
    assert steps == 2
    torch.testing.assert_close(resumed, unbroken)  # another machine may round otherwise


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("transformers", marks=pytest.mark.slow),
        pytest.param("lightning", marks=pytest.mark.lightning),
    ],
)
@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_the_trainers_resume_from_released_checkpoints(name, version, tmp_path):
    run(1, _resume, name, version, tmp_path, backend=None)


def test_version_one_is_among_them():
    assert VERSIONS[0].name == "v1"


@pytest.mark.parametrize("name", ["shrunk", "shrunk-masters"])
def test_released_weights_load_and_never_pass_for_more(name):
    """These are `v1/sharded` and `v1/masters-alone` after `anyshard shrink`."""
    folder = Path(__file__).parent / "v3" / name
    assert (folder / "anyshard.json").read_bytes().startswith(b'{"format":"anyshard","version":3,')
    state = build("sharded")
    anyshard.load(folder, {"model": state["model"]})
    for i, parameter in enumerate(state["model"].parameters()):
        assert_same(whole(parameter), pattern(parameter.shape, i))
    with pytest.raises(anyshard.StateMismatchError, match="is weights only"):
        anyshard.load(folder, state, strict=False)
