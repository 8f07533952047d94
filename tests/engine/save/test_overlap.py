"""With `overlap`, what has been copied is written while the rest is copied."""

import errno
import threading
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyshard
from anyshard.engine.save import progress, snapshot
from anyshard.run import saver
from support import faults, held_copy
from support.held_copy import PATIENCE, batches_of, holding
from support.models import build, train
from support.oracle import assert_same, gathered
from support.ranks import run

SIZE = 100_003  # elements: enough for direct I/O, and no whole number of pages
WEIGHTS = 4 * 4 * SIZE  # bytes


def _step(state):
    for parameter in state["model"].parameters():
        parameter.grad = torch.rand_like(parameter)
    state["optimizer"].step()


@contextmanager
def _after_a_save(root, **options):
    """The state has changed since, so every byte in the staging buffer is stale."""
    model = nn.ParameterList(torch.rand(SIZE) for _ in range(4))
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    with (
        held_copy.small_batches(),
        anyshard.Checkpointer(root, overlap=True, **options) as checkpoints,
    ):
        _step(state)
        checkpoints.save(1, state)
        checkpoints.wait()
        _step(state)
        yield checkpoints, state


def _assert_saves(checkpoints, step, state):
    expected = gathered(state["model"], state["optimizer"])
    assert_same(dict(anyshard.open(checkpoints.save(step, state).result())), expected)


@pytest.mark.parametrize("compress", [None, "lossless"])
def test_copied_shards_are_written_and_the_others_waited_for(compress, tmp_path):
    with _after_a_save(tmp_path, compress=compress) as (checkpoints, state):
        expected = gathered(state["model"], state["optimizer"])
        with holding(checkpoints) as held:
            future = checkpoints.save(2, state)
            held.wait_for_writer()
            assert compress or held.hashed > WEIGHTS  # a header needs all compressed sizes
            assert not future.done()
        _step(state)
        assert_same(dict(anyshard.open(future.result())), expected)


def test_the_step_waits_for_no_disk(tmp_path):
    stepped, let_go = threading.Event(), []

    def stall(name, path, proceed):
        let_go.append(stepped.wait(PATIENCE))
        stepped.set()
        return proceed()

    with _after_a_save(tmp_path) as (checkpoints, state):
        expected = gathered(state["model"], state["optimizer"])
        with faults.intercept(tmp_path, stall):
            future = checkpoints.save(2, state)
            _step(state)
            stepped.set()
            path = future.result()
    assert let_go and all(let_go)
    assert_same(dict(anyshard.open(path)), expected)


@pytest.mark.parametrize("has_tier", [False, True])
def test_a_change_after_writing_has_begun_is_not_committed(has_tier, tmp_path):
    fast = anyshard.FastTier(tmp_path / "fast") if has_tier else None
    with _after_a_save(tmp_path / "run", fast=fast) as (checkpoints, state):
        files = set(tmp_path.rglob("checkpoint-*/**/*"))
        with holding(checkpoints) as held:
            future = checkpoints.save(1, state)  # it would replace the good one
            held.wait_for_writer()
            state["model"][2].detach().add_(1)
        assert "model/2 changed before it was copied" in str(future.exception())
        assert set(tmp_path.rglob("checkpoint-*/**/*")) == files
        _assert_saves(checkpoints, 2, state)


def test_a_failed_write_frees_the_step_while_the_copy_is_held(tmp_path):
    full = faults.After(0, ("create",), faults.failing(errno.ENOSPC))
    with _after_a_save(tmp_path) as (checkpoints, state):
        with holding(checkpoints) as held, faults.intercept(tmp_path / "checkpoint-2/state", full):
            future = checkpoints.save(2, state)
            _step(state)
            assert not held.gate.is_set()
        assert "No space left" in str(future.exception())
        assert checkpoints.steps() == [1]
        _assert_saves(checkpoints, 3, state)


def test_the_copy_goes_on_for_the_root_when_the_fast_tier_fails(tmp_path):
    fast, failed = anyshard.FastTier(tmp_path / "fast"), threading.Event()

    def strike(path):
        failed.set()
        faults.failing(errno.ENOSPC)(path)

    full = faults.After(0, ("create",), strike)
    with _after_a_save(tmp_path / "run", fast=fast) as (checkpoints, state):
        expected = gathered(state["model"], state["optimizer"])
        with faults.intercept(tmp_path / "fast/checkpoint-2/state", full):
            with holding(checkpoints):
                future = checkpoints.save(2, state)
                assert failed.wait(PATIENCE)
            _step(state)
            assert future.result() == str(tmp_path / "run/checkpoint-2")
        assert_same(dict(anyshard.open(future.result())), expected)


def test_a_copy_that_hangs_is_named_and_frees_the_step(monkeypatch, tmp_path):
    monkeypatch.setattr(progress, "POLL_SECONDS", 0.01)
    with _after_a_save(tmp_path) as (checkpoints, state), holding(checkpoints) as held:
        future = checkpoints.save(2, state)
        held.wait_for_writer()
        checkpoints._saver.team.watchdog.timeout = 2
        _step(state)
        assert "while copying the state" in str(future.exception())


def _overlapped(root, has_tier):
    fast = anyshard.FastTier(root / "fast") if has_tier else None
    return anyshard.Checkpointer(root / "run", overlap=True, fast=fast)


def _a_copy_fails_on_rank_1(root, batch, has_tier):
    state, start = build("fsdp2"), snapshot._start_copies

    def failing(shards):
        if dist.get_rank() == 1 and shards is broken:
            raise MemoryError("injected")
        return start(shards)

    with held_copy.small_batches(), _overlapped(root, has_tier) as checkpoints:
        train(state)
        checkpoints.save(1, state).result()
        broken = batches_of(checkpoints)[batch]
        with mock.patch.object(snapshot, "_start_copies", failing):
            future = checkpoints.save(2, state)
            train(state)
            error = str(future.exception())
        _assert_saves(checkpoints, 3, state)
        checkpoints.wait()
        return error, checkpoints.steps()


@pytest.mark.parametrize("has_tier", [False, True])
@pytest.mark.parametrize("batch", [0, -1], ids=["weights", "moments"])
def test_a_failed_copy_fails_all_ranks_and_they_can_save_again(batch, has_tier, tmp_path):
    for error, steps in run(2, _a_copy_fails_on_rank_1, tmp_path, batch, has_tier):
        assert "rank 1" in error and "injected" in error
        assert steps == [1, 3]


def _a_weight_changes_before_the_ranks_meet(root):
    model, changed, take = nn.Linear(2, 1, bias=False), threading.Event(), snapshot.Snapshot.take
    nn.init.ones_(model.weight)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}

    def late(*arguments):
        assert changed.wait(PATIENCE)
        take(*arguments)

    with _overlapped(root, has_tier=True) as checkpoints:
        checkpoints.save(1, state).result()
        with mock.patch.object(snapshot.Snapshot, "take", late):
            future = checkpoints.save(2, state)
            model.weight.detach().add_(0)  # the replicas stay equal
            changed.set()
            assert "changed before it was copied" in str(future.exception())
        _assert_saves(checkpoints, 3, state)
        return bool(batches_of(checkpoints))


def test_a_rank_with_nothing_to_copy_fails_in_step_with_the_others(tmp_path):
    assert sorted(run(2, _a_weight_changes_before_the_ranks_meet, tmp_path)) == [False, True]


def _rank_1_writes_only_after_a_step(root):
    state, stepped, write_files = build("fsdp2"), threading.Event(), saver.write_files

    def late(*arguments):
        assert dist.get_rank() == 0 or stepped.wait(PATIENCE), "a step has waited for rank 1"
        return write_files(*arguments)

    with held_copy.small_batches(), anyshard.Checkpointer(root, overlap=True) as checkpoints:
        train(state)
        expected = gathered(state["model"], state["optimizer"])
        with mock.patch.object(saver, "write_files", late):
            future = checkpoints.save(1, state)
            train(state)
            dist.barrier()
            stepped.set()
            assert_same(dict(anyshard.open(future.result())), expected)


def test_the_step_waits_for_no_other_ranks_writing(tmp_path):
    run(2, _rank_1_writes_only_after_a_step, tmp_path)
