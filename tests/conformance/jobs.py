"""What users' programs do on a storage. Each function runs on every rank of a job."""

import logging
from contextlib import contextmanager
from logging.handlers import BufferingHandler

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import anyshard
from support import oracle

from . import values

BLANK = 999  # the seed of a state that is about to be restored


def build(seed, **options):
    """The state with `values.expected(seed)`: the model sharded by rows, the moments by columns."""
    tensors = {name: torch.from_numpy(a) for name, a in values.expected(seed, **options).items()}
    model = nn.ModuleDict({"body": nn.Module(), "head": nn.Module()})
    model.body.weight = nn.Parameter(tensors["model/body.weight"], not options.get("frozen"))
    model.head.weight = nn.Parameter(tensors["model/head.weight"])
    moments = tensors["moments"]
    if dist.is_initialized():
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for layer in model.values():
            fully_shard(layer, mesh=mesh)
        moments = distribute_tensor(moments, mesh, [Shard(1)], src_data_rank=None)
    return {"model": model, "moments": moments, "odd": tensors["odd"], "seed": seed}


def own(root):
    """`root` is one location, or a list with one for each rank."""
    return root[dist.get_rank()] if isinstance(root, list) else root


@contextmanager
def warnings():
    """Yields a list, which has anyshard's warnings once the block has ended."""
    handler, messages = BufferingHandler(capacity=1000), []
    handler.setLevel(logging.WARNING)
    logging.getLogger("anyshard").addHandler(handler)
    yield messages
    messages += [record.getMessage() for record in handler.buffer]


def _check(state, **options):
    found = oracle.gathered(state["model"]) | {
        n: oracle.whole(state[n]) for n in ("moments", "odd")
    }
    oracle.assert_same(found, values.expected(state["seed"], **options))


def restore(root, step=None, **options):
    """The step and the seed of what was restored, once its values have been checked."""
    state = build(BLANK, **options)
    with anyshard.Checkpointer(own(root)) as checkpoints:
        report = checkpoints.restore(state, step=step)
    assert not report.skipped, report.skipped
    _check(state, **options)
    return report.step, state["seed"]


def train(root, seeds, keep=None, timeout=120, **options):
    """Resume, and save these steps. `seeds` may map steps to seeds. Returns the warnings."""
    seeds = seeds if isinstance(seeds, dict) else {step: step for step in seeds}
    checkpoints = anyshard.Checkpointer(own(root), keep=keep, timeout=timeout)
    with warnings() as messages, checkpoints:
        checkpoints.restore(build(BLANK, **options))
        for step, seed in seeds.items():
            checkpoints.save(step, build(seed, **options), metrics={"loss": seed / 10})
    return messages
