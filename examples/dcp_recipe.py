"""A job written for torch.distributed.checkpoint, in which only the import of `dcp` has changed.

Train on two ranks, and then go on with three:

    torchrun --standalone --nproc-per-node 2 examples/dcp_recipe.py runs/recipe --steps 5
    torchrun --standalone --nproc-per-node 3 examples/dcp_recipe.py runs/recipe --steps 10 --resume
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from anyshard.integrations import dcp  # was: import torch.distributed.checkpoint as dcp

BATCH = 12  # over all ranks


class AppState(Stateful):
    """All that the job needs to go on, under names that do not depend on the sharding."""

    def __init__(self, model, optimizer):
        self.model, self.optimizer, self.step = model, optimizer, 0

    def state_dict(self):
        weights, moments = get_state_dict(self.model, self.optimizer)
        return {"model": weights, "optim": moments, "step": self.step}

    def load_state_dict(self, state_dict):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state_dict["model"],
            optim_state_dict=state_dict["optim"],
        )
        self.step = state_dict["step"]


def train_step(app):
    """Returns the loss. A step's batch is the same on any number of ranks that divides it."""
    batch = torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(app.step))
    inputs = batch.chunk(dist.get_world_size())[dist.get_rank()]
    loss = nn.functional.mse_loss(app.model(inputs), inputs.sin())
    loss.backward()
    app.optimizer.step()
    app.optimizer.zero_grad()
    app.step += 1
    dist.all_reduce(loss := loss.detach())
    return loss.item() / dist.get_world_size()


def train(folder, steps, resume):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    app = AppState(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    if resume:
        dcp.load({"app": app}, checkpoint_id=folder)
    losses = []
    while app.step < steps:
        losses.append(train_step(app))
        if dist.get_rank() == 0:
            print(f"step {app.step}: loss {losses[-1]:.6f}")
    dcp.save({"app": app}, checkpoint_id=folder)
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--resume", action="store_true")
    dist.init_process_group("gloo")
    train(**vars(parser.parse_args()))
    dist.destroy_process_group()
