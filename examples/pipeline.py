"""A pipeline with two stages on each rank that resumes on another number of ranks.

torchrun --nproc-per-node 2 examples/pipeline.py runs/pipeline --steps 3
torchrun --nproc-per-node 3 examples/pipeline.py runs/pipeline --steps 6
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleLoopedBFS

import anyshard

WIDTH, LAYERS = 8, 6


class Stage(nn.Module):
    def __init__(self, numbers):
        super().__init__()
        self.layers = nn.ModuleDict()  # unlike a list, it keeps each layer's global name
        for number in numbers:
            torch.manual_seed(number)
            self.layers[str(number)] = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        for layer in self.layers.values():
            x = x + layer(x).tanh()
        return x


def train(root, steps):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    cuts, mine = torch.arange(LAYERS).tensor_split(2 * ranks), (rank, rank + ranks)
    parts = [Stage(cuts[index].tolist()) for index in mine]
    cpu = torch.device("cpu")
    stages = [PipelineStage(part, i, len(cuts), cpu) for part, i in zip(parts, mine, strict=True)]
    schedule = ScheduleLoopedBFS(stages, n_microbatches=3, loss_fn=nn.functional.mse_loss)
    optimizers = [torch.optim.AdamW(part.parameters(), lr=0.01) for part in parts]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in optimizers]
    # A list under one key is the stages that this rank holds.
    state = {"model": parts, "optimizer": optimizers, "scheduler": schedulers}
    with anyshard.Checkpointer(root, keep=2) as checkpoints:
        for step in range(checkpoints.restore(state).step + 1, steps + 1):
            x, losses = torch.randn(12, WIDTH, generator=torch.Generator().manual_seed(step)), []
            schedule.step(*([x] if rank == 0 else []), target=x.sin(), losses=losses)
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
            checkpoints.save(step, state)
            if losses:
                print(f"step {step}: loss {torch.stack(losses).mean().item():.6f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("--steps", type=int, default=6)
    dist.init_process_group("gloo")
    train(**vars(parser.parse_args()))
    dist.destroy_process_group()
