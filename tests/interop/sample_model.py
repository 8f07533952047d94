"""The model of the checkpoints in tests/data/foreign."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from support.models import shard

DATA = Path(__file__).parents[1] / "data" / "foreign"


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Net(nn.Module):
    def __init__(self, width, hidden, layers, out):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(width, hidden) for _ in range(layers)))
        self.head = nn.Linear(width, out)
        self.register_buffer("scale", torch.rand(width) + 0.5)

    def forward(self, x):
        return self.head(self.blocks((x * self.scale).to(x.dtype)))


def optimizer_for(model, frozen_too=False, **options):
    """Weights, then biases. The settings are not the saved ones, so that a load shows."""
    named = [(n, p) for n, p in model.named_parameters() if frozen_too or p.requires_grad]
    groups = [{"params": [p for n, p in named if n.endswith(end)]} for end in ("weight", "bias")]
    return torch.optim.AdamW(groups, **({"lr": 1.0, "weight_decay": 0.5} | options))


def state_for(sample, layout="single", frozen_too=False, dtype=torch.float32):
    if sample.startswith("deepspeed"):
        model = Net(7, 11, 2, 4)
        model.blocks[0].down.requires_grad_(False)
    else:
        model = Net(12, 20, 2, 5)
        model.blocks[0].down.weight.requires_grad_(False)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model = shard(model, layout)
    return {"model": model, "optimizer": optimizer_for(model, frozen_too)}


def expected(sample):
    """Under the names that our checkpoints use."""
    tensors = load_file(DATA / sample / "expected.safetensors")
    return {
        name if name.startswith("model/") else name.replace("/", "/model/", 1): tensor
        for name, tensor in tensors.items()
    }


def rates(optimizer):
    return [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups]
