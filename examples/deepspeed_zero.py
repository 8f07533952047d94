"""Train with DeepSpeed, stop, and go on with another ZeRO stage on another number of ranks.

    torchrun --nproc-per-node 2 examples/deepspeed_zero.py runs/zero --stage 3 --steps 20
    torchrun --nproc-per-node 3 examples/deepspeed_zero.py runs/zero --stage 1 --steps 40

Without a GPU, set DS_ACCELERATOR=cpu.
"""

import argparse

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

import anyshard

BATCH = 12  # over all ranks


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a tiny model with DeepSpeed.")
    parser.add_argument("root", help="the folder for this run's checkpoints")
    parser.add_argument("--stage", type=int, choices=range(4), default=3)
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()

    # On a CPU, DeepSpeed would compile this optional extension first.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed()
    rank, world = dist.get_rank(), dist.get_world_size()
    if BATCH % world:
        parser.error(f"the number of ranks must divide the batch of {BATCH}")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1))
    config = {
        "train_batch_size": BATCH,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
        "scheduler": {
            "type": "WarmupLR",
            "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 30},
        },
        "zero_optimization": {"stage": arguments.stage, "reduce_bucket_size": 10_000},
    }
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )

    state = {"model": engine, "optimizer": engine.optimizer}
    with anyshard.Checkpointer(arguments.root, keep=2) as checkpoints:
        start = checkpoints.restore(state).step
        if rank == 0:
            print(f"ZeRO-{arguments.stage} on {world} ranks, from step {engine.global_steps}")
        for step in range(start + 1, arguments.steps + 1):
            batch = torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(step))
            inputs = batch[rank::world].to(engine.device, torch.bfloat16)
            loss = nn.functional.mse_loss(engine(inputs), inputs[:, :2].sum(1, keepdim=True))
            engine.backward(loss)
            engine.step()
            if step % 10 == 0:
                checkpoints.save(step, state)
                if rank == 0:
                    print(f"step {step}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
