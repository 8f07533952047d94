"""Hand-written tensor parallelism that resumes on any number of ranks.

torchrun --nproc-per-node 2 examples/tensor_parallel.py runs/tp --steps 3
torchrun --nproc-per-node 3 examples/tensor_parallel.py runs/tp --steps 6
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import anyshard

WIDTH, HIDDEN = 8, 20


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


class ParallelMLP(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        gate, up, down = torch.randn(3, HIDDEN, WIDTH) / 4
        mine = torch.arange(HIDDEN).tensor_split(dist.get_world_size())[dist.get_rank()]
        self.gate_up = nn.Parameter(torch.cat([gate[mine], up[mine]]))
        self.down = nn.Parameter(down[mine].T.contiguous())
        anyshard.declare(
            self,
            gate_up=anyshard.Split(0, parts=[HIDDEN, HIDDEN]),  # two matrices, each cut on its own
            down=anyshard.Split(1),
        )

    def forward(self, x):
        # In a deeper model, also sum the gradient of `x` over the ranks.
        gate, up = functional.linear(x, self.gate_up).chunk(2, dim=-1)
        return SumOverRanks.apply(functional.linear(functional.silu(gate) * up, self.down))


def train(root, steps):
    model = ParallelMLP()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    state = {"model": model, "optimizer": optimizer}
    with anyshard.Checkpointer(root, keep=2) as checkpoints:
        for step in range(checkpoints.restore(state).step + 1, steps + 1):
            x = torch.randn(12, WIDTH, generator=torch.Generator().manual_seed(step))
            loss = functional.mse_loss(model(x), x.sin())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            checkpoints.save(step, state)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {loss.item():.6f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("--steps", type=int, default=6)
    dist.init_process_group("gloo")
    train(**vars(parser.parse_args()))
    dist.destroy_process_group()
