"""Trains a small sharded model up to the step that is given, from wherever the last run stopped.

torchrun --nproc-per-node 2 examples/quickstart.py 20
torchrun --nproc-per-node 3 examples/quickstart.py 40
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import anyshard

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = fully_shard(torch.nn.Linear(8, 8), mesh=dist.init_device_mesh("cpu", (ranks,)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
data = torch.randn(12, 8).chunk(ranks)[rank]

state = {"model": model, "optimizer": optimizer}
with anyshard.Checkpointer("runs/quickstart", keep=3) as checkpoints:
    start = checkpoints.restore(state).step  # 0 on a fresh run
    for step in range(start + 1, int(sys.argv[1]) + 1):
        (model(data) - data).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            checkpoints.save(step, state)  # returns once the state is copied

if rank == 0:
    print(f"{ranks} ranks started after step {start}; saved steps: {checkpoints.steps()}")
dist.destroy_process_group()
