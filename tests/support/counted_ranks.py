"""A small sharded state for any number of ranks, and real ranks that count what they do with it."""

import os
import socket
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import psutil
import torch
import torch.distributed as dist

from anyshard.frameworks.torch import private
from anyshard.frameworks.torch.communicator import TorchCommunicator
from anyshard.frameworks.torch.transport import GlooTransport
from anyshard.layout import Box, Layout
from anyshard.state import declare
from support import counting


class Place(NamedTuple):
    """Where a rank is in its job. Tensor parallelism spans a host, and FSDP spans the hosts."""

    rank: int
    world: int
    per_host: int

    @property
    def host(self):
        return self.rank // self.per_host

    def layout(self, shape, dim):
        """Its box of a weight whose dimension `dim`, if any, is cut by tensor parallelism."""
        offset, size = [0] * len(shape), list(shape)
        across = (0, self.world // self.per_host, self.host)
        for along, count, index in ((dim, self.per_host, self.rank % self.per_host), across):
            if along is not None:
                step = -(-size[along] // count)
                offset[along] += index * step
                size[along] = max(0, min(step, size[along] - index * step))
        return Layout.box(shape, Box(tuple(offset), tuple(size)))


def small_state(place, layers=1, width=4, blank=False):
    """A model, Adam's state, and a generator that differs between the ranks.

    A layer has a column-wise, a row-wise and a replicated weight. A rank's box of each has `width`
    elements, whose value tells the box, unless the state is `blank`.
    """
    hosts = place.world // place.per_host
    forms = {
        "up": ((place.world, width), 0),
        "down": ((hosts, place.per_host * width), 1),
        "norm": ((hosts * width,), None),
    }
    model = torch.nn.ModuleList(torch.nn.Module() for _ in range(layers))
    for layer in model:
        # Not through `anyshard.declare`, which needs a process group.
        layouts = vars(layer)[declare._LAYOUTS] = {}
        for name, form in forms.items():
            layouts[name] = place.layout(*form)
            value = 0.0 if blank else 1.0 + (place.host if name == "norm" else place.rank)
            layer.register_parameter(
                name, torch.nn.Parameter(torch.full(layouts[name].local_shape, value))
            )
    optimizer = torch.optim.AdamW(model.parameters())
    for weight in () if blank else model.parameters():
        moments = {"exp_avg": weight.detach() * 2, "exp_avg_sq": weight.detach() * 3}
        optimizer.state[weight] = {"step": torch.tensor(1.0), **moments}
    return {"model": model, "optimizer": optimizer, "rng": np.random.default_rng(place.rank)}


def contents(state):
    """The values of a `small_state`, to compare."""
    moments = state["optimizer"].state
    return [
        (weight.tolist(), {name: value.tolist() for name, value in moments[weight].items()})
        for weight in state["model"].parameters()
    ]


class RealRank:
    """This process as a rank on a pretended host. `phases` has its `Counts`, by name.

    After each phase these are added to the counts:

        descriptors         that the process has open, beyond those before its first call
        store sockets       its connections to the store, the training's own among them
        keys                in the store, beyond those before the first call
    """

    def __init__(self, folder, per_host):
        self.place = Place(dist.get_rank(), dist.get_world_size(), per_host)
        self.phases, self.counts = {}, counting.Counts()
        socket.gethostname = lambda: f"host-{self.place.host}"
        counting.count_store_calls(TorchCommunicator, lambda: self.counts)
        counting.count_transfers(GlooTransport, lambda: self.counts)
        counting.count_file_calls(folder, lambda: self.counts)
        self._store = private.default_store()
        while hasattr(self._store, "underlying_store"):
            self._store = self._store.underlying_store
        self._before = self._resources()

    @contextmanager
    def phase(self, name):
        """Collective: count what happens inside, on any thread."""
        counts = self.counts = self.phases[name] = counting.Counts()
        yield
        self.counts = counting.Counts()
        now = self._resources()
        counts.n["store sockets"] = now.pop("store sockets")
        counts.n.update({what: number - self._before[what] for what, number in now.items()})

    @contextmanager
    def blocked(self):
        """Training waits in here. A stand-in times it, and real ranks share too few cores."""
        yield

    def _resources(self):
        dist.barrier()
        sockets = psutil.Process().net_connections("tcp")
        found = {
            "descriptors": len(os.listdir("/proc/self/fd")),
            "store sockets": sum(s.raddr[1:] == (self._store.port,) for s in sockets),
            # A live team has one counter of progress, from when a rank first happens to wait.
            "keys": sum(not key.endswith("/progress") for key in self._store.list_keys()),
        }
        dist.barrier()
        return found


def by_phase(results):
    """From each rank's `phases`, all ranks' counts for each phase."""
    return {name: [phases[name] for phases in results] for name in results[0]}
