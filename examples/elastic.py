"""Training that outlives killed workers and stops cleanly on a signal, with nobody's help.

    torchrun --nproc-per-node 2 --max-restarts 3 examples/elastic.py runs/elastic

Kill a worker, and torchrun starts all of them again from the last checkpoint. Send SIGUSR1 to one,
or SIGTERM to torchrun, and all save the same step and leave.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import anyshard

parser = argparse.ArgumentParser()
parser.add_argument("root")
parser.add_argument("--steps", type=int, default=1000)
args = parser.parse_args()

# torchrun's store outlives the workers, so each attempt needs keys of its own.
store, rank, world = next(dist.rendezvous("env://"))
store = dist.PrefixStore(f"attempt-{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=world)

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Tanh(), torch.nn.Linear(64, 32))
fully_shard(model, mesh=dist.init_device_mesh("cpu", (world,)))
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(rank)
state = {"model": model, "optimizer": optimizer, "rng": anyshard.RNG()}

with anyshard.Checkpointer(args.root, keep=2) as checkpoints:
    start = checkpoints.restore(state).step
    print(f"rank {rank} (process {os.getpid()}) starts after step {start}\n", end="", flush=True)
    for step in range(start + 1, args.steps + 1):
        batch = torch.randn(16, 32)
        (model(batch) - batch.sin()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        checkpoints.save_if_due(step, state, every=50, seconds=600)
        if checkpoints.preempted:
            break

dist.destroy_process_group()
