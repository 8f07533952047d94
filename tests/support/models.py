"""A small model whose sizes divide by nothing, and the DTensor layouts it trains under."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import anyshard


class Block(nn.Module):
    def __init__(self, width=7, hidden=11):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        self.embed = nn.Embedding(13, 7)
        self.blocks = nn.Sequential(Block(), Block())
        self.gate = nn.Linear(7, 1)  # one row, so most shards are empty
        self.head = nn.Linear(7, 13, bias=False)
        self.register_buffer("scale", torch.rand(7) + 0.5)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.blocks(self.embed(tokens) * self.scale)
        return self.head(x * self.gate(x).sigmoid())


def _tensor_parallel(model, mesh):
    for block in model.blocks:
        plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
        parallelize_module(block, mesh, plan)
    return model


def _fully_shard(model, mesh):
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def shard(model, layout):
    if layout == "single":
        return model
    if layout == "ddp":
        return DistributedDataParallel(model)
    if layout in ("fsdp2", "tp"):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        return (_fully_shard if layout == "fsdp2" else _tensor_parallel)(model, mesh)
    mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("dp", "tp"))
    if layout == "hsdp":
        return _fully_shard(model, mesh)
    return _fully_shard(_tensor_parallel(model, mesh["tp"]), mesh["dp"])


def build(layout="single", seed=0):
    """A whole training state."""
    torch.manual_seed(seed)
    model = shard(Net(), layout)
    stepper = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(stepper, [2, 4])
    return {"model": model, "optimizer": stepper, "scheduler": scheduler, "rng": anyshard.RNG()}


def train(state, steps=1):
    """Every rank sees the same batches, which depend only on the step."""
    losses = []
    for _ in range(steps):
        generator = torch.Generator().manual_seed(state["scheduler"].last_epoch)
        tokens = torch.randint(13, (4, 6), generator=generator)
        logits = state["model"](tokens[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
        losses.append(loss.item())
    return losses
