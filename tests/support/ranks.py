"""Runs a function on real ranks: fresh processes, forked from a server that has torch loaded."""

import logging
import multiprocessing
import os
import pickle
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["support.preload"])


class Died:
    """The result of a rank whose process ended without giving one."""

    def __init__(self, exit_code):
        self.exit_code = exit_code

    def __repr__(self):
        return f"Died({self.exit_code})"


def _main(rank, world, port, backend, pipe, call):
    try:
        torch.set_num_threads(1)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
        if backend == "nccl":
            torch.cuda.set_device(rank)
        if backend is not None:
            store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=120))
            dist.init_process_group(backend, store=store, rank=rank, world_size=world)
        function, args, kwargs = pickle.loads(call)
        outcome = pickle.dumps((True, function(*args, **kwargs)))
    except BaseException:
        outcome = pickle.dumps((False, traceback.format_exc()))
    logging.shutdown()
    pipe.send_bytes(outcome)
    pipe.poll(None)  # stay alive for the peers, until the parent has every result


class Ranks:
    """Started ranks. `processes` are there to be signalled; `results` waits for them."""

    def __init__(self, world, function, args=(), kwargs=None, backend="gloo"):
        self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self.processes, self._pipes = [], []
        call = pickle.dumps((function, args, kwargs or {}))  # by value, not through shared memory
        for rank in range(world):
            ours, theirs = CONTEXT.Pipe()
            setup = (rank, world, self.store.port, backend, theirs, call)
            self.processes.append(CONTEXT.Process(target=_main, args=setup))
            self.processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()

    def results(self, deadline=180, may_die=False):
        end, results = time.monotonic() + deadline, {}
        while waiting := [p for rank, p in enumerate(self._pipes) if rank not in results]:
            ready = wait(waiting, max(0, end - time.monotonic()))
            assert ready, f"only ranks {sorted(results)} ended within {deadline} s"
            for pipe in ready:
                rank = self._pipes.index(pipe)
                try:
                    ok, results[rank] = pickle.loads(pipe.recv_bytes())
                    assert ok, f"rank {rank} failed:\n{results[rank]}"
                except (EOFError, ConnectionError):
                    self.processes[rank].join()
                    results[rank] = Died(self.processes[rank].exitcode)
                    assert may_die, f"rank {rank}: {results[rank]}"
        return [results[rank] for rank in range(len(self._pipes))]


def run(world, function, /, *args, deadline=180, may_die=False, backend="gloo", **kwargs):
    """Each rank's result of a module-level `function`. `backend=None` makes no process group."""
    with Ranks(world, function, args, kwargs, backend) as ranks:
        return ranks.results(deadline, may_die)
