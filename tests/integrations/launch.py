"""What the integrations' tests share: a launcher's environment, and data that tells on itself."""

import multiprocessing
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor


def as_if_launched():
    """The ranks have their group already. Trainers look for these to believe it."""
    # As in a script. A loader's workers would otherwise start a fork server of their own.
    multiprocessing.set_start_method("fork", force=True)
    if dist.is_initialized():
        world = str(dist.get_world_size())
        os.environ.update(LOCAL_WORLD_SIZE=world, MASTER_PORT="0", TORCHELASTIC_RUN_ID="test")
        if lightning := sys.modules.get("lightning"):  # preloaded, so it has not seen RANK
            lightning.pytorch.utilities.rank_zero_only.rank = dist.get_rank()
    else:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            os.environ.pop(name, None)


def backend_for(world):
    return "gloo" if world > 1 else None


def force_fsdp(accelerator, **settings):
    """On a CPU, Accelerate would silently run DDP in its place."""
    from accelerate import DistributedType, FullyShardedDataParallelPlugin
    from accelerate.state import AcceleratorState

    settings = {"fsdp_version": 2, "cpu_ram_efficient_loading": False} | settings
    plugin = FullyShardedDataParallelPlugin(**settings)
    AcceleratorState._shared_state.update(distributed_type=DistributedType.FSDP, fsdp_plugin=plugin)
    assert accelerator.is_fsdp2


def is_sharded(model):
    return any(
        isinstance(p, DTensor) and p.to_local().numel() < p.numel() for p in model.parameters()
    )


class Numbers(torch.utils.data.Dataset):
    """Each sample knows its index, and is transformed with the global generator."""

    def __init__(self, size=48, noise=0.1):
        self.inputs = torch.randn(size, 6, generator=torch.Generator().manual_seed(0))
        self.noise = noise

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return index, self.inputs[index] + (self.noise and self.noise * torch.randn(6))


def joined(results, key="seen"):
    return sorted(index for result in results for index in result[key])
