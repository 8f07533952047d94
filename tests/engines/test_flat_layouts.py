"""FSDP1 and ZeroRedundancyOptimizer, against state that PyTorch gathered."""

import pytest

import anyshard
from support.engine_runs import build, train
from support.engines import TORCH_LAYOUTS, gathered
from support.oracle import assert_same
from support.ranks import run


def _reference(path):
    state = build("single")
    train(state, range(3))
    anyshard.save(path, state)
    return gathered(state), train(state, range(3, 5))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    path = tmp_path_factory.mktemp("plain") / "saved"
    return path, *_reference(path)


def _there_and_back(layout, root, plain):
    path, saved, losses = plain
    state = build(layout, seed=1)
    optimizer = state["optimizer"]
    before = [(id(group), list(map(id, group["params"]))) for group in optimizer.param_groups]
    anyshard.load(path, state)
    assert state["optimizer"] is optimizer
    assert [(id(g), list(map(id, g["params"]))) for g in optimizer.param_groups] == before
    assert_same(gathered(state), saved)
    assert train(state, range(3, 5)) == pytest.approx(losses, rel=1e-4)

    with anyshard.Checkpointer(root) as checkpoints:
        checkpoints.save(5, state)
        unbroken = train(state, range(5, 7))
    resumed = build(layout, seed=2)
    anyshard.load(root, resumed)
    at_five = gathered(resumed)
    assert train(resumed, range(5, 7)) == unbroken
    assert_same(gathered(resumed), gathered(state))
    return at_five


@pytest.mark.parametrize(("layout", "world"), TORCH_LAYOUTS.items())
def test_a_plain_run_moves_in_resumes_exactly_and_moves_out(layout, world, plain, tmp_path):
    expected = run(world, _there_and_back, layout, tmp_path, plain)[0]
    state = build("single", seed=3)
    anyshard.load(tmp_path, state)
    assert_same(gathered(state), expected)
