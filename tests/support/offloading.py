"""Pairs of optimizers over equal parameters, one of which the tests offload."""

import os
from contextlib import suppress
from pathlib import Path

import torch
from torch.optim import SGD, Adafactor, Adam, AdamW, Muon

from anyshard.frameworks.torch.offload import buckets
from support.oracle import assert_same

OPTIMIZERS = {
    "adam": lambda p, **k: Adam(p, lr=0.01, weight_decay=0.1, amsgrad=True, **k),
    "adamw": lambda p, **k: AdamW(p, lr=0.01, **k),
    "sgd": lambda p, **k: SGD(p, lr=0.01, momentum=0.9, nesterov=True, weight_decay=0.1, **k),
    "adafactor": lambda p, **k: Adafactor(p, lr=0.01, **k),
    "muon": lambda p, **k: Muon([x for x in p if x.dim() == 2], lr=0.01, **k),
}
SHAPES = [(37, 29), (5,), (), (0, 3), (700,), (3, 4, 5, 6), (16, 16)]


def shrink_buckets(size=2048):
    """In a rank of its own, so that tiny tensors are cut and fill several buckets."""
    buckets.HOST_BUCKET = buckets.DEVICE_BUCKET = size


def make(shapes=SHAPES, dtype=torch.float32, seed=0, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    values = (torch.randn(shape, generator=generator) for shape in shapes)
    return [torch.nn.Parameter(value.to(device, dtype)) for value in values]


def give_gradients(parameters, seed, rounded=None):
    """Every third step leaves out the second parameter."""
    generator = torch.Generator().manual_seed(seed)
    for index, parameter in enumerate(parameters):
        values = torch.randn(parameter.shape, generator=generator).to(rounded or parameter.dtype)
        skipped = index == 1 and seed % 3 == 0
        parameter.grad = None if skipped else torch.empty_like(parameter).copy_(values)


def parameters_of(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def step(optimizer, *seeds, rounded=None):
    for seed in seeds:
        give_gradients(parameters_of(optimizer), seed, rounded)
        optimizer.step()


def assert_alike(actual, expected):
    assert_same(parameters_of(actual), parameters_of(expected), "parameters")
    assert_same(actual.state_dict(), expected.state_dict())


def scratch_bytes(folder):
    """The disk space of this process's nameless files in the folder."""
    sizes = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if os.readlink(link).startswith(f"{folder}/"):
                sizes[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(sizes.values())
