"""The script that `torchrun` starts. It forks a process for each job, so one launch serves many.

A job's process ends as a script does, through the interpreter's exit, where a thread that was left
behind could hang or abort it.
"""

import gc

gc.disable()  # collections would be almost half of the imports' time

# ruff: noqa: E402
import faulthandler
import itertools
import os
import signal
import socket
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401

import anyshard.frameworks.torch
import anyshard.run.checkpointer  # noqa: F401
from cluster import jobs
from cluster.orders import PATIENCE, Order

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def _join_group(job, number):
    """`number` is this job's alone among those of the launch."""
    port = 10_000 + number % 10_000 if job.own_store else int(os.environ["MASTER_PORT"])
    timeout, serves = timedelta(seconds=PATIENCE), job.own_store and RANK == 0
    store = dist.TCPStore(os.environ["MASTER_ADDR"], port, is_master=serves, timeout=timeout)
    store = dist.PrefixStore(f"job-{number}", store)
    dist.init_process_group(job.backend, store=store, rank=RANK, world_size=WORLD, timeout=timeout)
    store.set(f"here-{RANK}", "")  # "fake" has no barrier, and no timeout may run during imports
    store.wait([f"here-{rank}" for rank in range(WORLD)])


def _run(order, index, job, number):
    with open(order.log(index, RANK), "w") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    if interface := job.interfaces.get(socket.gethostname()):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    note = partial(order.note, job=index, rank=RANK)
    note("started", pid=os.getpid())
    _join_group(job, number)
    note("returned", value=getattr(jobs, job.function)(order, note, **job.arguments))
    dist.destroy_process_group()


def main(folder):
    gc.freeze()
    gc.enable()
    numbers = itertools.count()
    for order in (Order(folder, number) for number in itertools.count()):
        if not (wanted := order.wait_for_jobs()):
            return
        children = {}
        for index, job in enumerate(wanted):
            number = next(numbers)
            if (pid := os.fork()) == 0:
                _run(order, index, job, number)
                return
            children[pid] = index
        while children:
            pid, status = os.wait()
            code = os.waitstatus_to_exitcode(status)
            order.note("exited", job=children.pop(pid), rank=RANK, code=code)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
