"""The state in the committed checkpoints. Its values are formulas, so no library can change them.

For a new format version, `python tests/compat/specimen.py FOLDER` writes a new set. Those that
exist are never written again.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

import anyshard

VALUES = {"tokens": 2**70, "pair": (1, None), "seen": {3: {b"\xff"}}, "best": float("inf")}
KINDS = {  # each is saved by two FSDP2 ranks
    "sharded": {},
    "lossless": {"compress": "lossless"},
    "int8": {"compress": "int8"},
    "int4": {"compress": "int4"},
    "masters": {},
    "masters-alone": {"omit": "weights"},
}


def pattern(shape, salt):
    """Positive, and exact in float32 but not in bfloat16."""
    count = torch.Size(shape).numel()
    return (((torch.arange(count) * 37 + salt * 11) % 509 + 64) / 1024).reshape(shape)


def build(kind, sharded=False):
    model = nn.ModuleDict({"embed": nn.Embedding(21, 16), "head": nn.Linear(16, 21)})
    model["head"].weight = model["embed"].weight
    model.register_buffer("count", torch.tensor(0))
    model.to(torch.bfloat16 if "masters" in kind else torch.float32)
    holder = nn.Sequential(model)
    if sharded:
        fully_shard(holder, mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(holder.parameters(), lr=0.5)
    if "masters" in kind:
        anyshard.offload(optimizer, master_weights=True)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    return {"model": holder, "optimizer": optimizer, "scheduler": scheduler, "values": None}


def _write(folder):
    def cut(whole, like):
        return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)

    for kind, options in KINDS.items():
        state = build("sharded", sharded=True)
        state["optimizer"].step()
        state["scheduler"].step()
        state["model"][0].count.fill_(7)
        for i, parameter in enumerate(state["model"].parameters()):
            assert isinstance(parameter, DTensor)
            parameter.detach().copy_(cut(pattern(parameter.shape, i), parameter))
            state["optimizer"].state[parameter] = {
                "step": torch.tensor(3.0),
                "exp_avg": cut(-pattern(parameter.shape, i + 2), parameter),
                "exp_avg_sq": cut(pattern(parameter.shape, i + 4), parameter),
            }
        if "masters" in kind:  # which take the fp32 weights of the first checkpoint
            state = build(kind, sharded=True)
            anyshard.load(folder / "sharded", state)
        state |= {
            "generator": np.random.default_rng(5),
            "values": VALUES,
            "own": {"rank": dist.get_rank(), "t": torch.arange(dist.get_rank() + 1)},
        }
        anyshard.save(folder / kind, state, **options)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    import conftest  # noqa: F401

    from support.ranks import run

    Path(sys.argv[1]).mkdir()
    run(2, _write, Path(sys.argv[1]))
