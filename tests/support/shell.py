"""Runs the command line in this process, and makes checkpoints for it to work on."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from typer.testing import CliRunner

import anyshard
from anyshard.cli.commands import app
from support import models, oracle


def cli(*args, status=0, env=None):
    result = CliRunner().invoke(app, [str(arg) for arg in args], env=env, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def report(*args, status=0):
    return json.loads(cli(*args, "--json", status=status).stdout)


def error(*args):
    """The one line that a failing command prints."""
    result = cli(*args, status=2)
    (line,) = (line for line in result.stderr.splitlines() if not line.startswith("warning: "))
    assert line.startswith("error: ") and not result.stdout
    return line


def files(folder):
    """Every file's bytes, and every folder, by relative path."""
    paths = sorted(Path(folder).rglob("*"))
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in paths}


def flip(path, at=-1):
    data = bytearray(Path(path).read_bytes())
    data[at] ^= 1
    os.unlink(path)  # it may be a hard link
    Path(path).write_bytes(data)


def grouped(layout, seed=0):
    """A state whose groups, and the parameters in them, are in no order that names would give."""
    state = models.build(layout, seed)
    parameters = list(state["model"].parameters())[::-1]
    groups = [
        {"params": [p for p in parameters if p.dim() == 1], "lr": 0.02, "weight_decay": 0.0},
        {"params": [p for p in parameters if p.dim() > 1]},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, foreach=False)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
    return {"model": state["model"], "optimizer": optimizer, "scheduler": scheduler}


def own_state(rank):
    return {"seen": 10 + rank, "queue": torch.arange(rank + 2.0), "extra": {f"k{rank}": rank}}


def train_and_save(root):
    """On each rank: three steps under FSDP2, with a checkpoint after each."""
    state = grouped("fsdp2") | {"loader": own_state(dist.get_rank()), "tokens": (3, {"a": None})}
    assets = {"tokenizer.json": b"{}", "docs/card.md": b"hello"}
    with anyshard.Checkpointer(root, assets=assets) as checkpoints:
        for step, loss in ((1, 0.3), (2, 0.1), (3, 0.2)):
            models.train(state)
            checkpoints.save(step, state, metrics={"loss": loss})
    return oracle.gathered(state["model"], state["optimizer"])


def llama(dtype=torch.float32, seed=0, kind="Llama", **settings):
    import transformers

    config = getattr(transformers, f"{kind}Config")(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        **settings,
    )
    torch.manual_seed(seed)
    return getattr(transformers, f"{kind}ForCausalLM")(config).to(dtype)
