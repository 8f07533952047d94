"""Runs to shrink, and the states that a kill would leave of them."""

import shutil
import threading
from contextlib import contextmanager

import torch
from torch import nn

import anyshard
from support import faults, oracle


def build(seed=0):
    """An average beside the model makes a shrink copy part of a state file."""
    torch.manual_seed(seed)
    model, ema = (nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64)) for _ in range(2))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
    return {"model": model, "ema": ema, "optimizer": optimizer, "epoch": seed}


def weights_of(state):
    return {key: oracle.gathered(state[key]) for key in ("model", "ema")}


def save_run(root, steps=(1, 2, 3), **options):
    """The state of each step is `build(step)`, and the first step has the lowest loss."""
    with anyshard.Checkpointer(root, **options) as checkpoints:
        checkpoints.restore(build())
        for step in steps:
            checkpoints.save(step, build(step), metrics={"loss": step})
    return root


def check_weights(path, step):
    state = build(99)
    assert anyshard.load(path, {key: state[key] for key in ("model", "ema")}).step == step
    oracle.assert_same(weights_of(state), weights_of(build(step)))


def restored(root, **options):
    """The step that a restore takes. Its state is checked."""
    state = build(99)
    with anyshard.Checkpointer(root, **options) as checkpoints:
        step = checkpoints.restore(state).step
    expected = build(step)
    oracle.assert_same(*(oracle.gathered(s["model"], s["optimizer"]) for s in (state, expected)))
    return step


@contextmanager
def kills(folder, into):
    """Yields a list that gets a copy of the folder for each state that it goes through."""
    copies, seen, one_at_a_time = [], [], threading.Lock()

    def around(name, path, proceed):
        if name not in faults.CHANGES:
            return proceed()
        with one_at_a_time:
            files = {file: file.stat().st_size for file in folder.rglob("*")}
            if files not in seen[-1:]:
                seen.append(files)
                copies.append(shutil.copytree(folder, into / str(len(copies))))
            return proceed()

    with faults.intercept(folder, around):
        yield copies
