"""Frozen weights and a PEFT adapter, whose files are linked or copied, on every storage."""

import os

import numpy as np
import peft
import torch
from safetensors.numpy import load_file
from torch import nn

import anyshard
from support.oracle import assert_same

from ..compat import reader
from . import jobs, values

ADAPTER = "adapter_model.safetensors"


def train_frozen(root, steps):
    """For each save, the inodes of its large files, if the root is a folder."""
    inodes = []
    with anyshard.Checkpointer(root, keep=1) as checkpoints:
        for step in steps:
            folder = checkpoints.save(step, jobs.build(step, frozen=True)).result()
            entries = os.scandir(folder) if os.path.isdir(folder) else []
            inodes.append({entry.inode() for entry in entries if entry.stat().st_size > 1 << 20})
    return inodes


def test_frozen_weights_outlive_the_checkpoint_that_first_had_them(storage):
    root = storage.location("run")
    first, _, last = storage.run(2, train_frozen, root, [1, 2, 3])[0]

    stored = storage.contents() / "run"
    values.assert_holds_only(stored, [2, 3] if storage.is_write_back() else [3], frozen=True)
    assert values.manifest(stored / "checkpoint-3")["frozen"]
    if storage.has_hard_links():
        assert first and first == last
    assert storage.run(1, jobs.restore, root, frozen=True) == [(3, 3)]


def adapter(seed):
    random = np.random.default_rng(seed)
    shapes = {"A": (9, 8191), "B": (5, 9)}
    return {
        f"base_model.model.0.lora_{name}.weight": random.random(shape, np.float32)
        for name, shape in shapes.items()
    }


def lora(seed):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=9, target_modules=["0"])
    model = peft.get_peft_model(nn.Sequential(nn.Linear(8191, 5)), config)
    peft.set_peft_model_state_dict(model, {k: torch.tensor(a) for k, a in adapter(seed).items()})
    return model


def save_lora(root, seeds):
    with anyshard.Checkpointer(root) as checkpoints:
        for seed in seeds:
            checkpoints.save(1, {"model": lora(seed)})


def restore_lora(root):
    model = lora(jobs.BLANK)
    anyshard.Checkpointer(root).restore({"model": model})
    return peft.get_peft_model_state_dict(model)


def test_the_adapter_has_a_copy_of_its_own_under_the_fixed_name(storage):
    root = storage.location("run")
    storage.run(1, save_lora, root, [1, 2])

    checkpoint = storage.contents() / "run/checkpoint-1"
    reader.read(checkpoint)
    assert_same(load_file(checkpoint / ADAPTER), adapter(2))

    storage.write(f"run/checkpoint-1/{ADAPTER}", b"another adapter")
    assert_same(storage.run(1, restore_lora, root)[0], adapter(2))
