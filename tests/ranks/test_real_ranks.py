"""Ranks that hold odd shards, disagree, or make different calls."""

import logging
import os
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import anyshard
from anyshard.engine.save import plan, schedule
from anyshard.ranks import rounds
from anyshard.ranks.team import Team
from support.models import build, train
from support.oracle import assert_same, gathered, whole
from support.ranks import run

WHOLE = {f"rows{n}": torch.arange(n * 3.0).reshape(n, 3) for n in (0, 1, 5, 10, 16)}


def _odd_shards(root):
    schedule.WINDOW_BYTES, plan._SPLIT_BYTES = 32, 16  # so that small tensors take many rounds
    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    layouts = [
        (line, [Shard(0)]),
        (line, [Shard(1)]),
        (line, [_StridedShard(0, split_factor=2)]),
        (square, [Shard(0), Shard(1)]),
        (square, [Shard(0), Shard(0)]),
        (square, [Replicate(), Shard(0)]),
        (square, [_StridedShard(0, split_factor=2), Shard(0)]),
    ]

    def state(mesh, placements, sign):
        def cut():
            return {
                k: distribute_tensor(v * sign, mesh, placements, src_data_rank=None)
                for k, v in WHOLE.items()
            }

        scalar = distribute_tensor(torch.tensor(7.0 * sign), mesh, src_data_rank=None)
        return {"model": nn.ParameterDict(cut()), "bare": cut(), "scalar": scalar}

    def shards(found):
        tensors = [*found["model"].values(), *found["bare"].values(), found["scalar"]]
        return [tensor.to_local() for tensor in tensors]

    for i, source in enumerate(layouts):
        anyshard.save(root / str(i), state(*source, 1))
        for target in layouts[i - 1], layouts[i - 3]:
            loaded = state(*target, -1)
            anyshard.load(root / str(i), loaded)
            assert_same(shards(loaded), shards(state(*target, 1)))
    assert whole(loaded["scalar"]) == 7
    with pytest.raises(anyshard.StateMismatchError, match=r"sum cannot be saved.*Partial"):
        anyshard.save(root / "no", {"sum": DTensor.from_local(torch.ones(2), line, [Partial()])})
    return len(layouts)


def test_empty_uneven_and_strided_shards(tmp_path):
    expected = {f"{key}/{name}": t for key in ("model", "bare") for name, t in WHOLE.items()}
    for i in range(run(4, _odd_shards, tmp_path)[0]):
        assert_same(
            dict(anyshard.open(tmp_path / str(i))), {**expected, "scalar": torch.tensor(7.0)}
        )


def _draw():
    return torch.rand(1).item(), np.random.rand(), random.random()


def _seed(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def _own_state(rank):
    model = nn.BatchNorm1d(2)
    model.running_mean.fill_(rank + 1)
    return {"model": model, "rng": anyshard.RNG(), "data": {"at": rank, "t": torch.ones(rank)}}


def _save_own(path, same_seed):
    _seed(0 if same_seed else dist.get_rank())
    anyshard.save(path, _own_state(dist.get_rank()))
    return _draw()


def _load_own(path, keys, seed_by_rank=False):
    warnings = []
    logging.getLogger("anyshard").addFilter(lambda record: warnings.append(record.getMessage()))
    _seed(99 + dist.get_rank() * seed_by_rank)
    state = {**_own_state(8), "data": None}
    state = {key: state[key] for key in keys}
    try:
        anyshard.load(path, state)
    except anyshard.StateMismatchError as error:
        return str(error)
    return _draw(), state["model"].running_mean[0].item(), state.get("data"), warnings


def test_what_differs_returns_to_its_rank_or_is_resolved(tmp_path):
    draws = run(2, _save_own, tmp_path, False)
    for rank, found in enumerate(run(2, _load_own, tmp_path, ["model", "rng", "data"])):
        assert_same(found, (draws[rank], rank + 1.0, {"at": rank, "t": torch.ones(rank)}, []))
    for message in run(3, _load_own, tmp_path, ["model", "data"]):
        assert "data/" in message
        assert "leave 'data' out" in message
    first, second = (run(3, _load_own, tmp_path, ["model", "rng"]) for _ in range(2))
    assert first == second
    assert len({number for numbers, *_ in first for number in numbers}) == 9
    assert [mean for _, mean, *_ in first] == [1.0] * 3
    assert sorted(text.split()[0] for text in first[0][3]) == ["buffers", "the"]


@pytest.mark.parametrize(("saved_on", "seed_by_rank"), [(2, True), (1, False), (1, True)])
def test_a_stream_that_ranks_share_goes_on(saved_on, seed_by_rank, tmp_path):
    draws = run(saved_on, _save_own, tmp_path, True)
    found = {one[0] for one in run(3, _load_own, tmp_path, ["model", "rng"], seed_by_rank)}
    assert len(found) == 3 if (saved_on, seed_by_rank) == (1, True) else found == {draws[0]}


def _drift(root):
    torch.manual_seed(0)
    model = nn.Linear(600, 600)
    with anyshard.Checkpointer(root) as checkpoints:
        for step, (parameter, index) in enumerate(
            [(model.weight, (77, 501)), (model.bias, 5), (model.weight, ...)]
        ):
            before = parameter.detach().clone()
            parameter.data[index] += dist.get_rank()
            with pytest.raises(anyshard.StateMismatchError, match=r"model/(weight|bias).*declare"):
                checkpoints.save(step, {"model": model})
            parameter.data.copy_(before)
            checkpoints.save(step, {"model": model}).result()


def test_parameters_that_differ_are_an_error_and_the_next_save_works(tmp_path):
    run(2, _drift, tmp_path)


def _wrong_calls(root):
    rank, state = dist.get_rank(), {"x": 1}
    rounds.LEAST_STORE_SECONDS = 60  # only the wait for a peer is to be short
    with anyshard.Checkpointer(root) as checkpoints:
        with pytest.raises(
            anyshard.CheckpointError, match=r"step=0\) on rank 0.*step=1\) on rank 1"
        ):
            checkpoints.save(rank, state)
        with pytest.raises(anyshard.CheckpointError, match=r"builtins\.object"):
            checkpoints.save(1, {"x": object() if rank else 1})
        checkpoints.save(1, state).result()
        if rank == 0:
            checkpoints._saver.team.watchdog.timeout = 1
            with pytest.raises(
                anyshard.CheckpointError, match=r"rank 1 .* timeout of 1 s.* did not make this call"
            ):
                checkpoints.save(2, state)
            with pytest.raises(anyshard.CheckpointError, match="closed"):
                checkpoints.save(3, state)
    if rank == 1:
        with pytest.raises(anyshard.CheckpointError, match="did not make this call"):
            anyshard.save(root / "alone", state, timeout=0.5)
    dist.barrier()
    anyshard.save(root / "together", state)


def test_ranks_that_make_different_calls(tmp_path):
    run(2, _wrong_calls, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-1", "together"]


def _beside_collectives(root):
    state, expected = build("fsdp2"), {}
    with anyshard.Checkpointer(root) as checkpoints:
        for step in range(6):
            checkpoints.save(step, state)
            expected[step] = gathered(state["model"], state["optimizer"])
            for i in range(10):
                total = torch.tensor([i + dist.get_rank()])
                dist.all_reduce(total)
                assert total == 2 * i + 1
            train(state)
            dist.new_group([0, 1])
    return expected


def test_back_to_back_saves_beside_collectives(tmp_path):
    for step, expected in run(2, _beside_collectives, tmp_path)[0].items():
        assert_same(dict(anyshard.open(tmp_path / f"checkpoint-{step}")), expected)


def _subgroups(root):
    groups = [dist.new_group([0, 2]), dist.new_group([1])]
    side = dist.get_rank() % 2
    anyshard.save(root / str(side), {"x": np.full(3, side)}, group=groups[side])


def test_groups_save_apart(tmp_path):
    run(3, _subgroups, tmp_path)
    assert [anyshard.open(tmp_path / side)["x"][0] for side in "01"] == [0, 1]


def _peer_dies_after_the_commit(root):
    state, checkpoints, end_call = {"x": torch.ones(3)}, anyshard.Checkpointer(root), Team.end_call

    def end_alone(team):
        if team.rank == 1:
            os._exit(1)
        team.watchdog.timeout = 1  # only now, so that a slow disk cannot fail the save
        end_call(team)

    Team.end_call, rounds.LEAST_STORE_SECONDS = end_alone, 60
    checkpoints.save(1, state).result()
    with pytest.raises(anyshard.CheckpointError, match=r"closed.*after save\(step=1\), a rank"):
        checkpoints.save(2, state)
    return checkpoints.steps()


def test_a_death_just_after_a_commit_costs_one_timeout_and_not_the_save(tmp_path):
    assert run(2, _peer_dies_after_the_commit, tmp_path, may_die=True)[0] == [1]
