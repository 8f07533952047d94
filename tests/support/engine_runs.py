"""One small training run, under any layout."""

import pickle
import traceback
from contextlib import ExitStack
from multiprocessing.connection import Client, Listener, wait

import torch
import torch.distributed as dist
from torch import nn

from support import engines, models
from support.ranks import Ranks

DTENSOR = ("single", "ddp", "fsdp2", "hsdp", "tp")


def two_rates(model):
    """Groups by name, for layouts that keep the parameters apart."""
    named = list(model.named_parameters())
    return [
        {"params": [p for name, p in named if name.endswith("bias")], "lr": 0.03},
        {"params": [p for name, p in named if not name.endswith("bias")]},
    ]


def build(layout, seed=0, optimizer=torch.optim.AdamW, *, change=None, groups=None, options=None):
    torch.manual_seed(seed)
    model = models.Net()
    if change is not None:
        change(model)
    if layout in DTENSOR:
        model = models.shard(model, layout)
        stepper = optimizer(groups(model) if groups else model.parameters(), lr=0.01)
        return {"model": model, "optimizer": stepper}
    if layout.endswith("16"):
        model.scale = model.scale.to(torch.bfloat16 if "bf16" in layout else torch.float16)
    units = list(model.blocks)
    return engines.wrap(
        model, layout, optimizer, groups=groups, units=units, options=options, lr=0.01
    )


def loss_of(state, batch):
    tokens = torch.randint(13, (4, 6), generator=torch.Generator().manual_seed(batch))
    logits = state["model"](tokens[:, :-1]).float()
    return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def train(state, batches):
    """Every rank sees the same batches."""
    losses = []
    for batch in batches:
        loss = loss_of(state, batch)
        engines.step(state, loss)
        losses.append(loss.item())
    return losses


def weights_of(gathered):
    return {name: value for name, value in gathered.items() if name.startswith("model/")}


def _serve(address):
    with Client(address) as parent:
        parent.send(dist.get_rank())
        while True:
            call = parent.recv_bytes()
            try:
                function, args = pickle.loads(call)
                outcome = pickle.dumps((True, function(*args)))
            except BaseException:
                outcome = pickle.dumps((False, traceback.format_exc()))
            parent.send_bytes(outcome)


class Pools:
    """Like `ranks.run`, with ranks that are kept, since each takes seconds to import DeepSpeed."""

    def __init__(self):
        self._pools = {}

    def _start(self, world):
        with ExitStack() as stack:
            listener = stack.enter_context(Listener(family="AF_UNIX"))
            stack.enter_context(Ranks(world, _serve, (listener.address,)))
            pipes = [stack.enter_context(listener.accept()) for _ in range(world)]
            pipes.sort(key=lambda pipe: pipe.recv())
            return stack.pop_all(), pipes

    def run(self, world, function, *args, deadline=280):
        stack, pipes = self._pools.pop(world, None) or self._start(world)
        with stack:  # ranks that failed may be in the midst of a collective
            for pipe in pipes:
                pipe.send_bytes(pickle.dumps((function, args)))
            results = {}
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                ready = wait(waiting, deadline)
                assert ready, f"{len(waiting)} ranks did not end within {deadline} s"
                for pipe in ready:
                    ok, results[pipe] = pickle.loads(pipe.recv_bytes())
                    assert ok, f"rank {pipes.index(pipe)} failed:\n{results[pipe]}"
            self._pools[world] = stack.pop_all(), pipes
        return [results[pipe] for pipe in pipes]

    def close(self):
        for stack, _ in self._pools.values():
            stack.close()
