"""The best checkpoint of a run: `restore(step="best")`, and its mark in `ls`."""

import numpy as np
import pytest
import torch

import anyshard
from support.shell import cli, flip, report

LOSSES = {1: 0.5, 2: 0.1, 3: float("nan"), 4: 0.1, 5: 0.9}


def save_run(root, losses=LOSSES, **options):
    with anyshard.Checkpointer(root, **options) as checkpoints:
        for step, loss in losses.items():
            checkpoints.save(step, {"x": np.full(3000, step)}, metrics={"loss": loss})


def best(root, **options):
    state = {"x": np.full(3000, 0)}
    with anyshard.Checkpointer(root, **options) as checkpoints:
        step = checkpoints.restore(state, step="best").step
    assert (state["x"] == step).all()
    return step


@pytest.mark.parametrize(("mode", "step"), [("min", 2), ("max", 5)])
def test_a_later_job_and_ls_know_the_rule_that_the_run_was_saved_under(tmp_path, mode, step):
    save_run(tmp_path, keep=anyshard.Keep(best="loss", mode=mode))
    assert best(tmp_path) == step
    assert report("ls", tmp_path)["best"] == f"checkpoint-{step}"
    (marked,) = (line for line in cli("ls", tmp_path).stdout.splitlines() if line.endswith("best"))
    assert marked.startswith(f"checkpoint-{step} ")
    assert report("ls", tmp_path / "checkpoint-5")["best"] is None


def test_the_checkpointer_s_own_rule_comes_first(tmp_path):
    save_run(tmp_path, keep=anyshard.Keep(last=9, best="loss"))
    assert best(tmp_path, keep=anyshard.Keep(best="loss", mode="max")) == 5


def test_the_best_may_be_in_the_fast_tier_only(tmp_path):
    options = {"fast": anyshard.FastTier(tmp_path / "fast", durable_every=9, keep=None)}
    save_run(tmp_path / "run", keep=anyshard.Keep(best="loss"), **options)
    assert best(tmp_path / "run", **options) == 2


def test_no_best_is_guessed(tmp_path):
    with pytest.raises(anyshard.CheckpointError, match="it has no checkpoints"):
        best(tmp_path)
    save_run(tmp_path)
    assert report("ls", tmp_path)["best"] is None
    with pytest.raises(anyshard.CheckpointError, match=r"have: loss.*Keep\(best="):
        best(tmp_path)
    with pytest.raises(anyshard.CheckpointError, match=r"finite value of los .*have: loss"):
        best(tmp_path, keep=anyshard.Keep(best="los"))


def test_a_damaged_best_is_an_error_and_not_the_second_best(tmp_path):
    save_run(tmp_path, keep=anyshard.Keep(last=9, best="loss"))
    flip(next(tmp_path.glob("checkpoint-2/state/*.safetensors")), 5000)
    with pytest.raises(anyshard.CorruptCheckpointError, match="checkpoint-2"):
        best(tmp_path)


@pytest.mark.parametrize("weights", ["model", None])
def test_the_total_of_ls_counts_shared_frozen_weights_once(tmp_path, weights):
    model = torch.nn.Sequential(torch.nn.Linear(1500, 1500), torch.nn.Linear(2, 2))
    model[0].requires_grad_(False)
    with anyshard.Checkpointer(tmp_path, weights=weights) as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step, {"model": model})
    files = [path.stat() for path in tmp_path.glob("checkpoint-*/**/*") if path.is_file()]
    on_disk = sum({file.st_ino: file.st_size for file in files}.values())
    assert on_disk < sum(file.st_size for file in files) / 2
    assert report("ls", tmp_path)["bytes"] == pytest.approx(on_disk, rel=0.01)
    assert cli("ls", tmp_path).stdout.endswith(" in 3 checkpoints\n")
