"""A process exits cleanly although one of our threads is inside gloo or the store's client."""

import subprocess
import sys

import pytest

SCRIPT = """
import contextlib, sys, threading, time
from anyshard.frameworks.torch.transport import GlooTransport

class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(2)  # the worker's second ends meanwhile, unless the exit has waited for it

def swap(mine):
    inside.set()
    time.sleep(1)
    raise ConnectionError("the peer is lost")

def work():
    with contextlib.suppress(Exception):
        GlooTransport(0, "127.0.0.1").connect(1, swap, 60)

inside, sys.modules["slow_exit"] = threading.Event(), SlowExit()
threading.Thread(target=work, daemon=True).start()
inside.wait()
"""

UNCLOSED = """
import os, sys, threading, time
import torch, torch.distributed as dist, anyshard
import torch.testing._internal.distributed.fake_pg
from datetime import timedelta
from anyshard.frameworks.torch.communicator import TorchCommunicator

class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(1)  # a call ends meanwhile, unless the exit has waited for it

def slowly(call):
    def slow_call(*arguments):
        inside.set()
        try:
            dist.HashStore().wait(["nothing"], timedelta(seconds=0.3))
        except RuntimeError:
            return call(*arguments)
    return slow_call

def main(folder, thread, rank):
    store = dist.FileStore(f"{folder}/store", -1)
    dist.init_process_group("fake", store=store, rank=rank, world_size=2)
    model = torch.nn.Linear(2, 2)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    checkpoints = anyshard.Checkpointer(f"{folder}/run")
    checkpoints.restore(state) if thread == "warm-up" else checkpoints.save_if_due(1, state)
    if rank == 0:
        TorchCommunicator.add = slowly(TorchCommunicator.add)
        TorchCommunicator.has = slowly(TorchCommunicator.has)
        state["optimizer"].step()
        inside.wait()
        sys.modules["slow_exit"] = SlowExit()
    else:
        os.read(exited, 1)  # so that rank 0's thread has cause to go on
        os._exit(0)

inside, (exited, held) = threading.Event(), os.pipe()
if rank := int(os.fork() == 0):
    os.close(held)
main(*sys.argv[1:], rank)
"""


@pytest.mark.slow
@pytest.mark.parametrize("thread", ["warm-up", "watcher"])
def test_a_checkpointer_that_is_left_open_does_not_abort_the_process(thread, tmp_path):
    command = [sys.executable, "-c", UNCLOSED, tmp_path, thread]
    done = subprocess.run(command, capture_output=True, timeout=240)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.slow
def test_a_worker_that_leaves_gloo_late_does_not_abort_the_process():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, timeout=240)
    assert done.returncode == 0, done.stderr.decode()
