"""Runs a function on an accelerator, real or simulated. It needs no package but torch."""

import gc

import torch
import torch.distributed as dist

from support import ranks, simulated

REAL = "real"
LIKE_CUDA = "simulated"
LIKE_XPU = "simulated-without-pinning"  # it has pinned memory only from torch's allocator


def enter(kind):
    """This rank's device. On a real machine, ranks share devices if there are too few."""
    if kind != REAL:
        return simulated.install(pins_in_place=kind == LIKE_CUDA)
    index = dist.get_rank() % torch.accelerator.device_count() if dist.is_initialized() else 0
    torch.accelerator.set_device_index(index)
    return torch.device(torch.accelerator.current_accelerator().type, index)


def _main(kind, function, *args, **kwargs):
    return function(enter(kind), *args, **kwargs)


def run(kind, function, /, *args, world=1, backend=None, deadline=120, **kwargs):
    """Each rank's result of `function(device, ...)`."""
    return ranks.run(
        world, _main, kind, function, *args, backend=backend, deadline=deadline, **kwargs
    )


def keep_busy(device):
    """Hold up the current stream for a fraction of a second. A simulated one is always behind."""
    if device.type == "cuda":
        torch.cuda._sleep(500_000_000)
    elif device.type != "sim":
        matrix = torch.zeros(4096, 4096, device=device)
        for _ in range(30):
            matrix = matrix @ matrix


def let_sgd_overlap():
    """Undo the fork server's `gc.freeze`, which could hide a graph that has SGD's step."""
    gc.unfreeze()


def captured(device, action):
    """Capture `action` in a graph, without running it. Returns the function that replays it."""
    module = torch.get_device_module(device)
    graph = getattr(module, f"{device.type.upper()}Graph")()
    with module.graph(graph):
        action()
    return graph.replay
