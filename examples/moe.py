"""A mixture of experts with all-to-all routing that resumes on 1, 2, 3 or 6 ranks.

torchrun --nproc-per-node 2 examples/moe.py runs/moe --steps 3
torchrun --nproc-per-node 3 examples/moe.py runs/moe --steps 6
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_to_all_single

import anyshard

WIDTH, EXPERTS = 8, 6


def exchange(rows, send, receive):
    return all_to_all_single(rows.new_empty(sum(receive), WIDTH), rows, receive, send)


class MoE(nn.Module):
    def __init__(self):
        super().__init__()
        count = EXPERTS // dist.get_world_size()
        numbers = range(dist.get_rank() * count, (dist.get_rank() + 1) * count)
        self.experts = nn.ModuleList()
        for number in numbers:
            torch.manual_seed(number)
            self.experts.append(nn.Linear(WIDTH, WIDTH))
        # Each rank calls its first expert "experts.0". This gives them their global names.
        anyshard.declare(self, experts=anyshard.Numbered(numbers))
        torch.manual_seed(EXPERTS)
        self.router = nn.Linear(WIDTH, EXPERTS)

    def forward(self, x):
        share, choice = self.router(x).softmax(-1).max(-1)
        order = choice.argsort()
        going = choice.bincount(minlength=EXPERTS).view(-1, len(self.experts))  # rank by expert
        coming = torch.empty_like(going)
        dist.all_to_all_single(coming, going)
        send, receive = going.sum(1).tolist(), coming.sum(1).tolist()
        batches = exchange(x[order], send, receive).split(coming.flatten().tolist())
        results = [self.experts[i % len(self.experts)](rows) for i, rows in enumerate(batches)]
        return share[:, None] * exchange(torch.cat(results), receive, send)[order.argsort()]


def train(root, steps):
    model = MoE()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    data = torch.randn(240, WIDTH, generator=torch.Generator().manual_seed(0))
    sampler = anyshard.Sampler(data, batch_size=24 // dist.get_world_size())
    state = {"model": model, "optimizer": optimizer, "data": sampler}
    with anyshard.Checkpointer(root, keep=2) as checkpoints:
        step = checkpoints.restore(state).step
        while step < steps:
            for indices in sampler.batches():
                x = data[indices]
                loss = (model(x) - x.sin()).square().mean() / dist.get_world_size()
                loss.backward()
                for total in (loss.detach(), *(p.grad for p in model.router.parameters())):
                    dist.all_reduce(total)
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                checkpoints.save(step, state)
                if dist.get_rank() == 0:
                    print(f"step {step}: loss {loss.item():.6f}")
                if step == steps:
                    break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("--steps", type=int, default=6)
    dist.init_process_group("gloo")
    train(**vars(parser.parse_args()))
    dist.destroy_process_group()
