"""Trains a small Llama on real text. Run it again, under any layout, and it carries on.

torchrun --nproc-per-node 2 examples/train.py --parallel fsdp --steps 100
torchrun --nproc-per-node 3 examples/train.py --parallel tp --steps 200
"""

import argparse
import logging
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.optim.lr_scheduler import LambdaLR
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, LlamaConfig

import anyshard


def build_model(name=None):
    """A pretrained Llama and its tokenizer, or by default a new one that reads bytes."""
    torch.manual_seed(0)
    if name is not None:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model.train(), AutoTokenizer.from_pretrained(name)
    tokenizer = ByT5Tokenizer(extra_ids=0)
    sizes = {"hidden_size": 96, "intermediate_size": 288, "num_hidden_layers": 3}
    config = LlamaConfig(
        **sizes, num_attention_heads=6, vocab_size=len(tokenizer), eos_token_id=None
    )
    return AutoModelForCausalLM.from_config(config), tokenizer


def build_tokens(tokenizer):
    """The language reference that ships with Python, as one long sequence."""
    text = " ".join(" ".join(topics.values()).split())
    return torch.tensor(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def batch_for(step, tokens, size, length):
    """The whole job's batch. It depends on the step, and not on the layout."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(tokens) - length, (size, 1), generator=generator)
    return tokens[starts + torch.arange(length)]


def parallelize(model, parallel, mesh):
    columns = ["self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj"]
    rows = ["self_attn.o_proj", "mlp.down_proj"]
    plan = {n: ColwiseParallel() for n in columns} | {n: RowwiseParallel() for n in rows}
    if parallel == "tp" and model.config.num_key_value_heads % mesh.size():
        raise SystemExit(f"the ranks must divide {model.config.num_key_value_heads} KV heads")
    for layer in model.model.layers:
        if parallel == "tp":
            parallelize_module(layer, mesh, plan)
        else:
            fully_shard(layer, mesh=mesh)
    return model if parallel == "tp" else fully_shard(model, mesh=mesh)


def train(args, device):
    rank, world = dist.get_rank(), dist.get_world_size()
    if args.parallel == "fsdp" and args.batch % world:
        raise SystemExit(f"the ranks must divide --batch {args.batch}")
    model, tokenizer = build_model(args.model)
    tokens = build_tokens(tokenizer)
    model = parallelize(model.to(device), args.parallel, init_device_mesh(device, (world,)))
    rate = 3e-5 if args.model else 2e-3
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, foreach=False)
    scheduler = LambdaLR(optimizer, lambda i: min((i + 1) / 30, (30 / (i + 1)) ** 0.5))

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": anyshard.RNG()}
    with anyshard.Checkpointer(args.root, keep=3, assets=tokenizer) as checkpoints:
        start = checkpoints.restore(state).step
        for step in range(start + 1, args.steps + 1):
            batch = batch_for(step, tokens, args.batch, args.length).to(device)
            if args.parallel == "fsdp":
                batch = batch.chunk(world)[rank]
            loss = model(batch, labels=batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

            total = loss.detach()
            dist.all_reduce(total)
            if rank == 0:
                print(f"step {step} loss {total.item() / world:.8f}", flush=True)
            if step % args.save_every == 0 or step == args.steps:
                checkpoints.save(step, state)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--root", default="runs/llama", help="where the checkpoints go")
    parser.add_argument("--parallel", choices=["fsdp", "tp"], default="fsdp")
    parser.add_argument("--model", help="a pretrained Llama to start from")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--batch", type=int, default=12, help="sequences a step, on all ranks")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    args = parser.parse_args()

    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("anyshard").setLevel(logging.INFO)
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    train(args, "cuda" if on_gpu else "cpu")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
